"""Four simulated rigs. Their equations take NumPy numbers or CasADi symbols alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from latent_ssm import Trajectories

Vector = Any  # an array, or a CasADi column
SAMPLES = 4000
NOISE = 0.01  # of each output's spread in the log


@dataclass(frozen=True)
class Plant:
    """The state is that of `rates`, then the first input's last `delay` values."""

    rates: Callable[[Vector, Vector, float], Sequence[Vector]]  # of the state, inputs and a load
    dt: float
    start: tuple[float, ...]
    outputs: dict[str, int]  # the number of the state that each sensor reads
    inputs: dict[str, tuple[float, float]]  # with their limits
    hold: int  # steps for which the log holds an input, on average
    goals: dict[str, tuple[float, ...]]  # visited in turn
    high: dict[str, float]  # an output limit that stands in the way of the first goal
    load: float
    delay: int = 0

    @property
    def first_state(self) -> np.ndarray:
        return np.append(self.start, np.zeros(self.delay))

    def advance(self, state: Vector, action: Vector, load: float = 0.0) -> list[Vector]:
        """The next state, by one step of RK4."""
        size, inputs = len(self.start), [action[i] for i in range(len(self.inputs))]
        waiting = [inputs[0], *(state[size + i] for i in range(self.delay))]
        inputs[0] = waiting.pop()
        slopes = [[0.0] * size]
        for share in (0, 0.5, 0.5, 1):
            at = [state[i] + share * self.dt * slopes[-1][i] for i in range(size)]
            slopes.append(list(self.rates(at, inputs, load)))
        stages = enumerate(zip(*slopes[1:], strict=True))
        return [
            state[i] + self.dt * (a + 2 * (b + c) + d) / 6 for i, (a, b, c, d) in stages
        ] + waiting

    def read(self, state: np.ndarray) -> np.ndarray:
        return state[..., list(self.outputs.values())]

    @cached_property
    def _recording(self) -> tuple[np.ndarray, np.ndarray]:
        rng, states = np.random.default_rng(0), [self.first_state]
        low, high = np.transpose(list(self.inputs.values()))
        turns = (rng.random((SAMPLES, len(low))) < 1 / self.hold).cumsum(0)
        actions = np.take_along_axis(rng.uniform(low, high, (SAMPLES, len(low))), turns, 0)
        for action in actions:
            states.append(np.array(self.advance(states[-1], action)))
        return self.read(np.array(states)), actions

    @property
    def ranges(self) -> np.ndarray:
        """Of each output in the log."""
        return np.ptp(self._recording[0], axis=0)

    @cached_property
    def noise(self) -> np.ndarray:
        return NOISE * self._recording[0].std(0)

    def log(self) -> Trajectories:
        """Random steps of the inputs, read with noise."""
        outputs, actions = self._recording
        readings = np.random.default_rng(1).normal(outputs, self.noise)
        names = {"columns": list(self.outputs), "input_columns": list(self.inputs)}
        return Trajectories.from_arrays([readings], [actions], dt=self.dt, **names)


def _heater(x: Vector, u: Vector, load: float) -> list[Vector]:
    return [(20 + 0.7 * u[0] - x[0]) / 8, (x[0] - x[1] + load) / 25]


def _tanks(x: Vector, u: Vector, load: float) -> list[Vector]:
    upper, lower = (0.3 * (level**2 + 1e-4) ** 0.25 for level in x)
    return [0.12 * u[0] - upper, upper - lower + load]


def _spring(x: Vector, u: Vector, load: float) -> list[Vector]:
    return [x[1], u[0] + load - 0.8 * x[1] - 4 * x[0] - 3 * x[0] ** 3]


def _mixer(x: Vector, u: Vector, load: float) -> list[Vector]:
    """Hot and cold water run into a tank, which drains by its level."""
    level, temperature = x[0], x[1]
    heat = u[0] * (70 - temperature) + u[1] * (10 - temperature)
    return [(u[0] + u[1] + load - level**0.5) / 8, heat / (8 * level)]


PLANTS = {
    "heater": Plant(
        _heater, 1.0, (20, 20), {"temp": 1}, {"heat": (0, 100)}, 30,
        goals={"temp": (60, 45, 68, 52)}, high={"temp": 56}, load=-8, delay=6,
    ),
    "tanks": Plant(
        _tanks, 1.0, (2, 2), {"upper": 0, "lower": 1}, {"pump": (1, 9)}, 20,
        goals={"lower": (6, 3, 7, 4.5)}, high={"upper": 5.5}, load=-0.08,
    ),
    "spring": Plant(
        _spring, 0.1, (0, 0), {"position": 0}, {"force": (-6, 6)}, 8,
        goals={"position": (0.7, -0.4, 0.2, -0.8)}, high={"position": 0.6}, load=1.0,
    ),
    "mixer": Plant(
        _mixer, 1.0, (2, 35), {"level": 0, "temp": 1}, {"hot": (0.2, 1.4), "cold": (0.2, 1.4)}, 20,
        goals={"level": (3, 2, 3.5, 2.5), "temp": (46, 36, 38, 44)}, high={"temp": 44}, load=-0.15,
    ),
}  # fmt: skip
