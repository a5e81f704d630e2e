"""The compiled controller, in a loop with the oven's own equations."""

import numpy as np
import pytest
from click.testing import CliRunner

import latent_ssm
from latent_ssm.cli import main

pytest.importorskip("casadi")

DESIGN = {"disturbances": ["draught"], "action_high": {"heat": 66}, "rate_limit": {"heat": 15}}


@pytest.fixture(scope="module")
def call(oven, compiled, tmp_path_factory):
    run = tmp_path_factory.mktemp("oven")
    oven.model.save(run)
    options = "--goal temp=50 --disturbance draught --action-high heat=66 --rate-limit heat=15"
    result = CliRunner().invoke(main, ["export", str(run), "--format", "c", *options.split()])
    assert result.exit_code == 0, result.output
    return compiled(run / "c" / "model.c")


def loop(oven, call, steps, load=0.0, faults=(), goal=None):
    """The readings, the draughts and the actions."""
    call("model_controller_init")
    if goal is not None:
        call.memory[0] = goal
    state, rows = np.zeros(2), []
    for k in range(steps):
        reading = dict(faults).get(k, 20 + state[1:])
        draught, action = np.array([2.0 + 3 * (k > 20)]), np.empty(2)
        call("model_controller_step", reading, draught, action)
        state = oven.STEP @ state + oven.PUSH @ [action[0], draught[0]] + [0, load]
        rows.append((reading, draught, action))
    return zip(*rows, strict=True)


@pytest.mark.parametrize("goal", [None, 44.0])
def test_a_load_leaves_no_offset_and_the_limits_hold(oven, call, goal):
    readings, _, actions = loop(oven, call, 250, load=-1.0, goal=goal)
    heat = np.array(actions)[:, 0]
    assert readings[-1][0] == pytest.approx(goal or 50, abs=0.01)
    assert np.abs(np.diff(heat)).max() <= 15
    assert heat.max() <= 66
    assert goal or heat.max() == 66


def test_it_acts_as_in_python_through_missing_and_wild_readings(oven, call):
    faults = {
        0: None,
        40: None,
        45: np.array([np.nan]),
        50: np.array([500.0]),
        55: np.array([np.inf]),
    }
    regulator = latent_ssm.LQR(oven.model, {"temp": 50}, **DESIGN)
    for reading, draught, action in zip(*loop(oven, call, 60, -1.0, faults), strict=True):
        expected = regulator.act(reading, disturbances={"draught": draught})
        assert action[0] == pytest.approx(expected[0], abs=2e-3)


def test_it_takes_over_from_the_action_that_was_applied(call):
    action = np.empty(2)
    call("model_controller_init")
    call("model_controller_applied", np.array([40.0, 2.0]))
    call("model_controller_step", np.array([20.0]), np.array([2.0]), action)
    assert action == pytest.approx([55, 2])


def test_a_controller_that_does_not_suit_is_refused(oven, stored, tmp_path):
    regulator = latent_ssm.LQR(oven.model, {"temp": 50}, **DESIGN)
    for model, options, message in (
        (stored("gated")[0], {"controller": regulator}, "for another model"),
        (oven.model, {"controller": regulator, "dt": 2}, "the controller's is 1"),
        (oven.model, {"controller": {"temp": 50}}, "expected an LQR"),
    ):
        with pytest.raises(latent_ssm.LatentSSMError, match=message):
            latent_ssm.export_c(model, tmp_path, **options)
