"""Improve a sequence of actions by sampling around it. It needs no gradient, and looks widely."""

import functools

import numpy as np
import torch

from latent_ssm.control.constraints import EXCESS_PRICE
from latent_ssm.control.costs import Cost, Rollouts
from latent_ssm.control.searches.problem import Plan, Problem

CORRELATIONS = (0.0, 0.6, 0.9, 0.98)  # between one step's noise and the next's
# Noise sizes, as powers of ten of the action range. Fine ones hold a goal, coarse ones find a way.
CONTINUOUS_DECADES = (-3.5, -0.2)
DISCRETE_DECADES = (-0.7, 0.5)
ELITES = (2, 4, 8, 16)


@functools.cache
def _smoothers(steps: int) -> np.ndarray:
    """[len(CORRELATIONS), H, H]: each turns white noise into a first-order process."""
    lags = np.abs(np.arange(steps)[:, None] - np.arange(steps))
    return np.linalg.cholesky(np.array(CORRELATIONS)[:, None, None] ** lags)


class Sampling:
    def __init__(self, candidates: int, seed: int) -> None:
        self._each, self._rng = -(-candidates // len(CORRELATIONS)), np.random.default_rng(seed)

    def improve(
        self, problem: Problem, cost: Cost, actions: np.ndarray, rounds: int, coarse: bool = False
    ) -> Plan | None:
        """A plan no worse than `actions` [H, m], or None if no cost is finite.

        A `coarse` search saves time by leaving out the finer half of the noise.
        """
        limits, (steps, inputs) = problem.limits, actions.shape
        decades = DISCRETE_DECADES if limits.discrete else CONTINUOUS_DECADES
        widths = 1 if limits.discrete else (limits.high - limits.low) * limits.commanded
        sizes = np.logspace(*decades, self._each)[coarse * self._each // 2 :, None, None] * widths
        kept, best = actions[None], None
        for _ in range(rounds):
            white = self._rng.standard_normal((len(CORRELATIONS), steps, len(sizes) * inputs))
            noise = (_smoothers(steps) @ white).reshape(-1, steps, len(sizes), inputs)
            noise = (noise.swapaxes(1, 2) * sizes).reshape(-1, steps, inputs)
            plans = problem.allowed(np.concatenate([kept, kept[0] + noise]))
            costs, outcomes = _score(problem, cost, plans)
            order = costs.argsort(kind="stable")
            if np.isfinite(costs[order[0]]):
                best = Plan(*(part[order[0]].astype(float) for part in outcomes))
            # Means of the best cancel much of their noise. They are scored in the next round.
            kept = np.stack([plans[order[:count]].mean(0) for count in (1, *ELITES)])
        return best


@torch.inference_mode()
def _score(problem: Problem, cost: Cost, plans: np.ndarray) -> tuple[np.ndarray, Plan]:
    """The costs [N] of `plans` [N, H, m], where what is not finite ranks last, and their paths."""
    actions = torch.from_numpy(plans)
    path = [torch.from_numpy(problem.state).float().expand(len(plans), -1)]
    for action in actions.unbind(1):
        path.append(problem.step(path[-1], action))
    states = torch.stack(path[1:], 1)
    codes = problem.output(states, actions)
    limited = problem.output_limits.measure(states, codes).numpy()
    with np.errstate(all="ignore"):
        costs = cost(Rollouts(states, codes, actions, problem.times(plans.shape[1]))).numpy()
        costs = costs + EXCESS_PRICE * problem.output_limits.excess(limited).sum((1, 2))
    finite = np.isfinite(costs) & states[:, -1].isfinite().all(1).numpy()
    return np.where(finite, costs, np.inf), Plan(plans, states.numpy(), codes.numpy(), limited)
