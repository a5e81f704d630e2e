"""Made-up plants of many kinds, each drawn at random."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import linalg, signal

Rng = np.random.Generator
Log = tuple[np.ndarray, np.ndarray]  # clean outputs [N, Q] and inputs [N, m]


class Plant(NamedTuple):
    record: Callable[[int, bool], Log]  # of so many samples, for training or for the test
    samples: int = 5000
    episodes: int = 1
    noise: float = 0.01  # of each output's spread
    horizon: int = 1000  # that a test scores
    period: float | None = None  # of the last output


def steps(rng: Rng, count: int, inputs: int, hold: float) -> np.ndarray:
    """Levels between -1 and 1, each held for `hold` samples on average."""
    turns = (rng.random((count, inputs)) < 1 / hold).cumsum(0)
    return np.take_along_axis(rng.uniform(-1, 1, (count + 1, inputs)), turns, 0)


def run(
    step: Callable[[np.ndarray, np.ndarray], np.ndarray], start: list[float], u: np.ndarray
) -> np.ndarray:
    states = [np.array(start, float)]
    for action in u[:-1]:
        states.append(np.asarray(step(states[-1], action)))
    return np.array(states)


def _modal(rng: Rng, poles: list[complex], inputs: int, outputs: int) -> Plant:
    blocks = [[[p.real, p.imag], [-p.imag, p.real]] if p.imag else [[p.real]] for p in poles]
    a = linalg.block_diag(*blocks)
    b = rng.normal(size=(len(a), inputs)) * np.sqrt(-a.diagonal())[:, None]
    c = rng.normal(size=(outputs, len(a)))
    system = signal.cont2discrete((a, b, c, np.zeros((outputs, inputs))), 1.0)

    def record(count: int, test: bool) -> Log:
        u = rng.normal(size=(count, inputs))
        return signal.dlsim(system, u)[1], u

    return Plant(record)


def linear(rng: Rng) -> Plant:
    """Stable, of order 1 to 20, with up to three inputs and outputs."""
    order, poles = rng.integers(1, 21), list[complex]()
    while (left := order - sum(1 + bool(p.imag) for p in poles)) > 0:
        speed, damping = 10 ** rng.uniform(-1.7, 0.3), 10 ** rng.uniform(-1.5, -0.1)
        pair = left > 1 and rng.random() < 0.6
        poles.append(
            speed * complex(-damping, np.sqrt(1 - damping**2)) if pair else complex(-speed)
        )
    return _modal(rng, poles, *rng.integers(1, 4, 2))


def structure(rng: Rng) -> Plant:
    """Eight lightly damped modes."""
    poles = [speed * complex(-rng.uniform(0.005, 0.03), 1) for speed in rng.uniform(0.1, 2.2, 8)]
    return _modal(rng, poles, 1, 2)._replace(samples=20_000)


def hysteresis(rng: Rng) -> Plant:
    """A Bouc-Wen oscillator."""
    speed, share = rng.uniform(0.2, 0.35), rng.uniform(0.3, 0.6)

    def step(x: np.ndarray, u: np.ndarray) -> np.ndarray:
        q, v, z = x
        for _ in range(8):
            v += speed / 8 * (u[0] - 0.05 * v - (1 - share) * q - share * z)
            z += speed / 8 * (v - 0.9 * abs(v) * z + 0.3 * v * abs(z))
            q += speed / 8 * v
        return np.array([q, v, z])

    def record(count: int, test: bool) -> Log:
        u = 2 * signal.lfilter(*signal.butter(2, 0.2), rng.normal(size=(count, 1)), axis=0)
        return run(step, [0, 0, 0], u)[:, :1], u

    return Plant(record, 15_000)


def short(rng: Rng) -> Plant:
    """A few hundred samples of a resonance, seen through a bent sensor."""
    speed, bend = rng.uniform(0.3, 0.7), rng.uniform(0.15, 0.3)
    top, bottom, _ = signal.cont2discrete(([speed**2], [1, 0.6 * speed, speed**2]), 1.0)

    def record(count: int, test: bool) -> Log:
        u = 1.5 * steps(rng, count, 1, 5)
        x = signal.lfilter(top[0], bottom, u, axis=0)
        return x + bend * x**2, u

    return Plant(record, 400, noise=0.03)


def thermal(rng: Rng) -> Plant:
    """Slow, a little radiative, and tested with half as much heat again."""
    slow, quick = rng.uniform(150, 300), rng.uniform(10, 30)

    def step(x: np.ndarray, u: np.ndarray) -> np.ndarray:
        return x + np.array([(u[0] - x[0] - 0.08 * x[0] ** 2) / slow, (x[0] - x[1]) / quick])

    def record(count: int, test: bool) -> Log:
        u = (1 + steps(rng, count, 1, 200)) * (0.75 if test else 0.5)
        return run(step, [0, 0], u)[:, 1:], u

    return Plant(record, 3000, horizon=2000)


def dead_time(rng: Rng) -> Plant:
    delay, pole = rng.integers(40, 101), np.exp(-1 / rng.uniform(15, 50))

    def record(count: int, test: bool) -> Log:
        u = steps(rng, count, 1, 60)
        return signal.lfilter([0] * (delay + 1) + [1 - pole], [1, -pole], u, axis=0), u

    return Plant(record, 10_000)


def cart(rng: Rng) -> Plant:
    """An integrator with drag, tested far from where it was recorded."""
    slow = rng.uniform(8, 25)

    def record(count: int, test: bool) -> Log:
        u = steps(rng, count, 1, 20)
        x = run(
            lambda x, u: x + np.array([x[1], (u[0] - x[1] - x[1] ** 3) / slow]), [5000 * test, 0], u
        )
        return x[:, :1], u

    return Plant(record, 8000, noise=0.001, horizon=300)


def car(rng: Rng) -> Plant:
    """Its place on a map and its heading, tested at another origin."""
    turning = rng.uniform(0.05, 0.1)

    def step(x: np.ndarray, u: np.ndarray) -> np.ndarray:
        return x + (1 + 0.5 * u[0]) * np.array([np.cos(x[2]), np.sin(x[2]), turning * u[1]])

    def record(count: int, test: bool) -> Log:
        u = steps(rng, count, 2, 20)
        return run(step, [3000 * test, -2000 * test, rng.uniform(-3, 3)], u), u

    return Plant(record, 10_000, noise=0.0002, horizon=50, period=2 * np.pi)


def drift(rng: Rng) -> Plant:
    """A sensor whose zero wanders."""
    pole = np.exp(-1 / rng.uniform(4, 10))

    def record(count: int, test: bool) -> Log:
        u = steps(rng, count, 1, 10)
        zero = 3 * test + 0.005 * rng.normal(size=(count, 1)).cumsum(0)
        return signal.lfilter([0, 1 - pole], [1, -pole], u, axis=0) + zero, u

    return Plant(record, horizon=100)


def feedback(rng: Rng) -> Plant:
    """An unstable plant, held up by a controller and pushed about by noise."""
    growth = rng.uniform(0.05, 0.1) ** 2

    def record(count: int, test: bool) -> Log:
        x, log = np.zeros(2), []
        for (wanted,) in steps(rng, count, 1, 10):
            log.append((x[0], u := 0.05 * (wanted - x[0]) - 0.3 * x[1]))
            force = growth * x[0] + u + 1e-4 * rng.normal()
            x = x + np.array([x[1] + force / 2, force])
        return tuple(np.hsplit(np.array(log), 2))

    return Plant(record, noise=0.002, horizon=20)


def released(rng: Rng) -> Plant:
    """Short episodes of a Van der Pol oscillator with no inputs, each from a random state."""
    strength = rng.uniform(0.5, 1.5)

    def step(x: np.ndarray, u: np.ndarray) -> np.ndarray:
        for _ in range(10):
            x = x + 0.015 * np.array([x[1], strength * (1 - x[0] ** 2) * x[1] - x[0]])
        return x

    def record(count: int, test: bool) -> Log:
        u = np.zeros((count, 0))
        return run(step, list(rng.uniform(-2, 2, 2)), u)[:, :1], u

    return Plant(record, 60, 150, horizon=40)


def swing(rng: Rng) -> Plant:
    """A pendulum that goes over the top, of which the wrapped angle is read."""
    speed = rng.uniform(0.1, 0.2)

    def step(x: np.ndarray, u: np.ndarray) -> np.ndarray:
        for _ in range(5):
            x = x + speed / 5 * np.array([x[1], 1.2 * u[0] - np.sin(x[0]) - 0.2 * x[1]])
        return x

    def record(count: int, test: bool) -> Log:
        u = steps(rng, count, 1, 10)
        return run(step, list(rng.uniform(-3, 3, 2)), u)[:, :1], u

    return Plant(record, 200, 50, noise=0.001, horizon=30, period=2 * np.pi)


def hanging(rng: Rng) -> Plant:
    """A pendulum with dry friction, pushed about by noise, and tested on wider swings."""
    speed, friction = rng.uniform(0.2, 0.35), rng.uniform(0.02, 0.06)

    def step(x: np.ndarray, u: np.ndarray) -> np.ndarray:
        q, v = x
        for _ in range(8):
            v += speed / 8 * (u[0] - np.sin(q) - 0.15 * v - friction * np.tanh(20 * v))
            q += speed / 8 * v
        return np.array([q, v])

    def record(count: int, test: bool) -> Log:
        u = signal.lfilter(*signal.butter(2, 0.2), rng.normal(size=(count, 1)), axis=0)
        u *= 0.5 if test else 0.42
        return run(step, [0, 0], u + 0.01 * (not test) * rng.normal(size=u.shape))[:, :1], u

    return Plant(record, 15_000, noise=0.005, horizon=500)


def servo(rng: Rng) -> Plant:
    """A slide with dry friction that repeats one move under feedback, tested with pushes added."""
    drag, friction = rng.uniform(1e-3, 4e-3), rng.uniform(0.1, 0.4)
    speeds = np.repeat(rng.uniform(0.2, 1, 4), 500) * np.tile(np.arange(500) < 400, 4)
    cycle = np.convolve(np.concatenate([speeds, -speeds]), np.ones(100) / 100)

    def record(count: int, test: bool) -> Log:
        wanted = np.resize(cycle, count).cumsum()
        pushes = 0.02 * test * steps(rng, count, 1, 300)[:, 0] * (np.arange(count) % 400 < 40)
        q, v, log = 0.0, 0.0, []
        for goal, push in zip(wanted, pushes, strict=True):
            log.append((q, u := 3e-3 * (goal - q) - 0.1 * v + push))
            v += u - drag * (v + friction * np.tanh(200 * v)) + 1e-4 * rng.normal()
            q += v
        return tuple(np.hsplit(np.array(log), 2))

    return Plant(record, 20_000, noise=1e-6, horizon=4000)


def heaters(rng: Rng) -> Plant:
    """Two that warm each other and radiate, in a log with only a few steps of each."""
    slow, quick, coupling = rng.uniform(80, 200, 2), rng.uniform(10, 30), rng.uniform(0.2, 0.6)
    gains, radiation, power = rng.uniform(0.5, 1.5, 2), rng.uniform(0, 0.5), rng.uniform(1, 1.6)

    def step(x: np.ndarray, u: np.ndarray) -> np.ndarray:
        hot, read = x[:2], x[2:]
        heat = gains * u**power - hot - radiation * hot**2 + coupling * (hot[::-1] - hot)
        return x + np.concatenate([heat / slow, (hot - read) / quick])

    def record(count: int, test: bool) -> Log:
        hold = 60 if test else 200
        levels = rng.uniform(0, 1, (count // hold + 1, 2)).repeat(hold, 0)
        u = np.column_stack([np.pad(levels[:, k], (10 + k * hold // 2, 0))[:count] for k in (0, 1)])
        return run(step, [0, 0, 0, 0], u)[:, 2:], u

    return Plant(record, 600, horizon=500)


KINDS = [
    linear,
    structure,
    hysteresis,
    short,
    thermal,
    dead_time,
    cart,
    car,
    drift,
    feedback,
    released,
    swing,
    hanging,
    servo,
    heaters,
]
PLANTS = {kind.__name__: kind for kind in KINDS}
