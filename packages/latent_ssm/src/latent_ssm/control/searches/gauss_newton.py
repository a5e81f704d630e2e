"""One Gauss-Newton iteration on a plan, with multiple shooting.

All steps and their Jacobians are one batch. The states are then eliminated, which leaves a small
dense quadratic program in the changes of the commanded inputs.
"""

import daqp
import numpy as np
import torch
from torch import Tensor

from latent_ssm.control.constraints import EXCESS_PRICE
from latent_ssm.control.costs import Tracking
from latent_ssm.control.searches.problem import Plan, Problem

DAMPING = 1e-6  # on changes of the plan: keeps the program strictly convex
STEEPEST = 1e3  # an unstable machine's plan is cut off where an input's effect has grown this much
FARTHEST = 10  # spreads from the present state, within which the model is linearised


def gauss_newton(
    problem: Problem, cost: Tracking, actions: np.ndarray, states: np.ndarray
) -> Plan | None:
    """A better plan than `actions` [H, m], or None if the solver fails.

    `states` [H, D] is a guess of the state after each action, and need not follow from them.
    """
    dynamics, limits, steps = problem.dynamics, problem.limits, len(actions)
    reach = FARTHEST * dynamics.scales[: dynamics.size]
    states = states.clip(problem.state - reach, problem.state + reach)
    with np.errstate(all="ignore"):
        paths = _linear_paths(problem, cost, actions, states)
        edges = np.cumsum([dynamics.size, len(problem.load.bias), len(cost.weights)])
        _, _, features, limited = np.split(paths, edges, 1)
        changes = _solve(problem, cost, actions, features, limited)
    if changes is None:
        return None
    actions = actions.copy()
    scales = dynamics.input_scales[limits.commanded]
    actions[:, limits.commanded] += changes.reshape(steps, -1) * scales
    states, codes, _, limited = np.split(paths @ np.append(changes, 1), edges, 1)
    return Plan(actions, states, codes, limited)


def _linear_paths(
    problem: Problem, cost: Tracking, actions: np.ndarray, states: np.ndarray
) -> np.ndarray:
    """Each step's state, coordinates, features and limited outputs, as affine maps [H, k, n + 1].

    They act on the n changes of the commanded inputs, in spreads of the data, and a one.
    """
    dynamics, size, (steps, inputs) = problem.dynamics, problem.dynamics.size, actions.shape

    def everything(before: Tensor, applied: Tensor) -> Tensor:
        after = problem.step(before, applied)
        codes = problem.output(after, applied)
        parts = [after, codes, cost.goal.features(after, codes)]
        if problem.output_limits.names:
            parts.append(problem.output_limits.measure(after, codes))
        return torch.cat(parts, -1)

    points = np.hstack([np.vstack([problem.state, states[:-1]]), actions])
    values, slopes = dynamics.linearise(everything, points)
    commanded = np.flatnonzero(problem.limits.commanded)
    columns = np.arange(steps * len(commanded)).reshape(steps, -1)
    offsets = np.zeros((steps + 1, size + inputs, columns.size + 1))  # from `points`
    offsets[np.arange(steps)[:, None], size + commanded, columns] = dynamics.input_scales[commanded]
    offsets[1:, :size, -1] = values[:, :size] - states  # the gaps between the shots
    for step, slope in enumerate(slopes[:, :size]):
        offsets[step + 1, :size] += slope @ offsets[step]
    paths = slopes @ offsets[:-1]
    paths[..., -1] += values
    return paths


def _solve(
    problem: Problem, cost: Tracking, actions: np.ndarray, features: np.ndarray, limited: np.ndarray
) -> np.ndarray | None:
    """The changes [n]. Each limited output has a slack at each step, which follows them."""
    limits, commanded, steps = problem.limits, problem.limits.commanded, len(actions)
    scales = problem.dynamics.input_scales[commanded]
    count, slacks = steps * len(scales), limited[..., 0].size
    steepness = np.abs(np.hstack([features, limited])[..., :-1]).max((1, 2))
    trusted = np.logical_and.accumulate(steepness < STEEPEST)[:, None, None]
    errors = features.copy()
    errors[..., -1] -= cost.targets(problem.times(steps))
    errors = (errors * (trusted * np.sqrt(cost.weights)[:, None])).reshape(-1, count + 1)
    moves = np.eye(count, count + 1) - np.eye(count, count + 1, -len(scales))
    before = np.vstack([problem.last_action, actions[:-1]])
    moves[:, -1] = ((actions - before)[:, commanded] / scales).ravel()
    prices = np.tile(np.sqrt(cost.move_prices[commanded]) * scales, steps)
    residuals = np.vstack([errors, prices[:, None] * moves])
    normal = residuals.T @ residuals
    if not (np.isfinite(normal).all() and np.isfinite(limited).all() and trusted[0]):
        return None
    hessian = np.diag(np.repeat([DAMPING, EXCESS_PRICE * cost.weights.max()], [count, slacks]))
    hessian[:count, :count] += normal[:-1, :-1]

    # Bounds on the variables come first, then a row for each rate and each limited output.
    ends = np.repeat(np.array([limits.low, limits.high])[:, None], steps, 1)
    ends[:, 0] = limits.reach(problem.last_action, problem.since)
    bounds = ((ends - actions)[..., commanded] / scales).reshape(2, -1)
    widest = np.tile(limits.rate[commanded] * problem.step_seconds / scales, steps)
    rated = np.isfinite(widest) & (np.arange(count) >= len(scales))
    outputs = problem.output_limits
    margins = np.array([outputs.low, outputs.high])[:, None] - limited[..., -1]
    low, high = np.hstack(
        [
            bounds,
            np.full((2, slacks), [[-np.inf], [np.inf]]),
            np.array([-widest[rated], widest[rated]]) - moves[rated, -1],
            np.where(trusted[..., 0], margins, [[[-np.inf]], [[np.inf]]]).reshape(2, -1),
        ]
    ).clip(-1e30, 1e30)
    rows = np.block(
        [
            [moves[rated, :-1], np.zeros((rated.sum(), slacks))],
            [limited[..., :-1].reshape(slacks, count), -np.eye(slacks)],
        ]
    )
    gradient = np.append(normal[-1, :-1], np.zeros(slacks))
    solution, _, outcome, _ = daqp.solve(hessian, gradient, rows, high.copy(), low.copy())
    return solution[:count] if outcome > 0 and np.isfinite(solution).all() else None
