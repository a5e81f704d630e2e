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
from latent_ssm.training import parallel
from latent_ssm.training.feed import Feed
from latent_ssm.training.gauss_newton import Simulation
from latent_ssm.training.objective import Objective
from latent_ssm.training.optimisers.base import Optimiser, register_optimiser
from latent_ssm.training.schedule import Schedule
from latent_ssm.training.windows import draw_windows

MOST_WEIGHTS = 12_000
ROWS_PER_WEIGHT, LEAST_ROWS = 2, 192
ATTEMPTS, CORRECTIONS = 5, 3
LEVELS = 3  # each doubles the windows, or their horizon
REVIEW = 4  # iterations between looks at the progress
STALLED = 0.01  # a fall in the loss between reviews, which is half that share of the error
PRIOR_SPREAD = 0.5  # of a network's weight, or of a trained weight's change
VALIDATION_WINDOWS = 32
LEAST_HORIZON = 10
POOR = 0.25  # a mean squared error, as a share of the variance


def _loss(errors: Tensor) -> float:
    value = float((errors.square().mean(0) + LEAST_VARIANCE).log().mean())
    return value if math.isfinite(value) else math.inf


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
        # A prior holds a network's output near zero, and its features near where they start.
        parts = self.model.layout, self.model.field
        outputs = {part.get_parameter(name) for part in parts for name in part.held_at_zero}
        features = {part.get_parameter(name) for part in parts for name in part.held_at_start}
        held = [torch.full_like(p, tuning or p in outputs | features) for p in self.parameters]
        self.held = parameters_to_vector(held).double() / PRIOR_SPREAD**2  # its precision
        centres = [p.detach() * (tuning or p not in outputs) for p in self.parameters]
        self.centre, self.reviewed = parameters_to_vector(centres).double(), start.clone()
        field = self.model.field
        self.fresh = any(not field.get_parameter(name).any() for name in field.held_at_zero)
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
        batch = draw_windows(validation, VALIDATION_WINDOWS, horizon, generator)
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
        if schedule.at.optimiser_step == 0:
            self._shorten(generator)
        count, horizon, _ = self.batch.tolist()
        batch = draw_windows(self.feed, count, horizon, generator)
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

    @torch.no_grad()
    def _shorten(self, generator: torch.Generator) -> None:
        """Begin with forecasts that are of some use. Longer ones would pull towards the mean."""
        count, horizon, _ = self.batch.tolist()
        batch = draw_windows(self.feed, VALIDATION_WINDOWS, horizon, generator)
        squares = Simulation(self.model, [], batch).run()[1].square().mean(0).amax(1)
        useful = min(int((squares < POOR).cumprod(0).sum()), horizon // (4 if self.fresh else 1))
        useful = max(LEAST_HORIZON, useful)
        if 2 * useful <= horizon:
            self.batch[:2] = torch.tensor([count * min(4, horizon // useful), useful])

    def _review(self, progress: float, errors: Tensor, done: float) -> None:
        """`progress` is on windows that the recent steps did not choose."""
        self.reviewed.copy_(self._weights())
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
            self.damping.clamp_(max=1)  # a run of refused steps may be what stalled it

    def _prior(self, errors: Tensor) -> Tensor:
        """[P]: the prior's precision, beside a loss that is a mean over independent errors."""
        alike = (errors[:, 1:] * errors[:, :-1]).sum((0, 1)) / (errors.square().sum((0, 1)) + 1e-20)
        independent = ((1 - alike) / (1 + alike)).clamp(1 / errors.shape[1], 1).sum()
        return self.held / (self.feed.data.steps * independent)

    def _limits(self) -> tuple[Tensor, Tensor]:
        """The field's excess [K], and its Jacobian [K, P]."""
        excess = self.model.field.excess().to(self.centre)
        if not excess.requires_grad:
            return excess[:0], self.centre.new_zeros(0, len(self.centre))
        rows = (
            torch.autograd.grad(x, self.parameters, retain_graph=True, materialize_grads=True)
            for x in excess
        )
        return excess.detach(), torch.stack(
            [torch.cat([x.flatten() for x in row]) for row in rows]
        ).double()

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
        limits = self._limits()
        for _ in range(ATTEMPTS):
            damping = float(self.damping)
            root, change, failed = _solve(
                curvature + torch.diag(prior + damping), gradient, *limits
            )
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
            if reached < loss and promised > 0:
                share = min(1.0, 1.5 * (loss - reached) / promised)
                self.damping.mul_(max(1 / 3, 1 - (2 * share - 1) ** 3)).clamp_(min=1e-8)
                return loss - reached
            self.damping.mul_(5).clamp_(max=1e12)
        self._set(origin)
        return 0.0


def _solve(
    matrix: Tensor, gradient: Tensor, excess: Tensor, slopes: Tensor
) -> tuple[Tensor, Tensor, bool]:
    """A Cholesky factor, the step, and whether that failed. A stiff spring holds each limit that
    the step would cross."""
    for last in (False, True):
        root, failed = torch.linalg.cholesky_ex(matrix)
        change = -torch.cholesky_solve(gradient[:, None], root)[:, 0]
        crossed = excess + slopes @ change > 0
        if last or not crossed.any():
            break
        normals = slopes[crossed]
        softness = (normals.T * torch.cholesky_solve(normals.T, root)).sum(0)
        springs = normals.T * (1e4 / softness)
        matrix, gradient = matrix + springs @ normals, gradient + springs @ excess[crossed]
    return root, change, bool(failed)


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
