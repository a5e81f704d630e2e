"""One pendulum as a Gymnasium environment."""

from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from pendulum_env.camera import Camera
from pendulum_env.rendering import Frames, draw
from pendulum_env.task import RENDER_MODES, PendulumTask, one_number

Array = NDArray[Any]


class PendulumEnv(PendulumTask, gym.Env[Array, Array]):
    """A pendulum driven by a torque at its pivot. Keyword arguments are those of `Settings`."""

    metadata = {"render_modes": list(RENDER_MODES), "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None, **arguments: Any) -> None:
        super().__init__(render_mode, arguments)
        self.observation_space, self.action_space = self._spaces()
        self._theta = self._theta_dot = 0.0
        self._step = 0
        self._camera: Camera | None = None
        self._stack: Frames = np.zeros(0, np.uint8)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        """Start at rest within 2.5 rad of hanging, or at `options`' theta and theta_dot."""
        super().reset(seed=seed)
        self._theta, self._theta_dot, self._camera = self._start(self.np_random, options)
        self._step = 0
        return self._observe(), self._info()

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        """Hold `action` (clipped to [-1, 1]) times `max_torque` for one step."""
        effort = one_number("The action", action)
        if abs(effort) > 1.0:
            effort /= abs(effort)
        self._theta, self._theta_dot, reward = self._advance(self._theta, self._theta_dot, effort)
        self._step += 1
        return self._observe(), reward, False, False, self._info()

    def render(self) -> Any:
        """Return a large, flawless RGB picture in `rgb_array` mode."""
        if self.render_mode == "human":
            self._show(self._theta)
        return self._picture(self._theta) if self.render_mode == "rgb_array" else None

    def _info(self) -> dict[str, Any]:
        return {"theta": self._theta, "theta_dot": self._theta_dot, "step": self._step}

    def _observe(self) -> Array:
        settings = self.settings
        if self.render_mode == "human":
            self.render()
        if settings.obs_type == "state":
            return self._state_observation(self._theta, self._theta_dot)
        frame = draw(self._theta, settings.image_size)
        if self._camera is not None:
            frame = self._camera.capture(frame, self._step)
        if settings.frame_stack == 1:
            return frame
        if self._step == 0:
            self._stack = frame.repeat(settings.frame_stack, axis=-1)
        return push_frame(self._stack, frame)


def push_frame(stack: Frames, frame: Frames) -> Frames:
    """Make `frame` the last channel of `stack`, dropping the first, and return a copy."""
    flat = stack.reshape(-1)
    flat[:-1] = flat[1:]  # one contiguous move shifts every pixel's channels
    stack[..., -1:] = frame
    return stack.copy()
