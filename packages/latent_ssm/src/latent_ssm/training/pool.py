"""The rows that batches are drawn from, prepared once and kept on the training device.

Data that fits is one pool. Larger data is visited one random pool after another, so memory and the
time of a step do not depend on its size.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latent_ssm.data.arrays import check_finite
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.model.arguments import typed_for
from latent_ssm.model.network import Network
from latent_ssm.model.thinning import merge_steps, strides_for

POOL_BYTES = 384 << 20
POOL_FRAMES = 32_768
POOL_READINGS = 1_000_000
READ_BYTES = 1 << 20  # of raw observations at a time, to stay in the processor's cache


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
    count = max(1, READ_BYTES // data.row_bytes)
    for block in data.blocks():
        arrays = [data.streams[stream.name][block] for stream in data.description.streams]
        for array in arrays:
            check_finite(f"The block of observations from row {block.start}", array)
        for start in range(0, len(arrays[0]), count):
            yield [torch.tensor(array[start : start + count]) for array in arrays]


@torch.no_grad()
def map_rows(data: Trajectories, work: Callable[[list[Tensor]], list[Tensor]]) -> list[Tensor]:
    """`work` on every observation. Frames are kept in half precision, still finer than 8 bits."""
    results: list[Tensor] = []
    total, done = int(data.lengths.sum()), 0
    for observations in read_rows(data):
        parts = work(observations)
        results = results or [
            part.new_empty(total, *part.shape[1:], dtype=torch.half if part.ndim > 2 else None)
            for part in parts
        ]
        for result, part in zip(results, parts, strict=True):
            result[done : done + len(part)] = part
        done += len(parts[0])
    return results


def action_vectors(data: Trajectories, rows: np.ndarray) -> Tensor:
    actions, inputs = torch.from_numpy(data.actions[rows]), data.description.actions
    return (
        torch.nn.functional.one_hot(actions.long(), inputs.size) if inputs.discrete else actions
    ).float()


class Knots:
    """For each row of `data`: its stride, and the mean action and the time to the next knot."""

    def __init__(self, data: Trajectories, knot_dt: float, most: int) -> None:
        rows, lengths = data.rows, torch.from_numpy(data.lengths)
        last = (lengths.cumsum(0) - 1).repeat_interleave(lengths)
        here = torch.arange(len(rows))
        time = torch.from_numpy(data.time[rows])
        usual = torch.stack([part.diff().mean() for part in time.split(lengths.tolist())])
        self.strides = strides_for(usual.nan_to_num(1.0), knot_dt, most).repeat_interleave(lengths)
        self.steps_left = (last - here) // self.strides
        dts = torch.where(here < last, time.roll(-1) - time, knot_dt)
        stops = torch.maximum(torch.minimum(here + self.strides, last), here + 1)
        vectors = action_vectors(data, rows).double()
        actions, dts = merge_steps(vectors[None], dts[None], here[None], stops[None])
        self.actions, self.dts = actions[0].float(), dts[0].float()

    def starts(self, length: int) -> Tensor:
        """The rows from which `length` knots stay within an episode."""
        return (self.steps_left >= length - 1).nonzero()[:, 0]

    def rows(self, starts: Tensor, length: int) -> Tensor:
        steps = torch.arange(length, device=starts.device)
        return starts[:, None] + self.strides[starts, None] * steps


class Batch(NamedTuple):
    prepared: list[Tensor]  # each [B, L, ...]; empty when the encoder is frozen
    codes: Tensor | None  # [B, L - span + 1, Q], when it is
    actions: Tensor  # [B, L - 1, m]
    dts: Tensor  # [B, L - 1]
    targets: list[Tensor]  # the last observation of each learned stream, for the decoder
    starts: Tensor  # [B]


class Pool(Knots):
    def __init__(self, model: Network, data: Trajectories, for_decoder: bool = False) -> None:
        super().__init__(data, model.architecture.knot_dt, model.architecture.stride)
        self.model, self.data = model, data
        self.device = model.action_low.device
        self.strides, self.actions, self.dts = (
            tensor.to(self.device) for tensor in (self.strides, self.actions, self.dts)
        )
        streams = len(data.description.streams)
        cached = map_rows(data, lambda rows: _cacheable(model, rows, for_decoder))
        self.prepared, self.targets = cached[:streams], cached[streams:]
        self.codes: Tensor | None = None

    @torch.no_grad()
    def freeze(self) -> None:
        """Encode every row once, as the start of `encoder.span` knots, for batches to reuse."""
        encoder, span = self.model.encoder, self.model.encoder.span
        size = max(16, (1 << 20) // sum(values[0].numel() for values in self.prepared))
        parts = []
        for starts in torch.arange(len(self.dts), device=self.device).split(size):
            rows = self.rows(starts, span).clamp(max=len(self.dts) - 1)
            parts.append(encoder([values[rows].float() for values in self.prepared])[:, 0])
        self.codes = torch.cat(parts)

    def batch(self, starts: Tensor, length: int) -> Batch:
        rows = self.rows(starts, length)
        frozen, coded = self.codes, length - self.model.encoder.span + 1
        return Batch(
            [values[rows].float() for values in self.prepared] if frozen is None else [],
            None if frozen is None else frozen[rows[:, :coded]],
            self.actions[rows[:, :-1]],
            self.dts[rows[:, :-1]],
            [values[rows[:, -1]].float() for values in self.targets],
            starts,
        )


def _cacheable(model: Network, observations: list[Tensor], for_decoder: bool) -> list[Tensor]:
    pairs = zip(model.description.streams, observations, strict=True)
    observations = [typed_for(*pair).to(model.action_low.device) for pair in pairs]
    decoded = model.learned_streams if for_decoder else []
    return [*model.prepare(observations), *(model.converter(i)(observations[i]) for i in decoded)]


@torch.no_grad()
def pool_capacity(model: Network, data: Trajectories, for_decoder: bool) -> int:
    """The most rows that one pool takes."""
    first = [values[:1] for values in next(read_rows(data.select(data.spans[:1, :1] + [0, 1])))]
    cached = _cacheable(model, first, for_decoder)
    row_bytes = sum(part.numel() * (2 if part.ndim > 2 else 4) for part in cached)
    return min(POOL_FRAMES if model.learned_streams else POOL_READINGS, POOL_BYTES // row_bytes)
