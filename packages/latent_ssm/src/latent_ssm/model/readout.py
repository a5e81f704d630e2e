"""A readout from frozen states to labelled quantities: the probe of every score."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from latent_ssm.data.angles import wrap
from latent_ssm.model.bands import HORIZONS, LEVELS
from latent_ssm.model.calibration import Columns, Standardise
from latent_ssm.model.devices import seeded
from latent_ssm.model.layers import Corrected
from latent_ssm.model.soap import Soap


class Readout(nn.Module):
    """States [..., D] to labels [..., L] in their own units. `periods` marks the angles."""

    residual: Tensor  # [L]: the RMS error of the fit
    bands: Tensor  # [LEVELS, HORIZONS, L]: the errors of its forecasts

    def __init__(self, state_size: int, periods: Sequence[float | None]) -> None:
        super().__init__()
        self.states = Standardise(state_size)
        self.labels = Columns(periods).double()
        self.periods = periods
        self.register_buffer("residual", torch.zeros(len(periods)))
        self.register_buffer("bands", torch.zeros(len(LEVELS), HORIZONS, len(periods)))
        with seeded(0):
            self.network = Corrected(state_size, 64, self.labels.size)

    def forward(self, states: Tensor) -> Tensor:
        return self.labels.inverse(self.network(self.states(states)))

    def fit(self, states: Tensor, labels: Tensor, steps: int = 2000) -> "Readout":
        """Fit on states [N, D] and labels [N, L]. No gradient reaches what made the states."""
        self.states.fit(states.detach())
        self.labels.fit(labels)
        return self.refine(states, labels, steps)

    @torch.enable_grad()
    def refine(self, states: Tensor, labels: Tensor, steps: int, rate: float = 1.0) -> "Readout":
        """`fit`, from the present weights and scaling, at this share of the learning rate."""
        inputs, targets = self.states(states.detach()), self.labels(labels)
        optimiser = Soap(self.network.requires_grad_().parameters())
        generator = torch.Generator().manual_seed(0)
        for step in range(steps):
            rows = torch.randint(len(inputs), (256,), generator=generator)
            error = self.network(inputs[rows]) - targets[rows]
            # The logarithm lets a precise label get more precise beside a noisy one.
            loss = (error.square().mean(0) + 1e-10).log().mean()
            optimiser.prepare(step, 3e-3 * rate * min(1, (step + 1) / 20) * (1 - step / steps))
            optimiser.step(torch.autograd.grad(loss, optimiser.parameters))
        misses = self.requires_grad_(False)(states.detach()) - labels
        for index, (miss, period) in enumerate(zip(misses.T, self.periods, strict=True)):
            self.residual[index] = (wrap(miss, period) if period else miss).square().mean().sqrt()
        return self
