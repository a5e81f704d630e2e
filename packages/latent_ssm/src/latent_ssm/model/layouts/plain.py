"""A plain state x with y = C x + D u + a small network, which a filter finds from the history."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from latent_ssm.model.gains import NoisyLinear, kalman_gains
from latent_ssm.model.gaps import bridged
from latent_ssm.model.layers import ridge
from latent_ssm.model.layouts.base import Layout, Step, register_layout
from latent_ssm.model.spec import Spec


@register_layout("plain")
class PlainLayout(Layout):
    """The state ends with a number for each of the coordinates in `integrators`.

    Each is added to its coordinate, and nothing else reads it, so its origin is free.
    """

    held_at_zero: tuple[str, ...] = ("tuning",)
    schedule: Tensor  # [n, D, Q]: a Kalman filter's gains along the history, for the first model
    ages: Tensor  # [n, k]: the shapes in which the gains are tuned
    first_state: Tensor  # [D, m]: the state to expect under an input
    usual_action: Tensor  # [m, D]: the input to expect in a state

    def __init__(
        self, spec: Spec, size: int, integrators: list[int], feedthrough: bool, width: int
    ) -> None:
        super().__init__(spec, size)
        self.feedthrough, self.width = feedthrough, width
        self.order, lags, outputs = size - len(integrators), spec.timing.lags, self.coordinates
        seen = size + self.inputs * feedthrough
        self.linear = nn.Parameter(torch.zeros(outputs, seen))
        self.offset = nn.Parameter(torch.zeros(outputs))
        if width:
            self.first = nn.Parameter(torch.randn(width, seen) / seen**0.5)
            self.first_offset = nn.Parameter(0.5 * torch.randn(width))
            self.last = nn.Parameter(torch.zeros(outputs, width))
            self.held_at_zero, self.held_at_start = ("tuning", "last"), ("first", "first_offset")
            self.units = ("last", *self.held_at_start)
        self.free_origins(integrators, places=list(range(self.order, size)))
        age = torch.arange(lags)
        # The last reading's own input is not known yet, so with feedthrough it says less.
        ages = [torch.ones(lags), 1 / (1 + age), age == lags - 1][: 2 + feedthrough]
        self.tuning = nn.Parameter(torch.zeros(len(ages), size, outputs))
        self.register_buffer("ages", torch.stack(ages, 1), persistent=False)
        self.register_buffer("schedule", torch.zeros(lags, size, outputs))
        shapes = (size, size), (outputs, size), (size, size), (size, size), (outputs, outputs)
        for name, shape in zip(NoisyLinear._fields, shapes, strict=True):  # that first model
            self.register_buffer(name, torch.eye(*shape))
        self.register_buffer("first_state", torch.zeros(size, self.inputs))
        self.register_buffer("usual_action", torch.zeros(self.inputs, size))

    def output(self, states: Tensor, actions: Tensor | None = None) -> Tensor:
        seen = states * self.read if self.integrators else states
        if self.feedthrough:
            actions = linear(seen, self.usual_action) if actions is None else actions
            seen = torch.cat([seen, actions], -1)
        codes = linear(seen, self.linear) + self.offset
        if self.width:
            codes = codes + linear((linear(seen, self.first) + self.first_offset).tanh(), self.last)
        return codes + linear(states, self.origins) if self.integrators else codes

    def gains(self, known: Tensor | None = None) -> Tensor:
        """[n, D, Q] for a whole history, or [B, n, D, Q] for the readings `known` [B, n, Q]."""
        tuned = (self.ages @ self.tuning.flatten(1)).view_as(self.schedule)
        if known is None:
            return self.schedule + tuned
        start = NoisyLinear(*map(self.get_buffer, NoisyLinear._fields))
        return kalman_gains(start, known) + tuned * known[:, :, None]

    def correct(self, states: Tensor, codes: Tensor, actions: Tensor, gains: Tensor) -> Tensor:
        """States [..., D] once they have seen `codes`, by `gains` [..., D, Q]."""
        return states + (gains * (codes - self.output(states, actions))[..., None, :]).sum(-1)

    def filtered(self, codes: Tensor, actions: Tensor, step: Step, gains: Tensor) -> list[Tensor]:
        """The state [B, D] before each of the n readings, and then after the last."""
        held = [*actions.unbind(1), actions[:, -1]]
        states = [codes[:, 0] @ self.origins]
        if self.inputs:
            states[0] = states[0] + linear(held[0], self.first_state)
        for index, (code, gain) in enumerate(zip(codes.unbind(1), gains.unbind(-3), strict=True)):
            state = self.correct(states[-1], code, held[index], gain)
            states.append(step(state, index) if index + 1 < len(held) else state)
        return states

    def state(self, codes: Tensor, actions: Tensor, dts: Tensor, step: Step) -> Tensor:
        # After a longer step than the gains are for, the past says less, as at the first reading.
        gains, trust = self.gains(), (self.stride_dt / dts.mean(1)).clamp(max=1)
        gains = gains[0] + trust[:, None, None, None] * (gains - gains[0])
        return self.filtered(codes, actions, step, gains)[-1]

    def state_across_gaps(self, codes: Tensor, actions: Tensor, dts: Tensor, step: Step) -> Tensor:
        """A missing reading has no gain, so what stands in its place only starts an integrator."""
        return self.filtered(bridged(codes), actions, step, self.gains(~codes.isnan()))[-1]

    def settle(self, states: Tensor, actions: Tensor) -> None:
        seen = (states * self.read).double()
        self.usual_action.copy_(ridge(seen, actions.double(), 1e-3 * len(seen)).T)
