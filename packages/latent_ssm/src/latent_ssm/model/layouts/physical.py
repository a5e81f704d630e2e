"""The state of the user's equations, which a filter finds from the history."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from latent_ssm.data.angles import wrap
from latent_ssm.model.equations import Equations
from latent_ssm.model.gaps import bridged
from latent_ssm.model.layers import no_limits
from latent_ssm.model.layouts.base import Layout, Step, register_layout
from latent_ssm.model.spec import Spec


@register_layout("physical")
class PhysicalLayout(Layout):
    """The filter runs the equations themselves, with gains that are fitted along with them."""

    ages: Tensor  # [lags, 2]: a gain has a steady part, and one that fades along the history
    reading_scales: Tensor  # [n]

    def __init__(
        self, spec: Spec, size: int, free: list[str], feedthrough: bool, module: nn.Module
    ) -> None:
        super().__init__(spec, size)
        (stream,), self.feedthrough = spec.description.streams, feedthrough
        self.equations = Equations(module, free, size, self.inputs, stream)
        self.periods, lags = stream.column_periods, spec.timing.lags
        self.first_state = nn.Parameter(torch.zeros(size, self.coordinates + self.inputs))
        self.offset = nn.Parameter(torch.zeros(size))
        self.gains = nn.Parameter(torch.zeros(2, size, stream.channels))
        if not self.equations.has_output:
            self.gains.data[0, : stream.channels] = torch.eye(stream.channels)
        ages = torch.stack([torch.ones(lags), 1 / (1 + torch.arange(lags))], 1)
        self.register_buffer("ages", ages, persistent=False)
        self.register_buffer("reading_scales", torch.ones(stream.channels))
        self.held_at_zero = ("first_state", "offset")

    def state(self, codes: Tensor, actions: Tensor, dts: Tensor, step: Step) -> Tensor:
        equations, held = self.equations, torch.cat([actions, actions[:, -1:]], 1)
        readings = equations.columns.inverse(codes)
        gains = (self.ages @ self.gains.flatten(1)).view(-1, *self.gains.shape[1:])
        state = linear(torch.cat([codes[:, 0], held[:, 0]], 1), self.first_state, self.offset)
        if not equations.has_output:
            centre, scale = (x[: equations.sensors] for x in equations.states.buffers())
            seen = ((readings[:, 0] - centre) / scale).float()
            state = torch.cat([seen, state[:, equations.sensors :]], 1)
        for index, gain in enumerate(gains.unbind()):
            state = step(state, index - 1) if index else state
            misses = (readings[:, index] - equations.readings(state, held[:, index])).float()
            if any(self.periods):
                columns = zip(misses.unbind(1), self.periods, strict=True)
                misses = torch.stack([wrap(x, p) if p else x for x, p in columns], 1)
            state = state + linear(
                misses.masked_fill(misses.isnan(), 0) / self.reading_scales, gain
            )
        return state

    def state_across_gaps(self, codes: Tensor, actions: Tensor, dts: Tensor, step: Step) -> Tensor:
        """The filter starts from each sensor's first reading, and passes over missing ones."""
        return self.state(torch.cat([bridged(codes)[:, :1], codes[:, 1:]], 1), actions, dts, step)

    def output(self, states: Tensor, actions: Tensor | None = None) -> Tensor:
        rows = states.flatten(0, -2) if states.ndim > 1 else states[None]
        held = rows.new_zeros(rows.shape[0], self.inputs)
        held = held if actions is None else actions.reshape(held.shape)
        codes = self.equations.columns(self.equations.readings(rows, held))
        return codes.reshape(*states.shape[:-1], self.coordinates)

    def stops(self, stops: Tensor) -> Tensor:
        """A sensor that is a number of the state stops that too, as a full tank does."""
        limits, plain = no_limits(self.size), self.equations.columns.plain.cpu()
        if not self.equations.has_output:  # then the two are standardised alike
            limits[:, plain] = stops[:, : len(plain)]
        return limits
