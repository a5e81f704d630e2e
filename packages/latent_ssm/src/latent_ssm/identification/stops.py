"""Tell a sensor that saturates from one that merely rests at its highest reading.

A plain forecast is fitted where the sensor is free. If the sensor only rests at its extreme, that
forecast lands there too. If it is held back, the forecast goes on past it, and a stop improves it.
"""

from typing import NamedTuple

import numpy as np

LAGS = 3
HORIZONS = (2, 4, 8, 16, 32, 64, 128)
INPUT_BLOCKS = 4  # means of the inputs over a horizon
MOST_SIGNALS = 6  # other sensors, and inputs, that a forecast reads
MOST_WINDOWS = 3000
LEAST_HELD = 5  # readings at the extreme; fewer are a peak
CLEAR = 3.0  # times the forecast's own error near the extreme


class Finding(NamedTuple):
    stops: bool
    reason: str


def find_stop(
    values: np.ndarray, readings: np.ndarray, actions: np.ndarray, spans: np.ndarray
) -> Finding | None:
    """Whether `values` [N] are held back at their highest. None if they never stay there.

    `readings` [N, n] are all the sensors, and `actions` [N, m] the inputs.
    """
    held = values == values.max()
    if (held[1:] & held[:-1]).sum() < LEAST_HELD:
        return None
    resolution = np.diff(np.unique(values)).min() / values.std()
    target = (values - values.max()) / values.std()
    others = _most_related(readings, target, MOST_SIGNALS + 1)
    inputs = _most_related(actions, target, MOST_SIGNALS)
    best = 0.0
    for horizon in HORIZONS:
        misses = _misses(target, held, others, inputs, spans, horizon)
        if misses is not None:
            overshoot, error = misses
            best = max(best, overshoot / max(error, resolution))
    if best > CLEAR:
        return Finding(True, f"A forecast with no stop overshoots by {best:.0f} times its error.")
    return Finding(False, "It rests there, and a forecast with no stop does not clearly overshoot.")


def _most_related(signals: np.ndarray, target: np.ndarray, count: int) -> np.ndarray:
    varied = signals[:, np.ptp(signals, axis=0) > 0]
    varied = (varied - varied.mean(0)) / varied.std(0)
    return varied[:, np.argsort(-np.abs(target @ varied))[:count]]


def _misses(
    target: np.ndarray,
    held: np.ndarray,
    readings: np.ndarray,
    inputs: np.ndarray,
    spans: np.ndarray,
    horizon: int,
) -> tuple[float, float] | None:
    """How far forecasts go past the extreme where it is read, and their error just below it."""
    stride = max(1, horizon // 4)
    past = LAGS * stride
    now = np.concatenate([np.arange(start + past, stop - horizon) for start, stop in spans])
    count = np.concatenate([[0], held.cumsum()])
    now = now[count[now + 1] == count[now - past]]  # with a free history
    touches = count[now + horizon + 1] - count[now + 1]
    free = now[touches == 0]
    pinned = now[(touches > horizon // 2) & held[now + horizon]]
    free = free[:: 1 + len(free) // MOST_WINDOWS]
    rows = np.concatenate([free, pinned[:: 1 + len(pinned) // MOST_WINDOWS]])
    # The history, and the inputs as means over blocks of it and of the horizon.
    edges = np.union1d(np.arange(-past, 0, stride), np.linspace(0, horizon, INPUT_BLOCKS + 1) // 1)
    totals = np.vstack([np.zeros((1, inputs.shape[1])), inputs.cumsum(0)])
    pushes = np.diff(totals[rows[:, None] + edges.astype(int)], axis=1) / np.diff(edges)[:, None]
    history = readings[rows[:, None] - stride * np.arange(LAGS + 1)]
    linear = np.hstack([np.hstack(list(part.swapaxes(0, 1))) for part in (history, pushes)])
    design = np.column_stack([linear, linear**2, np.ones(len(rows))])
    if not len(pinned) or len(free) < 4 * design.shape[1]:
        return None
    # Each half of the free windows is forecast by a fit to the other half.
    truth, forecasts = target[rows + horizon], []
    halves = np.arange(len(free)) * 8 // len(free) % 2
    for half in (0, 1):
        known = np.flatnonzero(halves != half)
        forecasts.append(design @ np.linalg.lstsq(design[known], truth[known], rcond=1e-6)[0])
    errors = (
        np.choose(halves, [forecast[: len(free)] for forecast in forecasts]) - truth[: len(free)]
    )
    near = truth[: len(free)] >= np.quantile(truth[: len(free)], 0.9)
    overshoot = np.median(np.minimum(*forecasts)[len(free) :])
    # What comes to rest arrives slowly, whatever a forecast that extrapolates badly says.
    arrivals = now[held[now + 1]] + 1
    speed = -np.mean(target[arrivals - stride]) / stride if len(arrivals) else 0.0
    overshoot = min(overshoot, speed * horizon)
    return float(overshoot), float(np.sqrt(np.square(errors[near]).mean()))
