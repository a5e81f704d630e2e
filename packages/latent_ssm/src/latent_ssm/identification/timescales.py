"""How fast the coordinates move, which sets the stride, the history and the unit of time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from latent_ssm.config import Config
from latent_ssm.data.arrays import spans_of
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.errors import ConfigError, DataError
from latent_ssm.identification.history import shorter_history
from latent_ssm.identification.quick_forecasts import standardised
from latent_ssm.identification.signals import Signals
from latent_ssm.model.reading import action_vectors
from latent_ssm.model.spec import Guess, Timing
from latent_ssm.model.strides import Strides

LEAST_LAGS = 4
MOST_SILENT_LAGS = 192
MOTION_PER_STRIDE = 0.12  # in standard deviations: slower logs are thinned until they reach it
BEND_PER_STRIDE = 0.2  # or until the velocity changes by this share


class Pace(NamedTuple):
    timing: Timing
    substeps: int
    rates: list[float]  # twice each coordinate's usual speed, per second
    strides: Strides  # of the sample
    guesses: list[Guess]


class Speed(NamedTuple):
    rate: float  # of the fastest coordinate, per second and net of noise
    longest_step: float  # seconds in a stride that loses nothing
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


def speed_of(codes: np.ndarray, time: np.ndarray, spans: np.ndarray, dt: float) -> Speed:
    lags, moves, bends = map(np.array, zip(*_changes(codes, time, spans, dt), strict=True))
    if len(lags) == 1:
        return Speed(max(float(np.sqrt(moves[0].max())), 1e-6) / dt, dt, False)
    growth = (moves - moves[0]).max(1)  # noise adds the same at every lag
    far = int(np.argmax(growth > 0.05)) or len(lags) - 1
    rate = float(np.sqrt(max(growth[far], 1e-12) / (lags[far] ** 2 - lags[0] ** 2)))
    if far == len(lags) - 1 and moves[0].max() > 1.0:
        rate = max(rate, 1 / dt)  # no memory from one sample to the next
    longest = MOTION_PER_STRIDE / rate
    # A coordinate that drifts far looks slow by its spread, however fast its velocity changes.
    for ratio in np.sqrt(bends / np.maximum(moves, 1e-12)).T[moves[-1] > 0.01]:
        clearest = int(ratio.argmin())  # before this lag, noise dominates
        bent = np.flatnonzero(ratio[clearest:] > BEND_PER_STRIDE)
        if len(bent) and ratio[clearest] < 1:
            longest = min(longest, lags[clearest + max(0, bent[0] - 1)])
    # At twice the lag a smooth squared second difference grows 16 times, and noise not at all.
    return Speed(rate, float(longest), bool((bends[1] < 5 * bends[0]).all()))


def stride_to_span(silence: int) -> int:
    """The least with which a history can reach across so many rows that lack a sensor."""
    return max(1, -(-silence // MOST_SILENT_LAGS))


def lags_to_span(silence: int, stride: int) -> int:
    return 1 - (-silence // stride)


def choose_timing(
    config: Config, codes: np.ndarray, sample: Trajectories, longest_window: int, silence: int = 0
) -> Pace:
    """`codes` [N, Q] are the first coordinates of `sample`."""
    spans, time, dt = spans_of(sample.lengths), sample.time[sample.rows], sample.dt
    rate, longest_step, noisy = speed_of(codes, time, spans, dt)
    usual = config.stride or int(np.clip(longest_step / dt, 1, max(1, longest_window // 24)))
    usual = config.stride or max(usual, stride_to_span(silence))
    finest = min(np.diff(time[start:stop]).mean() for start, stop in spans)
    stride = usual if config.stride or usual == 1 else max(usual, round(usual * dt / finest))
    motion = rate * usual * dt
    # Sensors are cheap to read and often noisy, so their history is longer.
    wanted = (
        np.clip(0.7 / motion, 8 if noisy else LEAST_LAGS, 10)
        if sample.description.has_camera
        else np.clip(2 / motion, 8, 16)
    )
    wanted = max(wanted, lags_to_span(silence, usual))
    lags = config.history or max(LEAST_LAGS, min(round(wanted), longest_window // usual // 3))
    if sample.description.has_camera and not (config.history or config.stride):
        inputs = standardised(action_vectors(sample, sample.rows)).double().numpy()
        signals = Signals.on_a_grid(codes, inputs, time, sample.lengths, dt)
        longer, lags = shorter_history(signals, usual, lags, LEAST_LAGS)
        stride, usual, motion = stride * longer // usual, longer, rate * longer * dt
    if lags * usual >= longest_window:
        raise ConfigError(
            f"A history of {lags} at a stride of {usual} needs stretches of {lags * usual + 1} "
            f"observations, and this data's have {longest_window}. Lower history or stride."
        )
    strides = Strides(sample, usual * dt, stride)
    first, second = strides.rows(strides.starts(2), 2).numpy().T
    dts = strides.dts[first].numpy()
    speeds = np.sqrt(np.square((codes[second] - codes[first]) / dts[:, None]).mean(0))
    if not speeds.max() * usual * dt > 1e-6:
        raise DataError("Nothing moves: within each episode, every observation is the same.")
    uneven = bool(dts.std() > 0.01 * usual * dt)
    timing = Timing(
        dt=dt, stride_dt=usual * dt, stride=stride, lags=lags, uneven=uneven, silence=silence
    )
    substeps = 2 if motion > MOTION_PER_STRIDE else 1
    moves = "The fastest coordinate moves {:.2g} standard deviations in {}."
    in_a_stride = moves.format(motion, "a stride")
    hidden = " Noise hides its accelerations." if noisy else ""
    guesses = [
        Guess(setting="stride", choice=str(usual), reason=moves.format(rate * dt, "a step")),
        Guess(setting="history", choice=str(lags), reason=in_a_stride + hidden),
        Guess(setting="substeps", choice=str(substeps), reason=in_a_stride),
    ]
    rates = 2 * np.maximum(speeds, 0.02 * speeds.max())
    return Pace(timing, substeps, rates.tolist(), strides, guesses)
