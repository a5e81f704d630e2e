"""Model-predictive control."""

from collections.abc import Callable, Iterable, Mapping
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor

from latent_ssm.control.constraints import Limits, OutputLimits
from latent_ssm.control.controller import Controller, Status
from latent_ssm.control.costs import Tracking, UserCost
from latent_ssm.control.goals import Goal
from latent_ssm.control.searches.gauss_newton import gauss_newton, tail_spacing
from latent_ssm.control.searches.problem import Plan, Problem
from latent_ssm.control.searches.sampling import Sampling
from latent_ssm.errors import ControlError
from latent_ssm.estimation.observer import LoadObserver
from latent_ssm.estimation.readings import count, on_cpu
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.arguments import Values
from latent_ssm.model.extrapolation import beyond_data

SearchName = Literal["auto", "gauss-newton", "sampling"]

NEAR_STEPS = 8
FAR_STEPS = 30
REACHED = 0.3  # of the data's spread: this near, a local search will do
SWING = 0.1  # of the data's spread: a plan that falls back this far after a gain is swinging
MOST_STEPS = 1000
MOST_CANDIDATES = 100_000


class Planner(Controller):
    """Steers towards one of `goal`, `reference` and `cost`, replanning at each observation.

    `goal` is an observation, an equilibrium from `analyse`, or sensors and labels by name.
    `reference` is a sequence of such, `dt` apart from the first call of `act` on. `cost` takes
    tensors of states [N, H, D] and of the actions [N, H, m] that led to them, and returns [N] or
    [N, H]. docs/control.md describes the other arguments.
    """

    def __init__(
        self,
        model: LatentSSM,
        goal: Values = None,
        action_low: Values = None,
        action_high: Values = None,
        *,
        reference: Values = None,
        cost: Callable[[Tensor, Tensor], Values] | None = None,
        weights: Mapping[str, float] | None = None,
        move_weights: Values = None,
        disturbances: Iterable[str] = (),
        rate_limit: Values = None,
        output_low: Mapping[str, float] | None = None,
        output_high: Mapping[str, float] | None = None,
        load_seconds: float | None = None,
        detours: bool = True,
        horizon: int | None = None,
        search: SearchName = "auto",
        candidates: int = 256,
        iterations: int = 3,
        dt: float | None = None,
        seed: int = 0,
    ) -> None:
        model = on_cpu(model)
        limits = Limits(model, action_low, action_high, rate_limit, disturbances)
        super().__init__(model, limits, dt)
        if sum(aim is not None for aim in (goal, reference, cost)) != 1:
            raise ControlError("Give the planner exactly one of goal, reference and cost.")
        if search not in get_args(SearchName):
            raise ControlError(f"search is {search!r}; expected one of {get_args(SearchName)}.")
        if search == "gauss-newton" and (limits.discrete or cost is not None):
            raise ControlError("Gauss-Newton needs continuous actions, and a goal or a reference.")
        if cost is not None and (weights is not None or move_weights is not None):
            raise ControlError("Weights are for a goal or a reference. Put them in your cost.")
        self.output_limits = OutputLimits(model, output_low, output_high)
        self._search = "sampling" if limits.discrete else search
        self._candidates, self._seed = count("candidates", candidates, MOST_CANDIDATES), seed
        self._iterations, self._weights = count("iterations", iterations), (weights, move_weights)
        self._detours = detours
        self._near = max(NEAR_STEPS, 2 * model.timing.lags)  # a long history means slow motion
        self._far, self.horizon = max(FAR_STEPS, 2 * self._near), max(FAR_STEPS, self._near)
        self._path: np.ndarray | None = None  # [H, D], that Gauss-Newton last expected
        self._tailed, self._spacing = horizon is None, 0
        if horizon is not None:
            self._near = self._far = self.horizon = count("horizon", horizon, MOST_STEPS)
        self.step_seconds = max(self.dt, model.timing.stride_dt)
        self.observer = LoadObserver(model, self.dt, load_seconds)
        self.cost: Tracking | UserCost
        if cost is not None:
            self.cost = UserCost(model, cost)
        else:
            self._aim_at(reference if goal is None else goal, sequence=goal is None)
        ends = [model.code_range, torch.stack([model.action_low, model.action_high])]
        self._recorded = np.hstack([each.double().numpy() for each in ends])  # [2, Q + m]
        self.reset()

    def set_goal(self, goal: Values) -> None:
        """Steer to this goal from now on, keeping the state and the load."""
        names = self.aim and self.aim.owners
        self._aim_at(goal, sequence=False)
        if self.aim and self.aim.owners != names:  # other outputs may respond more slowly
            self._path = None

    def _aim_at(self, given: Values, sequence: bool) -> None:
        self.aim = goal = Goal(self.observer.dynamics, given, sequence)
        self.cost = Tracking(self.model, goal, self.dt, *self._weights, self._detours)
        self._swinging = False

    def reset(self) -> None:
        super().reset()
        self.observer.reset()
        self._sampling = Sampling(self._candidates, self._seed)
        self._actions = np.tile(self._last, (self.horizon, 1))
        self._path = None
        self._now, self._steps_done, self._swinging = 0.0, 0, False

    @property
    def plan(self) -> np.ndarray:
        """The actions [H, m] last chosen, one-hot if discrete, each held for `step_seconds`."""
        return self._actions.astype(self.limits.dtype)

    def _choose(
        self, streams: list[Tensor] | None, elapsed: float, forecast: np.ndarray
    ) -> tuple[np.ndarray, Status]:
        observer = self.observer
        observer.follow(self._last, streams, elapsed)
        self._move_on(elapsed, forecast)
        if observer.state is None:
            return self._actions[0], Status(failure="No reading has fixed the state.")
        problem = Problem(
            observer.dynamics,
            self.limits,
            self.output_limits,
            observer.state,
            observer.load,
            self._last,
            now=self._now,
            since=min(elapsed or self.dt, self.dt),
            step_seconds=self.step_seconds,
        )
        plan = self._find(problem)
        if plan is None:
            return self._actions[0], Status(observer.ignored, "The search found no plan.")
        self._actions, beyond = plan.actions, None
        values = np.hstack([plan.codes, plan.actions])
        if (values.clip(*self._recorded) != values).any():
            beyond = beyond_data(self.model, *map(torch.from_numpy, (plan.codes, plan.actions)))
        exceeded = self.output_limits.exceeded(plan.limited)
        return plan.actions[0], Status(observer.ignored, "", exceeded, beyond or "")

    def _move_on(self, elapsed: float, forecast: np.ndarray) -> None:
        """Shift the last plan to the present, and give it the disturbances to expect."""
        self._now += elapsed
        if not elapsed:
            self._actions[:] = self._last
        done = int(self._now / self.step_seconds + 1e-3)
        steps = np.arange(self._far)
        shifted, self._steps_done = steps + min(done - self._steps_done, self._far), done
        self._actions = self._actions.take(shifted, 0, mode="clip")
        if self._path is not None:
            self._path = self._path.take(shifted[: self.horizon], 0, mode="clip")
        rows = (steps * self.step_seconds / self.dt).round().astype(int)
        self._actions[:, ~self.limits.commanded] = forecast.take(rows, 0, mode="clip")

    def _find(self, problem: Problem) -> Plan | None:
        """Gauss-Newton, but where the way to a far goal may not be straight, sampling."""
        cost, path, self._path = self.cost, self._path, None
        if isinstance(cost, UserCost):
            return self._sampling.improve(problem, cost, self._actions, self._iterations)
        far = False
        if self._search == "auto" and (cost.goal.curved or self._swinging):
            point = np.append(problem.state, problem.last_action)[None]
            codes = problem.dynamics.evaluate(problem.output, point)
            (away,) = self._distances(cost, problem.state[None], codes, np.array([self._now]))
            far = away > REACHED
        if far or self._search == "sampling":
            return self._sample(problem, cost)
        if path is None:
            needed = self._tailed and not cost.goal.curved
            self._spacing = tail_spacing(problem, cost, self.horizon) if needed else 0
        plan, actions = None, self._actions[: self.horizon]
        states = np.tile(problem.state, (self.horizon, 1)) if path is None else path
        for _ in range(self._iterations if path is None else 1):
            if (plan := gauss_newton(problem, cost, actions, states, self._spacing)) is None:
                return None
            actions, states = plan.actions, plan.states
        self._path, self._swinging = states, False
        if plan and not (self.output_limits.names or self._spacing) and len(cost.goal.targets) == 1:
            away = self._distances(cost, states, plan.codes, problem.times(self.horizon))
            lost = away - np.minimum.accumulate(away)
            self._swinging = away.min() > REACHED and lost.max() > SWING
        return plan

    def _sample(self, problem: Problem, cost: Tracking) -> Plan | None:
        improve, short = self._sampling.improve, self._actions[: self._near]
        if self._near == self._far:
            return improve(problem, cost, short, self._iterations)
        # The first round tells whether a short plan will do. The others go to the one chosen.
        rounds = max(1, self._iterations - 1)
        if plan := improve(problem, cost, short, 1):
            away = self._distances(cost, plan.states, plan.codes, problem.times(self._near))
            if away[self._near // 2 :].mean() < REACHED:
                return improve(problem, cost, plan.actions, rounds)
        return improve(problem, cost, self._actions, rounds, coarse=True)

    @staticmethod
    @torch.inference_mode()
    def _distances(
        cost: Tracking, states: np.ndarray, codes: np.ndarray, times: np.ndarray
    ) -> np.ndarray:
        path, shown = (torch.from_numpy(x).float() for x in (states, codes))
        return cost.distances(path, shown, times) / np.sqrt(cost.weights.max())
