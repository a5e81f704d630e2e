"""Estimate how a log's clock is shifted from its video's, from how the inputs move the picture.

An input accelerates what the camera sees, in a direction that depends on the pose. So at the
right shift, the input is close to a linear function of the picture's acceleration, its products
with the pose, the pose itself and the velocity. Both sides are smoothed alike, which removes the
camera's noise and keeps the equation.

A few sines fit almost perfectly at any shift, since a mix of pose and velocity can take any
phase. So an input that repeats, or is two sines, is no evidence. A shift counts only if the others
leave a real share of the inputs unexplained.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d, minimum_filter1d, uniform_filter1d

from latent_ssm.data.readers.frames import Frames

REACH = 1000  # frames searched on either side
MAX_FRAMES = 20_000
MAX_ROWS = 1000  # of the regression, spread over those frames
MIN_ROWS = 50
MAX_INPUTS = 8
COMPONENTS = 4
BLUR = 0.3  # of the picture's side
WIDTHS = (0.7, 1.5, 3.0, 6.0, 12.0)  # of the smoothing, in frames
SUBDIVISIONS = 16  # of a frame, to which the inputs are resampled
SHIFTS_AT_ONCE = 100
PEAKS = 6  # promising shifts that are examined closely
FOLDS = 10
# Below this share of the inputs, a misfit says more of the equation's faults than of the shift.
MODEL_ERROR = 0.02
LOCAL_ERROR = 1e-3  # the same, between shifts a frame apart, where those faults nearly cancel
RIVAL_MARGIN = np.log(1.75)  # on held-out rows
SCAN_MARGIN = np.log(1.1)  # on all rows, over every other shift
CHANCE = 30  # over the independent samples: the lead that luck can give
NEIGHBOUR_MARGIN = np.log(1.25)


class _Take(NamedTuple):
    time: np.ndarray  # [F], evenly spaced
    pose: np.ndarray  # [F, COMPONENTS]


class _Peak(NamedTuple):
    shift: float
    misfit: float  # the log of the share that is unexplained, on held-out rows
    sharpness: float  # how much worse the fit is a frame away
    samples: float  # independent ones


def estimate_offset(
    frames: Frames,
    time: np.ndarray,
    cuts: Sequence[int],
    log_time: np.ndarray,
    inputs: np.ndarray,
    near: float,
) -> float | None:
    """The log's time at the video's time 0, or None unless one shift clearly fits best."""
    step = float(np.median(np.diff(time)))
    reach = REACH * step
    start, stop = np.searchsorted(time + near, [log_time[0] - reach, log_time[-1] + reach])
    stop = min(stop, start + MAX_FRAMES)
    if stop - start < MIN_ROWS:
        return None
    first = max(log_time[0], time[start] + near - reach)
    last = min(log_time[-1], time[stop - 1] + near + reach)
    edges = np.arange(first, last, step / SUBDIVISIONS)
    resampled, unknown = _resample(log_time, inputs, edges, step)
    if not resampled.size:
        return None
    takes = _takes(frames, time, cuts, slice(start, stop), step)
    origin = first + step / SUBDIVISIONS / 2
    fits = (_Fit(takes, resampled, unknown, origin, step, width) for width in WIDTHS)
    clear = [peak for fit in fits if (peak := fit.clear_peak(near))]
    if not clear:
        return None
    shift = max(clear, key=lambda peak: peak.sharpness).shift
    if any(abs(peak.shift - shift) > 3 * step for peak in clear):
        return None
    return round(shift, 2 - int(np.floor(np.log10(step)))) + 0.0  # no negative zero


def _resample(
    log_time: np.ndarray, inputs: np.ndarray, edges: np.ndarray, step: float
) -> tuple[np.ndarray, np.ndarray]:
    """The mean between `edges` of each input that varies [inputs, N], and the log's gaps [N]."""
    means: list[np.ndarray] = []
    unknown = np.zeros(len(edges), bool)[1:]
    for column in inputs.T:
        known = np.isfinite(column)
        if known.sum() > 1 and np.ptp(column[known]) and len(means) < MAX_INPUTS:
            time, values = log_time[known], column[known].astype(float)
            values, held = (values - values.mean()) / values.std(), np.diff(time)
            integral = np.append(0, np.cumsum(values[:-1] * held))
            mean = np.diff(np.interp(edges, time, integral)) / np.diff(edges)
            if len(mean) < MIN_ROWS or _is_two_sines(mean) or _repeats(mean):
                continue
            means.append(mean)
            gaps = held > max(step, 1.5 * np.quantile(held, 0.9, method="lower"))
            unknown |= np.r_[True, gaps, True][np.searchsorted(time, edges[1:])]
    return np.array(means), unknown


def _is_two_sines(values: np.ndarray) -> bool:
    """Whether nearly all the power lies in two lines, each of five bins under Hann's window."""
    power = np.abs(np.fft.rfft((values - values.mean()) * np.hanning(len(values)))) ** 2
    return bool(np.sort(power)[-10:].sum() >= 0.995 * power.sum())


def _repeats(values: np.ndarray) -> bool:
    """Whether the input comes round again, so that a shift by its period would fit as well."""
    values = uniform_filter1d(values, SUBDIVISIONS)[:: SUBDIVISIONS // 2]
    lags = range(1, min(len(values) // 2, 4 * REACH))
    with np.errstate(invalid="ignore", divide="ignore"):  # a stretch may be constant
        likeness = np.array([np.corrcoef(values[lag:], values[:-lag])[0, 1] for lag in lags])
    return bool((np.logical_or.accumulate(likeness < 0.5) & (likeness > 0.95)).any())


def _takes(
    frames: Frames, time: np.ndarray, cuts: Sequence[int], rows: slice, step: float
) -> list[_Take]:
    """The picture's main moving components, in each stretch without a cut or a pause."""
    pictures = np.array(list(frames.thumbnails(rows.start, rows.stop, BLUR)))  # [F, pixels]
    pictures -= pictures.mean(axis=0)
    time = time[rows]
    after_cut = np.isin(np.arange(rows.start + 1, rows.stop), cuts)
    broken = after_cut | (np.diff(time) > 3.5 * step)
    motion = np.diff(pictures, axis=0)[~broken]
    poses = pictures @ np.linalg.eigh(motion.T @ motion)[1][:, -COMPONENTS:]
    takes = []
    for part in np.split(np.arange(len(time)), np.flatnonzero(broken) + 1):
        even = np.arange(time[part[0]], time[part[-1]] + step / 2, step)
        pose = [np.interp(even, time[part], component) for component in poses[part].T]
        takes.append(_Take(even, np.transpose(pose)))
    return takes


class _Fit:
    """How well the motion explains the inputs, as a function of the shift."""

    def __init__(
        self,
        takes: list[_Take],
        inputs: np.ndarray,
        unknown: np.ndarray,
        origin: float,
        step: float,
        width: float,
    ) -> None:
        """`inputs` start at the log's time `origin`. `width` is the smoothing's, in frames."""
        self.origin, self.step, self.width = origin, step, width
        edge = int(3 * width)
        smoothed = [np.zeros((0, 2 + (COMPONENTS + 1) ** 2 + COMPONENTS))]
        for time, poses in takes:
            if len(time) > 2 * edge + 2:
                pose = np.hstack([np.ones((len(time) - 2, 1)), poses[1:-1]])
                velocity, acceleration = poses[2:] - poses[:-2], np.diff(poses, 2, axis=0)
                products = (acceleration[:, :, None] * pose[:, None]).reshape(len(pose), -1)
                columns = np.column_stack([(velocity**2).sum(axis=1), pose, velocity, products])
                columns = np.column_stack([time[1:-1], gaussian_filter1d(columns, width, axis=0)])
                smoothed.append(columns[edge:-edge])
        table = np.concatenate(smoothed)
        self.stride = len(table) // MAX_ROWS + 1
        table = table[:: self.stride]
        self.time, moved = table[:, 0], table[:, 1]
        # The relation is linear only for small moves, so large ones count for less.
        usual = max(np.median(moved), 0.1 * moved.mean(), 1e-30) if len(moved) else 1
        self.weights = 1 / (1 + moved / usual)
        self.terms = table[:, 2:] * self.weights[:, None]
        # A second difference is itself a smoothing, with a variance of 1/6 of a frame squared.
        spread = SUBDIVISIONS * np.sqrt(width**2 + 1 / 6)
        # The padding stands for all times beyond the log.
        self.inputs = np.pad(gaussian_filter1d(inputs, spread, axis=1), ((0, 0), (1, 1)))
        unknown = gaussian_filter1d(unknown.astype(float), spread, mode="constant", cval=1)
        self.known = np.pad(unknown < 0.05, 1)

    def _places(self, shifts: np.ndarray) -> np.ndarray:
        """[S, rows]: where each row falls in `inputs` and `known`."""
        places = (self.time + shifts[:, None] - self.origin) * (SUBDIVISIONS / self.step)
        return np.asarray((places + 1.5).astype(int).clip(0, len(self.known) - 1))

    def _whitened(self, places: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """[S, inputs, rows]: independent mixes of the inputs, each with a norm of 1."""
        inputs = self.inputs[:, places].swapaxes(0, 1)
        inputs = (inputs - (inputs @ weights**2)[..., None] / (weights @ weights)) * weights
        variances, mixes = np.linalg.eigh(inputs @ inputs.swapaxes(1, 2))
        scales = np.sqrt(variances.clip(0) + 1e-6 * (weights @ weights))
        return np.asarray((mixes / scales[:, None]).swapaxes(1, 2) @ inputs)

    def _examine(self, centre: float) -> _Peak | None:
        """The best shift near `centre`, judged on the rows for which the log has a record."""
        reach = int(SUBDIVISIONS * (1.5 + self.width / 2))
        shifts = centre + self.step * np.arange(-reach, reach + 1) / SUBDIVISIONS
        places = self._places(shifts)
        rows = self.known[places].all(axis=0)
        if rows.sum() < MIN_ROWS:
            return None
        basis = np.linalg.qr(self.terms[rows])[0]
        inputs = self._whitened(places[:, rows], self.weights[rows])
        misfits = _misfit(inputs, basis, LOCAL_ERROR)
        best = SUBDIVISIONS + misfits[SUBDIVISIONS:-SUBDIVISIONS].argmin()
        sharpness = min(misfits[best - SUBDIVISIONS], misfits[best + SUBDIVISIONS]) - misfits[best]
        samples = len(basis) * min(1, self.stride / (2 * self.width))
        return _Peak(float(shifts[best]), _held_out_misfit(inputs[best], basis), sharpness, samples)

    def clear_peak(self, near: float) -> _Peak | None:
        """The shift that fits clearly better than any other, if there is one."""
        if len(self.time) < MIN_ROWS:
            return None
        basis = np.linalg.qr(self.terms)[0]
        shifts = near + self.step * np.arange(-REACH, REACH, max(0.5, self.width / 2))
        ends = self.origin + np.array([0, len(self.known) * self.step / SUBDIVISIONS])
        overlaps = np.diff(np.searchsorted(self.time, ends - shifts[:, None]))[:, 0]
        shifts = shifts[overlaps >= overlaps.max() / 3]
        misfits = np.concatenate(
            [
                _misfit(self._whitened(self._places(group), self.weights), basis, MODEL_ERROR)
                for group in np.array_split(shifts, len(shifts) // SHIFTS_AT_ONCE + 1)
            ]
        )
        lows = np.flatnonzero(misfits == minimum_filter1d(misfits, 7))
        lows = lows[misfits[lows].argsort()[:PEAKS]]
        peaks = [self._examine(shift) for shift in shifts[lows]]
        if not any(peaks):
            return None
        best, *others = sorted(filter(None, peaks), key=lambda peak: peak.misfit)
        rivals = [peak.misfit for peak in others if abs(peak.shift - best.shift) > self.step]
        scan_lead = misfits[lows[1:]].min(initial=0) - misfits[lows[0]]
        # Without the scan's support, a rival may be among the shifts that were not examined.
        margin = RIVAL_MARGIN * (1 if best is peaks[0] and scan_lead > SCAN_MARGIN else 2.5)
        clear = min(rivals, default=0) - best.misfit > max(margin, CHANCE / best.samples)
        return best if clear and best.sharpness > NEIGHBOUR_MARGIN else None


def _misfit(inputs: np.ndarray, basis: np.ndarray, floor: float) -> np.ndarray:
    """[S]: the log of the share of each input [S, inputs, rows] outside `basis`, summed."""
    explained = np.linalg.svd(inputs @ basis, compute_uv=False) ** 2
    return np.asarray(np.log((1 - explained + floor) / (1 + floor)).sum(axis=1))


def _held_out_misfit(inputs: np.ndarray, basis: np.ndarray) -> float:
    """The same for one shift, with each stretch of rows predicted from the others."""
    errors, total = [], inputs @ basis
    for rows in np.array_split(np.arange(len(basis)), FOLDS):
        own = basis[rows]
        gram = 1.01 * np.eye(basis.shape[1]) - own.T @ own  # of the other rows, with a ridge
        gains = np.linalg.solve(gram, (total - inputs[:, rows] @ own).T)
        errors.append(inputs[:, rows] - (own @ gains).T)
    # A mix that never varies, as of two equal inputs, has nothing to explain.
    residuals = np.hstack(errors)
    left = residuals @ residuals.T + np.eye(len(inputs)) - inputs @ inputs.T
    shares = np.linalg.eigvalsh(left).clip(0, 1)
    return float(np.log((shares + MODEL_ERROR) / (1 + MODEL_ERROR)).sum())
