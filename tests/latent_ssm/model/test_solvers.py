import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from torchdiffeq import odeint

from latent_ssm.model.solvers import integrate
from latent_ssm.model.strides import merge_steps

MATRIX = torch.tensor([[-0.1, 2.0], [-3.0, -0.2]], dtype=torch.float64)
START = torch.tensor([[1.0, -0.5], [0.3, 2.0]], dtype=torch.float64)  # two columns
TIMES = torch.tensor([1.0, 0.4], dtype=torch.float64)


def swing(state):
    return torch.stack([state[1], -5 * state[0].sin()])


@pytest.mark.parametrize(("solver", "order"), [("euler", 1), ("rk4", 4)])
def test_order_of_convergence(solver, order):
    exact = torch.stack([torch.matrix_exp(MATRIX * TIMES[k]) @ START[:, k] for k in (0, 1)], 1)
    counts = np.array([32, 64, 128, 256])
    errors = [(integrate(MATRIX.matmul, START, TIMES, solver, n) - exact).norm() for n in counts]
    assert -np.polyfit(np.log(counts), np.log(errors), 1)[0] == pytest.approx(order, abs=0.05)


@pytest.mark.parametrize(("solver", "tolerance"), [("euler", 1e-12), ("rk4", 1e-7)])
def test_agrees_with_torchdiffeq(solver, tolerance):
    grid = torch.linspace(0, 1, 101, dtype=torch.float64)
    theirs = odeint(lambda _, state: swing(state), START, grid, method=solver)[-1]
    ours = integrate(swing, START, torch.ones(2, dtype=torch.float64), solver, 100)
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


@pytest.mark.parametrize("solver", ["dopri5", "dopri8", "bosh3", "adaptive_heun"])
def test_adaptive_solvers_take_each_column_to_its_own_time(solver):
    ours = integrate(swing, START, TIMES, solver)
    for k in (0, 1):
        exact = solve_ivp(
            lambda _, s: swing(torch.tensor(s)), (0, TIMES[k]), START[:, k], rtol=1e-10, atol=1e-12
        )
        np.testing.assert_allclose(ours[:, k], exact.y[:, -1], atol=1e-3)


def test_merged_steps_keep_the_impulse():
    actions, dts = torch.tensor([[[1.0], [3], [5], [7]]]), torch.tensor([[1.0, 3, 2, 2]])
    means, durations = merge_steps(actions, dts, torch.tensor([[0, 2]]), torch.tensor([[2, 4]]))
    assert means.tolist() == [[[2.5], [6.0]]]
    assert durations.tolist() == [[4.0, 4.0]]
