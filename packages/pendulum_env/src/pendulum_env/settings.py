"""The environment's keyword arguments, checked once for the single and the vector env."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, Self

from pendulum_env.dynamics import Physics

ENV_ID = "ActuatedPendulum-v0"
EPISODE_STEPS = 200

_Rule = tuple[str, Callable[[Any], bool]]
_POSITIVE: _Rule = ("a number above 0", lambda value: value > 0)
_NOT_NEGATIVE: _Rule = ("a number of at least 0", lambda value: value >= 0)


def _between(low: float, high: float, kind: str = "a number") -> _Rule:
    return f"{kind} from {low:g} to {high:g}", lambda value: low <= value <= high


# The limits on the physics bound the number of substeps that one step can need.
_RULES: dict[str, _Rule] = {
    "gravity": _between(0, 1000),
    "length": _between(0.001, 1000),
    "mass": _POSITIVE,
    "damping": _between(0, 1000),
    "max_speed": _between(0.001, 1000),
    "dt": _between(1e-6, 10),
    "max_torque": _POSITIVE,
    "goal_angle": ("a finite angle in radians", lambda _: True),
    "obs_type": ("'pixels' or 'state'", lambda value: value in ("pixels", "state")),
    "image_size": _between(16, 1024, "a whole number"),
    "frame_stack": _between(1, 64, "a whole number"),
    "pixel_noise": _NOT_NEGATIVE,
    "brightness_drift": _between(0, 1),
    "random_background": ("True or False", lambda _: True),
    "wall": ("True or False", lambda _: True),
    "passer_by": _between(0, 1, "a share of the frame's side"),
    "wobble": _between(0, 1024, "a number of pixels"),
}
_FLAWS = ("pixel_noise", "brightness_drift", "random_background", "wall", "passer_by", "wobble")


def _is_a(kind: Any, value: Any) -> bool:
    if kind in (bool, str):
        return isinstance(value, kind)
    number: Any = Integral if kind is int else Real
    return isinstance(value, number) and not isinstance(value, bool) and math.isfinite(value)


def whole_number(name: str, value: Any, least: int) -> int:
    """Return `value` as an int, or raise a ValueError that names it."""
    if not _is_a(int, value) or value < least:
        raise ValueError(f"{name} is {value!r}; expected a whole number of at least {least}.")
    return int(value)


@dataclass(frozen=True, kw_only=True)
class Settings(Physics):
    """Everything that defines a pendulum env: its physics, its task and its camera."""

    max_torque: float = 400.0
    goal_angle: float = math.pi
    obs_type: str = "pixels"
    image_size: int = 64
    frame_stack: int = 1
    pixel_noise: float = 0.0
    brightness_drift: float = 0.0
    random_background: bool = False
    wall: bool = False
    passer_by: float = 0.0
    wobble: float = 0.0

    def __post_init__(self) -> None:
        """Check each value, and store it as a plain Python one, which JSON can hold."""
        for field in fields(self):
            kind: Any = field.type
            value = getattr(self, field.name)
            expected, holds = _RULES[field.name]
            if not (_is_a(kind, value) and holds(value)):
                raise ValueError(f"Env argument {field.name} is {value!r}; expected {expected}.")
            object.__setattr__(self, field.name, kind(value))
        if self.obs_type == "state" and (self.frame_stack > 1 or self.imperfect_camera):
            raise ValueError(
                f"frame_stack, {', '.join(_FLAWS)} act on frames, "
                "but obs_type is 'state'. Leave them out, or use obs_type='pixels'."
            )
        if self.wall and self.random_background:
            raise ValueError("wall and random_background each set the background. Choose one.")

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Build settings from keyword arguments, naming any that is unknown."""
        for name in arguments:
            if name not in _RULES:
                raise ValueError(
                    f"Unknown env argument {name!r}; expected one of {', '.join(_RULES)}, "
                    "max_episode_steps."
                )
        return cls(**arguments)

    @property
    def imperfect_camera(self) -> bool:
        """Whether frames differ from the plain drawing."""
        return any(getattr(self, name) for name in _FLAWS)
