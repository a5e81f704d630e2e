"""What a field is."""

import torch
from torch import Tensor, nn

from latent_ssm.errors import ConfigError
from latent_ssm.model.layouts.base import Layout
from latent_ssm.model.registry import Registry
from latent_ssm.model.solvers import Flow, Rate


class Field(nn.Module):
    """Made as `Field(layout, width=..., **settings)`. A subclass needs only `forward`.

    Actions reach it standardised. Time is in units of `time_unit` seconds.
    """

    draft = False  # whether its own step may be a cheaper and rougher one
    held_at_zero: tuple[str, ...] = ()  # the weights that a prior holds there, by name
    held_at_start: tuple[str, ...] = ()
    doubtful: tuple[str, ...] = ()  # those [k, n] whose columns it may shrink away, each alone
    units: tuple[str, ...] = ()  # a hidden layer's weights: out of it [k, n], then into it [n, ...]

    def __init__(self, layout: Layout, width: int = 0) -> None:
        super().__init__()
        self.time_unit = layout.time_unit

    def forward(self, states: Tensor, drives: Tensor) -> Tensor:
        """The rates [B, D] of states [B, D]."""
        raise NotImplementedError

    def drive(self, actions: Tensor) -> Tensor:
        """What is computed from actions [..., m] alone, once for all a solver's stages."""
        return actions

    def bind(self, drives: Tensor) -> Rate:
        """The field while `drives` [B, d] are held, on states as columns [D, B]."""
        return lambda states: self(states.T, drives).T

    def flows(self, dts: Tensor) -> list[Flow]:
        """The exponential solver's step for each row of `dts` [H, B], or one step for `dts` []."""
        raise ConfigError("The solver 'exponential' is for the fields 'linear' and 'modal'.")

    def excess(self) -> Tensor:
        """Functions [K] of the weights that Levenberg-Marquardt keeps at or below zero."""
        return torch.zeros(0)

    def constrain(self) -> None:
        """Remove any `excess` that a step has left."""


FIELDS = Registry[Field]("field")
register_field = FIELDS.register
