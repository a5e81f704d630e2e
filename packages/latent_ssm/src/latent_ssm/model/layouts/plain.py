"""A plain state x with y = C x + D u + a small network, which a filter finds from the history."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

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
        self.free_origins(integrators, places=list(range(self.order, size)))
        age = torch.arange(lags)
        # The last reading's own input is not known yet, so with feedthrough it says less.
        ages = [torch.ones(lags), 1 / (1 + age), age == lags - 1][: 2 + feedthrough]
        self.tuning = nn.Parameter(torch.zeros(len(ages), size, outputs))
        self.register_buffer("ages", torch.stack(ages, 1), persistent=False)
        self.register_buffer("schedule", torch.zeros(lags, size, outputs))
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

    def gains(self) -> Tensor:
        return self.schedule + (self.ages @ self.tuning.flatten(1)).view_as(self.schedule)

    def correct(self, states: Tensor, codes: Tensor, actions: Tensor, gains: Tensor) -> Tensor:
        """States [..., D] once they have seen `codes`, by `gains` [..., D, Q]."""
        return states + (gains * (codes - self.output(states, actions))[..., None, :]).sum(-1)

    def filtered(self, codes: Tensor, actions: Tensor, dts: Tensor, step: Step) -> list[Tensor]:
        """The state [B, D] before each of the n readings, and then after the last."""
        # After a longer step than the gains are for, the past says less, as at the first reading.
        gains, trust = self.gains(), (self.stride_dt / dts.mean(1)).clamp(max=1)[:, None, None]
        held = [*actions.unbind(1), actions[:, -1]]
        states = [codes[:, 0] @ self.origins]
        if self.inputs:
            states[0] = states[0] + linear(held[0], self.first_state)
        for index, (code, gain) in enumerate(zip(codes.unbind(1), gains.unbind(), strict=True)):
            state = self.correct(
                states[-1], code, held[index], gains[0] + trust * (gain - gains[0])
            )
            states.append(step(state, index) if index + 1 < len(gains) else state)
        return states

    def state(self, codes: Tensor, actions: Tensor, dts: Tensor, step: Step) -> Tensor:
        return self.filtered(codes, actions, dts, step)[-1]

    def settle(self, states: Tensor, actions: Tensor) -> None:
        seen = (states * self.read).double()
        self.usual_action.copy_(ridge(seen, actions.double(), 1e-3 * len(seen)).T)
