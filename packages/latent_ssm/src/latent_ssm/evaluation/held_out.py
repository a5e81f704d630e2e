"""Keep what a run trained on out of its score, even where the recording was cut differently."""

from typing import NamedTuple

import numpy as np

from latent_ssm.data import splits
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.errors import LatentSSMError
from latent_ssm.evaluation.matching import read_for
from latent_ssm.model.api import LatentSSM

MOST_EPISODES = 1000  # telling whether an episode was trained on reads two of its frames
RUN_LENGTH = 24  # equal observations in a row that are no coincidence, if they keep changing


class Parts(NamedTuple):
    seen: Trajectories  # of the data given
    held: Trajectories  # the rest of it
    trained: Trajectories | None  # what the run trained on, if that is at hand


def divide(model: LatentSSM, data: Trajectories) -> Parts:
    seen, held = _by_fingerprint(model, data)
    if len(seen) and _trained_rows(model) == seen.lengths.sum():
        return Parts(seen, held, seen)
    trained = _training_data(model)
    if trained is None:
        return Parts(seen, held, seen if len(seen) else None)
    if _in_memory(held) and _in_memory(trained):
        shared, rest = _by_content(held, trained)
        seen, held = seen.select([*seen.spans.tolist(), *shared]), held.select(rest)
    return Parts(seen, held, trained)


def _trained_rows(model: LatentSSM) -> int:
    parts = model.spec.trained_parts.values()
    return sum(last - first for stretches in parts for first, last in stretches)


def _by_fingerprint(model: LatentSSM, data: Trajectories) -> tuple[Trajectories, Trajectories]:
    if len(data) > MOST_EPISODES:
        data = data[np.sort(np.random.default_rng(0).permutation(len(data))[:MOST_EPISODES])]
    return splits.separate(data, model.spec.trained_parts)


def _training_data(model: LatentSSM) -> Trajectories | None:
    """What the run trained on, if its files are still where they were."""
    if not model.spec.data_files:
        return None
    try:
        trained, _ = _by_fingerprint(model, read_for(model, model.spec.data_files).data)
    except (LatentSSMError, OSError):
        return None
    return trained if len(trained) else None


def _in_memory(data: Trajectories) -> bool:
    return all(isinstance(values, np.ndarray) for values in data.streams.values())


def _signatures(data: Trajectories, start: int, stop: int) -> np.ndarray:
    """A hash [stop - start] of each row's observations."""
    signatures = np.zeros(stop - start, np.uint64)
    for values in data.streams.values():
        rows = values[start:stop].reshape(stop - start, -1)
        words = rows if rows.dtype == np.uint8 else rows.astype(np.float32).view(np.uint32)
        weights = np.random.default_rng(0).integers(1 << 63, size=rows.shape[1], dtype=np.uint64)
        signatures = signatures * np.uint64(31) + np.einsum("ij,j->i", words, weights)
    return signatures


def _runs(signatures: np.ndarray) -> np.ndarray:
    """A hash of each `RUN_LENGTH` rows that follow one another."""
    if len(signatures) < RUN_LENGTH:
        return signatures[:0]
    weights = np.random.default_rng(1).integers(1 << 63, size=RUN_LENGTH, dtype=np.uint64)
    return np.convolve(signatures, weights, "valid")


def _by_content(
    data: Trajectories, trained: Trajectories
) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
    """The spans of `data` that repeat observations of `trained`, and the others."""
    known = np.sort(np.concatenate([_runs(_signatures(trained, *s)) for s in trained.spans]))
    shared, rest = [], []
    for start, stop in data.spans.tolist():
        signatures, row = _signatures(data, start, stop), start
        runs = _runs(signatures)
        found = known.searchsorted(runs, "right") > known.searchsorted(runs)
        for first, last in np.flatnonzero(np.diff(found, prepend=0, append=0)).reshape(-1, 2):
            end = last + RUN_LENGTH - 1
            if np.count_nonzero(np.diff(signatures[first:end])) >= RUN_LENGTH // 2:  # not at rest
                rest.append((row, start + first))
                shared.append((max(row, start + first), start + end))
                row = start + end
        rest.append((row, stop))
    return shared, [(start, stop) for start, stop in rest if stop > start]
