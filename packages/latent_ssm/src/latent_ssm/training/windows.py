"""Windows of any length, for an optimiser that chooses its own."""

import numpy as np
import torch
from scipy import ndimage, stats
from torch import Tensor

from latent_ssm.data.missing import interpolated
from latent_ssm.identification.signals import starts_at_rest
from latent_ssm.model.strides import merge_steps
from latent_ssm.training.feed import Feed
from latent_ssm.training.pool import Batch, Pool

SOON, SPIKE = 50, 2  # steps of a forecast; rows of an excursion that may be a sensor's fault
FAVOUR = 0.8  # the farthest 1% of the windows are then drawn five times as often as the average


def _resting(pool: Pool) -> list[int]:
    """The first rows of the stretches that start at rest."""
    assert pool.codes is not None
    lengths = pool.data.lengths.tolist()
    stretches = zip(*(x.cpu().split(lengths) for x in (pool.codes, pool.actions)), strict=True)
    at_rest = [starts_at_rest(interpolated(y.numpy()), u.numpy()) for y, u in stretches]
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


def favouring_extremes(pool: Pool) -> Tensor:
    """[N]: a chance for the window from each row, which rises with how far out it soon goes.

    The edges of the range are seldom visited. A network would trade them for a little gain in the
    middle, though they show the most of a nonlinearity, and forecasts beyond the data rest on them.
    """
    assert pool.codes is not None
    timing, codes = pool.model.timing, interpolated(pool.codes.cpu().numpy())
    codes = np.delete(codes, pool.model.layout.integrators, 1)  # their level says nothing
    far = np.abs((codes - codes.mean(0)) / (codes.std(0) + 1e-9)).max(1, initial=0)
    far = ndimage.minimum_filter1d(far, SPIKE + 1)
    peaks = ndimage.maximum_filter1d(far, SOON * timing.stride)
    ranks = stats.rankdata(-np.roll(peaks, -(timing.lags + SOON // 2) * timing.stride)) / len(far)
    chances = (ranks + 0.01) ** -FAVOUR
    # Half are drawn evenly, or a record of small signals would hardly count beside large ones.
    return torch.from_numpy(chances + chances.mean())


def draw_windows(
    feed: Feed, count: int, horizon: int, generator: torch.Generator, chances: Tensor | None = None
) -> Batch:
    """One from each of `count` parts of the pool with equal `chances` [N], in a random order.

    A window may go on past its stretch, with no readings. Otherwise the end of a short log would
    hardly count. A stretch that starts at rest is taken to have rested for half a window before.
    """
    pool, stage, lags = feed.pool, feed.stage, feed.model.timing.lags
    assert pool.codes is not None
    length = lags + min(horizon * stage.merged, feed.most_horizon)
    length = min(length, int(pool.steps_left.max()) + 1)
    starts = pool.starts(min(length, lags + 1 + feed.model.layout.feedthrough))
    waits: Tensor = torch.zeros_like(starts)  # steps by which a window begins before its row
    for first in _resting(pool) if stage.from_rest else ():
        if first in starts:
            starts = torch.cat([starts, torch.full((length // 2,), first)])
            waits = torch.cat([waits, 1 + torch.arange(length // 2)])
    count = min(count, len(starts))
    places = torch.randperm(count, generator=generator) + torch.rand(count, generator=generator)
    totals = (torch.ones(len(starts)) if chances is None else chances[starts]).double().cumsum(0)
    chosen = torch.searchsorted(totals, places.double() * totals[-1] / count)
    chosen = chosen.clamp(max=len(starts) - 1)
    steps = (torch.arange(length) - waits[chosen, None]).clamp(min=0).to(pool.device)
    left, starts = pool.steps_left[starts[chosen], None].to(steps), starts[chosen].to(steps)
    rows = starts[:, None] + pool.strides[starts, None] * steps.minimum(left)
    acting = rows[:, :-1].minimum(starts[:, None] + pool.strides[starts, None] * (left - 1))
    codes, span = pool.codes[rows[:, : length + 1 - feed.model.span]], feed.model.span
    beyond = steps[:, span - 1 :] > left - int(feed.model.layout.feedthrough)
    codes = codes.masked_fill(beyond[..., None], torch.nan)
    batch = Batch([], codes, pool.actions[acting], pool.dts[acting], [], starts)
    return batch if stage.merged == 1 else _merged(batch, lags, stage.merged)
