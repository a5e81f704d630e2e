"""Read a log that is sampled far faster than its dynamics at longer, still exact, intervals."""

import torch
from torch import Tensor


def strides_for(dt: Tensor, knot_dt: float, most: int) -> Tensor:
    """Observations from one knot to the next, in recordings with steps of `dt` seconds."""
    return (knot_dt / dt).round().clamp(1, most).long()


def merge_steps(
    actions: Tensor, dts: Tensor, starts: Tensor, stops: Tensor
) -> tuple[Tensor, Tensor]:
    """The mean action [B, n, m] and the duration [B, n] of each run of steps.

    `actions` is [B, T, m] and `dts` [B, T]. Runs go from `starts` up to `stops`, both [B, n].
    """
    weighted = torch.cat([actions * dts[..., None], dts[..., None]], -1)
    totals = torch.cat([torch.zeros_like(weighted[:, :1]), weighted.cumsum(1)], 1)
    first, last = (
        totals.gather(1, rows[..., None].expand(-1, -1, totals.shape[-1]))
        for rows in (starts, stops)
    )
    sums = last - first
    return sums[..., :-1] / sums[..., -1:], sums[..., -1]
