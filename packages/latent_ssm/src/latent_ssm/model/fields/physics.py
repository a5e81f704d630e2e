"""The user's own equations, with or without a learned remainder."""

from torch import Tensor, cat, nn

from latent_ssm.model.fields.base import Field, register_field
from latent_ssm.model.layouts.physical import PhysicalLayout
from latent_ssm.model.solvers import Rate


@register_field("physics")
class PhysicsField(Field):
    """`width` is that of the remainder's one tanh layer, or 0."""

    def __init__(self, layout: PhysicalLayout, width: int, time_unit: float) -> None:
        super().__init__(layout)
        self.time_unit, self._equations = time_unit, [layout.equations]  # the layout stores them
        self.remainder = None
        if width:
            last = nn.Linear(width, layout.size, bias=False)
            nn.init.zeros_(last.weight)
            first = nn.Linear(layout.size + layout.inputs, width)
            self.remainder = nn.Sequential(first, nn.Tanh(), last)
            self.held_at_start = tuple(name for name, _ in self.named_parameters())

    def bind(self, drives: Tensor) -> Rate:
        rates, remainder = self._equations[0].rates(drives), self.remainder

        def rate(states: Tensor) -> Tensor:
            known = rates(states.T) * self.time_unit
            return (known if remainder is None else known + remainder(cat([states.T, drives], 1))).T

        return rate
