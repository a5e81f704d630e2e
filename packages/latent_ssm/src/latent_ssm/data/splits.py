"""Cut recordings at gaps, hold part of them out, and recognise later what was trained on."""

import hashlib
from itertools import pairwise

import numpy as np

from latent_ssm.data.missing import interpolated
from latent_ssm.data.trajectories import Trajectories

# For each episode's fingerprint, the stretches of it (first, one past the last) that trained.
TrainedParts = dict[str, list[tuple[int, int]]]
MIN_EPISODES_TO_SPLIT = 8
MOST_BLOCKS = 20
MOST_RANGE_ROWS = 5000
LITTLE_NOVELTY = 0.02


def find_gaps(times: np.ndarray) -> np.ndarray:
    """Indices of the stamps that follow a pause far longer than this recording's usual steps."""
    steps = np.diff(times)
    if not len(steps) or steps.max() <= 3.5 * steps.min():
        return np.zeros(0, np.int64)
    # The second bound keeps a recording whose steps are all uneven in one piece.
    usual, long = np.quantile(steps, [0.5, 0.9], method="lower")
    return np.flatnonzero(steps > max(3.5 * usual, 2.5 * long)) + 1


def split_at_gaps(data: Trajectories) -> Trajectories:
    spans: list[tuple[int, int]] = []
    for start, stop in data.spans.tolist():
        spans += pairwise([start, *(start + find_gaps(data.time[start:stop])), stop])
    return data.select(spans)


def split(data: Trajectories, fraction: float, window: int) -> tuple[Trajectories, Trajectories]:
    """Training and validation parts, each stretch of which holds `window` observations or more.

    Whole episodes are held out if there are enough of like length, and otherwise a block of each.
    The split depends on the data alone, so that every seed is judged on the same part.
    """
    data = data.select(data.spans[data.lengths >= window])
    lengths = data.lengths
    if len(data) >= MIN_EPISODES_TO_SPLIT and lengths.max() <= 0.25 * lengths.sum():
        return _split_episodes(data, fraction)
    held = np.maximum(np.round(fraction * lengths).astype(np.int64), window)
    held[lengths - held < window] = 0
    if not held.any() and len(data) > 1:
        return _split_episodes(data, fraction)
    training, validation = [], []
    for (start, stop), count in zip(data.spans.tolist(), held.tolist(), strict=True):
        first = _held_block(data, start, stop, count, window) if count else stop
        validation.append((first, first + count))
        training += [(start, first), (first + count, stop)]
    kept, held_out = ([(a, b) for a, b in spans if b > a] for spans in (training, validation))
    return data.select(kept), data.select(held_out)


def _held_block(data: Trajectories, start: int, stop: int, count: int, window: int) -> int:
    """The first row of an episode's last block of `count` rows that suits validation.

    Logs often end at rest, and a block at rest cannot tell a good model from a bad one. A block
    with the only visit to some range of an input or a sensor is better learned from.
    """
    firsts = np.arange(stop - count, start + window - 1, -count)[:MOST_BLOCKS]
    motion = _motion(data, firsts[:, None] + np.linspace(0, count - 1, 8).astype(int))
    novelty = np.where(
        motion >= 0.3 * motion.mean(), _novelty(data, start, stop, firsts, count), np.inf
    )
    return int(firsts[np.argmax(novelty <= novelty.min() + LITTLE_NOVELTY)])


def _motion(data: Trajectories, rows: np.ndarray) -> np.ndarray:
    """[blocks]: how much the observations change along `rows` [blocks, n], relative to usual."""
    motion = np.zeros(len(rows))
    for values in data.streams.values():
        thin = 1 + int(np.prod(values.shape[1:])) // 4096
        shown = np.array(
            [[values[r : r + 1].ravel()[::thin].astype(float) for r in b] for b in rows]
        )
        if np.isnan(shown).any():
            span = values[rows.min() : rows.max() + 1]
            shown = interpolated(span[:, ::thin].astype(float))[rows - rows.min()]
        moves = np.abs(np.diff(shown, axis=1)).mean(1)  # [blocks, values]
        motion += (moves / (moves.mean(0) + 1e-12)).mean(1)
    return motion


def _novelty(
    data: Trajectories, start: int, stop: int, firsts: np.ndarray, count: int
) -> np.ndarray:
    """[blocks]: the largest share of an input's or a sensor's range that each alone covers."""
    shown = slice(start, stop - 1, 1 + (stop - start) // MOST_RANGE_ROWS)
    rows = np.arange(start, stop - 1, shown.step)
    signals = [values for values in data.streams.values() if len(values.shape) == 2]
    columns = np.column_stack([values[shown] for values in (data.actions, *signals)])
    columns = interpolated(columns.astype(float))
    rests = (columns[(rows < first) | (rows >= first + count)] for first in firsts)
    lost = np.ptp(columns, axis=0) - [np.ptp(rest, axis=0) for rest in rests]
    return np.asarray((lost / (np.ptp(columns, axis=0) + 1e-30)).max(1, initial=0))


def _split_episodes(data: Trajectories, fraction: float) -> tuple[Trajectories, Trajectories]:
    order = np.random.default_rng(0).permutation(len(data))
    count = max(1, round(fraction * len(data)))
    return data[np.sort(order[count:])], data[np.sort(order[:count])]


def _fingerprint(data: Trajectories, start: int, stop: int) -> str:
    digest = hashlib.blake2b(str(stop - start).encode(), digest_size=8)
    digest.update(data.actions[start : stop - 1].astype(np.float32).tobytes())
    for row in (start, (start + stop) // 2):
        for values in data.streams.values():
            digest.update(values[row : row + 1].astype(np.float32).tobytes())
    return digest.hexdigest()


def trained_parts(data: Trajectories, training: Trajectories) -> TrainedParts:
    """Where `training`, a selection of `data`, lies, in terms that survive copying the episodes."""
    parts: TrainedParts = {}
    for start, stop in data.spans.tolist():
        inside = (training.spans[:, 0] >= start) & (training.spans[:, 1] <= stop)
        if inside.any():
            stretches = (training.spans[inside] - start).tolist()
            parts[_fingerprint(data, start, stop)] = [(first, last) for first, last in stretches]
    return parts


def separate(data: Trajectories, parts: TrainedParts) -> tuple[Trajectories, Trajectories]:
    """The stretches of `data` that a run trained on, and the rest. Both are cut at gaps."""
    seen, unseen = [], []
    for start, stop in data.spans.tolist():
        row = start
        for first, last in sorted(parts.get(_fingerprint(data, start, stop), [])):
            unseen.append((row, start + first))
            seen.append((start + first, start + last))
            row = start + last
        unseen.append((row, stop))
    unseen = [(start, stop) for start, stop in unseen if stop > start]
    return split_at_gaps(data.select(seen)), split_at_gaps(data.select(unseen))
