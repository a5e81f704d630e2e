"""Pass a dataset's observations through a function, a few at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from latent_ssm.data.arrays import check_finite
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.model.arguments import typed_for

READ_BYTES = 1 << 20  # of raw observations at a time, to stay in the processor's cache
SAMPLE_VALUES = 12 << 20  # in a sample of rows that is held in memory


def stream_alone(data: Trajectories, index: int) -> Trajectories:
    stream = data.description.streams[index]
    description = data.description.model_copy(update={"streams": (stream,)})
    return replace(data, description=description, streams={stream.name: data.streams[stream.name]})


def sample_stretches(data: Trajectories, rows: int, piece: int, seed: list[int]) -> Trajectories:
    """All of `data` if it has at most `rows` rows, or else random stretches of up to `piece`."""
    if data.lengths.sum() <= rows:
        return data
    rng = np.random.default_rng(seed)
    sizes = np.minimum(data.lengths, piece)
    chance = data.lengths / sizes  # so that every row is as likely as any other
    episodes = rng.choice(len(data), max(1, rows // int(sizes.min())), p=chance / chance.sum())
    episodes = np.sort(episodes[: max(1, np.searchsorted(sizes[episodes].cumsum(), rows))])
    starts = data.spans[episodes, 0] + rng.integers((data.lengths - sizes + 1)[episodes])
    return data.select(np.stack([starts, starts + sizes[episodes]], axis=1))


def read_rows(data: Trajectories) -> Iterator[list[Tensor]]:
    """Every observation in order, a few at a time: one tensor for each stream."""
    count, streams = max(1, READ_BYTES // data.row_bytes), data.description.streams
    for block in data.blocks():
        arrays = [data.streams[stream.name][block] for stream in streams]
        for array in arrays:
            where = f"The block of observations from row {block.start}"
            check_finite(where, array, sensors=array.ndim == 2)
        for start in range(0, len(arrays[0]), count):
            parts = (torch.tensor(array[start : start + count]) for array in arrays)
            yield list(map(typed_for, streams, parts))


@torch.no_grad()
def map_rows(data: Trajectories, work: Callable[[list[Tensor]], Sequence[Tensor]]) -> list[Tensor]:
    """`work` on every observation."""
    results: list[Tensor] = []
    total, done = int(data.lengths.sum()), 0
    for observations in read_rows(data):
        parts = work(observations)
        results = results or [part.new_empty(total, *part.shape[1:]) for part in parts]
        for result, part in zip(results, parts, strict=True):
            result[done : done + len(part)] = part
        done += len(parts[0])
    return results


def pick_rows(data: Trajectories, rows: np.ndarray, work: Callable[[Tensor], Tensor]) -> Tensor:
    """`work` on some rows of data that has one stream."""
    (stream,), count = data.description.streams, 1 + len(rows) * data.row_bytes // (1 << 22)
    chunks = np.array_split(rows[:, None], min(len(rows), count))
    picked = (torch.from_numpy(data.stream_at(stream, chunk)[:, 0]) for chunk in chunks)
    return torch.cat([work(typed_for(stream, values)) for values in picked])


def random_rows(count: int, values_each: int, most: int = 4000) -> np.ndarray:
    """As many of `count` rows as can be held, in order."""
    kept = max(16, min(most, SAMPLE_VALUES // values_each))
    return np.sort(torch.randperm(count)[:kept].numpy())


def action_vectors(data: Trajectories, rows: np.ndarray) -> Tensor:
    """[N, m] in float64, one-hot if the actions are discrete."""
    actions, inputs = torch.from_numpy(data.actions[rows]), data.description.actions
    if inputs.discrete:
        actions = torch.nn.functional.one_hot(actions.long(), inputs.size)
    return actions.double()
