"""Between the user's units and the model's. It is fitted once, on the training split."""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from latent_ssm.data.description import Stream
from latent_ssm.model.gaps import variance_of_known


class Standardise(nn.Module):
    """Shift and scale each column.

    The result is float32, even where `double()` keeps the digits of values far from zero.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))

    def fit(self, rows: Tensor) -> None:
        """`rows` is [N, size]. A constant column keeps a scale of one."""
        if rows.numel():
            exact = rows.cpu().double()
            spread = variance_of_known(exact).sqrt()
            self.mean.copy_(exact.nanmean(0).nan_to_num())
            round_off = max(torch.finfo(rows.dtype).eps, 1e-13) * exact.nan_to_num().abs().amax(0)
            self.scale.copy_(torch.where(spread > round_off, spread, 1.0))

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) / self.scale).float()

    def inverse(self, values: Tensor) -> Tensor:
        return values * self.scale + self.mean


class Columns(nn.Module):
    """Standardise quantities in the user's units. An angle that wraps becomes a cosine and sine."""

    plain: Tensor
    angles: Tensor
    order: Tensor
    radians: Tensor
    centre: Tensor

    def __init__(self, periods: Sequence[float | None]) -> None:
        super().__init__()
        plain = [index for index, period in enumerate(periods) if not period]
        angles = [index for index, period in enumerate(periods) if period]
        self.size = len(plain) + 2 * len(angles)
        self.register_buffer("plain", torch.tensor(plain, dtype=torch.long), persistent=False)
        self.register_buffer("angles", torch.tensor(angles, dtype=torch.long), persistent=False)
        self.register_buffer("order", torch.tensor(plain + angles).argsort(), persistent=False)
        radians = torch.tensor([2 * math.pi / period for period in periods if period])
        self.register_buffer("radians", radians, persistent=False)  # per user's unit
        self.register_buffer("centre", torch.zeros(len(angles)))  # half a turn for 0 to 360
        self.standardise = Standardise(self.size)

    @classmethod
    def of(cls, stream: Stream) -> Self:
        return cls(stream.column_periods).to(getattr(torch, stream.dtype))

    def _unwrapped(self, values: Tensor) -> Tensor:
        if not len(self.angles):
            return values
        phase = values[..., self.angles] * self.radians - self.centre
        return torch.cat([values[..., self.plain], phase.cos(), phase.sin()], -1)

    def fit(self, rows: Tensor) -> None:
        self.centre.copy_(math.pi * ~(rows[:, self.angles] * self.radians <= -0.1).any(0))
        self.standardise.fit(self._unwrapped(rows))

    def forward(self, values: Tensor) -> Tensor:
        return self.standardise(self._unwrapped(values))

    def inverse(self, codes: Tensor) -> Tensor:
        values = self.standardise.inverse(codes)
        if not len(self.angles):
            return values
        plain, cosine, sine = values.split([len(self.plain), *[len(self.angles)] * 2], -1)
        angles = (torch.atan2(sine, cosine) + self.centre) / self.radians
        return torch.cat([plain, angles], -1)[..., self.order]
