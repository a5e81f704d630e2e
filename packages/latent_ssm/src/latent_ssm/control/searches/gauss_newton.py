"""One Gauss-Newton iteration on a plan, with multiple shooting.

All steps and their Jacobians are one batch. The states are then eliminated, which leaves a small
dense quadratic program in the changes of the commanded inputs. A slow machine's plan is followed
by a tail, in which the last action is held and the last linearisation carries on.
"""

import daqp
import numpy as np
import torch
from torch import Tensor

from latent_ssm.control.constraints import EXCESS_PRICE
from latent_ssm.control.costs import Tracking
from latent_ssm.control.searches.problem import Plan, Problem
from latent_ssm.estimation.dynamics import Function

DAMPING = 1e-6  # on changes of the plan: keeps the program strictly convex
STEEPEST = 1e3  # an unstable machine's plan is cut off where an input's effect has grown this much
FARTHEST = 10  # spreads from the present state, within which the model is linearised
TAIL_POINTS = 8
LONGEST_RESPONSE = 1 << 14  # steps
RESPONDED = 0.2  # of a step response's final value
RESPONSES = 3  # a plan and its tail last this many times as long as the machine takes to respond


def tail_spacing(problem: Problem, cost: Tracking, steps: int) -> int:
    """Steps between the points of the tail after a plan of `steps`, or 0 if it needs none.

    A plan that ends before the goal responds, or while it still responds the wrong way, would make
    the loop unstable.
    """
    dynamics, size = problem.dynamics, problem.dynamics.size
    point = np.append(problem.state, problem.last_action)
    _, slopes = dynamics.linearise(_everything(problem, cost), point)
    shown = slopes[size + len(problem.load.bias) :][: len(cost.weights)][cost.weights > 0]
    held = np.vstack([slopes[:size], np.eye(len(point))[size:]])
    if not np.isfinite(slopes).all() or np.abs(np.linalg.eigvals(held)).max() > 2 ** (1 / steps):
        return 0
    times = np.unique(np.geomspace(1, LONGEST_RESPONSE, 50).astype(int))
    with np.errstate(all="ignore"):
        responses = [(shown @ np.linalg.matrix_power(held, k))[:, size:] for k in times - 1]
        scaled = (np.array(responses) * dynamics.input_scales)[..., problem.limits.commanded]
        strongest = scaled[:, np.arange(len(shown)), np.abs(scaled[-1]).argmax(1)]
        risen = strongest * np.sign(strongest[-1]) >= RESPONDED * np.abs(strongest[-1]).clip(max=1)
    return max(0, -(-(RESPONSES * int(times[risen.argmax(0).max()]) - steps) // TAIL_POINTS))


def gauss_newton(
    problem: Problem, cost: Tracking, actions: np.ndarray, states: np.ndarray, spacing: int
) -> Plan | None:
    """A better plan than `actions` [H, m], or None if the solver fails.

    `states` [H, D] is a guess of the state after each action, and need not follow from them.
    `spacing` is that of the tail.
    """
    dynamics, limits, steps = problem.dynamics, problem.limits, len(actions)
    reach = FARTHEST * dynamics.scales[: dynamics.size]
    states = states.clip(problem.state - reach, problem.state + reach)
    with np.errstate(all="ignore"):
        paths = _linear_paths(problem, cost, actions, states, spacing)
        spans = np.repeat([1, spacing], [steps, len(paths) - steps])
        edges = np.cumsum([dynamics.size, len(problem.load.bias), len(cost.weights)])
        _, _, features, limited = np.split(paths, edges, 1)
        changes = _solve(problem, cost, actions, features, limited, spans)
    if changes is None:
        return None
    actions = actions.copy()
    scales = dynamics.input_scales[limits.commanded]
    actions[:, limits.commanded] += changes.reshape(steps, -1) * scales
    states, codes, _, limited = np.split(paths[:steps] @ np.append(changes, 1), edges, 1)
    return Plan(actions, states, codes, limited)


def _everything(problem: Problem, cost: Tracking) -> Function:
    """The state after a step, with its coordinates, features and limited outputs."""

    def everything(before: Tensor, applied: Tensor) -> Tensor:
        after = problem.step(before, applied)
        codes = problem.output(after, applied)
        parts = [after, codes, cost.goal.features(after, codes)]
        if problem.output_limits.names:
            parts.append(problem.output_limits.measure(after, codes))
        return torch.cat(parts, -1)

    return everything


def _linear_paths(
    problem: Problem, cost: Tracking, actions: np.ndarray, states: np.ndarray, spacing: int
) -> np.ndarray:
    """`_everything` at each step and each point of the tail, as affine maps [T, k, n + 1].

    They act on the n changes of the commanded inputs, in spreads of the data, and a one.
    """
    dynamics, size, (steps, inputs) = problem.dynamics, problem.dynamics.size, actions.shape
    points = np.hstack([np.vstack([problem.state, states[:-1]]), actions])
    values, slopes = dynamics.linearise(_everything(problem, cost), points)
    commanded = np.flatnonzero(problem.limits.commanded)
    columns = np.arange(steps * len(commanded)).reshape(steps, -1)
    offsets = np.zeros((steps + 1, size + inputs, columns.size + 1))  # from `points`
    offsets[np.arange(steps)[:, None], size + commanded, columns] = dynamics.input_scales[commanded]
    offsets[1:, :size, -1] = values[:, :size] - states  # the gaps between the shots
    for step, slope in enumerate(slopes[:, :size]):
        offsets[step + 1, :size] += slope @ offsets[step]
    paths = slopes @ offsets[:-1]
    paths[..., -1] += values
    if not spacing:
        return paths
    held = np.eye(size + inputs + 1)
    held[:size] = np.column_stack([slopes[-1, :size], values[-1, :size] - points[-1, :size]])
    leap, shown = np.linalg.matrix_power(held, spacing), np.column_stack([slopes[-1], values[-1]])
    last = np.vstack([offsets[-2], np.arange(columns.size + 1) == columns.size])
    tail = [np.linalg.matrix_power(held, (spacing + 1) // 2) @ last]  # each amid its span
    for _ in range(TAIL_POINTS - 1):
        tail.append(leap @ tail[-1])
    return np.concatenate([paths, shown @ np.array(tail)])


def _solve(
    problem: Problem,
    cost: Tracking,
    actions: np.ndarray,
    features: np.ndarray,
    limited: np.ndarray,
    spans: np.ndarray,
) -> np.ndarray | None:
    """The changes [n]. Each row of the paths stands for `spans` [T] steps."""
    limits, commanded, steps = problem.limits, problem.limits.commanded, len(actions)
    scales = problem.dynamics.input_scales[commanded]
    count, slacks = steps * len(scales), limited[..., 0].size
    steepness = np.abs(np.hstack([features, limited])[..., :-1]).max((1, 2))
    trusted = np.logical_and.accumulate(steepness < STEEPEST)[:, None, None]
    errors = features.copy()
    errors[..., -1] -= cost.targets(
        problem.now + problem.step_seconds * (spans.cumsum() - spans // 2)
    )
    errors = (errors * (trusted * np.sqrt(np.outer(spans, cost.weights))[..., None])).reshape(
        -1, count + 1
    )
    moves = np.eye(count, count + 1) - np.eye(count, count + 1, -len(scales))
    before = np.vstack([problem.last_action, actions[:-1]])
    moves[:, -1] = ((actions - before)[:, commanded] / scales).ravel()
    prices = np.tile(np.sqrt(cost.move_prices[commanded]) * scales, steps)
    residuals = np.vstack([errors, prices[:, None] * moves])
    normal = residuals.T @ residuals
    if not (np.isfinite(normal).all() and np.isfinite(limited).all() and trusted[0]):
        return None
    excess_prices = EXCESS_PRICE * cost.weights.max() * spans.repeat(limited.shape[1])
    hessian = np.diag(np.append(np.full(count, DAMPING), excess_prices))
    hessian[:count, :count] += normal[:-1, :-1]

    # The variables are the changes, then a slack for each limited output in each row. Their bounds
    # come first, then a constraint for each rate and each slack.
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
