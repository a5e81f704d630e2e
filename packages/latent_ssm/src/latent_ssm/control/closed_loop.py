"""Run a controller on a Gymnasium environment, as `latent-ssm control` does."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from latent_ssm.control import checks
from latent_ssm.control.analysis import analyse
from latent_ssm.control.controller import Controller, Status
from latent_ssm.control.envs import Env, as_recorded
from latent_ssm.control.history import History
from latent_ssm.control.linear import LinearModel
from latent_ssm.control.plant import ModelPlant
from latent_ssm.data.recording import make_env
from latent_ssm.errors import ControlError
from latent_ssm.estimation.outputs import Outputs
from latent_ssm.estimation.readings import Embedder, count, one_action, one_observation
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.arguments import Values

AT_GOAL = 0.05  # of the spread of the data
MOST_FRAMES = 600  # a longer episode is filmed at a lower rate
MOST_STEPS = 1_000_000


@dataclass(frozen=True)
class Outcome:
    distances: np.ndarray  # [T + 1], to the goal, as shares of the spread of the data
    outputs: dict[str, np.ndarray]  # [T + 1] for each sensor as read, and each label as estimated
    targets: dict[str, np.ndarray]  # [T + 1], for those that the goal names
    actions: np.ndarray  # [T, m], or [T] choices
    statuses: list[Status]  # [T]
    reward: float
    terminated: bool
    milliseconds: np.ndarray  # [T], from an observation to its action
    info: dict[str, Any]  # the env's last, which the controller never sees
    frames: np.ndarray | None  # uint8 [F, H, W, 3], if the env renders
    fps: float

    def summary(self, controller: Controller) -> list[tuple[str, str]]:
        """Headings and their lines."""
        first, last = self.distances[[0, -1]]
        numbers = {k: v for k, v in self.info.items() if isinstance(v, int | float | np.number)}
        columns = self.actions.reshape(len(self.actions), -1).T
        inputs = zip(controller.model.description.actions.column_names, columns, strict=True)
        limited = [(name, self.outputs[name]) for name in controller.output_limits.names]
        troubles = {
            "no plan was found": sum(bool(s.failure) for s in self.statuses),
            "output limits could not be met": sum(bool(s.exceeded) for s in self.statuses),
            "the plan went beyond the data": sum(bool(s.beyond_data) for s in self.statuses),
            "a wild reading was left out": sum(s.ignored for s in self.statuses),
        }
        lines = {
            "Result": "at the goal" if last < AT_GOAL else "NOT at the goal",
            "Steps": f"{len(self.actions)}{', ended by the env' if self.terminated else ''}",
            "Distance": f"{first:.2%} of the data's spread at the start, {last:.2%} at the end",
            "Ends at": ", ".join(f"{name} {self.outputs[name][-1]:.6g}" for name in self.targets),
            "Actions": _ranges(inputs),
            "Limited": _ranges(limited),
            "Trouble": "; ".join(
                f"{what} at {n} of the steps" for what, n in troubles.items() if n
            ),
            "Reward": f"{self.reward:.4g}" if self.reward else "",
            "Time": f"{np.median(self.milliseconds):.1f} ms a step, "
            f"{self.milliseconds.max():.1f} at most",
            "Env info": ", ".join(f"{name} {value:.4g}" for name, value in numbers.items()),
        }
        return [(heading, text) for heading, text in lines.items() if text]


def _ranges(series: Iterable[tuple[str, np.ndarray]]) -> str:
    """With more digits where a value is far from zero."""
    parts = ((name, x, 12 if 0 < np.ptp(x) < 1e-3 * np.abs(x).max() else 4) for name, x in series)
    return ", ".join(f"{name} {x.min():.{n}g} to {x.max():.{n}g}" for name, x, n in parts)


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


def least_stable_rest(model: LatentSSM) -> LinearModel:
    if not (equilibria := analyse(model).equilibria):
        raise ControlError("The model has no equilibrium to steer to. Give --goal.")
    return equilibria[-1]


def limits_within(env: Env, model: LatentSSM, low: Values, high: Values) -> list[Values]:
    """The action limits, or those of the data, narrowed to the env's own."""
    space = as_recorded(env, model).action_space
    if not isinstance(space, gym.spaces.Box):
        return [low, high]
    ends = ("action_low", low, model.action_low), ("action_high", high, model.action_high)
    limits = (checks.per_input(model, name, given, seen.numpy()) for name, given, seen in ends)
    return [limit.clip(space.low.ravel(), space.high.ravel()) for limit in limits]


def run_control(
    controller: Controller,
    env: Env,
    *,
    steps: int = 200,
    seed: int = 0,
    reset_options: Mapping[str, Any] | None = None,
    disturbances: Mapping[str, Values] | None = None,
    load: Mapping[str, float] | None = None,
) -> Outcome:
    """One episode of a controller that has a goal or a reference.

    Each of `disturbances` is a value, one for each step, or None for its mean. From halfway on,
    `load` is added to the inputs that it names, unknown to the controller.
    """
    model, steps = controller.model, count("steps", steps, MOST_STEPS)
    env, measured = as_recorded(env, model), ~controller.limits.commanded
    goal, usual = controller.aim, model.actions.mean.numpy()[None, measured]
    assert goal is not None
    series = checks.disturbance_forecast(model, measured, disturbances or {}, usual)
    extra = checks.per_input(model, "load", load or None, np.zeros(len(measured)))
    films = env.render_mode == "rgb_array" and "rgb_array" in env.metadata.get("render_modes", ())
    space: Any = env.action_space
    stride, history, embed = -(-steps // MOST_FRAMES), History(model), Embedder(model, True)
    try:
        observation, info = env.reset(seed=seed, options=dict(reset_options or {}) or None)
    except ValueError as error:
        raise ControlError(f"The env refused to reset: {error}") from error
    states, codes, actions, statuses, milliseconds = [], [], [], [], []
    frames: list[Any] = []
    total, terminated, truncated = 0.0, False, False
    # A model that stands in for the machine says which input holds it at the start.
    held = (
        info.get("action")
        if isinstance(env, ModelPlant) and not controller.limits.discrete
        else None
    )
    applied = history.rest
    for step in range(steps + 1):
        streams = one_observation(model, observation)
        with torch.no_grad():
            history.push(streams, applied, model.dt)
            states.append(history.state())
        codes.append(embed(streams))
        if films and step % stride == 0:
            frames.append(env.render())
        if terminated or truncated or step == steps:
            break
        ahead = series[min(step, len(series) - 1) :].T
        forecast = dict(zip(controller.disturbances, ahead, strict=True))
        began = time.perf_counter()
        action = controller.act(observation, None, None if step else held, forecast)
        milliseconds.append(1000 * (time.perf_counter() - began))
        actions.append(action)
        statuses.append(controller.status)
        applied = torch.from_numpy(one_action(model, action))
        if isinstance(space, gym.spaces.Box):
            action = (action + extra * (2 * step >= steps)).reshape(space.shape).astype(space.dtype)
        else:
            action += int(space.start)
        observation, reward, terminated, truncated, info = env.step(action)
        total += float(reward)
    with torch.no_grad():
        seen, outputs = (torch.stack(states), torch.tensor(np.array(codes)).float()), Outputs(model)
        rows = np.arange(len(states)).clip(max=len(goal.targets) - 1)
        errors = goal.features(*seen).numpy() - goal.targets[rows]
        values = outputs(*seen).numpy()
    return Outcome(
        distances=np.linalg.norm(errors, axis=1),
        outputs=dict(zip(outputs.names, values.T, strict=True)),
        targets={name: values[rows] for name, values in goal.by_name().items()},
        actions=np.array(actions),
        statuses=statuses,
        reward=total,
        terminated=bool(terminated),
        milliseconds=np.array(milliseconds),
        info=info,
        frames=np.stack(frames) if frames else None,
        fps=1 / (stride * model.dt),
    )
