"""Tell a logger's own clocks, counters and set points from what it measures."""

import re

import numpy as np

from latent_ssm.data.readers.options import words

# Ticks in a second of a clock in seconds, ms, us, ns, minutes, hours or days.
TICK_RATES = np.array([1, 1e3, 1e6, 1e9, 1 / 60, 1 / 3600, 1 / 86400])
BOOKKEEPING = re.compile(
    r"\b(\w*time|\w*stamp|clock|clk|millis|micros|ticks?|epoch|elapsed|secs?|seconds|[mun]s|"
    r"counter|count|cnt|samples?|index|idx|seq|sequence|frame|packet|row|record|scan|loop|"
    r"cycle|iter|iteration|step|number|nr|no|id)\b"
)
LEAST_ROWS = 10  # fewer prove nothing without a telling name


def is_set_point(name: str) -> bool:
    return bool(re.search(r"\bset ?point", " ".join(words(name))))


def is_counter(name: str, values: np.ndarray, time: np.ndarray, inputs: np.ndarray) -> bool:
    """Whether a column [N] only keeps pace with the rows or the time, whatever the inputs [N, m].

    It may wrap, skip and jitter. A sensor that ramps is noisy or has a pace of its own, and an
    integrator's pace follows the inputs.
    """
    named = bool(BOOKKEEPING.search(" ".join(words(name))))
    steps, seconds = np.diff(values), np.diff(time)
    known = np.isfinite(steps) & (seconds > 0)
    if known.sum() < (2 if named else LEAST_ROWS):
        return False
    if (steps[known] < 0).sum() > (steps[known] > 0).sum():  # it counts down
        values, steps = -values, -steps
    # A wrap or a restart falls most of the way back; noise falls a little.
    fallen = known & (steps < 0)
    landing = values[1:][fallen] - np.nanmin(values)
    if (-steps[fallen] < landing).any() or fallen.sum() > 0.3 * known.sum():
        return False
    kept = np.flatnonzero(known & ~fallen)
    steps, seconds = steps[kept], seconds[kept]
    if not steps.any() or any(_follows(steps, seconds, u[kept]) for u in _lagged(inputs)):
        return False
    whole = not (steps % 1).any()
    usual = np.median(steps)
    if (whole or named) and usual and np.isclose(steps, usual, rtol=1e-6, atol=0).mean() >= 0.9:
        return bool(named or not (steps % usual).any())
    if len(np.unique(values[kept])) < LEAST_ROWS / 2:  # a switch
        return False
    rate = steps.sum() / seconds.sum()
    slack = (0.02 if whole else 0.001) + whole / steps.sum()
    if not (named or np.abs(rate / TICK_RATES - 1).min() < slack):
        return False
    # A clock's errors are independent or cancel. A machine's speed lasts from row to row.
    error = steps - rate * seconds
    return bool(
        np.abs(error.cumsum()).max() < 0.02 * steps.sum() + 2 * np.median(steps[steps > 0])
        and (error.std() < 1e-3 * steps.mean() or _correlation(error[1:], error[:-1]) < 0.5)
    )


def _lagged(inputs: np.ndarray) -> list[np.ndarray]:
    """Each input [N - 1], at the start of every step and at its end."""
    return [*inputs[:-1].T, *inputs[1:].T]


def _follows(steps: np.ndarray, seconds: np.ndarray, drive: np.ndarray) -> bool:
    """Whether the pace, both by the row and by the second, depends on `drive` beyond chance."""
    least = min(max(4 / np.sqrt(len(steps)), 0.2), 0.95)
    return all(
        pace.std() > 1e-6 * pace.mean() and abs(_correlation(pace, drive)) > least
        for pace in (steps, steps / seconds)
    )


def _correlation(a: np.ndarray, b: np.ndarray) -> float:
    a, b = a[np.isfinite(b)], b[np.isfinite(b)]
    return float(np.corrcoef(a, b)[0, 1]) if len(a) > 2 and a.std() and b.std() else 0.0
