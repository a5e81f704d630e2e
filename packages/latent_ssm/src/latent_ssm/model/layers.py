"""Small building blocks shared by the networks."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import hardtanh, silu


def mlp(*widths: int, quiet: bool = False) -> nn.Sequential:
    """SiLU layers. A `quiet` network starts at zero, so it only corrects what it is added to."""
    layers = [nn.Linear(inputs, outputs) for inputs, outputs in pairwise(widths)]
    if quiet:
        nn.init.zeros_(layers[-1].weight)
        nn.init.zeros_(layers[-1].bias)
    return nn.Sequential(
        *[part for layer in layers[:-1] for part in (layer, nn.SiLU())], layers[-1]
    )


def ridge(features: Tensor, targets: Tensor, penalty: float) -> Tensor:
    """The weights [K, T] of a ridge regression from features [N, K] to targets [N, T]."""
    gram = features.T @ features + penalty * torch.eye(features.shape[1])
    return torch.linalg.solve(gram, features.T @ targets)


def no_limits(size: int) -> Tensor:
    """Lower and upper limits [2, size] that hold nothing back."""
    return torch.tensor([[-math.inf], [math.inf]]).repeat(1, size)


class Corrected(nn.Module):
    """A linear map plus a quiet MLP: precise where the truth is nearly linear."""

    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Parameter(torch.zeros(outputs, inputs))
        self.correction = mlp(inputs, width, width, outputs, quiet=True)

    def forward(self, values: Tensor) -> Tensor:
        return values @ self.linear.T + self.correction(values)


class Residual(nn.Module):
    """Two hidden layers that start at zero, to add to a linear model.

    The products of `gated` (SwiGLU) layers suit the v² and x·v terms of physics. Plain SiLU layers
    are less precise, but stray less where there is no data.
    """

    LIMIT = 8.0  # products grow fast, so inputs far outside the data are held here

    def __init__(self, inputs: int, width: int, outputs: int, gated: bool) -> None:
        super().__init__()
        self.gated = gated
        self.first = nn.Linear(inputs, (1 + gated) * width)
        self.second = nn.Linear(width, (1 + gated) * width)
        self.last = nn.Linear(width, outputs)
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)

    def on_columns(self) -> Callable[[Tensor], Tensor]:
        """The network from [inputs, B] to [outputs, B], with its weights looked up once.

        With so few features, a batch along the last axis runs a quarter faster on a CPU.
        """
        *hidden, last = [(x.bias[:, None], x.weight) for x in (self.first, self.second, self.last)]
        activation = _swiglu if self.gated else silu

        def network(values: Tensor) -> Tensor:
            values = hardtanh(values, -self.LIMIT, self.LIMIT)
            for layer in hidden:
                values = activation(torch.addmm(*layer, values))
            return torch.addmm(*last, values)

        return network


def _swiglu(values: Tensor) -> Tensor:
    gate, signal = values.chunk(2)
    return silu(gate) * signal


class Standardise(nn.Module):
    """Shift and scale each column. Both are fitted once and saved with the weights."""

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
            spread = exact.std(0, correction=0)
            self.mean.copy_(exact.mean(0))
            round_off = max(torch.finfo(rows.dtype).eps, 1e-13) * exact.abs().amax(0)
            self.scale.copy_(torch.where(spread > round_off, spread, 1.0))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.scale

    def inverse(self, values: Tensor) -> Tensor:
        return values * self.scale + self.mean


class Columns(nn.Module):
    """Standardise quantities in the user's units. An angle that wraps becomes a cosine and sine.

    The result is float32, even where `double()` keeps the digits of values far from zero.
    """

    plain: Tensor
    angles: Tensor
    order: Tensor
    radians: Tensor
    centre: Tensor
    limits: Tensor  # [2, plain]: where a sensor saturates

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
        self.register_buffer("limits", no_limits(len(plain)))

    def _unwrapped(self, values: Tensor) -> Tensor:
        if not len(self.angles):
            return values
        phase = values[..., self.angles] * self.radians - self.centre
        return torch.cat([values[..., self.plain], phase.cos(), phase.sin()], -1)

    def fit(self, rows: Tensor) -> None:
        self.centre.copy_(math.pi * ((rows[:, self.angles] * self.radians).amin(0) > -0.1))
        self.standardise.fit(self._unwrapped(rows))
        plain = rows[:, self.plain]
        ends = torch.stack([plain.amin(0), plain.amax(0)])[:, None]  # [2, 1, plain]
        # A saturated sensor reads its limit far more often than the values just inside it.
        at_end = (plain == ends).sum(1)
        near_end = ((plain - ends).abs() <= 0.02 * (ends[1] - ends[0])).sum(1)
        piled = (at_end > max(10, 0.01 * len(rows))) & (at_end > 0.6 * near_end)
        self.limits.copy_(torch.where(piled, ends[:, 0], self.limits))

    def code_limits(self) -> Tensor:
        """[2, size]: `limits`, standardised."""
        free = no_limits(2 * len(self.angles)).to(self.limits)
        return self.standardise(torch.cat([self.limits, free], 1)).float()

    def forward(self, values: Tensor) -> Tensor:
        return self.standardise(self._unwrapped(values)).float()

    def inverse(self, codes: Tensor) -> Tensor:
        values = self.standardise.inverse(codes)
        if not len(self.angles):
            return values.clamp(*self.limits)
        plain, cosine, sine = values.split([len(self.plain), *[len(self.angles)] * 2], -1)
        plain = plain.clamp(*self.limits)
        angles = (torch.atan2(sine, cosine) + self.centre) / self.radians
        return torch.cat([plain, angles], -1)[..., self.order]
