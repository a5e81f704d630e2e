"""Levenberg-Marquardt on the error of simulations, for models with up to a few thousand weights."""

import math

import torch
from torch import Tensor

from latent_ssm.config import Stage
from latent_ssm.errors import ConfigError
from latent_ssm.identification.starts import forecast_error
from latent_ssm.training import parallel
from latent_ssm.training.feed import Feed
from latent_ssm.training.gauss_newton import Simulation
from latent_ssm.training.objective import Objective
from latent_ssm.training.optimisers.base import Optimiser, register_optimiser
from latent_ssm.training.optimisers.descent import Descent, loss_of
from latent_ssm.training.schedule import Schedule
from latent_ssm.training.windows import draw_windows, favouring_extremes

MOST_WEIGHTS = 12_000
LEVELS = 3  # each doubles the windows, or their horizon
REVIEW = 4  # iterations between looks at the progress
STALLED = 0.01  # a fall in the loss between reviews, which is half that share of the error
PATIENCE = 6  # stalled reviews: where data is thin, a network gains long after the loss stalls
FIRST_STEPS = 12  # in which a new network grows, before the prior adapts to it
DRAFTED = 0.55  # of a stage at the most, with the field's cheaper step
VALIDATION_WINDOWS = 32
LEAST_HORIZON = 10
POOR = 0.25  # a mean squared error, as a share of the variance


@register_optimiser("lm")
class LevenbergMarquardt(Optimiser):
    """A stage's `batch_size` and `horizon` are where it starts. They grow as progress stalls."""

    cost, steps_between_checks, judges_start, slack = 10, REVIEW, True, 1.03

    def __init__(self, objective: Objective, stage: Stage, feed: Feed) -> None:
        super().__init__(objective, stage, feed)
        self.model, self.parameters = objective.model, objective.parameters_of(stage)
        size = sum(parameter.numel() for parameter in self.parameters)
        if size > MOST_WEIGHTS or (self.model.learned_streams and stage.trains != ("dynamics",)):
            raise ConfigError(
                f"The optimiser 'lm' trains dynamics alone, with at most {MOST_WEIGHTS:,} weights. "
                f"The stage {stage.name!r} trains {size:,}, of {' and '.join(stage.trains)}."
            )
        self.descent = Descent(self.model, self.parameters, feed.data.steps)
        self.reviewed = self.descent.weights()
        field, self.is_linear = self.model.field, self.model.spec.field.kind == "linear"
        self.fresh = any(not field.get_parameter(name).any() for name in field.held_at_zero)
        self.most_horizon = -(-feed.most_horizon // stage.merged)
        self.batch = torch.tensor([stage.batch_size, min(stage.horizon, self.most_horizon), 0])
        self.stalls = torch.zeros((), dtype=torch.long)

    def state(self) -> dict[str, Tensor]:
        own = {name: getattr(self, name) for name in ("reviewed", "batch", "stalls")}
        return own | {"damping": self.descent.damping} | self.descent.prior.state()

    def new_pool(self) -> None:
        self.chances = favouring_extremes(self.feed.pool) if self.model.field.units else None

    @property
    def converged(self) -> bool:  # type: ignore[override]
        return bool(self.stalls >= (2 if self.is_linear else PATIENCE))

    @torch.no_grad()
    def score(self, validation: Feed) -> float:
        horizon, generator = 4 * self.stage.horizon, torch.Generator().manual_seed(0)
        batch = draw_windows(validation, VALIDATION_WINDOWS, horizon, generator)
        simulation = Simulation(self.model, [], batch)
        misses = simulation.run()[1] / (1 if simulation.counts is None else simulation.counts)
        return forecast_error(misses.cpu().numpy(), simulation.known.cpu().numpy())

    def step(self, schedule: Schedule) -> dict[str, Tensor]:
        """Under torchrun, every process takes the same step."""
        # Weights that only ever met the draft would make up for its error, and be the wrong ODE.
        field, level = self.model.eval().field, int(self.batch[2])
        early = level < LEVELS - 1 and schedule.stage_done < DRAFTED
        usual = field.draft
        field.draft = usual or (early and not self.model.metrics.get("steps"))
        try:
            return self._iterate(schedule)
        finally:
            field.draft = usual

    def _iterate(self, schedule: Schedule) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(hash((self.model.config.seed, schedule.at.step)))
        if schedule.at.optimiser_step == 0:
            self._shorten(generator)
        count, horizon, _ = self.batch.tolist()
        batch = draw_windows(self.feed, count, horizon, generator, self.chances)
        simulation = Simulation(self.model, self.parameters, batch)
        simulation.prefer_smooth()
        start = self.descent.weights().float().requires_grad_()
        states, errors = simulation.run(start)
        loss = loss_of(simulation, errors.detach())
        if not math.isfinite(loss):  # the longest forecasts overflow
            self.batch[1] = max(2, horizon // 2)
            return {"simulation": torch.tensor(loss)}
        learning = schedule.at.optimiser_step >= FIRST_STEPS * self.fresh
        gain = self.descent.take(simulation, start, states.detach(), errors, generator, learning)
        if self.is_linear and gain < STALLED / 2:
            self._review(gain, errors.detach(), schedule.stage_done)  # it has no plateaus to cross
        elif schedule.at.optimiser_step % REVIEW == REVIEW - 1:
            with torch.no_grad():
                before = loss_of(simulation, simulation.run(self.reviewed.float())[1])
            self._review(before - loss, errors.detach(), schedule.stage_done)
        parallel.copy_from_first([*self.parameters, *self.state().values()])
        return {"simulation": torch.tensor(loss)}

    @torch.no_grad()
    def _shorten(self, generator: torch.Generator) -> None:
        """Begin with forecasts that are of some use. Longer ones would pull towards the mean."""
        count, horizon, _ = self.batch.tolist()
        batch = draw_windows(self.feed, VALIDATION_WINDOWS, horizon, generator)
        simulation = Simulation(self.model, [], batch)
        squares = simulation.mean_squares(simulation.run()[1]).amax(1)
        useful = min(int((squares < POOR).cumprod(0).sum()), horizon // (4 if self.fresh else 1))
        useful = max(LEAST_HORIZON, simulation.block, useful)
        if 2 * useful <= horizon:
            self.batch[:2] = torch.tensor([count * min(4, horizon // useful), useful])

    def _review(self, progress: float, errors: Tensor, done: float) -> None:
        """`progress` is on windows that the recent steps did not choose."""
        self.reviewed.copy_(self.descent.weights())
        count, horizon, level = self.batch.tolist()
        stalled = not progress > STALLED
        late, first = done > 1 - 0.5 ** (level + 1), min(self.stage.horizon, self.most_horizon)
        quarters = [float(part.square().mean((0, 1)).max()) for part in errors.chunk(4, 1)]
        if horizon < first and not level and quarters[-1] < 2 * POOR:
            if stalled or late or quarters[-1] < POOR / 8:
                self.batch[:2] = torch.tensor(
                    [max(self.stage.batch_size, count // 2), min(first, 2 * horizon)]
                )
        elif level == LEVELS:
            self.stalls.copy_((not progress > STALLED / 5) * (self.stalls + 1))
        elif stalled or late:
            longer = min(2 * horizon, self.most_horizon)
            if longer > horizon and 2 * POOR > quarters[-1] > 1.2 * quarters[len(quarters) // 3]:
                horizon = longer  # errors still grow with the lead
            elif count * horizon * self.stage.merged < 8 * self.feed.data.steps:
                count *= 2
            else:
                level = LEVELS - 1  # the windows cover the data already
            self.batch.copy_(torch.tensor([count, horizon, level + 1]))
            self.descent.damping.clamp_(max=1)  # a run of refused steps may be what stalled it
