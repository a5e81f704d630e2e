"""Recognise angles that wrap, so that the wrap is not learned as a jump."""

from typing import TYPE_CHECKING, TypeVar

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

Angles = TypeVar("Angles", np.ndarray, "Tensor")
TURNS = (2 * np.pi, 360.0)
ROUNDING = 1e-3  # of a turn, as when π is written 3.142
NEARBY = 6  # steps on either side of a wrap that show how smooth the motion is there
CLEAR = 2.5  # times their roughness
FEWEST_LEVELS = 8  # a signal with no more is a switch


def wrap(values: Angles, period: float) -> Angles:
    """An array or a tensor, moved by whole periods to within half a period of zero."""
    return (values + period / 2) % period - period / 2


def _steps(values: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """Every step within an episode, with NaN between the episodes."""
    return np.concatenate([np.diff(values[start:stop], append=np.nan) for start, stop in spans])


def _readings(values: np.ndarray, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Without the missing ones."""
    if not (missing := np.isnan(values)).any():
        return values, spans
    return values[~missing], np.searchsorted(np.flatnonzero(~missing), spans)


def _within(marks: np.ndarray, distance: int) -> np.ndarray:
    return np.convolve(marks, np.ones(2 * distance + 1))[distance:-distance] > 0


def jumps_at_the_wrap(values: np.ndarray, spans: np.ndarray, period: float) -> bool:
    """Whether a column [N] still jumps where it goes from one end to the other, once wrapped.

    An angle's step there follows from the steps on either side as well as any nearby step does.
    That of a signal which switches or resets over nearly a turn does not.
    """
    values, spans = _readings(values, spans)
    steps = _steps(values, spans)
    across, short = np.abs(steps) > period / 2, wrap(steps, period)
    usual = (np.roll(short, 1) + np.roll(short, -1)) / 2
    surprises = np.abs(short - usual)
    known = np.isfinite(surprises)
    if not (across & known).any():
        return False
    nearby = _within(across, NEARBY) & ~_within(across, 1) & known
    allowed = CLEAR * surprises[nearby].mean() if nearby.any() else 0.0
    allowed += 0.25 * np.abs(usual[across & known]).mean()  # a fast angle also speeds up fast
    levels = np.unique(values)
    if len(levels) > FEWEST_LEVELS:
        allowed += 2 * np.diff(levels).min()  # an encoder that rests on the wrap flips by a count
    return bool(surprises[across & known].mean() > allowed)


def detect_period(values: np.ndarray, spans: np.ndarray) -> float | None:
    """The period of a column [N] that keeps within one turn and passes smoothly round it."""
    values, spans = _readings(values, spans)
    for period in TURNS if len(values) else ():
        if not 0.5 * period < np.ptp(values) <= (1 + ROUNDING) * period:
            continue
        steps = np.abs(_steps(values, spans))
        steps = steps[np.isfinite(steps)]
        across = steps > 0.5 * period
        # A wrap makes the step short again; noise that happens to span a turn does not.
        short = np.abs(wrap(steps, period)) < 0.25 * period
        if not (across.any() and short.mean() > 0.95 and short[across].mean() > 0.75):
            continue
        # It goes all the way round, or else it keeps to a range in which angles are written.
        visited = np.histogram(values, bins=8)[0].all()
        written = any(
            np.abs(values - middle).max() <= (0.5 + ROUNDING) * period for middle in (0, period / 2)
        )
        varied = len(np.unique(values)) > FEWEST_LEVELS
        if varied and (visited or written) and not jumps_at_the_wrap(values, spans, period):
            return period
    return None
