"""Recognise rows in any recording that repeats them, however it was cut, from a few hashes."""

from itertools import pairwise

import numpy as np

from latent_ssm.data.trajectories import Trajectories

RUN = 16  # changes of the observation in a row, with their spacing, that are no coincidence
MOST_ANCHORS = 8192
MOST_ON_DISK = 1024  # each of which reads two runs of rows
MANY = 32  # anchors in their places, as where a recording was spliced into another
MOST_GUESSES = 256  # at where a stretch lies, beyond one for each
Spans = list[tuple[int, int]]


def _signatures(data: Trajectories) -> np.ndarray:
    """A hash [N] of each row's observations."""
    parts = []
    for block in data.blocks():
        signatures = np.zeros(block.stop - block.start, np.uint64)
        for stream in data.description.streams:
            rows = data.streams[stream.name][block].reshape(len(signatures), -1)
            if rows.dtype != np.uint8:
                rows = np.ascontiguousarray(rows, "f8" if stream.dtype == "float64" else "f4")
                rows = rows.view(np.uint32)
            signatures = signatures * np.uint64(31) + np.einsum(
                "ij,j->i", rows, _odd(rows.shape[1])
            )
        parts.append(signatures)
    return np.concatenate(parts)


def _odd(count: int) -> np.ndarray:
    """Weights for a hash. NumPy keeps a bit generator's raw stream the same in every version."""
    return np.random.PCG64(0).random_raw(count) | np.uint64(1)


def _runs(data: Trajectories, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
    """The hash and the first row of each run. Rows at rest tell nothing, and so start none."""
    signatures = _signatures(data.select([start, stop]))
    changes = np.flatnonzero(np.diff(signatures)) + 1
    if len(changes) <= RUN:
        return np.zeros(0, np.int64), changes[:0]
    events = signatures[changes[:-1]] + np.diff(changes).astype(np.uint64)
    return np.convolve(events, _odd(RUN), "valid").view(np.int64), start + changes[:-RUN]


def sketch(data: Trajectories) -> np.ndarray:
    """Anchors [A, 4]: a run's hash, row and number in its stretch, and the stretch's length."""
    in_memory = all(isinstance(values, np.ndarray) for values in data.streams.values())
    quick = in_memory and not data.description.has_camera
    spacing = max(RUN, int(data.lengths.sum()) // (MOST_ANCHORS if quick else MOST_ON_DISK))
    anchors = [np.zeros((0, 4), np.int64)]
    for start, stop in data.spans[data.lengths > RUN].tolist():
        pieces = [(start, stop)]
        if not quick and spacing > 4 * RUN:
            pieces = [(row, min(row + 2 * RUN, stop)) for row in range(start, stop, spacing)]
        hashes, rows = map(np.concatenate, zip(*(_runs(data, *x) for x in pieces), strict=True))
        kept = np.unique((rows - start) // spacing, return_index=True)[1]
        lengths = np.full(len(kept), stop - start)
        anchors.append(
            np.stack([hashes[kept], rows[kept] - start, np.arange(len(kept)), lengths], 1)
        )
    return np.concatenate(anchors)


def _overlap(anchors: np.ndarray, hashes: np.ndarray, rows: np.ndarray) -> slice:
    """The rows of a sketched stretch that runs repeat, given their `hashes` and `rows` in it.

    A machine with no noise repeats single motions exactly, so most of the anchors that could
    match must do so, or else very many.
    """
    due, places = anchors[:, 1], rows.searchsorted(anchors[:, 1]).clip(max=len(rows) - 1)
    (found,) = np.nonzero((rows[places] == due) & (hashes[places] == anchors[:, 0]))
    possible = np.count_nonzero((rows[0] <= due) & (due <= rows[-1]))
    if len(found) <= min(possible / 2, MANY):
        return slice(0, 0)
    # It reaches to the neighbouring runs, either of which a cut may have broken.
    first = due[found[0] - 1] if found[0] else 0
    return slice(first, due[found[-1] + 2] + RUN if found[-1] + 2 < len(due) else anchors[0, 3])


def find(data: Trajectories, anchors: np.ndarray) -> tuple[Spans, Spans]:
    """The spans of `data` that repeat sketched rows, and the others."""
    stretches = np.split(anchors, np.flatnonzero(anchors[:, 2] == 0))
    owners, order = np.cumsum(anchors[:, 2] == 0), np.argsort(anchors[:, 0], kind="stable")
    ordered = anchors[order, 0]
    known: Spans = []
    others: Spans = []
    for start, stop in data.spans.tolist():
        hashes, rows = _runs(data, start, stop)
        found = np.isin(hashes, ordered)
        met = order[ordered.searchsorted(hashes[found])]
        places = np.stack([owners[met], rows[found] - anchors[met, 1]], 1)
        places, votes = np.unique(places, axis=0, return_counts=True)
        covered = np.zeros(stop - start, bool)
        for owner, origin in places[np.argsort(-votes)[: len(stretches) + MOST_GUESSES]]:
            part = _overlap(stretches[owner], hashes, rows - origin)
            covered[slice(*(max(0, origin - start + x) for x in (part.start, part.stop)))] = True
        for first, last in pairwise([0, *(np.flatnonzero(np.diff(covered)) + 1), stop - start]):
            (known if covered[first] else others).append((start + first, start + last))
    return known, others
