"""Model-predictive control by sampling."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latent_ssm.control import checks
from latent_ssm.control.history import Controller
from latent_ssm.control.search import Search
from latent_ssm.errors import ControlError
from latent_ssm.model import arguments
from latent_ssm.model.api import LatentSSM

Cost = Callable[[Tensor, Tensor], Any]

NEAR_STEPS = 8
FAR_STEPS = 30
REACHED = 0.3  # of the coordinates' spread: a short plan that ends this close will do
SMOOTHNESS = 0.01  # the price of changing the action as much as the data does, in the same unit
SPEEDING = 20.0  # the price of a step at twice the speeds that the data shows
MOST_STEPS = 1000
MOST_CANDIDATES = 100_000
EMBED_ROWS = 256


class Planner(Controller):
    """Steers towards one of `goal`, `reference` and `cost`, replanning at each observation.

    `goal` is an observation, or an equilibrium from `analyse`. `reference` is a sequence of
    observations, `dt` apart from the first call of `act` on, and its last is held. `cost` takes
    tensors of states [N, H, D] and of the actions [N, H, m] that led to them, and returns [N] or
    [N, H].

    With no `horizon`, it looks 8 steps ahead while that reaches the target, and otherwise 30. A
    model with a longer history than 4 looks further.
    """

    def __init__(
        self,
        model: LatentSSM,
        goal: Any = None,
        action_low: Any = None,
        action_high: Any = None,
        *,
        reference: Any = None,
        cost: Cost | None = None,
        horizon: int | None = None,
        candidates: int = 256,
        iterations: int = 3,
        dt: float | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(model, dt)
        model = self.model
        checks.require_learned_inputs(model)
        if sum(aim is not None for aim in (goal, reference, cost)) != 1:
            raise ControlError("Give the planner exactly one of goal, reference and cost.")
        if cost is not None and not callable(cost):
            raise ControlError(f"cost is {cost!r}; expected a function of states and actions.")
        low, high = checks.action_limits(model, action_low, action_high)
        self.action_low, self.action_high = low.numpy().copy(), high.numpy().copy()
        checks.positive("candidates", candidates, whole=True, most=MOST_CANDIDATES)
        self._search = Search(low, high, model.description.actions.discrete, candidates)
        self._iterations = checks.positive("iterations", iterations, whole=True)
        timing = model.timing
        near = max(NEAR_STEPS, 2 * timing.lags)  # a long history means slow motion
        self._far = max(FAR_STEPS, 2 * near)
        self._near = near if cost is None else self._far
        if horizon is not None:
            self._near = self._far = checks.positive("horizon", horizon, True, MOST_STEPS)
        self.step_seconds = max(self.dt, timing.stride_dt)
        self._substeps = math.ceil(model.substeps_for(self.step_seconds) / model.spec.substeps)
        self._spread, self._cost, self._seed = checks.coordinate_spread(model), cost, seed
        self._velocities = model.layout.velocities
        # The model is untrained at higher speeds, and a search would exploit its errors there.
        seen = model.samples["states"][:, self._velocities].abs().sort(0).values
        self._speeds = seen[int(0.995 * (len(seen) - 1))]
        # The model is as untrained for inputs that are rougher than the data's.
        changes = model.samples["validation_actions"].diff(dim=1).square().mean((0, 1)).sqrt()
        self._usual_change = changes.clamp(0.05 * model.actions.scale, model.actions.scale)
        if goal is not None:
            self.set_goal(goal)
        if reference is not None:
            self._targets = _reference_coordinates(model, reference)
        self.reset()

    def set_goal(self, goal: Any) -> None:
        """Steer to this observation from now on, keeping the history."""
        self._targets, self._cost = checks.goal_coordinates(self.model, goal)[None], None

    def reset(self) -> None:
        super().reset()
        self._search.generator.manual_seed(self._seed)
        self._plan = self._search.allowed(self._history.rest.repeat(self._far, 1))
        self._clock_time, self._steps_done = 0.0, 0

    @property
    def plan(self) -> np.ndarray:
        """The actions [H, m] last chosen, one-hot if discrete, each held for `step_seconds`."""
        return self._plan.numpy().copy()

    def _choose(self, state: Tensor, elapsed: float) -> Tensor:
        self._clock_time += elapsed
        done = int(self._clock_time / self.step_seconds + 1e-3)
        shifted = torch.arange(self._far) + min(done - self._steps_done, self._far)
        start, self._steps_done = self._plan[shifted.clamp(max=len(self._plan) - 1)], done

        score = partial(self._score, state)
        plan, rounds, coarse = start[: self._near], self._iterations, False
        if self._near < self._far:
            # The first round tells whether a short plan will do. The others go to the one chosen.
            plan, rounds = self._search.improve(plan, score, 1), max(1, rounds - 1)
            ending = self._distances(self._states(state, plan[None]))[0, self._near // 2 :]
            if not ending.mean() < REACHED:
                plan, coarse = start, True  # a way to a far target need not be fine
        self._plan = self._search.improve(plan, score, rounds, coarse)
        return self._plan[0]

    def _states(self, state: Tensor, plans: Tensor) -> Tensor:
        dts = torch.full(plans.shape[:2], self.step_seconds)
        return self.model.unroll(state.expand(len(plans), -1), plans, dts, self._substeps)

    def _distances(self, states: Tensor) -> Tensor:
        """[N, H]: from each state's coordinates to those that are due then."""
        ahead = torch.arange(1, states.shape[1] + 1, dtype=torch.float64) * self.step_seconds
        rows = ((self._clock_time + ahead) / self.dt).round().clamp(max=len(self._targets) - 1)
        targets = self._targets[rows.long()]
        return (self.model.output(states) - targets).norm(dim=-1) / self._spread

    def _score(self, state: Tensor, plans: Tensor) -> Tensor:
        states = self._states(state, plans)
        if self._cost is None:
            # Unsquared distances keep pulling near the target. Late steps count most, so that a
            # plan may first move away.
            weights = torch.linspace(0.2, 1, plans.shape[1])
            speeds = states[..., self._velocities].abs() / self._speeds.clamp(min=1e-3)
            costs = self._distances(states) @ weights + SPEEDING * (speeds - 1).relu().sum((1, 2))
            if not self._search.discrete:
                changes = plans.diff(dim=1) / self._usual_change
                costs = costs + SMOOTHNESS * changes.square().sum((1, 2))
        else:
            costs = torch.as_tensor(self._cost(states, plans.clone())).double()
            if costs.shape not in (plans.shape[:1], plans.shape[:2]):
                raise ControlError(
                    f"cost returned shape {tuple(costs.shape)}; expected ({len(plans)},), or "
                    f"{tuple(plans.shape[:2])} with one cost for each step."
                )
            costs = costs.reshape(len(plans), -1).sum(1)
        return costs.where(states[:, -1].isfinite().all(1), torch.inf)


@torch.no_grad()
def _reference_coordinates(model: LatentSSM, reference: Any) -> Tensor:
    """[T, Q]. An encoder of several frames sees the first as standing still before."""
    streams = arguments.observation_tensors(model.description, reference, ("T",), "reference")
    back = torch.arange(model.span - 1, -1, -1) * model.timing.stride
    windows = (torch.arange(len(streams[0]))[:, None] - back).clamp(min=0)
    parts = [model.embed([s[rows].cpu() for s in streams]) for rows in windows.split(EMBED_ROWS)]
    return torch.cat(parts)[:, 0]
