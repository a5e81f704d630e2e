"""A readout from frozen states to labelled quantities: the probe of every score."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from latent_ssm.nn.layers import Corrected, Standardise
from latent_ssm.nn.soap import Soap


class Columns(nn.Module):
    """Standardise quantities in the user's units. An angle that wraps becomes a cosine and sine."""

    plain: Tensor
    angles: Tensor
    order: Tensor
    radians: Tensor
    centre: Tensor

    def __init__(self, periods: Sequence[float | None]) -> None:
        super().__init__()
        plain = [index for index, period in enumerate(periods) if not period]
        angles = [index for index, period in enumerate(periods) if period]
        self.size = len(plain) + 2 * len(angles)
        self.register_buffer("plain", torch.tensor(plain, dtype=torch.long), persistent=False)
        self.register_buffer("angles", torch.tensor(angles, dtype=torch.long), persistent=False)
        self.register_buffer("order", torch.tensor(plain + angles).argsort(), persistent=False)
        radians = torch.tensor([2 * math.pi / period for period in periods if period])
        self.register_buffer("radians", radians, persistent=False)  # per user's unit
        self.register_buffer("centre", torch.zeros(len(angles)))  # half a turn for 0 to 360
        self.standardise = Standardise(self.size)

    def _unwrapped(self, values: Tensor) -> Tensor:
        if not len(self.angles):
            return values
        phase = values[..., self.angles] * self.radians - self.centre
        return torch.cat([values[..., self.plain], phase.cos(), phase.sin()], -1)

    def fit(self, rows: Tensor) -> None:
        self.centre.copy_(math.pi * ((rows[:, self.angles] * self.radians).amin(0) > -0.1))
        self.standardise.fit(self._unwrapped(rows))

    def forward(self, values: Tensor) -> Tensor:
        return self.standardise(self._unwrapped(values))

    def inverse(self, codes: Tensor) -> Tensor:
        values = self.standardise.inverse(codes)
        if not len(self.angles):
            return values
        plain, cosine, sine = values.split([len(self.plain), *[len(self.angles)] * 2], -1)
        angles = (torch.atan2(sine, cosine) + self.centre) / self.radians
        return torch.cat([plain, angles], -1)[..., self.order]


class Readout(nn.Module):
    """States [..., D] to labels [..., L] in their own units. `periods` marks the angles."""

    def __init__(self, state_size: int, periods: Sequence[float | None]) -> None:
        super().__init__()
        self.states = Standardise(state_size)
        self.labels = Columns(periods)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.network = Corrected(state_size, 64, self.labels.size)

    def forward(self, states: Tensor) -> Tensor:
        return self.labels.inverse(self.network(self.states(states)))

    @torch.enable_grad()
    def fit(self, states: Tensor, labels: Tensor, steps: int = 2000) -> "Readout":
        """Fit on states [N, D] and labels [N, L]. No gradient reaches what made the states."""
        self.states.fit(states.detach())
        self.labels.fit(labels)
        inputs, targets = self.states(states.detach()), self.labels(labels)
        optimiser = Soap(self.network.requires_grad_().parameters())
        generator = torch.Generator().manual_seed(0)
        for step in range(steps):
            rows = torch.randint(len(inputs), (256,), generator=generator)
            error = self.network(inputs[rows]) - targets[rows]
            # The logarithm lets a precise label get more precise beside a noisy one.
            loss = (error.square().mean(0) + 1e-10).log().mean()
            optimiser.prepare(step, 3e-3 * min(1, (step + 1) / 20) * (1 - step / steps))
            optimiser.step(torch.autograd.grad(loss, optimiser.parameters))
        return self.requires_grad_(False)
