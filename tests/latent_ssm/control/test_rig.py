"""Both controllers on a learned model with a plain state, against the oven's own equations."""

import warnings

import numpy as np
import pytest
import torch

import latent_ssm
from latent_ssm import LQR, ControlWarning, ExtrapolationWarning, Planner
from latent_ssm.errors import ControlError

both = pytest.mark.parametrize("kind", [Planner, LQR])
pytestmark = pytest.mark.filterwarnings("ignore::latent_ssm.errors.ExtrapolationWarning")


def make(kind, oven, temp=55, **options):
    return kind(oven.model, {"temp": temp}, disturbances=["draught"], **options)


@both
def test_a_load_leaves_no_offset(oven, kind):
    temperatures, _ = oven.run(make(kind, oven), 150, load=lambda k: -0.8 * (k > 30))
    assert temperatures[-1, 1] == pytest.approx(55, abs=0.01)
    blind = make(kind, oven, load_seconds=np.inf)
    assert oven.run(blind, 80, load=lambda k: -0.8)[0][-1, 1] < 54.5


@both
def test_nothing_winds_up_at_a_limit(oven, kind):
    """For 150 steps the load is more than the heater can make up."""
    controller = make(kind, oven, action_high={"heat": 60})
    temperatures, actions = oven.run(controller, 250, load=lambda k: -1.2 * (k < 150))
    assert (actions[140:150, 0] == 60).all()
    assert actions[165, 0] < 60
    assert temperatures[210:, 1] == pytest.approx(55, abs=0.1)


@both
def test_a_disturbance_is_passed_through_and_limits_hold(oven, kind):
    controller = make(kind, oven, rate_limit={"heat": 3.3}, action_high={"heat": 70.1})
    _, actions = oven.run(controller, 60, draught=lambda k: 2.0 + 10 * (k > 40))
    assert actions[:, 1].tolist() == [2] * 41 + [12] * 19
    assert 3.299 < np.abs(np.diff(actions[:, 0])).max() <= 3.3
    assert 70 < actions[:, 0].max() <= 70.1


def test_a_forecast_is_acted_on_in_advance(oven):
    draughts = np.where(np.arange(100) < 50, 1.0, 7.0)
    told, surprised = (
        np.abs(oven.run(make(Planner, oven), 70, draught)[0][40:, 1] - 55).max()
        for draught in (lambda k: draughts[k:], lambda k: draughts[k])
    )
    assert told < 0.5 * surprised


@both
def test_missing_and_wild_readings_do_not_move_the_input(oven, kind):
    faults = {80: None, 81: None, 84: [np.nan, 55.0], 87: [60.0, 500.0], 90: [1e38, np.inf]}
    controller, ignored = make(kind, oven), []

    def read(k, reading):
        ignored.extend([k - 1] * controller.status.ignored)
        return faults.get(k, reading)

    _, actions = oven.run(controller, 100, read=read)
    assert np.ptp(actions[79:, 0]) < 0.3
    assert 87 in ignored


@both
def test_a_sensor_that_really_jumps_is_believed(oven, kind):
    temperatures, _ = oven.run(
        make(kind, oven), 180, read=lambda k, y: y + np.array([0, 5 * (k > 50)])
    )
    assert temperatures[-1, 1] == pytest.approx(50, abs=0.02)


@both
def test_a_late_call_is_bridged(oven, kind):
    controller, state, time = make(kind, oven), np.array([16.0, 8.0]), 0
    for steps in [1, 1, 3] * 25:
        action = controller.act(20 + state, time, disturbances={"draught": 4})
        for _ in range(steps):
            state, time = oven.STEP @ state + oven.PUSH @ action, time + 1
    assert 20 + state[1] == pytest.approx(55, abs=0.05)


@pytest.mark.parametrize("search", ["gauss-newton", "sampling"])
def test_an_output_limit_holds_against_the_goal(oven, search):
    planner = make(Planner, oven, output_high={"wall": 60}, search=search, horizon=12)
    temperatures, _ = oven.run(planner, 50)
    assert 59.5 < temperatures[-1, 0] <= temperatures[:, 0].max() < 60.2
    assert not planner.status.exceeded


def test_a_limit_that_cannot_be_met_is_reported_once(oven):
    planner = make(Planner, oven, action_low={"heat": 50}, output_high={"temp": 45})
    with pytest.warns(ControlWarning, match="limits on temp cannot be met") as caught:
        _, actions = oven.run(planner, 40)
    assert sum(warning.category is ControlWarning for warning in caught) == 1
    assert planner.status.exceeded == ("temp",)
    assert actions[:, 0] == pytest.approx(50)


def test_weights_share_out_a_conflict(oven):
    """At rest the air is 8 degrees under the wall, so the two goals are 8 degrees apart."""
    goal, spreads = {"wall": 60, "temp": 60}, oven.model.decode(oven.model.samples["states"]).std(0)
    weights = {"wall": 3 * float(spreads[0]) ** 2 / 300, "temp": float(spreads[1]) ** 2 / 300}
    planner = Planner(oven.model, goal, weights=weights, disturbances=["draught"], horizon=80)
    assert oven.run(planner, 70)[0][-1] == pytest.approx([62, 54], abs=0.05)


def test_a_reference_by_name_is_followed_without_lag(oven):
    reference = 45 + 4 * np.sin(0.1 * np.arange(120))
    planner = Planner(oven.model, reference={"temp": reference}, disturbances=["draught"])
    assert oven.run(planner, 70)[0][30:, 1] == pytest.approx(reference[31:71], abs=0.05)


def test_the_plan_is_the_least_squares_optimum(spring):
    planner = Planner(spring.model, [0.1], horizon=10)
    planner.act([0.0])
    (step, push), weight = spring.sampled(), 1 / planner.observer.dynamics.code_spread
    pulses = [(np.linalg.matrix_power(step, k) @ push)[0, 0] for k in range(10)]
    effects = sum(pulse * np.eye(10, k=-lag) for lag, pulse in enumerate(pulses))
    moves = np.sqrt(planner.cost.move_prices) * (np.eye(10) - np.eye(10, k=-1))
    free = [(np.linalg.matrix_power(step, k + 1) @ planner.observer.state)[0] for k in range(10)]
    wanted = np.append(weight * (0.1 - np.array(free)), np.zeros(10))
    best = np.linalg.lstsq(np.vstack([weight * effects, moves]), wanted)[0]
    assert planner.plan[:, 0] == pytest.approx(best, abs=1e-3)


def test_a_failed_solver_follows_the_last_plan(oven, monkeypatch):
    planner = make(Planner, oven, rate_limit=4)
    oven.run(planner, 5)
    plan = planner.plan
    monkeypatch.setattr("daqp.solve", lambda *_: (np.zeros(1), 0, -1, {}))
    with pytest.warns(ControlWarning, match="found no plan"):
        actions = [planner.act(None) for _ in range(3)]
    assert np.array(actions) == pytest.approx(plan[1:4], abs=1e-4)
    assert planner.status.failure


def test_a_plan_beyond_the_data_says_so_once(oven):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        oven.run(make(Planner, oven, temp=40, rate_limit=5), 10)
        assert not caught
        oven.run(make(Planner, oven, temp=100, action_high=150), 10)
    (warning,) = caught
    assert warning.category is ExtrapolationWarning
    assert "heat reaches 150" in str(warning.message)


def test_the_regulators_pure_step_is_what_act_runs(oven):
    regulator = make(LQR, oven, rate_limit=10)
    temperatures, actions = oven.run(regulator, 30)
    memory, draught = regulator.start(), torch.tensor([4.0], dtype=torch.float64)
    for reading, expected in zip([[36.0, 28.0], *temperatures], actions, strict=False):
        codes = oven.model.embed([torch.tensor(reading).float()[None, None]])[0, 0]
        action, memory = regulator.step(memory, codes, regulator.goal, draught)
        assert action.numpy() == pytest.approx(expected, abs=1e-3)


def test_the_linear_model_is_the_plants_in_its_units(oven):
    linear = latent_ssm.equilibrium(oven.model, {"temp": 55}, {"draught": 4}).in_units()
    assert linear.output == pytest.approx([63, 55], abs=0.02)
    assert linear.action == pytest.approx([43 / 0.8, 4], abs=0.05)
    assert linear.poles == pytest.approx([-0.1, -0.2], rel=0.01)
    pytest.importorskip("control")
    system = linear.to_control()
    assert system.dcgain() == pytest.approx(-np.linalg.solve(oven.A, oven.B), abs=0.01)
    assert system.output_labels == ["wall", "temp"]


def test_a_rest_is_found_though_zero_input_leaves_the_data(oven):
    (rest,) = latent_ssm.analyse(oven.model).equilibria
    expected = 20 - np.linalg.solve(oven.A, oven.B @ rest.action)
    assert rest.in_units().output == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"goal": {"temp": 5500}}, "far outside the training data: temp is 5500"),
        ({"goal": [-900, 50]}, "far outside the training data: wall is -900"),
        ({"goal": None, "reference": {"temp": [50, 1e6]}}, "reference is far outside"),
        ({"goal": {"tmp": 55}}, "'tmp', which is no sensor or label.*'wall', 'temp'"),
        ({"weights": {"wall": 2}}, "the goal has 'temp'"),
        ({"weights": {"temp": -1}}, "expected 0 or more"),
        ({"disturbances": ["wind"]}, "'wind', which is no input"),
        ({"disturbances": ["heat", "draught"]}, "none is left"),
        ({"disturbances": ["draught"]}, "'draught' has no value"),
        ({"rate_limit": {"heat": 0}}, "positive changes"),
        ({"output_low": {"temp": 60}, "output_high": {"temp": 50}}, "is above output_high"),
        ({"search": "newton"}, "expected one of"),
    ],
)
def test_bad_settings(oven, settings, message):
    with pytest.raises(ControlError, match=message):
        Planner(oven.model, **{"goal": {"temp": 55}} | settings).act([40, 40])
