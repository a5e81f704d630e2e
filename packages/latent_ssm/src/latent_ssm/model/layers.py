"""Small building blocks shared by the networks."""

import math
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import hardtanh, silu

PAPER_DROPOUT = 0.001  # the paper gives no rate, and more is noise in the targets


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


def spread_out(points: Tensor, count: int) -> tuple[list[int], Tensor]:
    """`count` of the points [N, k], each the farthest from those before, and the widest gap."""
    chosen, distance = [0], (points - points[0]).norm(dim=1)
    for _ in range(count - 1):
        chosen.append(int(distance.argmax()))
        distance = distance.minimum((points - points[chosen[-1]]).norm(dim=1))
    return chosen, distance.max()


def no_limits(size: int) -> Tensor:
    """Lower and upper limits [2, size] that hold nothing back."""
    return torch.tensor([[-math.inf], [math.inf]]).repeat(1, size)


class Caller(nn.Module):
    """Runs any function of `module` under `functional_call`, which itself runs only `forward`."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, function: Callable[..., object], *arguments: Tensor) -> object:
        return function(*arguments)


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
