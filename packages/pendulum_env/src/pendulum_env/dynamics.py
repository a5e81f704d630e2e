"""The pendulum's equation of motion and its integrator."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Values = TypeVar("Values", float, Floats)

# Radians that one RK4 substep may cover. These keep the error of a 0.1 s step under 1e-5 rad.
_SPIN_PER_SUBSTEP = 0.625
_SWING_PER_SUBSTEP = 0.06


def wrap(angle: Values) -> Values:
    """Return the same angle between -pi and pi."""
    return (angle + math.pi) % math.tau - math.pi


def _limit_float(value: float, bound: float) -> float:
    return bound if value > bound else max(value, -bound)


def _limit_array(value: Floats, bound: float) -> Floats:
    return np.minimum(np.maximum(value, -bound), bound)


@dataclass(frozen=True, kw_only=True)
class Physics:
    """theta'' = -(g / L) sin(theta) - damping theta' + torque / (m L^2), hanging at theta = 0."""

    gravity: float = 9.81
    length: float = 2.0
    mass: float = 2.0
    damping: float = 0.0
    max_speed: float = 25.0
    dt: float = 0.1

    @property
    def inertia(self) -> float:
        """The moment of inertia about the pivot, in kg m^2."""
        return self.mass * self.length**2

    @cached_property
    def _substeps_per_second(self) -> float:
        swing_rate = max(math.sqrt(self.gravity / self.length), self.damping)
        return max(self.max_speed / _SPIN_PER_SUBSTEP, swing_rate / _SWING_PER_SUBSTEP)

    def step(
        self, theta: Values, theta_dot: Values, torque: Values, dt: float | None = None
    ) -> tuple[Values, Values]:
        """Return the angle (not wrapped) and speed after holding `torque` N m for `dt` seconds.

        Takes floats, or arrays that broadcast together. `dt` defaults to the sampling time.
        """
        dt = self.dt if dt is None else dt
        substeps = math.ceil(abs(dt) * self._substeps_per_second) or 1
        h = dt / substeps
        half, sixth = h / 2, h / 6
        pull, drive = self.gravity / self.length, torque / self.inertia
        damping, cap = self.damping, self.max_speed

        # On single numbers NumPy's call overhead would be most of an environment step.
        sin: Any = np.sin
        limit: Any = _limit_array
        if type(theta) is type(theta_dot) is type(torque) is float:
            sin, limit = math.sin, _limit_float

        v1 = limit(theta_dot, cap)
        for _ in range(substeps):
            a1 = drive - pull * sin(theta) - damping * v1
            v2 = limit(v1 + half * a1, cap)
            a2 = drive - pull * sin(theta + half * v1) - damping * v2
            v3 = limit(v1 + half * a2, cap)
            a3 = drive - pull * sin(theta + half * v2) - damping * v3
            v4 = limit(v1 + h * a3, cap)
            a4 = drive - pull * sin(theta + h * v3) - damping * v4
            theta = theta + sixth * (v1 + 2.0 * (v2 + v3) + v4)
            v1 = limit(v1 + sixth * (a1 + 2.0 * (a2 + a3) + a4), cap)
        return theta, v1
