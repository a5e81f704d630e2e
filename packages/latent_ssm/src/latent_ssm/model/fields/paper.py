"""The field of Ulmen et al. 2025."""

import torch
from torch import Tensor, nn

from latent_ssm.model.fields.base import Field, register_field
from latent_ssm.model.layers import PAPER_DROPOUT
from latent_ssm.model.layouts.base import Layout


@register_field("paper")
class PaperField(Field):
    """Equations 2 and 4: an MLP lifts the action to D numbers, and another gives f(s, z)."""

    def __init__(self, layout: Layout, width: int) -> None:
        super().__init__(layout)
        self.centre, self.spread = layout.centre, layout.spread
        self.time_unit = 4 * layout.stride_dt
        size, inputs = layout.size, layout.inputs
        blocks = [
            layer
            for before in (max(inputs, 1), width, width)
            for layer in (nn.Linear(before, width), nn.Dropout(PAPER_DROPOUT), nn.ELU())
        ]
        self.action_encoder = nn.Sequential(*blocks, nn.Linear(width, size)) if inputs else None
        self.network = nn.Sequential(
            nn.Linear(2 * size if inputs else size, width),
            nn.ELU(),
            nn.Linear(width, width),
            nn.ELU(),
            nn.Linear(width, size),
        )

    def drive(self, actions: Tensor) -> Tensor:
        return actions if self.action_encoder is None else self.action_encoder(actions)

    def forward(self, states: Tensor, drives: Tensor) -> Tensor:
        standardised = (states - self.centre) / self.spread
        return self.spread * self.network(torch.cat([standardised, drives], -1))
