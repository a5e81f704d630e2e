import numpy as np
import pytest
import torch
from torch import nn

import latent_ssm
from latent_ssm import Config, Trajectories
from latent_ssm.errors import ConfigError, RunError

pytestmark = pytest.mark.filterwarnings("ignore::latent_ssm.ExtrapolationWarning")


class Spring(nn.Module):
    """In millimetres and newtons, with guesses that are off by a half."""

    def __init__(self):
        super().__init__()
        self.stiffness, self.damping, self.gain = (
            nn.Parameter(torch.tensor(value)) for value in (2.0, 0.0, 3000.0)
        )

    def forward(self, state, inputs):
        place, speed = state.unbind(1)
        push = self.gain * inputs[:, 0] - self.stiffness * place - self.damping * speed
        return torch.stack([speed, push], 1)


class Gauge(Spring):
    def output(self, state, inputs):
        return 5 + 0.001 * state[:, :1]


def train(readings, actions, physics, steps=120, **options):
    config = Config(steps=steps, history=8, remainder=options.pop("remainder", False))
    data = Trajectories.from_arrays(readings, actions, dt=0.1)
    return latent_ssm.train(data, config, physics=physics, progress=False, **options)


def test_parameters_come_back_in_their_units_with_honest_errors(machines, tmp_path):
    states, actions = machines.simulate(machines.spring, 2, episodes=12)
    readings = 1000 * states[..., :1] + np.random.default_rng(0).normal(0, 5, (12, 61, 1))
    model = train(readings, actions, physics := Spring(), out=tmp_path)
    for row, truth in zip(model.metrics["physics"], (4, 0.4, 2000), strict=True):
        assert abs(row["value"] - truth) < 4 * row["standard_error"] < 0.1 * truth
        assert row["value"] == pytest.approx(physics.get_parameter(row["name"]).item())
    state = model.encode(readings[:, :20], actions[:, :19])
    assert model.read_physics(state) == pytest.approx(1000 * states[:, 19], abs=40)
    loaded = latent_ssm.load(tmp_path, physics=(fresh := Spring()))
    assert fresh.gain.item() == physics.gain.item()
    np.testing.assert_array_equal(loaded.rollout(state, actions), model.rollout(state, actions))
    with pytest.raises(RunError, match="your own physics"):
        latent_ssm.load(tmp_path)


def test_an_output_map_a_fixed_parameter_and_one_that_nothing_shows(machines):
    states, actions = machines.simulate(machines.spring, 2, episodes=12)
    physics = Gauge()
    physics.damping.requires_grad_(False).fill_(0.4)
    physics.unused = nn.Parameter(torch.tensor(1.0))
    model = train(5 + states[..., :1], actions, physics)
    rows = {row["name"]: row for row in model.metrics["physics"]}
    assert (rows["stiffness"]["value"], rows["gain"]["value"]) == pytest.approx((4, 2000), rel=0.02)
    assert "damping" not in rows
    assert rows["unused"]["standard_error"] is None


def test_a_remainder_learns_what_the_equations_lack(machines):
    class Lag(nn.Module):
        def __init__(self):
            super().__init__()
            self.rate = nn.Parameter(torch.tensor(2.0))

        def forward(self, state, inputs):
            return self.rate * (inputs - state)

    states, actions = machines.simulate(lambda x, u: u + u**2 - x, 1, episodes=14, steps=40)
    models = [train(states[2:], actions[2:], Lag(), remainder=on) for on in (False, True)]
    plain, helped = (machines.miss(model, states[:2], actions[:2]) for model in models)
    assert helped < 0.2 * plain


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda state, inputs: inputs[:, 3], "IndexError"),
        (lambda state, inputs: state.sum(), r"it gave rates \(\)"),
        (lambda state, inputs: state.sqrt(), "NaN or infinity"),
        (lambda state, inputs: state if state.sum() > 0 else -state, "torch.where"),
    ],
)
def test_equations_that_cannot_run_say_why(machines, forward, message):
    states, actions = machines.simulate(machines.spring, 2, episodes=8)
    physics = nn.Module()
    physics.forward = forward
    with pytest.raises(ConfigError, match=message):
        train(states[..., :1], actions, physics)
