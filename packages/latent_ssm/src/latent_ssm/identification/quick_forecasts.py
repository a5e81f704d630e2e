"""Held-out forecasts by a small MLP, in about a second: enough to tell what can be forecast."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from latent_ssm.data.trajectories import Trajectories
from latent_ssm.model.layers import Corrected
from latent_ssm.model.soap import Soap
from latent_ssm.model.strides import Strides

LAGS, HORIZON = 3, 4
STEPS, BATCH = 400, 256
BLOCKS = 20
FEWEST_WINDOWS = 200
LEAST_GAIN = 0.1  # of the error; chance gives a few hundredths


class Misses(NamedTuple):
    """Held-out errors [windows, T] of the targets, at the end of the horizon."""

    informed: Tensor
    without_inputs: Tensor
    holding_still: Tensor

    def mean(self, size: Callable[[Tensor], Tensor] = torch.abs) -> "Misses":
        return Misses(*(size(misses).mean(0) + 1e-9 for misses in self))

    @property
    def gain(self) -> Tensor:
        """The share of a mean error that knowing the inputs removes."""
        return 1 - self.informed / self.without_inputs

    @property
    def share(self) -> Tensor:
        return self.informed / self.holding_still

    @property
    def typical_share(self) -> float:
        """The geometric mean over the targets, of a mean error."""
        return float(self.share.log().mean().exp())


def has_enough_windows(sample: Trajectories) -> bool:
    return len(sample.window_starts(LAGS + HORIZON)) >= FEWEST_WINDOWS


class QuickForecasts:
    """The horizon is the time in which the faster of `signals` [N, K] change markedly."""

    def __init__(self, sample: Trajectories, signals: Tensor) -> None:
        # With no inputs, only a long forecast tells a machine from what merely moves smoothly.
        marked = 0.5 if sample.description.actions.size else 1.0
        spread, length = signals.std(0), LAGS + HORIZON
        moving = signals[:, spread >= 0.1 * spread.max()]
        moving = moving / (moving.std(0) + 1e-9)
        steps, stride = Strides(sample, sample.dt, 1), 1
        most = len(steps.starts(length))
        while True:
            self.rows = steps.rows(steps.starts(length), length)
            self.inputs = steps.actions[self.rows[:, :-1]].flatten(1)
            moved = (moving[self.rows[:, HORIZON]] - moving[self.rows[:, 0]]).std(0)
            stride = max(stride + 1, round(1.4 * stride))
            steps = Strides(sample, stride * sample.dt, stride)
            too_long = len(steps.starts(length)) < 0.7 * most or stride * length > most / BLOCKS
            if moved.quantile(0.75) > marked or too_long:
                break

    @torch.enable_grad()
    def __call__(self, signals: Tensor, targets: Tensor) -> Misses:
        """Forecast the change in `targets` [N, T] from the history of `signals` [N, K]."""
        past = signals[self.rows[:, :LAGS]]
        own = standardised(torch.cat([past[:, -1:], past.diff(dim=1)], 1).flatten(1))
        inputs = standardised(self.inputs)
        changes = targets[self.rows[:, -1]] - targets[self.rows[:, LAGS - 1]]
        unit = changes.abs().mean(0) + 1e-6
        network = Corrected(own.shape[1] + inputs.shape[1] + 1, 96, targets.shape[1])

        def misses(windows: Tensor, told: Tensor) -> Tensor:
            given = torch.cat([own[windows], inputs[windows] * told, told], 1)
            return network(given) - changes[windows] / unit

        # Every fifth block is held out, less the windows that overlap the others.
        block = torch.arange(len(own)) * BLOCKS // len(own) % 5 == 2
        seen = torch.isin(self.rows[:, [0, -1]], self.rows[block]).any(1)
        fitted, held_out = (~seen).nonzero()[:, 0], block.nonzero()[:, 0]
        optimiser, told = Soap(network.parameters(), 128), torch.arange(BATCH)[:, None] % 2.0
        steps = min(STEPS, 100 + len(fitted) // 10)
        for step in range(steps):
            errors = misses(fitted[torch.randint(len(fitted), (BATCH,))], told).abs()
            loss = (errors.view(BATCH // 2, -1).mean(0) + 0.01).log().mean()
            optimiser.prepare(step, 1e-2 * min(1, (step + 1) / 20) * (1 - step / steps))
            optimiser.step(torch.autograd.grad(loss, optimiser.parameters))
        ones = torch.ones(len(held_out), 1)
        informed, blind = (misses(held_out, told).detach() * unit for told in (ones, 0 * ones))
        return Misses(informed, blind, changes[held_out])


def standardised(columns: Tensor) -> Tensor:
    centred = columns - columns.mean(0)
    return (centred / (centred.square().mean(0).sqrt() + 1e-9)).clamp(-5, 5).float()
