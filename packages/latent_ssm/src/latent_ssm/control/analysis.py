"""Where the model rests, how it moves near there, and how fast nearby paths meet."""

from dataclasses import dataclass

import numpy as np
import torch

from latent_ssm.control.equilibria import AT_REST, settle, usual_rates
from latent_ssm.control.linear import LinearModel, jacobians, reduce
from latent_ssm.control.surface import Surface, Volume, surface_of
from latent_ssm.estimation.dynamics import Dynamics
from latent_ssm.estimation.readings import on_cpu, resting_action
from latent_ssm.model.api import LatentSSM

STARTS = 16
MOST_EQUILIBRIA = 6
NEWTON_STEPS = 12
RATE_STATES = 256
# As shares of the data's spread:
APART = 0.3
LONGEST_MOVE = 0.3


@dataclass(frozen=True)
class Analysis:
    """Each equilibrium has `state`, `action`, `poles` and `modes`. The most stable comes first.

    All is empty for the discrete predictor, which has no field.
    """

    equilibria: tuple[LinearModel, ...]
    dimensions: int  # directions in which the state moves
    states: np.ndarray  # [N, D], from the training data
    contraction_rates: np.ndarray  # [N], per second; positive where all nearby paths draw closer


def analyse(model: LatentSSM) -> Analysis:
    """Equilibria under zero input or, if the data has none there, under the mean input.

    Failing both, as with an integrator, the input is solved for. Choices get equal shares.
    """
    model = on_cpu(model)
    dynamics = Dynamics(model)
    surface = surface_of(dynamics)
    if model.spec.solver == "discrete":
        return Analysis((), surface.dimensions, surface.states[:0], np.zeros(0))
    rows = slice(None, None, -(-len(surface.states) // RATE_STATES))
    states, actions = surface.states[rows], model.samples["actions"][rows].numpy()
    matrices, _ = model.linearize(
        states, actions.argmax(1) if model.description.actions.discrete else actions
    )
    tangents = np.stack([surface.near(state).tangents for state in states])
    along = tangents.swapaxes(1, 2) @ matrices @ tangents
    rates = -np.linalg.eigvalsh((along + along.swapaxes(1, 2)) / 2)[:, -1]
    usual = dynamics.points.mean(0)
    found = _equilibria(dynamics, surface, resting_action(model))
    if not found and actions.size and not model.description.actions.discrete:
        found = _equilibria(dynamics, surface, usual[dynamics.size :])
        if not found:
            point, drift, _ = settle(dynamics, usual, np.ones(actions.shape[1], bool))
            state, action = np.split(point, [dynamics.size])
            if drift < AT_REST and (patch := surface.near(state)).surrounded:
                found = (reduce(dynamics, state, action, patch.tangents),)
    return Analysis(found, surface.dimensions, states, rates)


@torch.no_grad()
def _field(model: LatentSSM, states: np.ndarray, action: np.ndarray) -> np.ndarray:
    """ds/dt [N, D] under one action, or one mixture of discrete actions."""
    points, held = torch.from_numpy(states).float(), torch.from_numpy(action)
    if not model.description.actions.discrete:
        return model.derivative(points, held.expand(len(points), -1)).double().numpy()
    each = [model.derivative(points, one.expand(len(points), -1)) for one in torch.eye(len(held))]
    return (torch.stack(each, -1) @ held.float()).double().numpy()


def _newton(
    model: LatentSSM, surface: Surface, state: np.ndarray, action: np.ndarray, on_surface: bool
) -> np.ndarray:
    """Newton's method for a state of rest, along the data's surface or in every direction."""
    longest = LONGEST_MOVE * np.sqrt(surface.states.var(0).sum())
    for _ in range(NEWTON_STEPS):
        patch = surface.near(state)
        if not patch.surrounded:
            break
        state, axes = (patch.point, patch.tangents) if on_surface else (state, np.eye(len(state)))
        slope = axes.T @ jacobians(model, state, action)[0] @ axes
        drift = axes.T @ _field(model, state[None], action)[0]
        move = np.linalg.lstsq(slope, -drift, rcond=1e-6 if isinstance(surface, Volume) else 1e-4)[
            0
        ]
        state = state + axes @ move / max(1, np.linalg.norm(move) / longest)
        if np.linalg.norm(move) < 1e-3 * longest:
            break
    return state


def _equilibria(
    dynamics: Dynamics, surface: Surface, action: np.ndarray
) -> tuple[LinearModel, ...]:
    """From the slowest states of the data."""
    model = dynamics.model
    rates = _field(model, surface.states, action)
    spread, usual = np.sqrt(surface.states.var(0).sum()), usual_rates(rates)
    starts = surface.states[np.linalg.norm(rates, axis=1).argsort()]

    def rests(state: np.ndarray) -> bool:
        return bool((np.abs(_field(model, state[None], action)[0]) <= AT_REST * usual).all())

    found: list[LinearModel] = []
    for _ in range(STARTS):
        if not len(starts) or len(found) == MOST_EQUILIBRIA:
            break
        state = _newton(model, surface, starts[0], action, on_surface=True)
        starts = starts[np.linalg.norm(starts - starts[0], axis=1) > APART * spread]
        if not rests(state):  # the surface of a slowly driven machine may lie beside its rest
            state = _newton(model, surface, state, action, on_surface=False)
        patch = surface.near(state)
        is_new = all(np.linalg.norm(state - old.state) > APART * spread for old in found)
        if is_new and patch.surrounded and rests(state):
            found.append(reduce(dynamics, state, action, patch.tangents))
            if model.layout.integrators:  # it rests alike at every origin
                break
    return tuple(sorted(found, key=lambda point: point.poles[0].real))
