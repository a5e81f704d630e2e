"""Record a policy on the pendulum."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from pendulum_env.policies import POLICIES, BuiltInPolicy, settings_of
from pendulum_env.settings import ENV_ID, EPISODE_STEPS, Settings, whole_number
from pendulum_env.storage import DatasetWriter, Episode, replacing

_Act = Callable[[Any, dict[str, Any]], Any]


def generate(
    path: str | os.PathLike[str],
    *,
    policy: str = "mix",
    steps: int = 20_000,
    seed: int = 0,
    env_args: Mapping[str, Any] | None = None,
) -> Path:
    """Record `steps` steps of the policy `pid`, `random` or `mix` to `path`, and return it."""
    if policy not in POLICIES:
        raise ValueError(f"Unknown policy {policy!r}; expected one of {', '.join(POLICIES)}.")
    arguments = dict(env_args or {})
    limit = whole_number("max_episode_steps", arguments.pop("max_episode_steps", EPISODE_STEPS), 1)
    settings = Settings.from_arguments(arguments)
    with closing(gym.make(ENV_ID, max_episode_steps=limit, **asdict(settings))) as env:
        return record(env, POLICIES[policy](), path, steps=steps, seed=seed)


def record(
    env: gym.Env[Any, Any] | VectorEnv[Any, Any, Any],
    policy: Any,
    path: str | os.PathLike[str],
    *,
    steps: int = 20_000,
    seed: int = 0,
) -> Path:
    """Record exactly `steps` steps of `policy` on a single or vector env, and return the path.

    `policy` is a built-in one, a function from observation to action, or an object with
    Stable-Baselines3's `predict`. On a vector env it gets and returns batches. `seed` seeds the
    env, its action space and a built-in policy. Episodes still running at the end are stored as
    truncated. An earlier recording at `path` is replaced once the new one is complete, and any
    other file is refused.
    """
    steps, seed = whole_number("steps", steps, 1), whole_number("seed", seed, 0)
    path = Path(path).expanduser()
    settings = settings_of(env)
    stream, dtype = _describe_observations(env, settings)
    act, policy_name = _adapt(policy, env, seed)
    if isinstance(env, VectorEnv):
        mode = env.metadata["autoreset_mode"]
        if mode != AutoresetMode.NEXT_STEP:
            raise ValueError(f"env has {mode}; expected Gymnasium's default, NEXT_STEP.")
    env_args = asdict(settings) | _time_limit(env)

    with replacing(path) as file, ExitStack() as stack:
        writer = DatasetWriter(file, stream, dtype, settings.dt)
        episodes = [
            stack.enter_context(closing(Episode(writer.row_type, path.parent)))
            for _ in range(env.num_envs if isinstance(env, VectorEnv) else 1)
        ]
        _run(env, act, writer, episodes, steps, seed)
        writer.finish({"env_id": ENV_ID, "env_args": env_args, "policy": policy_name, "seed": seed})
    return path


def _run(
    env: Any, act: _Act, writer: DatasetWriter, episodes: list[Episode], steps: int, seed: int
) -> None:
    """Step `env` and write each episode as it ends. `episodes` has one for each sub-env."""
    vector = isinstance(env, VectorEnv)

    def each(value: Any) -> Any:
        return value if vector else [value]

    def rows(observation: Any, info: dict[str, Any]) -> list[tuple[Any, Any]]:
        # The copy guards against a policy or an env that changes the array in place.
        labels = zip(each(info["theta"]), each(info["theta_dot"]), strict=True)
        return list(zip(each(np.array(observation)), labels, strict=True))

    space = env.action_space
    space.seed(seed)
    observation, info = env.reset(seed=seed)
    before = rows(observation, info)
    restarting = [False] * len(episodes)
    while steps:
        action = _checked_action(act(observation, info), space)
        observation, *outcome, info = env.step(action)
        after = rows(observation, info)
        results = zip(episodes, each(action), *map(each, outcome), strict=True)
        for index, (episode, applied, reward, terminated, truncated) in enumerate(results):
            if restarting[index]:  # this step was a reset, and would join two episodes
                restarting[index] = False
            elif steps:
                steps -= 1
                episode.add(*before[index], applied, reward)
                if terminated or truncated:
                    episode.add(*after[index])
                    writer.write(episode, terminated=terminated, truncated=truncated)
                    restarting[index] = True
            else:
                after[index] = before[index]  # past the budget, so the step is left out
        if not vector and restarting[0] and steps:
            observation, info = env.reset()
            after, restarting = rows(observation, info), [False]
        before = after

    for episode, last in zip(episodes, before, strict=True):
        if episode.rows:
            episode.add(*last)
            writer.write(episode, terminated=False, truncated=True)


def _adapt(policy: Any, env: Any, seed: int) -> tuple[_Act, str]:
    """Return the policy as a function of observation and info, and its name."""
    if isinstance(policy, type):
        raise TypeError(f"policy is a class; expected an instance, such as {policy.__name__}().")
    if isinstance(policy, BuiltInPolicy):
        policy.reset(env, seed)
        return policy, policy.name
    name = getattr(policy, "__name__", type(policy).__name__)
    if hasattr(policy, "predict"):
        return lambda observation, _: policy.predict(observation)[0], name
    if callable(policy):
        return lambda observation, _: policy(observation), name
    raise TypeError(
        f"policy is {policy!r}; expected a function from observation to action, an object with "
        "a predict method, or a built-in policy such as PIDPolicy()."
    )


def _checked_action(action: Any, space: gym.spaces.Box) -> np.ndarray:
    """Return the action clipped and rounded as it is stored, so that replay is exact."""
    values = np.asarray(action, np.float32)
    if values.size != space.low.size or not np.isfinite(values).all():
        raise ValueError(
            f"The policy returned {action!r}; expected finite numbers of shape {space.shape}."
        )
    return np.minimum(np.maximum(values.reshape(space.shape), space.low), space.high)


def _describe_observations(env: Any, settings: Settings) -> tuple[dict[str, Any], Any]:
    """Return the description of the observation stream, and the dtype to store it in."""
    prefix = "single_" if isinstance(env, VectorEnv) else ""
    space, actions = (getattr(env, f"{prefix}{kind}_space") for kind in ("observation", "action"))
    if not isinstance(actions, gym.spaces.Box) or actions.shape != (1,):
        raise ValueError(f"env's action space is {actions}; expected a Box of shape (1,).")
    if isinstance(space, gym.spaces.Box):
        stream = {"name": "observation", "shape": list(space.shape)}
        if len(space.shape) == 1:
            own = settings.obs_type == "state" and space.shape == (3,)
            columns = {"columns": ["cos_theta", "sin_theta", "theta_dot"]} if own else {}
            return stream | {"kind": "vector"} | columns, np.float32
        if len(space.shape) in (2, 3) and space.dtype == np.uint8:
            return stream | {"kind": "image"}, np.uint8
        if len(space.shape) in (2, 3) and space.low.min() >= 0 and space.high.max() <= 1:
            return stream | {"kind": "image"}, np.float32
    raise ValueError(
        f"env's observation space is {space}; expected a vector, or an image (H, W) or (H, W, C) "
        "of uint8 or of floats from 0 to 1. Record without the wrapper that changes it."
    )


def _time_limit(env: Any) -> dict[str, int]:
    """Return the `gym.make` argument that gives episodes of this env's length."""
    base = env.unwrapped
    spec = base.call("spec")[0] if hasattr(base, "call") else env.spec
    limit = getattr(base, "max_episode_steps", spec and spec.max_episode_steps)
    return {"max_episode_steps": limit or -1}  # -1 is Gymnasium's "no limit"
