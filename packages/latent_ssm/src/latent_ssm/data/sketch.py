"""Recognise rows in any recording that repeats them, however it was cut, from a few hashes."""

from itertools import pairwise

import numpy as np

from latent_ssm.data.trajectories import Trajectories

RUN = 16  # changes of the observation in a row, with their spacing, that are no coincidence
MOST_ANCHORS = 8192
MOST_ON_DISK = 1024  # each of which reads two runs of rows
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
    """Anchors [A, 3]: the hash of a run, and the rows before and from it that it stands for."""
    in_memory = all(isinstance(values, np.ndarray) for values in data.streams.values())
    quick = in_memory and not data.description.has_camera
    spacing = max(RUN, int(data.lengths.sum()) // (MOST_ANCHORS if quick else MOST_ON_DISK))
    anchors = [np.zeros((0, 3), np.int64)]
    for start, stop in data.spans[data.lengths > RUN].tolist():
        pieces = [(start, stop)]
        if not quick and spacing > 4 * RUN:
            pieces = [(row, min(row + 2 * RUN, stop)) for row in range(start, stop, spacing)]
        hashes, rows = map(np.concatenate, zip(*(_runs(data, *x) for x in pieces), strict=True))
        kept = np.unique((rows - start) // spacing, return_index=True)[1]
        hashes, rows = hashes[kept], rows[kept]
        # An anchor reaches to its neighbours' runs, either of which a cut may have broken.
        ends = np.minimum(np.append(rows[2:], [stop, stop])[: len(rows)] + RUN, stop)
        anchors.append(np.stack([hashes, rows - np.append(start, rows)[:-1], ends - rows], 1))
    return np.concatenate(anchors)


def find(data: Trajectories, anchors: np.ndarray) -> tuple[Spans, Spans]:
    """The spans of `data` that repeat sketched rows, and the others."""
    anchors = anchors[np.argsort(anchors[:, 0])]
    known: Spans = []
    others: Spans = []
    for start, stop in data.spans.tolist():
        hashes, rows = _runs(data, start, stop)
        found = np.isin(hashes, anchors[:, 0])
        _, before, after = anchors[np.searchsorted(anchors[:, 0], hashes[found])].T
        depth = np.zeros(stop - start + 1, int)
        np.add.at(depth, (rows[found] - start - before).clip(0), 1)
        np.add.at(depth, (rows[found] + after).clip(max=stop) - start, -1)
        covered = depth[:-1].cumsum() > 0
        for first, last in pairwise([0, *(np.flatnonzero(np.diff(covered)) + 1), stop - start]):
            (known if covered[first] else others).append((start + first, start + last))
    return known, others
