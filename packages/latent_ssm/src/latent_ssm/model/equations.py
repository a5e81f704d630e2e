"""The user's own equations, seen through a standardised state and standardised parameters."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.func import functional_call

from latent_ssm.data.description import Stream
from latent_ssm.model.calibration import Columns, Standardise
from latent_ssm.model.layers import Caller


class Equations(nn.Module):
    """`module(state, inputs)` gives the rate per second, and `module.output` any readings.

    Each of its parameters in `free` is its first value plus a `change`, in `units` of its own, so
    that one optimiser step suits all. The user's module is kept up to date with them.
    """

    units: Tensor

    def __init__(
        self, module: nn.Module, free: list[str], size: int, inputs: int, stream: Stream
    ) -> None:
        super().__init__()
        self._given = [module]  # a list, so that it stays out of the state dict
        self.own = Caller(copy.deepcopy(module).float().requires_grad_(False))
        self.free, self.has_output = free, hasattr(module, "output")
        self.states, self.inputs = Standardise(size), Standardise(inputs)
        self.columns, self.sensors = Columns.of(stream), stream.channels
        count = sum(module.get_parameter(name).numel() for name in free)
        self.register_buffer("units", torch.ones(count))
        self.change = nn.Parameter(torch.zeros_like(self.units))
        self.register_load_state_dict_post_hook(Equations.publish)

    def values(self) -> dict[str, Tensor]:
        """The free parameters by name, in the user's units."""
        first = [self.own.module.get_parameter(name) for name in self.free]
        changes = (self.change * self.units).split([x.numel() for x in first])
        return {n: x + c.view_as(x) for n, x, c in zip(self.free, first, changes, strict=True)}

    @torch.no_grad()
    def publish(self, *_: object) -> None:
        self._given[0].load_state_dict(self.own.module.state_dict() | self.values())

    def _method(self, name: str, actions: Tensor) -> Callable[[Tensor], Tensor]:
        values = {f"module.{key}": value for key, value in self.values().items()}
        method = getattr(self.own.module, name)
        inputs, scaling = self.inputs.inverse(actions), self.states
        return lambda states: functional_call(
            self.own, values, (method, scaling.inverse(states), inputs), tie_weights=False
        )

    def rates(self, actions: Tensor) -> Callable[[Tensor], Tensor]:
        """From states [B, D] to rates per second under `actions` [B, m], all standardised."""
        rates = self._method("forward", actions)
        return lambda states: rates(states) / self.states.scale

    def readings(self, states: Tensor, actions: Tensor) -> Tensor:
        """[B, n], in the user's units."""
        if self.has_output:
            return self._method("output", actions)(states)
        return self.states.inverse(states)[:, : self.sensors]
