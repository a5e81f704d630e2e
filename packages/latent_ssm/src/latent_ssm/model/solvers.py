"""Integrate a field over one interval, during which the action is held."""

from collections.abc import Callable

import torch
from torch import Tensor

Rate = Callable[[Tensor], Tensor]  # states as columns [D, B] -> their rates of change
Flow = Callable[[Tensor, Tensor], Tensor]  # states [D, B] and drives [B, d] -> states a step later


def euler(field: Rate, state: Tensor, dt: Tensor) -> Tensor:
    return state.addcmul(field(state), dt)


def rk4(field: Rate, state: Tensor, dt: Tensor) -> Tensor:
    """The classical fourth-order Runge-Kutta step."""
    k1 = field(state)
    k2 = field(state.addcmul(k1, dt, value=0.5))
    k3 = field(state.addcmul(k2, dt, value=0.5))
    k4 = field(state.addcmul(k3, dt))
    return state.addcmul((k1 + k4).add(k2 + k3, alpha=2), dt, value=1 / 6)


FIXED_STEP = {"euler": euler, "rk4": rk4}


def integrate(field: Rate, state: Tensor, dt: Tensor, solver: str, substeps: int = 1) -> Tensor:
    """The states [D, B] after `dt` [B]. Adaptive solvers choose their own substeps."""
    if solver in FIXED_STEP:
        part = dt / substeps
        for _ in range(substeps):
            state = FIXED_STEP[solver](field, state, part)
        return state

    from torchdiffeq import odeint  # imports SciPy, which the fixed-step solvers need not wait for

    # Time runs from 0 to 1 in units of each column's own dt, so one call serves uneven steps.
    ends = torch.tensor([0.0, 1.0], device=state.device)
    path: Tensor = odeint(
        lambda _, now: field(now) * dt,
        state,
        ends,
        rtol=1e-5,
        atol=1e-6,
        method=solver,
        options={"dtype": state.dtype, "step_t": ends[1:]},  # land on the end, not interpolate
    )
    return path[-1]
