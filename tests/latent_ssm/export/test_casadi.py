import json
import runpy
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

import latent_ssm

casadi = pytest.importorskip("casadi")
pytestmark = pytest.mark.filterwarnings("ignore::latent_ssm.ExtrapolationWarning")


def load(folder, *names):
    return [casadi.Function.load(str(folder / f"{name}.casadi")) for name in names]


def test_the_ode_is_per_second_and_has_the_models_jacobians(stored, tmp_path):
    model, past, actions, future = stored("stride_angle_stop")
    latent_ssm.export_casadi(model, tmp_path)
    encoder, ode, output = load(tmp_path, "encoder", "ode", "output")
    state, action = encoder(past[0].T, actions[0].T), future[0, 0]
    x, u = casadi.SX.sym("x", model.state_size), casadi.SX.sym("u")
    rate = ode(x, u)
    jacobians = casadi.Function("j", [x, u], [casadi.jacobian(rate, x), casadi.jacobian(rate, u)])
    expected = model.linearize(model.encode(past, actions)[0], action)
    for found, matrix in zip(jacobians(state, action), expected, strict=True):
        np.testing.assert_allclose(found.full(), matrix, atol=1e-3)
    flow = casadi.integrator("flow", "rk", {"x": x, "u": u, "ode": rate}, 0, model.dt)
    sensors = output(state=flow(x0=state, u=action)["xf"], action=action)["sensors"]
    forecast = model.predict(past, actions, future)[0, 0]
    np.testing.assert_allclose(sensors.full().ravel(), forecast, rtol=0, atol=1e-2)


def test_a_model_leaves_out_what_it_lacks_and_no_older_file_stands_in(stored, tmp_path):
    latent_ssm.export_casadi(stored("paper_sensors")[0], tmp_path)
    assert not (tmp_path / "ode.casadi").exists()
    assert (tmp_path / "encoder.casadi").exists()
    model, past, actions, future = stored("paper_camera")
    latent_ssm.export_casadi(model, tmp_path)
    assert not (tmp_path / "encoder.casadi").exists()
    state, (step,) = model.encode(past, actions), load(tmp_path, "step")
    expected = model.rollout(state, future)[0, 0]
    np.testing.assert_allclose(step(state[0], future[0, 0]).full().ravel(), expected, atol=1e-4)
    assert json.loads((tmp_path / "model.json").read_text())["state_size"] == model.state_size


def test_the_example_steers_a_learned_model_with_do_mpc(oven, tmp_path):
    if find_spec("do_mpc") is None:
        pytest.skip("do-mpc is not installed")
    latent_ssm.export_casadi(oven.model, tmp_path)
    run = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "run_do_mpc.py"))["run"]
    first, *_, last = (reading for _, reading, _ in run(tmp_path, "temp", 40, steps=25))
    assert abs(first - 40) > 5
    assert last == pytest.approx(40, abs=0.2)


class Swing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stiffness = torch.nn.Parameter(torch.tensor(3.0))

    def forward(self, state, inputs):
        rate = torch.zeros_like(state)
        rate[:, 0] = state[:, 1]
        rate[:, 1] = 2 * inputs[:, 0] - self.stiffness * state[:, 0].sin() - 0.4 * state[:, 1]
        return rate


def test_the_users_own_equations_are_exported(machines, tmp_path):
    states, actions = machines.simulate(machines.spring, 2, episodes=6)
    data = latent_ssm.Trajectories.from_arrays(states[..., :1], actions, dt=0.1)
    config = latent_ssm.Config(steps=10, history=3, remainder=False)
    model = latent_ssm.train(data, config, physics=Swing(), progress=False)
    latent_ssm.export_casadi(model, tmp_path)
    encoder, step, output = load(tmp_path, "encoder", "step", "output")
    state = step(encoder(states[0, :3, :1].T, actions[0, :2].T), actions[0, 2])
    expected = model.predict(states[:1, :3, :1], actions[:1, :2], actions[:1, 2:3])
    assert float(output(state, 0)[1]) == pytest.approx(expected.item(), abs=1e-5)
