"""Windows of any length, for an optimiser that chooses its own."""

import torch
from torch import Tensor

from latent_ssm.identification.signals import starts_at_rest
from latent_ssm.model.strides import merge_steps
from latent_ssm.training.feed import Feed
from latent_ssm.training.pool import Batch, Pool


def _resting(pool: Pool) -> list[int]:
    """The first rows of the stretches that start at rest."""
    assert pool.codes is not None
    lengths = pool.data.lengths.tolist()
    stretches = zip(*(x.cpu().split(lengths) for x in (pool.codes, pool.actions)), strict=True)
    at_rest = [starts_at_rest(codes.numpy(), actions.numpy()) for codes, actions in stretches]
    return list((pool.data.lengths.cumsum() - lengths)[at_rest])


def _merged(batch: Batch, lags: int, merged: int) -> Batch:
    """With every `merged` steps as one, after the history and the first step."""
    assert batch.codes is not None
    (count, steps), coded = batch.dts.shape, batch.codes.shape[1]
    kept = torch.tensor([*range(lags), *range(lags, steps + 1, merged)], device=batch.dts.device)
    ends = kept[:-1].expand(count, -1), kept[1:].expand(count, -1)
    actions, dts = merge_steps(batch.actions.double(), batch.dts, *ends)
    codes = batch.codes[:, kept[steps + 1 - coded :] - (steps + 1 - coded)]
    return batch._replace(codes=codes, actions=actions.to(batch.actions), dts=dts)


def draw_windows(feed: Feed, count: int, horizon: int, generator: torch.Generator) -> Batch:
    """One from each of `count` equal parts of the pool, in a random order.

    A stretch that starts at rest is taken to have rested for half a window before that.
    """
    pool, stage, lags = feed.pool, feed.stage, feed.model.timing.lags
    assert pool.codes is not None
    length = lags + min(horizon * stage.merged, feed.most_horizon)
    length = min(length, int(pool.steps_left.max()) + 1)
    starts = pool.starts(length)
    waits: Tensor = torch.zeros_like(starts)  # steps by which a window begins before its row
    for first in _resting(pool) if stage.from_rest else ():
        if first in starts:
            starts = torch.cat([starts, torch.full((length // 2,), first)])
            waits = torch.cat([waits, 1 + torch.arange(length // 2)])
    count = min(count, len(starts))
    places = torch.randperm(count, generator=generator) + torch.rand(count, generator=generator)
    chosen = (places.double() * len(starts) / count).long().clamp(max=len(starts) - 1)
    starts, waits = starts[chosen].to(pool.device), waits[chosen, None].to(pool.device)
    rows = (pool.rows(starts, length) - waits * pool.strides[starts, None]).maximum(starts[:, None])
    codes = pool.codes[rows[:, : length + 1 - feed.model.span]]
    batch = Batch([], codes, pool.actions[rows[:, :-1]], pool.dts[rows[:, :-1]], [], starts)
    return batch if stage.merged == 1 else _merged(batch, lags, stage.merged)
