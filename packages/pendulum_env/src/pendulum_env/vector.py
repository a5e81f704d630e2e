"""Many pendulums stepped and drawn as arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from pendulum_env.camera import Camera
from pendulum_env.env import Array, push_frame
from pendulum_env.rendering import Frames, draw
from pendulum_env.settings import EPISODE_STEPS, whole_number
from pendulum_env.task import RENDER_MODES, PendulumTask


class PendulumVectorEnv(PendulumTask, VectorEnv[Array, Array, Array]):
    """`num_envs` pendulums. Under seed s, pendulum i repeats the single env of seed s + i."""

    metadata = {  # noqa: RUF012
        "render_modes": list(RENDER_MODES),
        "render_fps": 10,
        "autoreset_mode": AutoresetMode.NEXT_STEP,
    }

    def __init__(
        self,
        num_envs: int = 1,
        max_episode_steps: int = EPISODE_STEPS,
        render_mode: str | None = None,
        **arguments: Any,
    ) -> None:
        self._window = None  # Gymnasium closes even an env whose arguments were refused
        super().__init__(render_mode, arguments)
        self.num_envs = whole_number("num_envs", num_envs, 1)
        self.max_episode_steps = whole_number("max_episode_steps", max_episode_steps, 1)
        self.single_observation_space, self.single_action_space = self._spaces()
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._rngs: dict[int, np.random.Generator] = {}
        self._theta, self._theta_dot = np.zeros((2, num_envs))
        self._step = np.zeros(num_envs, np.int64)
        self._cameras: dict[int, Camera] = {}
        self._stack: Frames = np.zeros(0, np.uint8)

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Array, dict[str, Any]]:
        """Restart every pendulum. Each option is one number, or one for each pendulum."""
        if isinstance(seed, int):
            super().reset(seed=seed)
            seed = range(seed, seed + self.num_envs)
        seeds = self._one_each("seed", seed)
        starts = {name: self._one_each(name, value) for name, value in (options or {}).items()}
        for index, own_seed in enumerate(seeds):
            if own_seed is not None or index not in self._rngs:
                self._rngs[index], _ = seeding.np_random(own_seed)
            self._restart(index, {name: values[index] for name, values in starts.items()})
        return self._observe(), self._info()

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        """Step every pendulum. One whose episode has ended restarts, and ignores its action."""
        if not self._rngs:
            raise ResetNeeded("Call reset() before step().")
        efforts = np.asarray(actions, np.float64).ravel()
        if len(efforts) != self.num_envs or not np.isfinite(efforts).all():
            raise ValueError(
                f"The actions have shape {np.shape(actions)}, with {(~np.isfinite(efforts)).sum()} "
                f"not finite; expected finite numbers of shape ({self.num_envs}, 1)."
            )
        self._theta, self._theta_dot, rewards = self._advance(
            self._theta, self._theta_dot, efforts.clip(-1, 1)
        )
        self._step += 1
        for index in np.flatnonzero(self._step > self.max_episode_steps).tolist():
            self._restart(index, None)
            rewards[index] = 0
        truncated = self._step == self.max_episode_steps
        return self._observe(), rewards, np.zeros_like(truncated), truncated, self._info()

    def render(self) -> Any:
        """Return an RGB picture of each pendulum in `rgb_array` mode. A window shows the first."""
        if self.render_mode == "human":
            self._show(float(self._theta[0]))
        return tuple(self._picture(self._theta)) if self.render_mode == "rgb_array" else None

    def _one_each(self, name: str, value: Any) -> list[Any]:
        if np.shape(value) not in ((), (self.num_envs,)):
            raise ValueError(
                f"{name} has shape {np.shape(value)}; expected one value, or {self.num_envs}."
            )
        return list(np.broadcast_to(value, self.num_envs).tolist())

    def _restart(self, index: int, options: dict[str, Any] | None) -> None:
        self._theta[index], self._theta_dot[index], camera = self._start(self._rngs[index], options)
        self._step[index] = 0
        if camera is not None:
            self._cameras[index] = camera

    def _info(self) -> dict[str, Any]:
        values = {"theta": self._theta, "theta_dot": self._theta_dot, "step": self._step}
        masks = {f"_{name}": np.ones(self.num_envs, bool) for name in values}
        return {name: value.copy() for name, value in values.items()} | masks

    def _observe(self) -> Array:
        settings = self.settings
        if self.render_mode == "human":
            self.render()
        if settings.obs_type == "state":
            return self._state_observation(self._theta, self._theta_dot)
        frames = draw(self._theta, settings.image_size)  # [num_envs, H, W, 1]
        for index, camera in self._cameras.items():
            frames[index] = camera.capture(frames[index], int(self._step[index]))
        if settings.frame_stack == 1:
            return frames
        if not self._step.any():  # episodes all have one length, so they start together
            self._stack = frames.repeat(settings.frame_stack, axis=-1)
        return push_frame(self._stack, frames)
