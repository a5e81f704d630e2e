"""Sensors that are not read at every row. A missing reading is NaN."""

from collections.abc import Iterator

import numpy as np

from latent_ssm.data.arrays import spans_of
from latent_ssm.data.trajectories import BLOCK_BYTES, Trajectories
from latent_ssm.errors import DataError

LEAST_SILENCE = 7  # rows, which the shortest usual history of sensors spans
STEPS_IN_A_SILENCE = 3  # of a slow sensor's own, so that it may lose a reading or two


def incomplete_sensors(data: Trajectories) -> Iterator[tuple[str, np.ndarray]]:
    """The name of each sensor that lacks a reading, and whether it has one at each row."""
    rows = None
    for stream in data.description.streams:
        if stream.kind == "vector" and len(data):
            values, size = data.streams[stream.name], BLOCK_BYTES // (8 * stream.channels)
            first, last = int(data.spans.min()), int(data.spans.max())
            blocks = (values[row : min(row + size, last)] for row in range(first, last, size))
            lacking = np.concatenate([np.isnan(block) for block in blocks])
            for column in np.flatnonzero(lacking.any(0)) if lacking.any() else ():
                rows = data.rows - first if rows is None else rows
                if not (known := ~lacking[rows, column]).all():
                    yield stream.column_names[column], known


def usual_silence(data: Trajectories) -> int:
    """The rows in a row that a sensor may lack before it counts as off. 0 if none is missing."""
    longest = 0
    for name, known in incomplete_sensors(data):
        if len(steps := np.diff(np.flatnonzero(known))) < LEAST_SILENCE:
            raise DataError(
                f"The sensor {name!r} has only {known.sum()} reading(s), which is too few to "
                "learn from. Leave it out with --outputs."
            )
        step = int(np.quantile(steps, 0.9, method="lower"))
        longest = max(longest, LEAST_SILENCE, STEPS_IN_A_SILENCE * step)
    return longest


def without_silences(data: Trajectories, longest: int) -> Trajectories:
    """`data` less the stretches of over `longest` rows in which a sensor is never read."""
    sensors = [known for _, known in incomplete_sensors(data)]
    if not sensors:
        return data
    rows, starts = data.rows, np.zeros(data.lengths.sum(), bool)
    starts[spans_of(data.lengths)[:, 0]] = True
    kept = np.ones(len(rows), bool)
    for known in sensors:
        runs = np.cumsum(starts | (known != np.roll(known, 1)))
        kept &= known | (np.bincount(runs)[runs] <= longest)
    edges = np.flatnonzero(starts | (kept != np.roll(kept, 1)))
    firsts, lasts = edges, np.append(edges[1:], len(rows)) - 1
    return data.select(np.stack([rows[firsts], rows[lasts] + 1], 1)[kept[firsts]])


def interpolated(values: np.ndarray) -> np.ndarray:
    """`values` [N, n] with straight lines across NaN. That serves first guesses, and no fit."""
    filled, rows = values.copy(), np.arange(len(values))
    for column in np.flatnonzero(np.isnan(values).any(0)):
        known = ~np.isnan(values[:, column])
        if known.any():
            filled[:, column] = np.interp(rows, rows[known], values[known, column])
    return np.nan_to_num(filled, copy=False)
