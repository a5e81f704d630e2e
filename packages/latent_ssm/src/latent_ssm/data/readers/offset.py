"""Estimate how a log's clock is shifted from its video's, from how the inputs move the picture.

An input accelerates what the camera sees, in a direction that depends on the pose. So at the
right shift, the input around each frame is close to a linear function of the picture's second
difference, its products with the pose, the pose itself and the velocity.
"""

from collections.abc import Sequence

import numpy as np

from latent_ssm.data.readers.frames import Frames

MAX_FRAMES = 1500  # that the fit uses, spread over the video
MIN_FRAMES = 80
MAX_INPUTS = 8
REACH = 1000  # frames searched on either side
STRIDES = (1, 3, 9)  # at a high frame rate, noise swamps the difference of adjacent frames
COMPONENTS = 4
BLUR = 0.3  # of the picture's side
RIVALS = 4  # other promising shifts that the best must beat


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
    takes = np.searchsorted(cuts, np.arange(len(time)), "right")
    for stride in STRIDES:
        middles = np.flatnonzero(takes[2 * stride :] == takes[: -2 * stride]) + stride
        shifted = time[middles] + near
        middles = middles[np.abs(shifted - shifted.clip(log_time[0], log_time[-1])) < REACH * step]
        middles = middles[:: len(middles) // MAX_FRAMES + 1]
        if len(middles) < MIN_FRAMES:
            break
        triples = middles[:, None] + stride * np.arange(-1, 2)
        offset = _Fit(frames, time, triples, log_time, inputs).best(near, step * stride)
        if offset is not None:
            return round(offset, 2 - int(np.floor(np.log10(step)))) + 0.0  # no negative zero
    return None


class _Fit:
    """How well the motion explains the inputs, as a function of the shift."""

    def __init__(
        self,
        frames: Frames,
        time: np.ndarray,
        triples: np.ndarray,
        log_time: np.ndarray,
        inputs: np.ndarray,
    ) -> None:
        pictures = np.array(
            [next(frames.thumbnails(row, row + 1, BLUR)) for row in triples.ravel().tolist()]
        ).reshape(len(triples), 3, -1)  # [F, 3, pixels]
        pictures -= pictures[:, 1].mean(axis=0)
        motion = pictures[:, 2] - pictures[:, 0]
        axes = np.linalg.eigh(motion.T @ motion)[1][:, -COMPONENTS:]
        before, pose, after = np.moveaxis(pictures @ axes, 1, 0)  # each [F, COMPONENTS]
        early, late = np.diff(time[triples]).T[:, :, None]
        acceleration = ((after - pose) / late - (pose - before) / early) / (early + late)
        # The relation is linear only for small moves, so large ones count for less.
        moved = ((after - pose) ** 2 + (pose - before) ** 2).sum(axis=1)
        self.weights = 1 / (1 + moved / max(np.median(moved), 0.1 * moved.mean(), 1e-30))
        pose = np.hstack([np.ones((len(pose), 1)), pose])
        products = (acceleration[:, :, None] * pose[:, None]).reshape(len(pose), -1)
        terms = np.hstack([pose, (after - before) / (early + late), products])
        self.terms = terms * self.weights[:, None]
        self.edges = (time[triples[:, :2]] + time[triples[:, 1:]]).T / 2  # [2, F]
        self.log_time = log_time
        varied = [u for u in inputs.T if np.nanmax(u) > np.nanmin(u)][:MAX_INPUTS]
        self.integrals = [
            np.append(0, np.cumsum(np.nan_to_num(u - np.nanmean(u))[:-1] * np.diff(log_time)))
            for u in varied
        ]

    def _covered(self, low: float, high: float) -> np.ndarray:
        """[F]: the frames that the log covers at every shift from `low` to `high`."""
        starts, ends = self.edges
        return np.asarray((starts + low >= self.log_time[0]) & (ends + high <= self.log_time[-1]))

    def misfit(self, shifts: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """[S]: the log of the share of the inputs that is left unexplained, summed over them."""
        basis, weights = np.linalg.qr(self.terms[rows])[0], self.weights[rows]
        edges = self.edges[:, rows]
        total = np.zeros(len(shifts))
        for part in np.array_split(np.arange(len(shifts)), len(shifts) // 100 + 1):
            for integral in self.integrals:
                starts, ends = np.interp(
                    edges[:, None] + shifts[part, None], self.log_time, integral
                )
                means = (ends - starts) / (edges[1] - edges[0])  # [S, F]
                means = (means - np.average(means, 1, weights**2, keepdims=True)) * weights
                explained = ((means @ basis) ** 2).sum(axis=1) / ((means**2).sum(axis=1) + 1e-20)
                total[part] += np.log(np.maximum(1 - explained, 1e-6))
        return total - len(self.integrals) * np.log1p(-basis.shape[1] / len(basis))

    def best(self, near: float, step: float) -> float | None:
        shifts = near + step * np.arange(-REACH, REACH, 0.5)
        counts = np.array([self._covered(shift, shift).sum() for shift in shifts])
        shifts = shifts[counts >= max(MIN_FRAMES, counts.max() / 3)]
        if not len(shifts) or not self.integrals:
            return None
        coarse = self.misfit(shifts, np.ones(len(self.terms), bool))
        nearby = step * np.linspace(-2, 2, 201)
        peaks = []
        for _ in range(1 + RIVALS):
            centre = shifts[coarse.argmin()]
            rows = self._covered(centre + nearby[0], centre + nearby[-1])
            if np.isfinite(coarse.min()) and rows.sum() >= MIN_FRAMES - 5:
                misfit = self.misfit(centre + nearby, rows)
                peaks.append((misfit.min(), float(centre + nearby[misfit.argmin()]), rows))
            coarse[np.abs(shifts - centre) <= 3 * step] = np.inf
        if not peaks:
            return None
        least, shift, rows = min(peaks, key=lambda peak: peak[0])
        margins = [self.misfit(shift + step * np.array([-1, 1]), rows).min() - least]
        for misfit, rival, rival_rows in peaks:
            if abs(rival - shift) >= step:
                both = rows & rival_rows  # some frames are easier than others
                pair = [least, misfit]
                if both.sum() >= MIN_FRAMES:
                    pair = [self.misfit(s + nearby[50:151:2], both).min() for s in (shift, rival)]
                margins.append(pair[1] - pair[0])
        # A good fit, and a clearly worse one a frame or more away, by more than chance allows.
        return shift if least < np.log(0.6) and min(margins) > max(0.2, 60 / rows.sum()) else None
