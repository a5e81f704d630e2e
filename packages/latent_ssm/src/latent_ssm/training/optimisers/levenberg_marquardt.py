"""Levenberg-Marquardt on the error of simulations, for models with up to a few thousand weights.

The loss is the mean, over leads and coordinates, of the log of the mean squared error. So a noisy
sensor, or a lead at which an unstable plant has run away, counts for little.
"""

import math

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from latent_ssm.config import Stage
from latent_ssm.errors import ConfigError
from latent_ssm.identification.starts import LEAST_VARIANCE, forecast_error
from latent_ssm.model.strides import merge_steps
from latent_ssm.training import parallel
from latent_ssm.training.feed import Feed
from latent_ssm.training.gauss_newton import Simulation
from latent_ssm.training.objective import Objective
from latent_ssm.training.optimisers.base import Optimiser, register_optimiser
from latent_ssm.training.pool import Batch
from latent_ssm.training.schedule import Schedule

MOST_WEIGHTS = 12_000
ROWS_PER_WEIGHT, LEAST_ROWS = 2, 192
ATTEMPTS, CORRECTIONS = 5, 3
LEVELS = 3  # each doubles the windows, or their horizon
REVIEW = 4  # iterations between looks at the progress
STALLED = 0.01  # a fall in the loss between reviews, which is half that share of the error
PRIOR_SPREAD = 0.5  # of a network's weight, or of a trained weight's change
VALIDATION_WINDOWS = 32


def _loss(errors: Tensor) -> float:
    value = float((errors.square().mean(0) + LEAST_VARIANCE).log().mean())
    return value if math.isfinite(value) else math.inf


def _windows(
    feed: Feed, count: int, horizon: int, merged: int, generator: torch.Generator
) -> Batch:
    """One from each of `count` equal parts of the pool, in a random order."""
    lags = feed.model.timing.lags
    length = lags + min(horizon * merged, feed.most_horizon)
    starts = feed.pool.starts(length)
    while not len(starts):
        starts = feed.pool.starts(length := length - 1)
    count = min(count, len(starts))
    places = torch.randperm(count, generator=generator) + torch.rand(count, generator=generator)
    chosen = (places.double() * len(starts) / count).long().clamp(max=len(starts) - 1)
    batch = feed.pool.batch(starts[chosen].to(feed.pool.device), length)
    if merged == 1:
        return batch
    assert batch.codes is not None
    kept = torch.tensor([*range(lags), *range(lags, length, merged)], device=feed.pool.device)
    ends = kept[:-1].expand(count, -1), kept[1:].expand(count, -1)
    actions, dts = merge_steps(batch.actions.double(), batch.dts, *ends)
    codes = batch.codes[:, kept[feed.model.span - 1 :] + 1 - feed.model.span]
    return batch._replace(codes=codes, actions=actions.to(batch.actions), dts=dts)


@register_optimiser("lm")
class LevenbergMarquardt(Optimiser):
    """A stage's `batch_size` and `horizon` are where it starts. They grow as progress stalls."""

    cost, steps_between_checks, judges_start = 10, REVIEW, True

    def __init__(self, objective: Objective, stage: Stage, feed: Feed) -> None:
        super().__init__(objective, stage, feed)
        self.model, self.parameters = objective.model, objective.parameters_of(stage)
        start = self._weights()
        if len(start) > MOST_WEIGHTS or (
            self.model.learned_streams and stage.trains != ("dynamics",)
        ):
            raise ConfigError(
                f"The optimiser 'lm' trains dynamics alone, with at most {MOST_WEIGHTS:,} weights. "
                f"The stage {stage.name!r} trains {len(start):,}, of {' and '.join(stage.trains)}."
            )
        tuning = bool(self.model.metrics.get("steps"))
        networks = {
            part.get_parameter(name)
            for part in (self.model.layout, self.model.field)
            for name in part.network_weights
        }
        held = [torch.full_like(p, tuning or p in networks) for p in self.parameters]
        self.held = parameters_to_vector(held).double() / PRIOR_SPREAD**2  # the prior's precision
        self.centre, self.reviewed = start * tuning, start.clone()
        self.damping = torch.ones((), dtype=torch.float64)
        self.most_horizon = -(-feed.most_horizon // stage.merged)
        self.batch = torch.tensor([stage.batch_size, min(stage.horizon, self.most_horizon), 0])
        self.stalls = torch.zeros((), dtype=torch.long)

    def state(self) -> dict[str, Tensor]:
        names = ("centre", "reviewed", "damping", "batch", "stalls")
        return {name: getattr(self, name) for name in names}

    @property
    def converged(self) -> bool:  # type: ignore[override]
        return bool(self.stalls >= 2)

    @torch.no_grad()
    def score(self, validation: Feed) -> float:
        horizon, generator = 4 * self.stage.horizon, torch.Generator().manual_seed(0)
        batch = _windows(validation, VALIDATION_WINDOWS, horizon, self.stage.merged, generator)
        return forecast_error(Simulation(self.model, [], batch).run()[1].cpu().numpy())

    def _weights(self) -> Tensor:
        return parameters_to_vector(self.parameters).detach().double()

    @torch.no_grad()
    def _set(self, weights: Tensor) -> None:
        parts = weights.split([parameter.numel() for parameter in self.parameters])
        for parameter, part in zip(self.parameters, parts, strict=True):
            parameter.copy_(part.view_as(parameter))
        self.model.field.constrain()

    def step(self, schedule: Schedule) -> dict[str, Tensor]:
        """Under torchrun, every process takes the same step."""
        self.model.eval()
        generator = torch.Generator().manual_seed(hash((self.model.config.seed, schedule.at.step)))
        count, horizon, _ = self.batch.tolist()
        batch = _windows(self.feed, count, horizon, self.stage.merged, generator)
        simulation = Simulation(self.model, self.parameters, batch)
        start = self._weights().float().requires_grad_()
        states, errors = simulation.run(start)
        if not math.isfinite(loss := _loss(errors.detach())):  # the longest forecasts overflow
            self.batch[1] = max(2, horizon // 2)
            return {"simulation": torch.tensor(loss)}
        gain = self._descend(simulation, start, states.detach(), errors, generator)
        if self.model.spec.field.kind == "linear" and gain < STALLED / 2:
            self._review(gain, errors.detach(), schedule.stage_done)  # it has no plateaus to cross
        elif schedule.at.optimiser_step % REVIEW == REVIEW - 1:
            with torch.no_grad():
                before = _loss(simulation.run(self.reviewed.float())[1])
            self._review(before - loss, errors.detach(), schedule.stage_done)
        parallel.copy_from_first([*self.parameters, *self.state().values()])
        return {"simulation": torch.tensor(loss)}

    def _review(self, progress: float, errors: Tensor, done: float) -> None:
        """`progress` is on windows that the recent steps did not choose."""
        self.reviewed.copy_(self._weights())
        count, horizon, level = self.batch.tolist()
        stalled = not progress > STALLED
        if level == LEVELS:
            self.stalls.copy_(stalled * (self.stalls + 1))
        elif stalled or done > 1 - 0.5 ** (level + 1):
            quarters = [float(part.square().mean()) for part in errors.chunk(4, 1)]
            longer = min(2 * horizon, self.most_horizon)
            if longer > horizon and quarters[-1] > 1.2 * quarters[len(quarters) // 3]:
                horizon = longer  # errors still grow with the lead
            elif count * horizon * self.stage.merged < 8 * self.feed.data.steps:
                count *= 2
            else:
                level = LEVELS - 1  # the windows cover the data already
            self.batch.copy_(torch.tensor([count, horizon, level + 1]))

    def _prior(self, errors: Tensor) -> Tensor:
        """[P]: the prior's precision, beside a loss that is a mean over independent errors."""
        alike = (errors[:, 1:] * errors[:, :-1]).sum((0, 1)) / (errors.square().sum((0, 1)) + 1e-20)
        independent = ((1 - alike) / (1 + alike)).clamp(1 / errors.shape[1], 1).sum()
        return self.held / (self.feed.data.steps * independent)

    def _descend(
        self,
        simulation: Simulation,
        start: Tensor,
        states: Tensor,
        errors: Tensor,
        generator: torch.Generator,
    ) -> float:
        """Take a step, and give the fall in the loss."""
        now, origin = errors.detach(), start.detach().double()
        scales = (now.square().mean(0) + LEAST_VARIANCE).mul(now[0].numel()).rsqrt()
        prior, away = self._prior(now), origin - self.centre
        rows = max(LEAST_ROWS, ROWS_PER_WEIGHT * len(start))
        sketch = simulation.jacobian(start.detach(), states, scales, rows, generator)
        exact = sketch.double().nan_to_num_(0, 0, 0).cpu().numpy()
        curvature = torch.from_numpy(exact.T @ exact).to(origin.device)  # NumPy uses the symmetry

        def slope(misses: Tensor, change: Tensor) -> Tensor:
            """Half the gradient, through the Jacobian at the start."""
            seed = misses * scales.square() / len(misses)
            (pulled,) = torch.autograd.grad(errors, start, seed, retain_graph=True)
            return pulled.double() + prior * (away + change)

        @torch.no_grad()
        def tried(change: Tensor) -> tuple[Tensor, float]:
            self._set(origin + change)
            misses = simulation.run()[1]
            return misses, _loss(misses) + float(prior @ (away + change).square())

        gradient, loss = slope(now, 0 * away), _loss(now) + float(prior @ away.square())
        for _ in range(ATTEMPTS):
            damping = float(self.damping)
            root, failed = torch.linalg.cholesky_ex(curvature + torch.diag(prior + damping))
            change = -torch.cholesky_solve(gradient[:, None], root)[:, 0]
            promised = float(damping * change @ change - gradient @ change)
            misses, reached = (now, math.inf) if failed else tried(change)
            # A sketch errs, and the valleys are curved. Further steps with the same Jacobian,
            # mixed as in Anderson's method, correct both, and allow far longer steps.
            tries = [(change, misses)]
            while len(tries) <= CORRECTIONS and 0.5 * promised > loss - reached > -6:
                pull = slope(misses, change) + damping * change
                further = change - 0.6 * torch.cholesky_solve(pull[:, None], root)[:, 0]
                tries.append((further, tried(further)[0]))
                if not tries[-1][1].abs().max() < 1e6:
                    reached = tried(change)[1]
                    break
                change, misses = _mixed(tries, scales / len(now) ** 0.5, prior, away, damping)
                reached = _loss(misses) + float(prior @ (away + change).square())
                if len(tries) > CORRECTIONS or loss - reached >= 0.5 * promised:
                    reached = tried(change)[1]
                    break
            if reached < loss:
                share = min(1.0, 1.5 * (loss - reached) / promised)
                self.damping.mul_(max(1 / 3, 1 - (2 * share - 1) ** 3)).clamp_(min=1e-8)
                return loss - reached
            self.damping.mul_(5).clamp_(max=1e12)
        self._set(origin)
        return 0.0


def _mixed(
    tries: list[tuple[Tensor, Tensor]], scales: Tensor, prior: Tensor, away: Tensor, damping: float
) -> tuple[Tensor, Tensor]:
    """The best affine mix of changes [P] and their errors, if errors are linear between them."""
    changes, errors = (torch.stack(each) for each in zip(*tries, strict=True))
    parts = (
        (errors * scales).flatten(1).double(),
        prior.sqrt() * (away + changes),
        damping**0.5 * changes,
    )
    residuals = torch.cat(parts, 1)
    steps = residuals[:-1] - residuals[-1]
    shares = -torch.linalg.pinv(steps @ steps.T, hermitian=True) @ (steps @ residuals[-1])
    shares = torch.cat([shares, 1 - shares.sum(0, keepdim=True)])
    return shares @ changes, torch.tensordot(shares.float(), errors, 1)
