"""Run a controller on a Gymnasium environment, as `latent-ssm control` does."""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from latent_ssm.control import checks
from latent_ssm.control.analysis import analyse
from latent_ssm.control.envs import Env, as_recorded
from latent_ssm.control.history import Controller
from latent_ssm.control.lqr import LQR
from latent_ssm.control.planner import Planner
from latent_ssm.data.readers.frames import fit_frame
from latent_ssm.data.readers.video import open_image
from latent_ssm.data.recording import make_env
from latent_ssm.errors import ControlError
from latent_ssm.files import StrPath
from latent_ssm.model.api import LatentSSM

AT_GOAL = 0.05  # of the spread of the data
MOST_FRAMES = 600  # a longer episode is filmed at a lower rate


@dataclass(frozen=True)
class Outcome:
    distances: np.ndarray  # [T + 1], to the goal, as shares of the spread of the data's coordinates
    actions: np.ndarray  # [T, ...]
    reward: float
    terminated: bool
    milliseconds: np.ndarray  # [T], from an observation to its action
    info: dict[str, Any]  # the env's last, which the controller never sees
    frames: np.ndarray | None  # uint8 [F, H, W, 3], if the env renders
    fps: float

    def summary(self) -> list[tuple[str, str]]:
        """Headings and their lines."""
        first, last = self.distances[[0, -1]]
        numbers = {k: v for k, v in self.info.items() if isinstance(v, int | float | np.number)}
        lines = {
            "Result": "at the goal" if last < AT_GOAL else "NOT at the goal",
            "Steps": f"{len(self.actions)}{', ended by the env' if self.terminated else ''}",
            "Distance": f"{first:.2%} of the data's spread at the start, {last:.2%} at the end",
            "Actions": f"{self.actions.min():.4g} to {self.actions.max():.4g}",
            "Reward": f"{self.reward:.4g}",
            "Time": f"{np.median(self.milliseconds):.1f} ms a step, "
            f"{self.milliseconds.max():.1f} at most",
            "Env info": ", ".join(f"{name} {value:.4g}" for name, value in numbers.items()),
        }
        return [(heading, text) for heading, text in lines.items() if text]


def read_goal(path: StrPath, model: LatentSSM) -> Any:
    """An observation from a picture, a .npy or .json file, or a .npz of named streams.

    A picture of the camera's own size is cropped and resized as the training frames were.
    """
    suffix, stream = Path(path).suffix.lower(), model.description.streams[0]
    try:
        if suffix == ".json":
            return json.loads(Path(path).read_bytes())
        if suffix in (".npy", ".npz"):
            with Path(path).open("rb") as file:
                loaded = np.load(file)
                return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
        picture = open_image(Path(path))
    except (OSError, ValueError, EOFError) as error:
        raise ControlError(
            f"Cannot read the goal {path}: {error}. Expected a picture, or a .npy, .npz or .json "
            "file that holds one observation."
        ) from None
    if stream.kind != "image" or len(model.description.streams) > 1:
        raise ControlError(
            f"{path} is a picture, but this model observes more than a camera. Give one "
            "observation as a .json, .npy or .npz file."
        )
    if picture.shape[:2] == stream.shape[:2]:
        stream = stream.model_copy(update={"crop": None})
    elif picture.shape[:2] != (stream.source_shape or ())[:2]:
        sizes = {shape[:2] for shape in (stream.shape, stream.source_shape or stream.shape)}
        raise ControlError(
            f"The goal {path} has height and width {picture.shape[:2]}; expected "
            f"{' or '.join(map(str, sorted(sizes)))}, as the machine's own frames have."
        )
    if picture.shape[2] < stream.channels:
        picture = picture.repeat(stream.channels, 2)
    if (picture.dtype == np.uint8) != (stream.dtype == "uint8"):
        picture = picture / 255 if picture.dtype == np.uint8 else (picture * 255).round()
    return fit_frame(picture, stream)


def source_env(
    model: LatentSSM, env_id: str | None = None, env_args: Mapping[str, Any] | None = None
) -> Env:
    """By default the env that made the model's data, with `env_args` over its arguments."""
    source, arguments = model.description.source, dict(env_args or {})
    if source and (env_id is None or env_id.split(":")[-1] == source.env_id.split(":")[-1]):
        env_id, arguments = env_id or source.env_id, source.env_args | arguments
    if env_id is None:
        raise ControlError("This run's data came from no Gymnasium environment. Give --env.")
    return make_env(env_id, arguments)


def run_control(
    model: LatentSSM,
    env: Env,
    goal: Any = None,
    *,
    lqr: bool = False,
    action_low: Any = None,
    action_high: Any = None,
    horizon: int | None = None,
    steps: int = 200,
    seed: int = 0,
    reset_options: Mapping[str, Any] | None = None,
) -> Outcome:
    """One episode towards `goal`, by default the model's least stable equilibrium."""
    model = checks.on_cpu(model)
    checks.require_learned_inputs(model)
    checks.positive("steps", steps, whole=True)
    env = as_recorded(env, model)
    if goal is None:
        if not (equilibria := analyse(model).equilibria):
            raise ControlError("The model has no equilibrium to steer to. Give --goal.")
        goal = equilibria[-1]
    if lqr and horizon is not None:
        raise ControlError("A horizon is for the planner. Leave it out with LQR.")
    space: Any = env.action_space
    if isinstance(space, gym.spaces.Box):
        limits = checks.action_limits(model, action_low, action_high)
        action_low, action_high = (
            limit.numpy().clip(space.low.ravel(), space.high.ravel()) for limit in limits
        )
    controller: Controller = (
        LQR(model, goal, action_low, action_high)
        if lqr
        else Planner(model, goal, action_low, action_high, horizon=horizon, seed=seed)
    )
    target, spread = checks.goal_coordinates(model, goal), checks.coordinate_spread(model)
    films = env.render_mode == "rgb_array" and "rgb_array" in env.metadata.get("render_modes", ())
    stride = -(-steps // MOST_FRAMES)
    distances, actions, milliseconds = [], [], []
    frames: list[Any] = []
    try:
        observation, info = env.reset(seed=seed, options=dict(reset_options or {}) or None)
    except ValueError as error:
        raise ControlError(f"The env refused to reset: {error}") from error
    total, terminated, truncated = 0.0, False, False
    for step in range(steps + 1):
        distances.append(torch.dist(checks.goal_coordinates(model, observation), target) / spread)
        if films and step % stride == 0:
            frames.append(env.render())
        if terminated or truncated or step == steps:
            break
        began = time.perf_counter()
        action = controller.act(observation)
        milliseconds.append(1000 * (time.perf_counter() - began))
        if isinstance(space, gym.spaces.Box):
            actions.append(action.reshape(space.shape).astype(space.dtype))
        else:
            actions.append(action + int(space.start))
        observation, reward, terminated, truncated, info = env.step(actions[-1])
        total += float(reward)
    return Outcome(
        distances=np.array(distances),
        actions=np.array(actions),
        reward=total,
        terminated=bool(terminated),
        milliseconds=np.array(milliseconds),
        info=info,
        frames=np.stack(frames) if frames else None,
        fps=1 / (stride * model.dt),
    )
