"""Record a Gymnasium environment from its rendered frames."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image
from pydantic import ValidationError

from latent_ssm.data import hdf5
from latent_ssm.data.angles import detect_period, wrap
from latent_ssm.data.arrays import spans_of
from latent_ssm.data.description import MAX_IMAGE_SIDE, Actions, Description, Label, Source, Stream
from latent_ssm.errors import LatentSSMError, summarise
from latent_ssm.files import Purpose, StrPath, check_replaceable

ENTRY_POINT_GROUP = "latent_ssm.environments"
DEFAULT_SIZE = 64
BLOCK_BYTES = 1 << 22  # frames held before a write
HEADLESS = {
    "SDL_VIDEODRIVER": "dummy",
    "SDL_AUDIODRIVER": "dummy",
    "PYGAME_HIDE_SUPPORT_PROMPT": "1",
}
# Gymnasium's own classes keep `state` as a bare array.
STATE_NAMES = {
    "AcrobotEnv": ("theta1", "theta2", "theta1_dot", "theta2_dot"),
    "CartPoleEnv": ("x", "x_dot", "theta", "theta_dot"),
    "Continuous_MountainCarEnv": ("position", "velocity"),
    "MountainCarEnv": ("position", "velocity"),
    "PendulumEnv": ("theta", "theta_dot"),
}
ANGLES = ("theta", "theta1", "theta2")

Policy = Callable[[Any], Any]


def _recorder(env_id: str) -> Callable[..., Any] | None:
    """The recorder that the env's package offers, if any. Loading it registers the id."""
    return next((e.load() for e in entry_points(group=ENTRY_POINT_GROUP, name=env_id)), None)


def make_env(env_id: str, env_args: Mapping[str, Any] | None = None) -> gym.Env[Any, Any]:
    """`gymnasium.make`, able to render to arrays unless `env_args` names another mode."""
    _recorder(env_id)
    full_id = f"shimmy:{env_id}" if env_id.startswith("dm_control/") else env_id
    try:
        return gym.make(full_id, **{"render_mode": "rgb_array", **(env_args or {})})
    except (gym.error.Error, ImportError) as error:
        hint = (
            "dm_control's ids are written `dm_control/reacher-hard-v0`, and need "
            "`pip install 'shimmy[dm-control]' imageio`."
            if "dm_control/" in env_id
            else "An id from another package is written `module:Name-v0`."
        )
        raise LatentSSMError(f"Cannot make the environment {env_id!r}: {error} ({hint})") from error
    except (TypeError, ValueError, AssertionError) as error:
        raise LatentSSMError(
            f"{env_id} refused the arguments {dict(env_args or {})}: {error}"
        ) from error


def step_seconds(env: gym.Env[Any, Any]) -> float:
    """The simulator's time step or, where it has none, the time for which a frame is shown."""
    for name in ("dt", "tau"):
        if isinstance(seconds := getattr(env.unwrapped, name, None), int | float) and seconds > 0:
            return float(seconds)
    return 1 / (env.metadata.get("render_fps") or 1)


@contextmanager
def _headless() -> Iterator[None]:
    """SDL reads these when it starts. Left in place, they would hide the user's later windows."""
    added = {name: value for name, value in HEADLESS.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


class RenderedFrames(gym.ObservationWrapper[np.ndarray, Any, Any], gym.utils.RecordConstructorArgs):
    """Observations are the env's picture, [H, W, 1] or [H, W, 3], with a long side of `size`.

    `own_observation` keeps what the env itself last observed, and `source_shape` the picture's
    shape before the resize.
    """

    def __init__(
        self, env: gym.Env[Any, Any], size: int = DEFAULT_SIZE, colour: bool = False
    ) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, size=size, colour=colour)
        gym.ObservationWrapper.__init__(self, env)
        if not 8 <= size <= MAX_IMAGE_SIDE:
            raise LatentSSMError(f"size is {size}; expected 8 to {MAX_IMAGE_SIDE} pixels.")
        if env.render_mode != "rgb_array" or "rgb_array" not in env.metadata["render_modes"]:
            raise LatentSSMError(
                f"{env.unwrapped} has render_mode {env.render_mode!r} and offers "
                f"{env.metadata['render_modes']}; frames need 'rgb_array'."
            )
        self.own_observation, _ = env.reset()
        try:
            with _headless():
                self.source_shape = self._picture().shape
        except gym.error.DependencyNotInstalled as error:
            raise LatentSSMError(f"{env.unwrapped} cannot render: {error}") from error
        except Exception as error:
            if type(error).__module__ != "mujoco":  # by name, as MuJoCo may not be installed
                raise
            raise LatentSSMError(
                f"MuJoCo cannot render: {error}. With no display, set MUJOCO_GL=osmesa and install "
                "OSMesa (`apt install libosmesa6`), or set MUJOCO_GL=egl on a machine with a GPU."
            ) from error
        sides = self.source_shape[:2]
        height, width = (max(1, round(side * size / max(sides))) for side in sides)
        self.frame_shape = (height, width, 3 if colour else 1)
        self.observation_space = gym.spaces.Box(0, 255, self.frame_shape, np.uint8)

    def _picture(self) -> np.ndarray:
        base: Any = self.unwrapped
        if type(base).__module__ == "gymnasium.envs.classic_control.pendulum":
            base.last_u = None  # its torque arrow would show the action, which is no state
        return np.asarray(self.env.render())

    def observation(self, observation: Any) -> np.ndarray:
        self.own_observation = observation
        height, width, channels = self.frame_shape
        image = Image.fromarray(self._picture()).convert("RGB" if channels == 3 else "L")
        return np.array(image.resize((width, height), Image.Resampling.BOX)).reshape(
            self.frame_shape
        )


def random_policy(space: gym.Space[Any], seed: int) -> Policy:
    """Uniform actions, each held for 1 to 20 steps: fresh ones at every step barely move a mass."""
    generator = np.random.default_rng(seed)
    space.seed(int(generator.integers(1 << 31)))

    def held() -> Iterator[Any]:
        while True:
            yield from [space.sample()] * int(21 ** generator.random())

    actions = held()
    return lambda _: next(actions)


def generate_data(
    path: StrPath,
    env_id: str = "ActuatedPendulum-v0",
    *,
    env_args: Mapping[str, Any] | None = None,
    policy: str | Policy | None = None,
    steps: int = 20_000,
    seed: int = 0,
    size: int = DEFAULT_SIZE,
    colour: bool = False,
    reset_options: Mapping[str, Any] | None = None,
) -> Path:
    """Record `steps` steps of a Gymnasium environment to a dataset file, and return its path.

    An env whose package offers a recorder is left to it, with that package's policies. Any other
    is recorded through `RenderedFrames`, with its state as labels. Its `policy` is "random", or a
    function from the env's own observation to an action.
    """
    if steps < 1 or seed < 0:
        raise LatentSSMError(f"steps is {steps} and seed is {seed}; expected at least 1 and 0.")
    check_replaceable(path, Purpose.RECORDED)
    if recorder := _recorder(env_id):
        if size != DEFAULT_SIZE or colour or reset_options or callable(policy):
            raise LatentSSMError(
                f"{env_id} has its own recorder, which takes a policy's name and env arguments, "
                "but no size, colour, reset options or function. Set its frames by env arguments."
            )
        chosen = {} if policy is None else {"policy": policy}
        try:
            recorder(path, **chosen, steps=steps, seed=seed, env_args=dict(env_args or {}))
        except ValueError as error:
            raise LatentSSMError(str(error)) from error
        return Path(path)

    if not callable(policy) and policy not in (None, "random"):
        raise LatentSSMError(f"{env_id} has no policy {policy!r}; expected 'random' or a function.")
    name = getattr(policy, "__name__", type(policy).__name__) if callable(policy) else "random"
    with make_env(env_id, env_args) as plain, hdf5.writing(path, Purpose.RECORDED) as writer:
        env = RenderedFrames(plain, size, colour)
        actions = _describe_actions(env_id, env.action_space)
        act = policy if callable(policy) else random_policy(env.action_space, seed)
        arrays = _record(env, act, writer, steps, seed, dict(reset_options or {}) or None)
        labels = _describe_labels(env, arrays)
        stream = Stream(
            kind="image", shape=env.frame_shape, dtype="uint8", source_shape=env.source_shape
        )
        source = Source(env_id=env_id, env_args=dict(env_args or {}), policy=name, seed=seed)
        writer.finish(
            Description(streams=(stream,), actions=actions, labels=labels, source=source), arrays
        )
    return Path(path)


def _describe_actions(env_id: str, space: gym.Space[Any]) -> Actions:
    try:
        if isinstance(space, gym.spaces.Discrete):
            return Actions(kind="discrete", size=int(space.n))
        if isinstance(space, gym.spaces.Box):
            return Actions(size=space.low.size)
    except ValidationError as error:
        raise LatentSSMError(f"{env_id} has too many actions: {summarise(error)}.") from None
    raise LatentSSMError(f"{env_id} has the action space {space}; expected a Box or Discrete.")


def _applied_and_stored(action: Any, space: Any) -> tuple[Any, np.ndarray]:
    """The action as the env gets it and as the file holds it. They agree, so replay is exact."""
    values = np.asarray(action, np.float32)
    if isinstance(space, gym.spaces.Discrete):
        if values.size == 1 and values.item() in range(space.start, space.start + space.n):
            return int(values.item()), np.asarray(values.item() - space.start, np.int64)
    elif values.size == space.low.size and np.isfinite(values).all():
        applied = np.clip(values.reshape(space.shape), space.low, space.high).astype(space.dtype)
        return applied, applied.astype(np.float32).ravel()
    raise LatentSSMError(f"The policy returned {action!r}; expected an action in {space}.")


def _named_parts(env: RenderedFrames) -> dict[str, float]:
    """The numbers and vectors of an observation that is a dict, as dm_control's is."""
    if not isinstance(env.own_observation, Mapping):
        return {}
    return {
        f"{key}{index if np.size(values) > 1 else ''}": value
        for key, values in env.own_observation.items()
        if np.ndim(values) <= 1 and np.issubdtype(np.asarray(values).dtype, np.number)
        for index, value in enumerate(np.ravel(values))
    }


def _state(env: RenderedFrames) -> np.ndarray:
    """The simulator's state or, failing that, its own observation if that is a vector."""
    if parts := _named_parts(env):
        return np.array(list(parts.values()), np.float64)
    for values in (getattr(env.unwrapped, "state", None), env.own_observation):
        if isinstance(values, np.ndarray | tuple | list) and all(map(np.isscalar, values)):
            return np.array(values, np.float64)
    return np.zeros(0)


def _record(
    env: RenderedFrames,
    act: Policy,
    writer: hdf5.Writer,
    steps: int,
    seed: int,
    options: dict[str, Any] | None,
) -> dict[str, np.ndarray]:
    """Write the frames, and return the other arrays of the dataset."""
    rows: dict[str, list[Any]] = defaultdict(list, episode_offsets=[0])
    frames: list[np.ndarray] = []
    dt = step_seconds(env)

    def observe(frame: np.ndarray) -> None:
        if len(frames) * frame.nbytes >= BLOCK_BYTES:
            writer.append("observations/0", np.stack(frames))
            frames.clear()
        frames.append(frame)
        rows["time"].append((len(rows["time"]) - rows["episode_offsets"][-1]) * dt)
        rows["labels"].append(_state(env))

    while steps:
        observe(env.reset(seed=None if frames else seed, options=options)[0])
        terminated = truncated = False
        while steps and not (terminated or truncated):
            applied, stored = _applied_and_stored(act(env.own_observation), env.action_space)
            frame, reward, terminated, truncated, _ = env.step(applied)
            observe(frame)
            rows["actions"].append(stored)
            rows["rewards"].append(np.float32(np.asarray(reward).item()))
            steps -= 1
        for name in ("actions", "rewards"):
            rows[name].append(np.zeros_like(rows[name][-1]))
        rows["episode_offsets"].append(len(rows["time"]))
        rows["terminated"].append(bool(terminated))
        rows["truncated"].append(bool(truncated or not terminated))
    writer.append("observations/0", np.stack(frames))
    return {name: np.array(values) for name, values in rows.items()}


def _describe_labels(env: RenderedFrames, arrays: dict[str, np.ndarray]) -> tuple[Label, ...]:
    """Name the columns of `arrays["labels"]`, and wrap in place those known to be angles."""
    columns, offsets = arrays["labels"].T, arrays["episode_offsets"]
    kind = type(env.unwrapped)
    if kind.__module__.startswith("gymnasium.") and kind.__name__ in STATE_NAMES:
        names = STATE_NAMES[kind.__name__]
        angles = np.isin(names, ANGLES)
        columns[angles] = wrap(columns[angles], 2 * np.pi)
        return tuple(Label(name=n, period=2 * np.pi if n in ANGLES else None) for n in names)
    spans = spans_of(np.diff(offsets))
    given = list(_named_parts(env)) or [f"state{index}" for index in range(len(columns))]
    return tuple(
        Label(name=name, period=detect_period(column, spans))
        for name, column in zip(given, columns, strict=True)
    )
