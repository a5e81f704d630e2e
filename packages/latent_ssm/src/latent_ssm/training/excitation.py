"""Whether a recording can show what each of its inputs does. No model is consulted."""

from typing import NamedTuple

import numpy as np
from scipy.fft import next_fast_len, rfft

from latent_ssm.model.effects import Fault

FEWEST_CHANGES = 6
CHANGE = 0.05  # of an input's range
LEAST_OWN_SHARE = 0.005  # of its variance
FEWEST_SINES, MOST_SINES = 4, 8
LEFT_BY_SINES, LEFT_BY_READINGS = 0.01, 0.001  # of its variance
MOST_LAGS, MOST_TERMS, MOST_READINGS = 8, 128, 8
MOST_ROWS, CHUNK_ROWS, WAVES = 4096, 1 << 16, 96
RIDGE = 1e-9


class Log(NamedTuple):
    """Stretches end to end. The input of each stretch's last row is not read."""

    readings: np.ndarray  # [N, Q]
    inputs: np.ndarray  # [N, m]
    lengths: np.ndarray  # [E]

    def rows(self, lags: int = 0) -> np.ndarray:
        """Those that have an input, and `lags` rows before them."""
        since = np.arange(len(self.inputs)) - (self.lengths.cumsum() - self.lengths).repeat(
            self.lengths
        )
        return np.flatnonzero((since >= lags) & (since < self.lengths.repeat(self.lengths) - 1))


def find_faults(log: Log, feedthrough: bool) -> list[Fault | None]:
    """For each input, what keeps the log from showing its effect, if anything does."""
    applied = log.inputs[log.rows()]
    varied = np.ptp(applied, axis=0) > 0
    faults: list[Fault | None] = ["constant"] * len(varied)
    if not varied.any():
        return faults
    inputs = (log.inputs - applied.mean(0))[:, varied] / applied.std(0)[varied]
    log = Log(_principal(log.readings), inputs, log.lengths)
    applied = inputs[log.rows()]
    beside_others = _unexplained_by_others(applied.T @ applied / len(applied))
    shares = own_shares(log, feedthrough)
    if feedthrough:
        shares[_obeys_readings(log)] = 0
    # A thinned sine is still a sine. Thinning twice tells it from a pulse train that aliases.
    skip = 1 + int(log.lengths.max()) // MOST_ROWS
    skips = (skip, skip + 1) if skip > 1 else (1,)
    for i, index in enumerate(np.flatnonzero(varied)):
        follows = shares[i] < LEAST_OWN_SHARE
        if _changes(applied[:, i]) < FEWEST_CHANGES:
            faults[index] = "few changes"
        elif all(_is_sines(log, i, MOST_SINES if follows else FEWEST_SINES - 1, k) for k in skips):
            faults[index] = "few frequencies"
        elif follows:
            faults[index] = "collinear" if beside_others[i] < 4 * LEAST_OWN_SHARE else "feedback"
        else:
            faults[index] = None
    return faults


def _principal(readings: np.ndarray) -> np.ndarray:
    scaled = (readings - readings.mean(0)) / (readings.std(0) + 1e-12)
    if scaled.shape[1] <= MOST_READINGS:
        return np.asarray(scaled)
    axes = np.linalg.svd(scaled[:: 1 + len(scaled) // 256], full_matrices=False)[2]
    return _principal(scaled @ axes[:MOST_READINGS].T)


def _unexplained_by_others(covariance: np.ndarray) -> np.ndarray:
    return np.asarray(1 / np.linalg.inv(covariance + RIDGE * np.eye(len(covariance))).diagonal())


def _changes(values: np.ndarray) -> int:
    """How often they move clearly away from where they last stood, up to the fewest needed."""
    step = CHANGE * np.ptp(values)
    for count in range(FEWEST_CHANGES):
        if not (moved := np.abs(values - values[0]) > step).any():
            return count
        values = values[moved.argmax() :]
    return FEWEST_CHANGES


def _is_sines(log: Log, column: int, most: int, skip: int) -> bool:
    """Whether that many sines make up an input, with a phase of their own in each long stretch."""
    stretches = sorted(np.split(log.inputs[:, column], log.lengths.cumsum()[:-1]), key=len)[-8:]
    parts = [values[:-1:skip] for values in stretches if len(values) > 16 * skip]
    if not parts:
        return False
    size, speeds = next_fast_len(32 * len(parts[-1])), list[float]()
    left = [part - part.mean() for part in parts]
    # Levels that differ between stretches excite the machine, and so are never explained.
    levels = np.concatenate([part - rest for part, rest in zip(parts, left, strict=True)]).var()
    for _ in range(min(most, len(parts[-1]) // 32)):
        speeds.append(2 * np.pi * np.argmax(sum(abs(rfft(x, size)) ** 2 for x in left)) / size)
        for index, part in enumerate(parts):
            phases = np.outer(np.arange(len(part)), speeds)
            waves = np.column_stack([np.ones(len(part)), np.cos(phases), np.sin(phases)])
            left[index] = part - waves @ np.linalg.lstsq(waves, part, rcond=1e-6)[0]
        if np.concatenate(left).var() + levels < LEFT_BY_SINES * np.concatenate(parts).var():
            return True
    return False


def own_shares(log: Log, feedthrough: bool) -> np.ndarray:
    """[m]: the share of each standardised input's variance that comes from its own innovations.

    This is the variance decomposition of a vector autoregression of readings and inputs. An
    innovation is what neither the past, nor the present readings, nor the other inputs foretell.
    With `feedthrough` the present readings are an effect of the input, and so foretell nothing.
    """
    signals, outputs = np.hstack([log.readings, log.inputs]), log.readings.shape[1]
    width, typical = signals.shape[1], int(np.median(log.lengths.repeat(log.lengths)))
    lags = max(1, min(MOST_LAGS, min(MOST_TERMS, len(signals) // 8) // width, typical // 4))
    rows, size = log.rows(lags), (lags + 1) * width + 1
    if len(rows) < 2 * size:
        return np.ones(log.inputs.shape[1])  # too few to tell; held-out forecasts must decide

    def terms(at: np.ndarray) -> np.ndarray:
        """The present, then the past with the newest first, then 1."""
        lagged = signals[at[:, None] - np.arange(lags + 1)].reshape(len(at), -1)
        return np.pad(lagged, [(0, 0), (0, 1)], constant_values=1)

    chunks = map(terms, np.array_split(rows, 1 + len(rows) // CHUNK_ROWS))
    gram = sum(chunk.T @ chunk for chunk in chunks) / len(rows) + RIDGE * np.eye(size)
    weights = np.linalg.solve(gram[width:, width:], gram[width:, :width]).T
    noise = (gram[:width, :width] - weights @ gram[width:, :width]) * len(rows) / (len(rows) - size)
    first = outputs * feedthrough
    innovations = _unexplained_by_others(noise[first:, first:])[outputs - first :]

    response = np.eye(lags * width)[:, outputs:width]  # to a unit innovation of each input
    if feedthrough:
        response[:outputs] = np.linalg.solve(noise[outputs:, outputs:], noise[outputs:, :outputs]).T
    gains = np.zeros(len(innovations))
    for _ in range(min(max(typical // 4, 8), MOST_ROWS * MOST_TERMS // size)):
        gains += response[outputs:width].diagonal() ** 2
        response = np.vstack([weights[:, :-1] @ response, response[:-width]]).clip(-1e9, 1e9)

    sample = terms(rows[:: 1 + len(rows) // MOST_ROWS])
    known = np.delete(sample, range(outputs * (not feedthrough), width), 1)
    recent = log.readings.shape[1] * (not feedthrough) + width
    return np.asarray(innovations * gains * _left_by_bends(known, recent, sample[:, outputs:width]))


def _obeys_readings(log: Log) -> np.ndarray:
    """[m]: which inputs the last two readings fix, as a controller that passes for feedthrough.

    An input that is held, or is nearly white, is no such controller's.
    """
    rows = log.rows(1)
    rows = rows[:: 1 + len(rows) // MOST_ROWS]
    now, before = log.inputs[rows], log.inputs[rows - 1]
    known = np.column_stack([log.readings[rows], log.readings[rows - 1], np.ones(len(rows))])
    linear = (now - known @ np.linalg.lstsq(known, now, rcond=None)[0]).var(0)
    fixed = linear * _left_by_bends(known, known.shape[1] - 1, now) < LEFT_BY_READINGS
    inside = (now > now.min(0)) & (now < now.max(0))  # a saturated controller holds too
    held = ((now == before) & inside).sum(0) >= inside.sum(0) / 2
    return np.asarray(fixed & ~held & ((now * before).mean(0) > 0.3))


def _left_by_bends(known: np.ndarray, recent: int, inputs: np.ndarray) -> np.ndarray:
    """[m]: the share of a linear fit's misses that a curved fit leaves.

    The curves are random cosines of the first `recent` columns, and a linear law that saturates.
    """

    def fitted(features: np.ndarray, targets: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
        terms = features[rows]
        gram = terms.T @ terms + RIDGE * len(features) * np.eye(terms.shape[1])
        return np.asarray(features @ np.linalg.solve(gram, terms.T @ targets[rows]))

    waves, every = min(WAVES, len(known) // 8), slice(None)
    if len(known) < 4 * (known.shape[1] + waves):
        return np.ones(inputs.shape[1])
    rng, white = np.random.default_rng(0), np.linalg.svd(known[:, :recent], full_matrices=False)[0]
    phases = white @ rng.normal(0, np.sqrt(len(white) / recent), (recent, waves))
    curved, left = np.hstack([known, np.cos(phases + rng.uniform(0, 2 * np.pi, waves))]), []
    for target in inputs.T:
        low, high = target.min(), target.max()
        law = fitted(known, target, (low < target) & (target < high)).clip(low, high)
        features = np.column_stack([curved, law])
        misses = target - fitted(features, target, every)
        left.append(misses.var() / (1 - features.shape[1] / len(features)))
    linear = (inputs - fitted(known, inputs, every)).var(0)
    return np.asarray(np.minimum(1, (np.array(left) + RIDGE) / (linear + RIDGE)))
