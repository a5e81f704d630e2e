"""What a state layout is. No other code may take a state apart by position."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from latent_ssm.model.gaps import bridged
from latent_ssm.model.layers import no_limits
from latent_ssm.model.registry import Registry
from latent_ssm.model.spec import Spec

Step = Callable[[Tensor, int], Tensor]  # a state [B, D] at one reading of the history -> the next
FAR = 1e4  # ranges of the data: a bound this far out only keeps forecasts finite


class Prior(NamedTuple):
    """The linear system s' = A s + B u that a field starts as, in its unit of time."""

    A: Tensor  # [D, D]
    B: Tensor  # [D, m]
    freedom: Tensor  # [D, 1]: how readily a network should change each rate


class Layout(nn.Module):
    """Made as `Layout(spec, **settings)`. Actions reach it standardised."""

    feedthrough = False  # whether `output` reads the action
    centre, spread = 0.0, 1.0  # of a number of the state
    held_at_zero: tuple[str, ...] = ()  # the weights that a prior holds there, by name
    held_at_start: tuple[str, ...] = ()
    units: tuple[str, ...] = ()  # a hidden layer's weights: out of it [k, n], then into it [n, ...]
    origins: Tensor  # [Q, D]: the number that holds each integrator's level, if there are any
    read: Tensor  # [D]: 0 for those, which no rate may depend on, and 1 for the rest

    def __init__(self, spec: Spec, size: int) -> None:
        super().__init__()
        self.size, self.coordinates = size, spec.coordinates
        self.inputs = spec.description.actions.size
        self.stride_dt = spec.timing.stride_dt
        self.time_unit = self.stride_dt  # seconds in which the state changes by about one
        self.velocities: list[int] = []  # the rate of each coordinate, if the state holds them
        self.input_lags: list[int] = []  # numbers that only remember past inputs
        self.integrators: list[int] = []  # coordinates on whose level nothing depends

    def free_origins(self, integrators: list[int], places: list[int]) -> None:
        """The number of the state at each of `places` is the level of that one of `integrators`."""
        origins, self.integrators = torch.zeros(self.coordinates, self.size), integrators
        origins[integrators, places] = 1
        self.register_buffer("origins", origins, persistent=False)
        self.register_buffer("read", 1 - origins.sum(0), persistent=False)

    def state(self, codes: Tensor, actions: Tensor, dts: Tensor, step: Step) -> Tensor:
        """[B, D] at the last of `codes` [B, n, Q], after `actions` [B, n - 1, m] for `dts`."""
        raise NotImplementedError

    def state_across_gaps(self, codes: Tensor, actions: Tensor, dts: Tensor, step: Step) -> Tensor:
        """The same, where some of `codes` may be NaN."""
        return self.state(bridged(codes), actions, dts, step)

    def output(self, states: Tensor, actions: Tensor | None = None) -> Tensor:
        """The coordinates [..., Q] of states [..., D], under the actions applied from them on."""
        raise NotImplementedError

    def settle(self, states: Tensor, actions: Tensor) -> None:
        """Note what is worth knowing of a trained model's states [N, D] and actions [N, m]."""

    def prior(self) -> Prior:
        size = self.size
        return Prior(torch.zeros(size, size), torch.zeros(size, self.inputs), torch.ones(size, 1))

    def stops(self, stops: Tensor) -> Tensor:
        """[2, D]: where the state stops, given where the coordinates do [2, Q]."""
        return no_limits(self.size)

    def margins(self, learned: Tensor) -> Tensor:
        """[D]: how many ranges of the data a forecast may go beyond it.

        A picture shows nothing beyond the `learned` [Q] coordinates seen, but a sensor may well.
        """
        return torch.full((self.size,), FAR)

    def portraits(self) -> list[tuple[int, int, str]]:
        """Pairs of numbers of the state that are worth plotting, each with a caption."""
        return [(0, 1, "The first two numbers of the state.")] if self.size > 1 else []


LAYOUTS = Registry[Layout]("layout")
register_layout = LAYOUTS.register
