"""The state (q, v, z): the coordinates, their velocities, and lags on the inputs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from latent_ssm.model.layers import Residual, no_limits
from latent_ssm.model.layouts.base import FAR, Layout, Prior, Step, register_layout
from latent_ssm.model.spec import Spec


@register_layout("kinematic")
class KinematicLayout(Layout):
    """A state is finite differences of the history, plus a learned correction.

    `rates` gives each q' per second at v = 1. Unless the machine is `inertial`, as one that is
    pushed along a table is not, training departs from that as readily as from any other rate.
    """

    rates: Tensor

    def __init__(
        self,
        spec: Spec,
        hidden: int,
        rates: list[float],
        width: int,
        gated: bool,
        integrators: Sequence[int] = (),
        inertial: bool = True,
    ) -> None:
        seen, lags = spec.coordinates, spec.timing.lags
        super().__init__(spec, 2 * seen + hidden)
        self.free_origins(list(integrators), places=list(integrators))
        self.velocities = list(range(seen, 2 * seen))
        self.input_lags = list(range(2 * seen, self.size))
        self.uneven, self.inertial = spec.timing.uneven, inertial
        self.register_buffer("rates", torch.tensor(rates), persistent=False)
        self.time_unit = float(self.rates.square().mean().rsqrt())
        features = seen + (lags - 1) * (seen + self.inputs + self.uneven)
        start = torch.zeros(self.size, features)
        start[: 2 * seen, : 2 * seen] = torch.eye(2 * seen)
        for lag, row in enumerate(self.input_lags if self.inputs else []):
            start[row, lags * seen + lag % self.inputs] = 1
        self.linear = nn.Parameter(start)
        self.network = Residual(features, width, self.size, gated)

    def state(self, codes: Tensor, actions: Tensor, dts: Tensor, step: Step) -> Tensor:
        velocities = (codes[:, 1:] - codes[:, :-1]) / (dts[..., None] * self.rates)
        now = codes[:, -1] * self.read[: self.coordinates] if self.integrators else codes[:, -1]
        parts = [now, velocities.flip(1).flatten(1), actions.flip(1).flatten(1)]
        features = torch.cat([*parts, (dts / self.stride_dt).log()] if self.uneven else parts, -1)
        state = torch.addmm(self.network.on_columns()(features.T), self.linear, features.T).T
        return state + codes[:, -1] @ self.origins if self.integrators else state

    def output(self, states: Tensor, actions: Tensor | None = None) -> Tensor:
        return states[..., : self.coordinates]

    def prior(self) -> Prior:
        """q' = v, and z is a chain of lags on u, each of which lasts a stride."""
        a, b, freedom = prior = super().prior()
        a[range(self.coordinates), self.velocities] = self.rates * self.time_unit
        decay = self.time_unit / self.stride_dt
        for lag, row in enumerate(self.input_lags):
            a[row, row] = -decay
            if lag < self.inputs:
                b[row, lag] = decay
            elif self.inputs:
                a[row, row - self.inputs] = decay
        if self.inertial:
            freedom[: self.coordinates] = 0.1  # leave q' = v unless the data insists
        return prior

    def stops(self, stops: Tensor) -> Tensor:
        return torch.cat([stops, no_limits(self.size - self.coordinates)], 1)

    def margins(self, learned: Tensor) -> Tensor:
        lags = torch.full((len(self.input_lags),), FAR)
        return torch.cat([torch.where(learned, 0.25, FAR), torch.where(learned, 0.5, FAR), lags])

    def portraits(self) -> list[tuple[int, int, str]]:
        loop = (0, 1, "The first two coordinates. An angle that goes round makes a loop.")
        phase = (0, self.coordinates, "The first coordinate and its rate of change.")
        return [loop, phase] if self.coordinates > 1 else [phase]
