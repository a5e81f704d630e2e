"""The built-in recording policies. They read the true state from `info`, not the observation."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pendulum_env.dynamics import Floats, wrap
from pendulum_env.settings import Settings, whole_number


class BuiltInPolicy(ABC):
    """Call it as `policy(observation, info)` once a step, on a single or a vector env.

    `env` supplies the torque limit, the sampling time and the inertia. Without one they are the
    default pendulum's, until `record` or `reset` supplies another.
    """

    name: str

    def __init__(self, env: Any = None, seed: int | None = None) -> None:
        self.reset(env, seed)

    def reset(self, env: Any, seed: int | None) -> None:
        """Start afresh on `env`. The random stream is apart from an env's of the same seed."""
        self._settings = Settings() if env is None else settings_of(env)
        sequence = np.random.SeedSequence(seed, spawn_key=tuple(self.name.encode()))
        self._rng = np.random.default_rng(sequence)

    def __call__(self, observation: Any, info: dict[str, Any]) -> NDArray[np.float32]:
        """Return the action, [1] or [num_envs, 1]."""
        state = (np.asarray(info[name]) for name in ("theta", "theta_dot", "step"))
        action = self.torque(*state) / self._settings.max_torque
        return np.minimum(np.maximum(action, -1), 1).astype(np.float32)[..., None]

    @abstractmethod
    def torque(self, theta: Floats, theta_dot: Floats, step: NDArray[np.int64]) -> Floats:
        """Return the torque wanted, in N m. `step` is 0 where an episode starts."""


class PIDPolicy(BuiltInPolicy):
    """The paper's PID controller, plus Gaussian torque noise of `noise` N m.

    It tracks `reference`, or else a new angle from U(-pi, pi) every `hold_steps` steps.
    """

    name = "pid"

    def __init__(
        self,
        env: Any = None,
        seed: int | None = None,
        *,
        kp: float = 500.0,
        ki: float = 0.2,
        kd: float = 200.0,
        noise: float = 30.0,
        reference: float | None = None,
        hold_steps: int = 20,
    ) -> None:
        super().__init__(env, seed)
        self.kp, self.ki, self.kd, self.noise = kp, ki, kd, noise
        self.reference = reference
        self.hold_steps = whole_number("hold_steps", hold_steps, 1)
        self._target = self._angle = self._integral = np.zeros(())

    def torque(self, theta: Floats, theta_dot: Floats, step: NDArray[np.int64]) -> Floats:
        """Return the PID torque in its implicit form, which is stable at 0.1 s a step."""
        dt = self._settings.dt
        if self.reference is None:
            drawn = self._rng.uniform(-math.pi, math.pi, theta.shape)
            self._target = np.where(step % self.hold_steps == 0, drawn, self._target)
        else:
            self._target = np.asarray(self.reference)
        # As in the paper, the error is a plain difference, so the angle must not jump at the top.
        self._angle = np.where(step == 0, theta, self._angle + wrap(theta - self._angle))
        error = self._target - self._angle
        self._integral = self._integral * (step > 0) + error * dt

        # Each term looks one step ahead. Without that the loop's spectral radius is 1.58.
        demand = self.kp * (error - dt * theta_dot) + self.ki * self._integral - self.kd * theta_dot
        feedback = demand / (1 + dt * self.kd / self._settings.inertia)
        return feedback + self._rng.normal(0, self.noise, theta.shape)


class RandomPolicy(BuiltInPolicy):
    """Open loop: a new torque from U(-amplitude, amplitude) N m at each step."""

    name = "random"

    def __init__(
        self, env: Any = None, seed: int | None = None, *, amplitude: float = 20.0
    ) -> None:
        super().__init__(env, seed)
        self.amplitude = amplitude

    def torque(self, theta: Floats, theta_dot: Floats, step: NDArray[np.int64]) -> Floats:
        """Return a torque that ignores the state."""
        return self._rng.uniform(-self.amplitude, self.amplitude, theta.shape)


class MixPolicy(BuiltInPolicy):
    """Of every ten episodes, in a random order, seven follow the PID and three are random."""

    name = "mix"

    def reset(self, env: Any, seed: int | None) -> None:
        """Restart both policies, and the block of ten episodes."""
        super().reset(env, seed)
        self._pid, self._random = PIDPolicy(env, seed), RandomPolicy(env, seed)
        self._upcoming: list[bool] = []
        self._uses_pid: dict[int, bool] = {}

    def torque(self, theta: Floats, theta_dot: Floats, step: NDArray[np.int64]) -> Floats:
        """Return the torque of each running episode's own policy."""
        for index in np.flatnonzero(step == 0).tolist():
            if not self._upcoming:
                self._upcoming = (self._rng.permutation(10) < 7).tolist()
            self._uses_pid[index] = self._upcoming.pop()
        uses_pid = [self._uses_pid.get(index, True) for index in range(step.size)]
        state = theta, theta_dot, step
        return np.where(
            np.reshape(uses_pid, step.shape), self._pid.torque(*state), self._random.torque(*state)
        )


POLICIES = {"mix": MixPolicy, "pid": PIDPolicy, "random": RandomPolicy}


def settings_of(env: Any) -> Settings:
    """Return the settings of a pendulum env, through any wrappers and vectorisation."""
    base = getattr(env, "unwrapped", env)
    settings = (
        base.call("settings")[0] if hasattr(base, "call") else getattr(base, "settings", None)
    )
    if not isinstance(settings, Settings):
        raise TypeError(
            f"env is a {type(base).__name__}; expected ActuatedPendulum-v0 from gym.make or "
            "gym.make_vec."
        )
    return settings
