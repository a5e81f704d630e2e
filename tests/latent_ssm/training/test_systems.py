"""The defaults on machines that they were not tuned on, judged on fresh episodes."""

import numpy as np
import pytest
import torch

import latent_ssm
from latent_ssm import Config, Trajectories
from latent_ssm.errors import ConfigError, RunError


def fit(observations, actions, steps=300, encoder=None, dt=0.1, times=None, **settings):
    data = Trajectories.from_arrays(
        observations, actions, dt=None if times is not None else dt, times=times
    )
    config = Config(steps=steps, device="cpu", **settings)
    return latent_ssm.train(data, config, encoder=encoder, progress=False)


SENSOR_SYSTEMS = {
    "first order": (lambda x, u: -x + 2 * u, 1, 0),
    "delay": (lambda x, u: np.stack([x[:, 1], -4 * x[:, 0] - x[:, 1] + 4 * u[:, 0]], 1), 2, 1),
    "squared input": (
        lambda x, u: np.stack([x[:, 1], -4 * x[:, 0] - x[:, 1] + 6 * u[:, 0] ** 2], 1),
        2,
        0,
    ),
}


@pytest.mark.parametrize("name", SENSOR_SYSTEMS)
def test_sensor_logs_in_the_users_units(machines, name):
    field, size, delay = SENSOR_SYSTEMS[name]
    states, actions = machines.simulate(field, size, episodes=60, delay=delay)
    readings, volts = 1000 + 50 * states[..., :1], 5 + 0.01 * actions
    assert machines.miss(fit(readings[10:], volts[10:]), readings[:10], volts[:10]) < 0.1


def test_a_fast_log_is_thinned(machines):
    states, actions = machines.simulate(
        machines.spring, 2, episodes=12, steps=6000, dt=1e-3, hold=300
    )
    model = fit(states[2:, :, :1], actions[2:], dt=1e-3, field="mlp")
    assert model.timing.stride > 20
    assert machines.miss(model, states[:2, :, :1], actions[:2], steps=1000) < 0.1


def test_uneven_steps_are_integrated_over_their_own_lengths():
    rng = np.random.default_rng(0)
    times = rng.uniform(0.03, 0.2, (60, 60)).cumsum(1)
    readings = (rng.uniform(0.5, 2, (60, 1)) * np.sin(2 * times + rng.uniform(0, 6, (60, 1))))[
        ..., None
    ]
    model = fit(readings[10:], None, times=times[10:])
    n = model.history
    forecast = model.predict(
        readings[:10, :n], times=times[:10, :n], future_times=times[:10, n : n + 10]
    )
    assert np.abs(forecast - readings[:10, n : n + 10]).mean() < 0.05


def test_an_angle_that_wraps_is_no_jump(machines):
    def wheel(x, u):
        return np.stack([x[:, 1], 3 - x[:, 1] + 2 * u[:, 0]], 1)

    states, actions = machines.simulate(wheel, 2, episodes=60)
    degrees = np.degrees(states[..., :1]) % 360
    model = fit(degrees[10:], actions[10:], steps=500)
    n = model.history
    forecast = model.predict(degrees[:10, :n], actions[:10, : n - 1], actions[:10, n - 1 : n + 9])
    assert 0 <= forecast.min() <= forecast.max() <= 360
    assert np.abs((forecast - degrees[:10, n : n + 10] + 180) % 360 - 180).mean() < 5


def test_forecasts_stop_where_the_sensor_saturates(machines):
    states, actions = machines.simulate(machines.spring, 2)
    readings = states[..., :1].clip(max=0.6)
    model = fit(readings, actions, steps=20)
    far = np.outer([100, -100], model.samples["states"][0])
    low, high = np.sort(model.decode(far)[:, 0])
    assert high == pytest.approx(0.6)
    assert low < readings.min() - 1


def test_a_short_log_of_a_tank_that_overflows():
    flows = np.random.default_rng(0).uniform(0, 1.5, (2, 50)).repeat(20, 1)
    levels = np.full((2, 1001), 0.5)
    for k in range(1000):
        levels[:, k + 1] = (levels[:, k] + 0.1 * (flows[:, k] - levels[:, k] ** 0.5)).clip(0.01, 1)
    levels, flows = levels[..., None], flows[..., None]
    data = Trajectories.from_arrays(levels[:1], flows[:1], dt=1)
    model = latent_ssm.train(data, Config(steps=600, device="cpu"), progress=False)
    result = latent_ssm.evaluate(model, Trajectories.from_arrays(levels[1:], flows[1:], dt=1))
    assert result.verdict.passed  # though most forecasts meet the brim
    assert result.simulation.channels[0].fit_percent > 90


def test_readings_far_from_zero_keep_their_digits(machines):
    states, actions = machines.simulate(machines.spring, 2, episodes=60)
    northings = 5_400_000 + 0.1 * states[..., :1]  # float32 has steps of 0.5 here
    data = Trajectories.from_arrays(
        northings[10:], actions[10:], dt=0.1, labels={"true": northings[10:, :, 0]}
    )
    model = latent_ssm.train(data, Config(steps=300, device="cpu"), progress=False)
    assert machines.miss(model, northings[:10], actions[:10]) < 0.1
    read = model.read_labels(model.encode(northings[:10], actions[:10]))["true"]
    assert read == pytest.approx(northings[:10, -1, 0], abs=0.005)


def test_two_degrees_of_freedom_in_colour_with_two_inputs(machines):
    def table(x, u):
        return np.hstack([x[:, 2:], -x[:, :2] * [1, 6] - 0.5 * x[:, 2:] + u * [0.8, 3]])

    states, actions = machines.simulate(table, 4, inputs=2, episodes=70)
    frames = machines.draw(states[..., 0], states[..., 1])[..., None] * np.array([1, 0.5, 0]) / 255
    model = fit(frames[10:], actions[10:], steps=600)
    assert model.spec.coordinates in (2, 3)
    assert machines.miss(model, frames[:10], actions[:10]) < 0.2


def test_backgrounds_that_differ_are_masked_even_when_unseen(machines):
    states, actions = machines.simulate(machines.spring, 2, episodes=60)
    coarse = torch.tensor(np.random.default_rng(0).uniform(0, 0.4, (60, 1, 4, 5)))
    backgrounds = torch.nn.functional.interpolate(coarse, (20, 28), mode="bicubic").clamp(0).numpy()
    cover = (2 * machines.draw(3 * states[..., 0]).astype(float) / 255).clip(max=1)
    frames = cover + (1 - cover) * backgrounds
    data = Trajectories.from_arrays(
        frames[10:], actions[10:], dt=0.1, labels={"x": states[10:, :, 0]}
    )
    model = latent_ssm.train(data, Config(steps=400, decoder=False), progress=False)
    assert model.encoders[0].masks_background
    n = model.history
    future = model.rollout(
        model.encode(frames[:10, :n], actions[:10, : n - 1]), actions[:10, n - 1 : n + 3]
    )
    assert np.abs(model.read_labels(future)["x"] - states[:10, n : n + 4, 0]).mean() < 0.06


def test_a_camera_and_sensors_together_with_discrete_actions(machines):
    def switched(x, u):
        return machines.spring(x, np.sign(u))

    states, actions = machines.simulate(switched, 2, episodes=50)
    streams = {"camera": machines.draw(states[..., 0] / 2), "speed": states[..., 1:]}
    choices = (actions[..., 0] > 0).astype(int)
    model = fit({name: values[5:] for name, values in streams.items()}, choices[5:])
    n = model.history
    past = {name: values[:5, :n] for name, values in streams.items()}
    forecast = model.predict(past, choices[:5, : n - 1], choices[:5, n - 1 : n + 4])
    assert np.abs(forecast["speed"] - streams["speed"][:5, n : n + 5]).mean() < 0.1
    assert np.abs(forecast["camera"].astype(int) - streams["camera"][:5, n : n + 5]).mean() < 2


def own_encoder():
    return torch.nn.Sequential(torch.nn.Conv2d(1, 4, 4, 4), torch.nn.SiLU(), torch.nn.Flatten())


def test_the_users_own_encoder_trains_and_loads(machines, tmp_path):
    states, actions = machines.simulate(machines.spring, 2, episodes=50)
    frames = machines.draw(states[..., 0])
    torch.manual_seed(0)
    model = fit(frames[5:], actions[5:], encoder=own_encoder(), steps=400)
    error = machines.miss(model, frames[:5], actions[:5])
    assert error < 0.3
    model.save(tmp_path)
    assert machines.miss(latent_ssm.load(tmp_path, own_encoder()), frames[:5], actions[:5]) == error
    with pytest.raises(RunError, match="your own encoder"):
        latent_ssm.load(tmp_path)
    with pytest.raises(ConfigError, match=r"\(N, 1, 20, 28\)"):
        fit(frames, actions, encoder=torch.nn.Linear(3, 3))


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("shape", [(5, 7), (33, 18, 3), (150, 130, 1), (3,)])
def test_any_shape_comes_back_as_given(preset, shape):
    observations = np.random.default_rng(0).random((3, 12, *shape))
    model = fit(observations, None, steps=6, preset=preset)
    forecast = model.predict(observations[:, : model.history], steps=2)
    assert forecast.shape == (3, 2, *shape)
    assert np.isfinite(forecast).all()


def test_logs_at_two_rates_each_need_their_own_history(machines):
    states, actions = machines.simulate(
        machines.spring, 2, episodes=12, steps=2000, dt=5e-3, hold=60
    )
    strides = [1] * 8 + [10] * 4
    data = Trajectories.from_arrays(
        [x[::k, :1] for x, k in zip(states, strides, strict=True)],
        [u[::k] for u, k in zip(actions, strides, strict=True)],
        times=[np.arange(2001)[::k] * 5e-3 for k in strides],
    )
    model = latent_ssm.train(data, Config(steps=300, field="mlp", device="cpu"), progress=False)
    fast, slow = (latent_ssm.forecast(model, data, episode=e, steps=10) for e in (0, 11))
    assert slow.times[0] < 2 * fast.times[0] < 4
    table, log, n = slow.table(), data[11], int(slow.rows[0] - data.spans[11, 0]) + 1
    assert table["y0"].to_numpy() == pytest.approx(table["y0 (measured)"], abs=0.05)
    state = model.encode(log.observations[None, :n], log.actions[None, : n - 1], log.times[:n])
    ahead = model.rollout(state, log.actions[None, n - 1 : n], dt=0.05)
    assert ahead[0] == pytest.approx(slow.states[:1], abs=1e-4)


@pytest.mark.filterwarnings("error::latent_ssm.errors.ExtrapolationWarning")
def test_a_constant_sensor_stays_put_and_hides_no_pole(machines):
    states, actions = machines.simulate(machines.spring, 2, episodes=50)
    model = fit(states * [1, 0] + [0, 5], actions)
    (rest,) = latent_ssm.analyse(model).equilibria
    assert rest.poles == pytest.approx([-0.2 + 1.99j, -0.2 - 1.99j], abs=0.05)
    assert (model.decode(model.rollout(rest.state[None], actions[:1]))[..., 1] == 5).all()
