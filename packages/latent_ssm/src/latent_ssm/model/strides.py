"""Read a log that is sampled far faster than its dynamics at longer, still exact, intervals."""

import torch
from torch import Tensor

from latent_ssm.data.trajectories import Trajectories
from latent_ssm.model.reading import action_vectors


def strides_for(dt: Tensor, stride_dt: float, most: int) -> Tensor:
    """Observations in a stride, in recordings with steps of `dt` seconds."""
    return (stride_dt / dt).round().clamp(1, most).long()


def merge_steps(
    actions: Tensor, dts: Tensor, starts: Tensor, stops: Tensor
) -> tuple[Tensor, Tensor]:
    """The mean action [B, n, m] and the duration [B, n] of each run of steps.

    `actions` is [B, T, m] and `dts` [B, T]. Runs go from `starts` up to `stops`, both [B, n].
    """
    origin = actions[:, :1]  # sums of inputs far from zero would lose their digits
    seconds = dts[..., None].to(actions.dtype)
    weighted = torch.cat([(actions - origin) * seconds, seconds], -1)
    totals = torch.cat([torch.zeros_like(weighted[:, :1]), weighted.cumsum(1)], 1)
    first, last = (
        totals.gather(1, rows[..., None].expand(-1, -1, totals.shape[-1]))
        for rows in (starts, stops)
    )
    sums = last - first
    return origin + sums[..., :-1] / sums[..., -1:], sums[..., -1].to(dts.dtype)


class Strides:
    """For each row of `data`: its stride, and the mean action and the seconds in that stride."""

    def __init__(self, data: Trajectories, stride_dt: float, most: int) -> None:
        rows, lengths = data.rows, torch.from_numpy(data.lengths)
        last = (lengths.cumsum(0) - 1).repeat_interleave(lengths)
        here = torch.arange(len(rows))
        time = torch.from_numpy(data.time[rows])
        usual = torch.stack([part.diff().mean() for part in time.split(lengths.tolist())])
        strides = strides_for(usual.nan_to_num(1.0), stride_dt, most)
        self.strides = strides.repeat_interleave(lengths)
        self.steps_left = (last - here) // self.strides
        dts = torch.where(here < last, time.roll(-1) - time, stride_dt)
        stops = torch.maximum(torch.minimum(here + self.strides, last), here + 1)
        vectors = action_vectors(data, rows)
        actions, dts = merge_steps(vectors[None], dts[None], here[None], stops[None])
        self.actions, self.dts = actions[0], dts[0].float()

    def starts(self, length: int) -> Tensor:
        """The rows from which `length` observations, a stride apart, stay within an episode."""
        return (self.steps_left >= length - 1).nonzero()[:, 0]

    def rows(self, starts: Tensor, length: int) -> Tensor:
        steps = torch.arange(length, device=starts.device)
        return starts[:, None] + self.strides[starts, None] * steps
