"""The right-hand side of the neural ODE, with the encoder of its actions.

`drive` encodes standardised actions, and `bind` gives the field while one drive is held. Time is
in units of `time_unit` seconds, in which the state changes by about one.
"""

import torch
from torch import Tensor, nn

from latent_ssm.model.layers import Residual, mlp
from latent_ssm.model.solvers import Field

DROPOUT = 0.001  # the paper gives no rate, and more is noise in the targets


class StructuredField(nn.Module):
    """s' = A s + B d + G(s) d, for the state s = (q, v, z) and the drive d = (1, u, φ(u)).

    A and B start as q' = v, with z a chain of lags on u. All of it is then free to learn, so
    first-order systems and delays fit too. φ lets inputs act nonlinearly. A `plain` field has
    one network g(s, u) for G(s) d, whose products stray far where there is no data.
    """

    time_unit: Tensor
    gain: Tensor

    def __init__(self, coordinates: int, hidden: int, inputs: int, width: int, plain: bool) -> None:
        super().__init__()
        size, bends = 2 * coordinates + hidden, 0 if plain else min(inputs, 2)
        self.coordinates, self.inputs, self.plain = coordinates, inputs, plain
        self.bend = mlp(inputs, 16, bends) if bends else None
        drives = 1 + inputs + bends
        self.linear = nn.Parameter(torch.zeros(size, size))
        self.forcing = nn.Parameter(torch.zeros(size, drives))
        self.network = (
            Residual(size + inputs, width, size, gated=False)
            if plain
            else Residual(size, width, drives * size, gated=True)
        )
        self.register_buffer("time_unit", torch.ones(()))
        gain = torch.ones(size, 1)
        gain[:coordinates] = 0.1  # leave q' = v unless the data insists
        self.register_buffer("gain", gain, persistent=False)

    @torch.no_grad()
    def start_from(self, rates: Tensor, knot_dt: float) -> None:
        """`rates` [Q] is q' per second at v = 1. Each lag lasts one knot."""
        self.time_unit.copy_(rates.square().mean().rsqrt())
        q = torch.arange(self.coordinates)
        self.linear[q, q + self.coordinates] = rates * self.time_unit
        decay = self.time_unit / knot_dt
        for lag, row in enumerate(range(2 * self.coordinates, len(self.linear))):
            self.linear[row, row] = -decay
            if lag < self.inputs:
                self.forcing[row, 1 + lag] = decay
            elif self.inputs:
                self.linear[row, row - self.inputs] = decay

    def drive(self, actions: Tensor) -> Tensor:
        parts = [actions.new_ones(*actions.shape[:-1], 1), actions]
        if self.bend is not None:
            parts.append(self.bend(actions))
        return torch.cat(parts, -1)

    def bind(self, drive: Tensor) -> Field:
        forced, weights = self.forcing @ drive.T, drive.T.contiguous()[:, None]
        network, matrix, gain = self.network.on_columns(), self.linear, self.gain

        def field(state: Tensor) -> Tensor:
            if self.plain:
                learned = network(torch.cat([state, weights[1:, 0]]))
            else:
                columns = network(state).view(weights.shape[0], state.shape[0], -1)  # [d, D, B]
                learned = (columns * weights).sum(0)
            return torch.addmm(forced, matrix, state).addcmul(learned, gain)

        return field


class PaperField(nn.Module):
    """Equations 2 and 4: an MLP lifts the action to D numbers, and another gives f(s, z)."""

    time_unit: Tensor

    def __init__(self, size: int, inputs: int, width: int, centre: float, spread: float) -> None:
        super().__init__()
        self.centre, self.spread = centre, spread
        blocks = [
            layer
            for before in (max(inputs, 1), width, width)
            for layer in (nn.Linear(before, width), nn.Dropout(DROPOUT), nn.ELU())
        ]
        self.action_encoder = nn.Sequential(*blocks, nn.Linear(width, size)) if inputs else None
        self.network = nn.Sequential(
            nn.Linear(2 * size if inputs else size, width),
            nn.ELU(),
            nn.Linear(width, width),
            nn.ELU(),
            nn.Linear(width, size),
        )
        self.register_buffer("time_unit", torch.ones(()))

    def start_from(self, rates: Tensor, knot_dt: float) -> None:
        self.time_unit.fill_(4 * knot_dt)

    def drive(self, actions: Tensor) -> Tensor:
        return actions if self.action_encoder is None else self.action_encoder(actions)

    def bind(self, drive: Tensor) -> Field:
        def field(state: Tensor) -> Tensor:
            standardised = (state.T - self.centre) / self.spread
            return self.spread * self.network(torch.cat([standardised, drive], -1)).T

        return field
