"""The state and the constant input at which a machine rests at a goal."""

import warnings
from collections.abc import Mapping

import numpy as np
import scipy.optimize
import torch
from torch import Tensor

from latent_ssm.control import checks
from latent_ssm.control.goals import Goal
from latent_ssm.control.linear import LinearModel, reduce
from latent_ssm.control.surface import surface_of
from latent_ssm.errors import ControlError, ExtrapolationWarning
from latent_ssm.estimation.dynamics import Dynamics
from latent_ssm.estimation.readings import on_cpu
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.arguments import Values
from latent_ssm.model.extrapolation import beyond_data

AT_REST = 0.02  # of the usual speed
HELD = 0.05  # of the usual speed and of the data's spread: how far a held goal may be from rest
INPUT_MARGIN = 0.25  # of the recorded range: how far beyond it an input may go to hold a goal
TETHER = 1e-3  # towards the start, which settles what the goal leaves free


def usual_rates(rates: np.ndarray) -> np.ndarray:
    """[D], from rates [N, D]. A constant sensor's own is all round-off."""
    usual = np.sqrt(np.mean(rates**2, axis=0))
    return usual.clip(min=1e-3 * usual.mean() + 1e-30)


def settle(
    dynamics: Dynamics, start: np.ndarray, free: np.ndarray, goal: Goal | None = None
) -> tuple[np.ndarray, float, float]:
    """The point [D + m] nearest to rest at `goal`, found by moving the `free` [m] inputs.

    Also returns its speed and its distance from the goal, as shares of those in the data.
    """
    model, size = dynamics.model, dynamics.size
    usual = torch.from_numpy(usual_rates(dynamics.evaluate(model.derivative, dynamics.points)))
    moved = np.append(np.ones(size, bool), free)
    scales = dynamics.scales[moved]

    def errors(states: Tensor, actions: Tensor) -> Tensor:
        speeds = model.derivative(states, actions) / usual
        if goal is None:
            return speeds
        shown = goal.features(states, model.output(states, actions))
        return torch.cat([speeds, shown - torch.from_numpy(goal.targets[-1])], -1)

    def point(changes: np.ndarray) -> np.ndarray:
        placed = start.copy()
        placed[moved] += changes * scales
        return placed

    def jacobian(changes: np.ndarray) -> np.ndarray:
        slopes = dynamics.linearise(errors, point(changes))[1][:, moved] * scales
        return np.vstack([slopes, TETHER * np.eye(len(changes))])

    low, high = model.action_low.double().numpy(), model.action_high.double().numpy()
    margin = INPUT_MARGIN * (high - low) + 1e-6 * dynamics.input_scales
    ends = np.hstack([np.full((2, size), [[-np.inf], [np.inf]]), [low - margin, high + margin]])
    bounds = (ends - start)[:, moved] / scales
    fit = scipy.optimize.least_squares(
        lambda changes: np.append(dynamics.evaluate(errors, point(changes)), TETHER * changes),
        np.zeros(len(scales)).clip(*bounds),
        jacobian,
        bounds=tuple(bounds),
        method="dogbox",
        max_nfev=50,
    )
    speeds, misses = np.split(fit.fun[: -len(scales)], [size])
    return point(fit.x), float(np.sqrt(np.mean(speeds**2))), float(np.linalg.norm(misses))


def equilibrium(
    model: LatentSSM, goal: Values, disturbances: Mapping[str, float] | None = None
) -> LinearModel:
    """The model, linearised where it rests at `goal`: an observation, or values by name.

    The inputs that `disturbances` names keep the values that it gives them.
    """
    dynamics = Dynamics(on_cpu(model))
    return resting_at(dynamics, Goal(dynamics, goal), disturbances or {})


def resting_at(dynamics: Dynamics, goal: Goal, disturbances: Mapping[str, float]) -> LinearModel:
    model, size = dynamics.model, dynamics.size
    free = checks.commanded_inputs(model, disturbances)
    if model.description.actions.discrete:
        raise ControlError("Linear design needs continuous actions. Use Planner for discrete ones.")
    if model.spec.solver == "discrete":
        raise ControlError("The discrete predictor has no field to linearise. Use Planner.")
    codes = goal.values[-1].numpy()
    with torch.no_grad():
        shown = goal.features(model.samples["states"], torch.from_numpy(dynamics.codes).float())
    alike = np.linalg.norm(shown.numpy() - goal.targets[-1], axis=1).argsort()[:20]
    action = dynamics.points[alike, size:].mean(0)
    action[~free] = checks.disturbance_forecast(model, ~free, disturbances)[0]
    state = dynamics.still(dynamics.codes[alike].mean(0) if goal.names else codes, action)
    point, speed, miss = settle(dynamics, np.append(state, action), free, goal)
    state, action = np.split(point, [size])
    if not max(speed, miss) < HELD:
        raise ControlError(
            f"The goal is no equilibrium: under the best constant input near the range seen, "
            f"{action.round(4).tolist()}, the model misses it by {miss:.0%} of the data's spread "
            f"and moves at {speed:.0%} of the usual speed. Give a goal at which the inputs can "
            "hold the machine, name fewer sensors in it, or use Planner."
        )
    linear = reduce(dynamics, state, action, surface_of(dynamics).near(state).tangents)
    if note := beyond_data(model, torch.from_numpy(linear.output), torch.from_numpy(action)):
        warnings.warn(note, ExtrapolationWarning, stacklevel=3)
    return linear
