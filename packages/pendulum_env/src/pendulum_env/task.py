"""What the single and the vector env share: spaces, starting states, reward and pictures."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box
from numpy.typing import ArrayLike, NDArray

from pendulum_env.camera import Camera
from pendulum_env.dynamics import Physics, Values, wrap
from pendulum_env.rendering import Frames, draw
from pendulum_env.settings import ENV_ID, Settings

if TYPE_CHECKING:
    from pendulum_env.window import Window

RENDER_MODES = ("human", "rgb_array")
START_ANGLE = 2.5
_PICTURE_SIZE = 384


class Start(NamedTuple):
    """How one episode begins."""

    theta: float
    theta_dot: float
    camera: Camera | None


class PendulumTask:
    """The base of both envs."""

    metadata: dict[str, Any]
    render_mode: str | None

    def __init__(self, render_mode: str | None, arguments: dict[str, Any]) -> None:
        if render_mode is not None and render_mode not in RENDER_MODES:
            raise ValueError(f"render_mode is {render_mode!r}; expected 'human' or 'rgb_array'.")
        self.settings = Settings.from_arguments(arguments)
        self.render_mode = render_mode
        self.metadata = {**self.metadata, "render_fps": 1 / self.dt}
        self._window: Window | None = None

    @property
    def physics(self) -> Physics:
        """The equations that the env follows now."""
        return self.settings

    @property
    def dt(self) -> float:
        """Seconds a step."""
        return self.settings.dt

    @property
    def max_torque(self) -> float:
        """The torque of an action of 1, in N m."""
        return self.settings.max_torque

    @property
    def mass(self) -> float:
        """The bob's mass in kg. Set it at any time; it holds from the next step, across resets."""
        return self.settings.mass

    @mass.setter
    def mass(self, value: float) -> None:
        self.settings = replace(self.settings, mass=value)

    def close(self, **_: Any) -> None:
        """Close this env's window, if it has one."""
        if self._window is not None:
            self._window.close()
            self._window = None

    def _spaces(self) -> tuple[Box, Box]:
        """Return the observation space and the action space of one pendulum."""
        settings = self.settings
        actions = Box(-1.0, 1.0, (1,), np.float32)
        if settings.obs_type == "state":
            high = np.array([1, 1, settings.max_speed], np.float32)
            return Box(-high, high), actions
        shape = (settings.image_size, settings.image_size, settings.frame_stack)
        return Box(0, 255, shape, np.uint8), actions

    def _start(self, rng: np.random.Generator, options: dict[str, Any] | None) -> Start:
        # Both numbers are always drawn, so that no option changes the episodes that follow.
        state = {"theta": rng.uniform(-START_ANGLE, START_ANGLE), "theta_dot": 0.0}
        camera_seed = int(rng.integers(2**63))
        for name, value in (options or {}).items():
            if name not in state:
                raise ValueError(f"Unknown reset option {name!r}; expected theta or theta_dot.")
            state[name] = one_number(f"Reset option {name}", value)
        if abs(state["theta_dot"]) > self.settings.max_speed:
            raise ValueError(
                f"Reset option theta_dot is {state['theta_dot']}; expected at most "
                f"{self.settings.max_speed} rad/s either way. Raise max_speed to go faster."
            )
        camera = Camera(self.settings, camera_seed) if self.settings.imperfect_camera else None
        theta = state["theta"]
        return Start(theta if abs(theta) <= math.pi else wrap(theta), state["theta_dot"], camera)

    def _advance(
        self, theta: Values, theta_dot: Values, action: Values
    ) -> tuple[Values, Values, Values]:
        """Return the next angle and speed, and the reward, for an action within [-1, 1]."""
        settings = self.settings
        theta, theta_dot = settings.step(theta, theta_dot, action * settings.max_torque)
        error = wrap(theta - settings.goal_angle)
        cost = error * error + 0.1 * theta_dot * theta_dot + 0.01 * action * action
        return wrap(theta), theta_dot, -cost

    @staticmethod
    def _state_observation(theta: Values, theta_dot: Values) -> NDArray[np.float32]:
        return np.array([np.cos(theta), np.sin(theta), theta_dot], np.float32).T.copy()

    @staticmethod
    def _picture(theta: ArrayLike) -> Frames:
        return draw(theta, _PICTURE_SIZE).repeat(3, axis=-1)

    def _show(self, theta: float) -> None:
        if self._window is None:
            from pendulum_env.window import Window  # headless use never loads pygame

            self._window = Window(ENV_ID, _PICTURE_SIZE, _PICTURE_SIZE)
        self._window.show(self._picture(theta), self.metadata["render_fps"])


def one_number(name: str, value: Any) -> float:
    """Return the one finite number that `value` holds, or raise a ValueError that names it."""
    try:
        number = float(np.asarray(value).item())
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{name} is {value!r}; expected one finite number.")
    return number
