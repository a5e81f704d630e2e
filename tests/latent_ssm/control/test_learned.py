"""Control with a model trained on a sensor log, against the machine's own equations."""

import json

import numpy as np
import pytest
from scipy import ndimage, signal

import latent_ssm
from latent_ssm import Config, Trajectories

DT = 0.1
A, B, C, _, _ = signal.cont2discrete(signal.tf2ss([4], [1, 0.8, 4]), DT)


@pytest.fixture(scope="module")
def log():
    """A spring under slowly changing inputs about 1, where it rests at 101."""
    rng = np.random.default_rng(0)
    inputs = 1 + ndimage.gaussian_filter1d(rng.normal(size=3001), 4)
    readings = 100 + signal.dlsim((A, B, C, 0, DT), inputs)[1] + rng.normal(0, 0.002, (3001, 1))
    return Trajectories.from_arrays([readings[100:]], [inputs[100:-1, None]], dt=DT, columns=["x"])


@pytest.fixture(scope="module")
def model(log):
    return latent_ssm.train(log, Config(field="mlp", steps=500, device="cpu"), progress=False)


def test_the_planner_holds_a_goal_without_shaking_the_input(model):
    planner = latent_ssm.Planner(model, goal=[101.2])
    state, path = np.linalg.solve(np.eye(2) - A, B[:, 0]), []
    for _ in range(90):
        action = planner.act(100 + C @ state)
        state = A @ state + B @ action
        path.append([*C @ state, *action])
    positions, actions = np.array(path[60:]).T
    assert positions == pytest.approx(1.2, abs=0.02)
    assert actions == pytest.approx(1.2, abs=0.1)


def test_the_model_stays_at_its_equilibrium(model):
    (rest,) = latent_ssm.analyse(model).equilibria
    held = model.decode(model.rollout(rest.state[None], np.tile(rest.action, (1, 200, 1))))
    assert held == pytest.approx(float(model.decode(rest.state)[0]), abs=0.005)
    assert held == pytest.approx(100 + rest.action[0], abs=0.02)


def test_an_export_says_how_to_read_a_sensor(model, tmp_path):
    pytest.importorskip("onnxscript")
    latent_ssm.export_onnx(model, tmp_path)
    sensor = json.loads((tmp_path / "model.json").read_text())["sensors"]["x"]
    states = model.samples["states"][:9].numpy()
    read = states[:, sensor["index"]] * sensor["scale"] + sensor["mean"]
    assert read == pytest.approx(model.decode(states)[:, 0], abs=1e-4)


def test_offsets_between_stretches_earn_no_fit(model, log):
    readings, inputs = log[0].observations[:400], log[0].actions[:399]
    fresh = Trajectories.from_arrays([readings + 1e-3, readings + 1], [inputs, inputs], dt=DT)
    (channel,) = latent_ssm.evaluate(model, fresh).simulation.channels
    spread = readings[model.history :].std()
    assert channel.fit_percent == pytest.approx(100 * (1 - channel.rmse / spread), abs=0.01)
