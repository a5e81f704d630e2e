import numpy as np
import pytest

import latent_ssm
from latent_ssm.control.surface import Surface
from latent_ssm.errors import ControlError, DataError


def test_analysis_of_a_spring(spring):
    analysis = latent_ssm.analyse(spring.model)
    (rest,) = analysis.equilibria
    (mode,) = rest.modes
    assert rest.state == pytest.approx([0, 0], abs=1e-3)
    assert (mode.natural_frequency, mode.damping) == pytest.approx((2, 0.1), rel=1e-4)
    slowest = -np.linalg.eigvalsh((spring.a + spring.a.T) / 2)[-1]
    assert analysis.contraction_rates == pytest.approx(slowest, rel=1e-4)


def test_analysis_needs_no_inputs_and_takes_discrete_ones(machine):
    for b, discrete in (([[], []], False), ([[0, 0], [-4, 4]], True)):
        model = machine([[0, 1], [-4, -0.4]], b, discrete=discrete).model
        (rest,) = latent_ssm.analyse(model).equilibria
        assert rest.modes[0].natural_frequency == pytest.approx(2, rel=1e-4)


def test_the_surface_of_a_turning_angle_has_two_directions():
    angle, speed = np.random.default_rng(0).uniform(-np.pi, np.pi, (2, 4000)) * [[1], [0.2]]
    cosine, sine = np.cos(angle), np.sin(angle)
    surface = Surface(np.column_stack([cosine, sine, -sine * speed, cosine * speed]))
    patch = surface.near(np.array([1.02, 0, 0, 0]))
    assert patch.point == pytest.approx([1, 0, 0, 0], abs=2e-3)
    assert patch.tangents @ patch.tangents.T == pytest.approx(np.diag([0, 1, 0, 1]), abs=0.01)
    assert not surface.near(np.array([5.0, 0, 0, 0])).surrounded


@pytest.mark.parametrize(("through_lag", "poles"), [(0, 2), (4, 3)])
def test_a_lag_is_a_pole_only_if_it_carries_the_input(machine, through_lag, poles):
    a, b = [[0, 1, 0], [-4, -0.4, through_lag], [0, 0, -5]], [[0], [4 - through_lag], [5]]
    (rest,) = latent_ssm.analyse(machine(a, b, hidden=1).model).equilibria
    assert rest.poles == pytest.approx(np.sort_complex(np.linalg.eigvals(a))[::-1][:poles], 1e-4)


def test_lqr_and_the_exported_system_match_python_control(spring):
    control = pytest.importorskip("control")
    regulator = latent_ssm.LQR(spring.model, [0.5], Q=3.0, R=0.2)
    assert regulator.linear.action == pytest.approx([0.5], abs=1e-3)
    gain, _, _ = control.dlqr(*spring.sampled(), np.diag([3.0, 0]), 0.2)
    assert regulator.gain @ regulator.linear.projection == pytest.approx(gain, rel=1e-3)
    truth = control.ss(spring.a, spring.b, [[1, 0]], 0)
    assert regulator.linear.to_control()(1.5j) == pytest.approx(truth(1.5j), rel=1e-4)


def test_lqr_holds_an_unstable_goal_within_its_limits(machine):
    tipping = machine([[0, 1], [1, 0]], [[0], [4]])
    regulator = latent_ssm.LQR(tipping.model, [0.4], -0.3, 0.3)
    positions, actions = tipping.run(regulator, [0, 0], 80)
    assert positions[-1] == pytest.approx([0.4], abs=2e-3)
    assert 0.299 < np.abs(actions.astype(float)).max() <= 0.3


def test_what_cannot_be_designed_is_refused(machine, spring):
    a = [[0, 0, 1, 0], [0, 0, 0, 1], [-4, 0, -1, 0], [0, 0.5, 0, 0]]
    with pytest.raises(ControlError, match=r"cannot be stabilised.*0\.707"):
        latent_ssm.LQR(machine(a, [[0], [0], [8], [1e-5]]).model, [0, 0])
    with pytest.raises(ControlError, match="no equilibrium"):
        latent_ssm.equilibrium(spring.model, [3.0])
    with pytest.raises(ControlError, match="outside the limits"):
        latent_ssm.LQR(spring.model, [0.5], -0.1, 0.1)
    with pytest.raises(ControlError, match="R must be symmetric and positive definite"):
        latent_ssm.LQR(spring.model, [0.5], R=0)
    with pytest.raises(DataError, match=r"Q has shape \(2, 2\)"):
        latent_ssm.LQR(spring.model, [0.5], Q=np.eye(2))
    with pytest.raises(ControlError, match="continuous actions"):
        latent_ssm.LQR(machine(spring.a, [[0, 0], [-4, 4]], discrete=True).model, [0])
