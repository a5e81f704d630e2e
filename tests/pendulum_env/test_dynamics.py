import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import solve_ivp
from scipy.special import ellipk

from pendulum_env import Physics, wrap


@pytest.mark.parametrize(
    "physics",
    [Physics(), Physics(damping=0.7, mass=3), Physics(length=0.2, mass=200), Physics(dt=0.025)],
    ids=["default", "damped", "short", "fine"],
)
def test_a_step_agrees_with_scipy(physics):
    def field(_, state, torque):
        theta, speed = state
        gravity = physics.gravity / physics.length * np.sin(theta)
        drive = torque / (physics.mass * physics.length**2)
        return speed, drive - gravity - physics.damping * speed

    cases = np.random.default_rng(0).uniform(-1, 1, (100, 3)) * [np.pi, 25, 400]
    compared = 0
    for theta, speed, torque in cases.tolist():
        truth = solve_ivp(
            field, (0, physics.dt), (theta, speed), "DOP853", args=(torque,), rtol=1e-11, atol=1e-11
        ).y
        if abs(truth[1]).max() < 24.5:  # the equation above has no speed cap
            compared += 1
            error = abs(physics.step(theta, speed, torque) - truth[:, -1])
            assert error[0] < 1e-5
            assert error[1] < 1e-4
    assert compared > 80


def test_a_wide_swing_has_the_period_of_the_elliptic_integral():
    period = 4 * np.sqrt(2 / 9.81) * ellipk(np.sin(2.5 / 2) ** 2)
    assert Physics().step(2.5, 0.0, 0.0, dt=period) == pytest.approx((2.5, 0), abs=1e-5)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.floats(-4, 4), st.floats(-25, 25), st.floats(-400, 400))
def test_floats_and_arrays_agree_and_never_turn_far_enough_to_alias(theta, speed, torque):
    one = Physics().step(theta, speed, torque)
    many = Physics().step(np.array([theta]), np.array([speed]), np.array([torque]))
    assert np.ravel(many) == pytest.approx(one, abs=1e-12)
    assert abs(one[0] - theta) <= 2.5 + 1e-12
    assert abs(one[1]) <= 25


def test_four_quarter_steps_make_one_step():
    state = 1.0, -3.0
    for _ in range(4):
        state = Physics().step(*state, 120.0, dt=0.025)
    assert state == pytest.approx(Physics().step(1.0, -3.0, 120.0), abs=1e-6)


def test_wrap():
    assert wrap(np.array([0.5, 4, -7])) == pytest.approx([0.5, 4 - 2 * np.pi, 2 * np.pi - 7])
