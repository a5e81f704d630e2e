"""Recognise angles that wrap, so that the wrap is not learned as a jump."""

from typing import Any

import numpy as np

TURNS = (2 * np.pi, 360.0)


def wrap(values: Any, period: float) -> Any:
    """An array or a tensor, moved by whole periods to within half a period of zero."""
    return (values + period / 2) % period - period / 2


def detect_period(values: np.ndarray, spans: np.ndarray) -> float | None:
    """The period of a column [N] that fills one turn and jumps from one end to the other."""
    extent = np.ptp(values)
    for period in TURNS:
        if not 0.9 * period < extent <= 1.001 * period:
            continue
        steps = np.abs(np.concatenate([np.diff(values[start:stop]) for start, stop in spans]))
        across = steps > 0.5 * period
        # A wrap makes the step short again; noise that happens to span a turn does not.
        short = np.abs(wrap(steps, period)) < 0.25 * period
        if across.any() and short.mean() > 0.95 and short[across].mean() > 0.75:
            # A signal that switches between two levels one turn apart is not an angle.
            levels = np.histogram(values, bins=16)[0]
            if np.count_nonzero(levels) > 2 or len(np.unique(values)) > 8:
                return period
    return None
