"""Small building blocks shared by the networks."""

from itertools import pairwise

import torch
from torch import Tensor, nn


def mlp(*widths: int, quiet: bool = False) -> nn.Sequential:
    """SiLU layers. A `quiet` network starts at zero, so it only corrects what it is added to."""
    layers = [nn.Linear(inputs, outputs) for inputs, outputs in pairwise(widths)]
    if quiet:
        nn.init.zeros_(layers[-1].weight)
        nn.init.zeros_(layers[-1].bias)
    return nn.Sequential(*[part for layer in layers[:-1] for part in (layer, nn.SiLU())], layers[-1])


class Corrected(nn.Module):
    """A linear map plus a quiet MLP: precise where the truth is nearly linear."""

    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Parameter(torch.zeros(outputs, inputs))
        self.correction = mlp(inputs, width, width, outputs, quiet=True)

    def forward(self, values: Tensor) -> Tensor:
        return values @ self.linear.T + self.correction(values)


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
            self.scale.copy_(torch.where(spread > 1e-7 * exact.abs().amax(0), spread, 1.0))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.scale

    def inverse(self, values: Tensor) -> Tensor:
        return values * self.scale + self.mean
