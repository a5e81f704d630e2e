"""How fast the coordinates move, which sets the stride, the history and the unit of time."""

from collections.abc import Iterator
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

MOTION_PER_KNOT = 0.12  # in standard deviations: slower logs are thinned until they reach it
BEND_PER_KNOT = 0.2  # or until the velocity changes by this share


class Pace(NamedTuple):
    rate: float  # of the fastest coordinate, per second and net of noise
    longest_step: float  # seconds between knots that lose nothing
    noisy: bool  # whether noise hides every acceleration from one observation to the next


def _later(time: np.ndarray, spans: np.ndarray, seconds: float) -> np.ndarray:
    """[N]: the row about `seconds` after each, or -1 where the episode ends first."""
    later = np.full(len(time), -1)
    for start, stop in spans:
        stamps = time[start:stop]
        rows = np.searchsorted(stamps, stamps + 0.999 * seconds)
        later[start:stop] = np.where(rows < len(stamps), rows + start, -1)
    return later


def _changes(
    codes: np.ndarray, time: np.ndarray, spans: np.ndarray, dt: float
) -> Iterator[tuple[float, np.ndarray, np.ndarray]]:
    """Ever longer lags, each with the mean squared first and second differences [Q] over it."""
    for steps in np.unique(np.round(2 ** np.arange(0, 14, 0.5))):
        later = _later(time, spans, steps * dt)
        rows = np.flatnonzero((later >= 0) & (later[later] >= 0))
        if len(rows) < (1 if steps == 1 else len(codes) // 4):
            return
        rows = rows[:: 1 + len(rows) // 20_000]
        first, second, third = (codes[r] for r in (rows, later[rows], later[later[rows]]))
        yield (
            float((time[later[rows]] - time[rows]).mean()),
            np.square(second - first).mean(0),
            np.square(third - 2 * second + first).mean(0),
        )


def pace(codes: np.ndarray, time: np.ndarray, spans: np.ndarray, dt: float) -> Pace:
    lags, moves, bends = map(np.array, zip(*_changes(codes, time, spans, dt), strict=True))
    if len(lags) == 1:
        return Pace(max(float(np.sqrt(moves[0].max())), 1e-6) / dt, dt, False)
    growth = (moves - moves[0]).max(1)  # noise adds the same at every lag
    far = int(np.argmax(growth > 0.05)) or len(lags) - 1
    rate = float(np.sqrt(max(growth[far], 1e-12) / (lags[far] ** 2 - lags[0] ** 2)))
    if far == len(lags) - 1 and moves[0].max() > 1.0:
        rate = max(rate, 1 / dt)  # no memory from one sample to the next
    longest = MOTION_PER_KNOT / rate
    # A coordinate that drifts far looks slow by its spread, however fast its velocity changes.
    for ratio in np.sqrt(bends / np.maximum(moves, 1e-12)).T[moves[-1] > 0.01]:
        clearest = int(ratio.argmin())  # before this lag, noise dominates
        bent = np.flatnonzero(ratio[clearest:] > BEND_PER_KNOT)
        if len(bent) and ratio[clearest] < 1:
            longest = min(longest, lags[clearest + max(0, bent[0] - 1)])
    # At twice the lag a smooth squared second difference grows 16 times, and noise not at all.
    return Pace(rate, float(longest), bool((bends[1] < 5 * bends[0]).all()))


def velocity_scales(codes: np.ndarray, rows: np.ndarray, dts: np.ndarray) -> np.ndarray:
    """[Q]: each coordinate's rate per second at v = 1, from pairs of rows [N, 2] `dts` apart."""
    speeds = np.sqrt(np.square((codes[rows[:, 1]] - codes[rows[:, 0]]) / dts[:, None]).mean(0))
    return np.asarray(2 * np.maximum(speeds, 0.02 * speeds.max()))


def inputs_act_late(codes: np.ndarray, actions: np.ndarray) -> bool:
    """Whether earlier inputs explain accelerations that position, velocity and input do not.

    `codes` is [N, 5, Q] and `actions` [N, 4, m], standardised.
    """
    now, velocity = codes[:, 3], codes[:, 3] - codes[:, 2]
    target = codes[:, 4] - now - velocity
    terms = np.column_stack([np.ones(len(now)), now, velocity / (velocity.std(0) + 1e-9)])
    degree = 3 if terms.shape[1] <= 9 else 1
    products = list(combinations_with_replacement(range(terms.shape[1]), degree))
    pushes = (actions[:, ::-1, :4, None] * terms[:, None, None]).reshape(len(now), 4, -1)
    prompt = np.column_stack([terms[:, products].prod(-1), pushes[:, 0], pushes[:, 1]])
    late = np.column_stack([prompt, pushes[:, 2], pushes[:, 3]])
    if len(late) < 5 * late.shape[1]:
        return False
    without, with_ = ((target - x @ np.linalg.lstsq(x, target)[0]).var(0) for x in (prompt, late))
    return bool(((with_ < 0.8 * without) & (without - with_ > 0.01 * target.var(0))).any())
