"""Sensors that are read now and then, from the dataset to the planner."""

import copy

import numpy as np
import pytest
import torch
from scipy import linalg, signal

import latent_ssm
from latent_ssm import Config, Trajectories
from latent_ssm.data import missing
from latent_ssm.errors import DataError
from latent_ssm.model.gains import NoisyLinear, kalman_gains
from latent_ssm.model.gaps import bridged, latest
from latent_ssm.training.gauss_newton import Simulation
from latent_ssm.training.pool import Pool

NAN = np.nan
pytestmark = pytest.mark.filterwarnings("ignore::latent_ssm.errors.ExtrapolationWarning")


def record(count, seed, every=10):
    """A quick resonance and a slow temperature: the truth, the readings and the inputs."""
    rng = np.random.default_rng(seed)
    u = rng.uniform(-1, 1, (count // 5, 1)).repeat(5, 0)
    (top,), bottom, _ = signal.cont2discrete(([0.16], [1, 0.2, 0.16]), 1)
    heat = 20 + 30 * signal.lfilter([0, 0.03], [1, -0.97], u, axis=0)
    true = np.hstack([signal.lfilter(top, bottom, u, axis=0), heat])
    y = true + 0.01 * true.std(0) * rng.normal(size=true.shape)
    y[np.arange(count) % every > 0, 1] = NAN
    return true, y, u


def as_data(y, u):
    return Trajectories.from_arrays([y], [u[:-1]], dt=0.1, columns=["speed", "temp"])


def fits(model, true, y, u):
    n = model.history
    forecast = model.predict(y[None, :n], u[None, : n - 1], u[None, n - 1 : -1])[0]
    return 100 * (1 - np.sqrt(np.square(forecast - true[n:]).mean(0)) / true.std(0))


def trained(y, u, **settings):
    return latent_ssm.train(as_data(y, u), Config(**settings), progress=False)


@pytest.fixture(scope="module")
def model():
    _, y, u = record(3000, 0)
    y[1000:1200, 0] = NAN  # a cable comes loose
    return trained(y, u, field="linear", order=3, steps=150)


def test_a_sensor_read_once_in_ten_rows_is_forecast_at_every_row(model):
    assert (fits(model, *record(1000, 1)) > 98).all()


def test_evaluation_scores_the_readings_that_there_are(model, tmp_path):
    _, y, u = record(1500, 1)
    y[700:800, 1] = NAN
    as_data(y, u).save(tmp_path / "holes.h5")
    result = latent_ssm.evaluate(model, Trajectories.load(tmp_path / "holes.h5"))
    assert result.verdict.passed
    assert [c.fit_percent for c in result.simulation.channels] == pytest.approx([99, 99], abs=0.6)
    assert "left out, where a sensor is not read" in " ".join(result.scope.notes)
    assert [c.coverage.mean() for c in result.curves[:2]] == pytest.approx([0.9, 0.9], abs=0.08)
    table = latent_ssm.forecast(model, as_data(y, u), steps=100).table()
    assert table["temp"].notna().all()
    assert table["temp (measured)"].notna().sum() == 10


def test_the_filter_follows_a_slow_sensor_between_its_readings(model):
    true, y, u = record(200, 2)
    estimator = latent_ssm.StateEstimator(model)
    beliefs = [estimator.step(u[k - 1], y[k]) for k in range(200)]
    followed = model.decode(np.array([belief.mean for belief in beliefs]))
    assert np.abs(followed - true)[50:, 1].max() < 0.03 * true[:, 1].std()
    assert not any(belief.alarm for belief in beliefs[20:])


def test_the_planner_holds_a_sensor_that_it_seldom_sees(model):
    planner, (top, bottom, _) = (
        latent_ssm.Planner(model, goal={"temp": 24}),
        signal.cont2discrete(([0.16], [1, 0.2, 0.16]), 1),
    )
    u = [0.0]
    for k in range(150):
        speed = signal.lfilter(top[0], bottom, [*u, 0])[-1]
        temp = 20 + 30 * signal.lfilter([0, 0.03], [1, -0.97], [*u, 0])[-1]
        u.append(planner.act(np.array([speed, NAN if k % 10 else temp]))[0])
    assert temp == pytest.approx(24, abs=0.1)


def test_a_history_with_no_reading_of_a_sensor_is_refused(model):
    _, y, u = record(100, 0, every=1000)
    with pytest.raises(DataError, match="'temp' is NaN in all"):
        model.encode(y[None], u[None, :-1])


def test_a_model_of_whole_rows_takes_a_log_with_holes():
    model, (true, y, u) = (
        trained(*record(2000, 0, 1)[1:], field="linear", steps=50),
        record(800, 1, 1),
    )
    y[np.random.default_rng(0).random(y.shape) < 0.4] = NAN
    assert (fits(model, true, y, u) > 98).all()
    assert latent_ssm.evaluate(model, as_data(y, u)).verdict.passed


def test_the_kinematic_model_learns_across_holes():
    model = trained(*record(2000, 0, 4)[1:], field="mlp", steps=300)
    assert (fits(model, *record(300, 1, 4)) > 90).all()


@pytest.mark.parametrize(("ringing", "counted"), [(0, False), (8, True)])
def test_only_a_forecast_that_rings_between_readings_is_pulled_back(model, ringing, counted):
    model = copy.deepcopy(model)
    model.layout.linear[1] += ringing * model.layout.linear[0]
    pool = Pool(model, as_data(*record(1000, 1)[1:]))
    pool.freeze()
    simulation = Simulation(model, [], pool.batch(torch.arange(0, 700, 23), 150))
    simulation.prefer_smooth()
    squares = simulation.run()[1][..., 1].square()
    read, between = (
        squares[x].sum() for x in (simulation.known[..., 1], ~simulation.known[..., 1])
    )
    assert (between > 0.3 * read) == counted


def test_a_sensor_with_hardly_a_reading_is_refused():
    with pytest.raises(DataError, match="'temp' has only 2 reading"):
        trained(*record(2000, 0, 1000)[1:], steps=1)


def test_long_silences_are_cut_out_and_short_ones_kept():
    y = np.ones((2, 12, 2))
    y[0, 2:4, 0] = y[0, 6:9, 1] = y[0, 11, 0] = y[1, :2, 0] = y[1, 8:, 1] = NAN
    kept = missing.without_silences(Trajectories.from_arrays(y, dt=1), 2)
    assert kept.spans.tolist() == [[0, 6], [9, 12], [12, 20]]


def test_windows_with_holes():
    values = torch.tensor([NAN, 1, NAN, 3, NAN, NAN, NAN])[None, :, None]
    assert bridged(values).flatten().tolist() == [1, 1, 2, 3, 4, 5, 5]
    np.testing.assert_array_equal(latest(values, 2).flatten(), [NAN, 1, 1, 3, 3, NAN, NAN])


def test_the_gains_of_every_second_reading_settle_to_those_of_the_slower_system():
    a, c, noise = np.array([[0.9, 0.2], [-0.2, 0.9]]), np.array([[1.0, 0]]), np.eye(1) / 10
    system = NoisyLinear(*map(torch.tensor, (a, c, np.eye(2), np.eye(2), noise)))
    gains = kalman_gains(system, torch.arange(61)[:, None] % 2 == 0).numpy()
    steady = linalg.solve_discrete_are((a @ a).T, c.T, a @ a.T + np.eye(2), noise)
    assert gains[-1] == pytest.approx(steady @ c.T / (c @ steady @ c.T + noise))
    assert not gains[1::2].any()


@pytest.mark.parametrize("kind", ["linear", "mlp"])
def test_the_exported_encoder_takes_missing_readings(kind, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    _, y, u = record(1000, 0, 2)
    model = trained(y, u, field=kind, history=4, steps=10)
    latent_ssm.export_onnx(model, tmp_path)
    given = {"observations": y[None, :4], "actions": u[None, :3], "dts": np.full((1, 3), 0.1)}
    session = runtime.InferenceSession(tmp_path / "encoder.onnx")
    (state,) = session.run(None, {name: x.astype("f4") for name, x in given.items()})
    np.testing.assert_allclose(state, model.encode(y[None, :4], u[None, :3]), atol=1e-4)
