"""A linear system that starts as the layout's prior, plus a network that starts at zero.

All of it is free to learn, so first-order systems and delays fit too.
"""

import torch
from torch import Tensor, nn

from latent_ssm.model.fields.base import Field, register_field
from latent_ssm.model.layers import Residual, mlp
from latent_ssm.model.layouts.base import Layout
from latent_ssm.model.solvers import Rate


class StructuredField(Field):
    """s' = A s + B d + a learned term, for the drive d = (1, u, φ(u))."""

    freedom: Tensor
    read: Tensor | None

    def __init__(self, layout: Layout, bends: int) -> None:
        super().__init__(layout)
        a, b, freedom = layout.prior()
        self.bend = mlp(layout.inputs, 16, bends) if bends else None
        self.linear = nn.Parameter(a)
        self.forcing = nn.Parameter(nn.functional.pad(b, (1, bends)))
        self.register_buffer("freedom", freedom, persistent=False)
        read = layout.read[:, None].clone() if layout.integrators else None
        self.register_buffer("read", read, persistent=False)

    def drive(self, actions: Tensor) -> Tensor:
        parts = [actions.new_ones(*actions.shape[:-1], 1), actions]
        return torch.cat(parts if self.bend is None else [*parts, self.bend(actions)], -1)

    def bind(self, drives: Tensor) -> Rate:
        forced, learned = self.forcing @ drives.T, self.learned(drives.T.contiguous())
        matrix, freedom, read = self.linear, self.freedom, self.read

        def rate(states: Tensor) -> Tensor:
            states = states if read is None else states * read
            return torch.addmm(forced, matrix, states).addcmul(learned(states), freedom)

        return rate

    def learned(self, drives: Tensor) -> Rate:
        """The learned term, while `drives` [d, B] are held."""
        raise NotImplementedError


@register_field("mlp")
class MlpField(StructuredField):
    """The learned term is an MLP g(s, u). It strays little where there is no data."""

    def __init__(self, layout: Layout, width: int) -> None:
        super().__init__(layout, bends=0)
        self.network = Residual(layout.size + layout.inputs, width, layout.size, gated=False)

    def learned(self, drives: Tensor) -> Rate:
        network, actions = self.network.on_columns(), drives[1:]
        return lambda states: network(torch.cat([states, actions]))


@register_field("gated")
class GatedField(StructuredField):
    """The learned term is G(s) d. The products in G's layers suit the terms of mechanics."""

    def __init__(self, layout: Layout, width: int) -> None:
        super().__init__(layout, bends=min(layout.inputs, 2))
        self.network = Residual(layout.size, width, self.forcing.numel(), gated=True)

    def learned(self, drives: Tensor) -> Rate:
        network, weights, shape = self.network.on_columns(), drives[:, None], self.forcing.T.shape
        return lambda states: (network(states).view(*shape, -1) * weights).sum(0)
