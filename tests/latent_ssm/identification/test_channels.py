from dataclasses import replace

import numpy as np
import pytest
from scipy.signal import lfilter

import latent_ssm
from latent_ssm import Config, Trajectories
from latent_ssm.data.angles import detect_period, wrap
from latent_ssm.errors import ConfigError
from latent_ssm.identification.stops import find_stop

WHOLE = np.array([[0, 1500]])


def log(outputs, inputs):
    columns = outputs[None, :, None], inputs[None, :-1, None]
    return Trajectories.from_arrays(*columns, dt=0.1, columns=["y"], input_columns=["u"])


def identified(data, **settings):
    config = Config(steps=2, field="mlp", **settings)
    return latent_ssm.identify(data, config, progress=False)


def choices(spec, setting):
    return [guess.choice for guess in spec.guesses if guess.setting == setting]


def switching(seed, levels=2, hold=50):
    return np.random.default_rng(seed).integers(levels, size=1500 // hold).repeat(hold) * 1.0


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("period", [2 * np.pi, 360.0])
def test_angles_are_told_from_switches_and_resets(seed, period):
    rng = np.random.default_rng(seed)
    noise, top = (
        period * rng.uniform(0, 0.004) * rng.normal(size=1500),
        period * rng.uniform(0.9, 0.96),
    )
    sway = lfilter([1], [1, -1.9, 0.91], rng.normal(size=1500))
    sway *= period * rng.uniform(0.01, 0.05) / sway.std()
    for angle in (sway.cumsum() + 0.01 * period * np.arange(1500), period / 2 + sway):
        assert detect_period(wrap(angle + noise, period), WHOLE) == period
    filling = rng.uniform(0.005, 0.02, 1500).cumsum() * period % top
    for other in (top * switching(seed, hold=10), period * switching(seed), filling):
        assert detect_period(other + noise, WHOLE) is None


def test_a_switch_that_a_dataset_calls_an_angle_is_not_modelled_as_one():
    data = log(6 * switching(0) + np.random.default_rng(0).normal(0, 0.03, 1500), switching(0))
    stream = data.description.streams[0].model_copy(update={"periods": (2 * np.pi,)})
    described = data.description.model_copy(update={"streams": (stream,)})
    spec = identified(replace(data, description=described))
    assert (spec.description.streams[0].periods, choices(spec, "angles")) == (
        (),
        ["y does not wrap"],
    )


@pytest.mark.parametrize("seed", range(6))
def test_a_stop_is_told_from_resting_at_an_extreme(seed):
    volts, pole = 2 + 2 * switching(seed, levels=4), np.random.default_rng(seed).uniform(0.7, 0.85)
    speed = lfilter([0, 100 * (1 - pole)], [1, -pole], volts).round()
    for values, stops in ((speed, False), (speed.clip(max=650), True)):
        assert find_stop(values, values[:, None], volts[:, None], WHOLE).stops == stops


def test_the_user_states_or_denies_angles_and_stops():
    volts = 2 + 2 * switching(0, levels=4)
    speed = lfilter([0, 20], [1, -0.8], volts).round()
    clipped, turning = log(speed.clip(max=650), volts), log(speed.cumsum() / 50 % 360, volts)

    def stops(data, **settings):
        return identified(data, **settings).calibration["decoders.0.stops"][:, 0].tolist()

    assert "y stops at 650" in choices(identified(clipped), "stops")
    assert stops(clipped) == [-np.inf, 650]
    assert stops(clipped, stops={"y": {}}) == [-np.inf, np.inf]
    assert stops(log(speed, volts), stops={"y": {"low": 0}}) == [0, np.inf]
    assert choices(identified(turning), "angles") == ["y wraps at 360"]
    assert identified(turning, angles={"y": 0}).description.streams[0].periods == ()
    assert identified(clipped, angles={"y": 1024}).description.streams[0].periods == (1024,)
    with pytest.raises(ConfigError, match="stops names 'rpm', but the sensors are y"):
        identified(clipped, stops={"rpm": {}})


def test_inputs_far_from_zero_keep_their_digits(machines):
    states, actions = machines.simulate(machines.spring, 2, episodes=30)
    tuned = 1e7 + 0.3 * actions  # float32 has steps of 1 here
    data = Trajectories.from_arrays(states[5:, :, :1], tuned[5:], dt=0.1)
    model = latent_ssm.train(data, Config(steps=150, device="cpu"), progress=False)
    assert choices(model.spec, "precision") == ["float64"]
    assert machines.miss(model, states[:5, :, :1], tuned[:5]) < 0.1
