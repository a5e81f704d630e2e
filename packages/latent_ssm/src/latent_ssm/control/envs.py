"""Gymnasium environments: a real one seen through the model, and the model as one."""

import re
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from latent_ssm.control.constraints import Limits
from latent_ssm.control.history import History
from latent_ssm.data.description import Stream
from latent_ssm.data.films import to_rgb
from latent_ssm.data.recording import RenderedFrames, step_seconds
from latent_ssm.errors import ControlError
from latent_ssm.estimation.readings import count, on_cpu, one_action
from latent_ssm.model import arguments
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.arguments import Values

Env = gym.Env[Any, Any]

ACTUATOR_ARGUMENT = re.compile("torque|force|thrust|power|gear|action")
FAR_OUTSIDE = 3  # times the data's range: there the model's forecasts mean nothing


def _fits(stream: Stream, space: gym.Space[Any] | None) -> bool:
    shapes = {stream.shape}
    if stream.kind == "image" and stream.channels == 1:
        shapes |= {stream.shape[:2], (*stream.shape[:2], 1)}
    return isinstance(space, gym.spaces.Box) and space.shape in shapes


def as_recorded(env: Env, model: LatentSSM) -> Env:
    """`env`, checked against the model's data, and seen through its renderer if that was."""
    description, name = model.description, env.spec.id if env.spec else str(env.unwrapped)
    first, source = description.streams[0], description.source
    rendered = source is not None and not description.named and first.source_shape is not None
    if rendered and not _fits(first, env.observation_space):
        env = RenderedFrames(env, max(first.shape[:2]), colour=first.channels == 3)
    space = env.observation_space
    spaces = space.spaces if isinstance(space, gym.spaces.Dict) else {first.name: space}
    if not all(_fits(stream, spaces.get(stream.name)) for stream in description.streams):
        shapes = description.as_given({s.name: s.shape for s in description.streams})
        raise ControlError(
            f"{name} has the observation space {space}, but the model was trained on shape "
            f"{shapes}. Make the env as it was when the data was recorded."
        )
    actions, space = description.actions, env.action_space
    if not (
        isinstance(space, gym.spaces.Discrete) and space.n == actions.size
        if actions.discrete
        else isinstance(space, gym.spaces.Box) and space.low.size == actions.size
    ):
        raise ControlError(
            f"{name} has the action space {space}, but the model was trained with "
            f"{actions.size} {actions.kind} actions."
        )
    states_step = env.metadata.get("render_fps") or hasattr(env.unwrapped, "dt")
    if states_step and abs(step_seconds(env) / model.dt - 1) > 0.01:
        raise ControlError(
            f"{name} takes steps of {step_seconds(env):g} s, but the model's data has steps of "
            f"{model.dt:g} s. Give the env that step time."
        )
    _check_actuators(env, name, source.env_args if source else {})
    return env


def _check_actuators(env: Env, name: str, recorded: dict[str, Any]) -> None:
    """Spaces do not say how strong an action is, so compare the arguments that sound as if so."""
    for key in filter(ACTUATOR_ARGUMENT.search, recorded):
        found = getattr(env.unwrapped, key, env.spec.kwargs.get(key) if env.spec else None)
        if found is not None and not np.array_equal(found, recorded[key]):
            raise ControlError(
                f"{name} has {key}={found}, but the model's data had {key}={recorded[key]}, so an "
                "action would not do what the model learned. Keep the data's value. For a weaker "
                "actuator, narrow the action limits instead."
            )


def _state_space(model: LatentSSM) -> gym.spaces.Box:
    states = model.samples["states"].numpy()
    low, high = states.min(0), states.max(0)
    margin = FAR_OUTSIDE * (high - low) + 1e-3
    return gym.spaces.Box(low - margin, high + margin, dtype=np.float32)


class LatentStates(gym.Wrapper[np.ndarray, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Observations become the model's states [D], which hold the speeds that one frame lacks."""

    def __init__(self, env: Env, model: LatentSSM) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, model=model, _disable_deepcopy=True)
        self.model = on_cpu(model)
        gym.Wrapper.__init__(self, as_recorded(env, self.model))
        self.observation_space = _state_space(self.model)
        self._history = History(self.model)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._history.clear()
        return self._state(observation, self._history.rest), info

    def step(self, action: Values) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        space: Any = self.action_space
        if isinstance(space, gym.spaces.Discrete):
            applied = one_action(self.model, action - space.start)
        else:
            action = np.clip(action, space.low, space.high)
            applied = one_action(self.model, action.ravel())
        observation, reward, terminated, truncated, info = self.env.step(action)
        return (
            self._state(observation, torch.from_numpy(applied)),
            reward,
            terminated,
            truncated,
            info,
        )

    @torch.inference_mode()
    def _state(self, observation: Values, action: torch.Tensor) -> np.ndarray:
        streams = arguments.observation_tensors(self.model.description, observation, ())
        self._history.push([values[None] for values in streams], action, self.model.dt)
        space: Any = self.observation_space
        return self._history.state().numpy().clip(space.low, space.high)


class LearnedEnv(gym.Env[np.ndarray, Any]):
    """The model as a simulator. Observations are states, and episodes start at states of the data.

    `reward(state, action)` gets the state after each step. An episode is truncated after
    `max_episode_steps`, or when the state runs far outside the data.
    """

    observation_space: gym.spaces.Box
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(
        self,
        model: LatentSSM,
        reward: Callable[[np.ndarray, Values], float],
        *,
        action_low: Values = None,
        action_high: Values = None,
        max_episode_steps: int = 200,
        render_mode: str | None = None,
    ) -> None:
        self.model = model = on_cpu(model)
        limits = Limits(model, action_low, action_high)
        if not callable(reward):
            raise ControlError(f"reward is {reward!r}; expected a function of state and action.")
        cameras = [s.name for s in model.description.streams if s.kind == "image"]
        if render_mode and not (render_mode == "rgb_array" and cameras and model.can_decode):
            raise ControlError("Rendering needs render_mode='rgb_array', a camera and a decoder.")
        actions = model.description.actions
        self.action_space = (
            gym.spaces.Discrete(actions.size)
            if actions.discrete
            else gym.spaces.Box(
                *np.array([limits.low, limits.high], limits.dtype), dtype=limits.dtype
            )
        )
        self.observation_space = _state_space(model)
        self.dt, self.render_mode, self._cameras = model.dt, render_mode, cameras
        self.metadata = {**self.metadata, "render_fps": 1 / model.dt}
        self._reward = reward
        self._length = count("max_episode_steps", max_episode_steps)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Start from a state of the training data, or from `options["state"]`."""
        super().reset(seed=seed)
        states = self.model.samples["states"]
        start = (options or {}).get("state", states[self.np_random.integers(len(states))])
        self._state = arguments.as_tensor("state", start, states.shape[1:]).float().numpy().copy()
        self._steps = 0
        return self._state.copy(), {}

    def step(self, action: Values) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if isinstance(self.action_space, gym.spaces.Box):
            inside = one_action(self.model, action).astype(self.action_space.dtype)
            action = inside.clip(self.action_space.low, self.action_space.high)
        after = self.model.rollout(self._state[None], np.asarray(action)[None, None])[0, 0]
        escaped = after not in self.observation_space
        self._state = self._state if escaped else after
        self._steps += 1
        reward = float(self._reward(self._state.copy(), action))
        return self._state.copy(), reward, False, escaped or self._steps >= self._length, {}

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        frames = self.model.decode(self._state[None])
        return to_rgb(frames[self._cameras[0]] if self.model.description.named else frames)[0]
