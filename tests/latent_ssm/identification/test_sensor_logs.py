"""Plants with known answers, from their logs alone."""

import numpy as np
import pytest
from scipy import signal, stats

import latent_ssm
from latent_ssm import Config, Trajectories
from latent_ssm.errors import ConfigError
from latent_ssm.identification.race import Outcome
from latent_ssm.identification.signals import Signals, repeats_itself
from latent_ssm.training.trials import BriefFits


def levels(count, hold, seed=0, inputs=1):
    rng = np.random.default_rng(seed)
    return rng.uniform(-1, 1, (count // hold + 1, inputs)).repeat(hold, 0)[:count]


def respond(top, bottom, u, noise=0.003):
    """Of the continuous-time plant top / bottom, with samples a second apart."""
    (top,), bottom, _ = signal.cont2discrete((top, bottom), 1.0)
    y = signal.lfilter(top, bottom, u, axis=0)
    return y + noise * np.random.default_rng(1).normal(size=y.shape)


def trained(y, u, **settings):
    data = Trajectories.from_arrays(y[None], u[None, :-1], dt=1.0)
    return latent_ssm.train(data, Config(**{"steps": 100} | settings), progress=False)


def miss(model, y, u):
    n = model.history
    forecast = model.predict(y[None, :n], u[None, : n - 1], u[None, n - 1 :])[0, :-1]
    return np.sqrt(np.mean((forecast - y[n:]) ** 2)) / y.std()


def poles(model):
    a, _ = model.linearize(np.zeros(model.state_size), np.zeros(model.description.actions.size))
    return np.sort_complex(np.linalg.eigvals(a))


def guessed(model):
    return {guess.setting: guess.choice for guess in model.spec.guesses}


def test_three_resonances_give_six_states_and_their_poles():
    true = np.sort_complex(
        [-0.02 + s * 0.3j for s in (1, -1)]
        + [-0.03 + s * 0.9j for s in (1, -1)]
        + [-0.05 + s * 2j for s in (1, -1)]
    )
    u = levels(5000, 1)
    model = trained(respond([1, 0.1, 1.5, 0.1, 0.2], np.poly(true).real, u), u, field="linear")
    np.testing.assert_allclose(poles(model), true, atol=2e-3)
    assert guessed(model)["feedthrough"] == "false"
    (chosen,) = [tried for tried in model.spec.findings["candidates"] if tried["chosen"]]
    assert chosen["order"] == 6


def test_an_input_that_reaches_its_own_sample():
    u = levels(4500, 3)
    y = respond([0.5, 0.3], [1, 0.2], u)
    model = trained(y, u, field="linear")
    assert (model.state_size, guessed(model)["feedthrough"]) == (1, "true")
    assert miss(model, y, u) < 0.01


def test_uneven_steps_give_the_same_pole():
    rng = np.random.default_rng(0)
    dts, u, y = rng.uniform(0.4, 1.6, 4500), levels(4500, 5), [np.zeros(1)]
    for dt, action in zip(dts, u, strict=True):
        y.append(action + (y[-1] - action) * np.exp(-0.3 * dt))
    y = np.array(y) + 0.003 * rng.normal(size=(4501, 1))
    data = Trajectories.from_arrays(y[None], u[None], times=np.append(0, dts.cumsum())[None])
    model = latent_ssm.train(data, Config(field="linear", order=1, steps=60), progress=False)
    np.testing.assert_allclose(poles(model), [-0.3], rtol=0.005)


def test_a_linear_motor_gets_a_linear_model_that_extrapolates():
    u = 5 + 3 * levels(4500, 40).round(1)
    model = trained(respond([20], [1, 0.2], u, noise=0).round()[100:], u[100:], steps=100)
    assert (model.spec.field.kind, model.state_size) == ("linear", 1)
    np.testing.assert_allclose(poles(model), [-0.2], rtol=0.01)
    past = np.full((1, model.history, 1), 500.0), np.full((1, model.history - 1, 1), 5.0)
    with pytest.warns(latent_ssm.ExtrapolationWarning):
        assert model.predict(*past, np.full((1, 80, 1), 12.0))[0, -1] == pytest.approx(1200, abs=3)


def test_heat_that_follows_the_square_of_a_fast_input():
    u = (0.6 + 0.4 * levels(4500, 100)) * np.sin(0.9 * np.arange(4500))[:, None]
    y = respond([0.03], [1, 0.03], u**2)
    assert miss(trained(y, u, field="modal", order=1, steps=150), y, u) < 0.1


def on_a_spring(u, force):
    """The places of a unit mass, on which `force(place, speed)` acts beside the input."""
    x, places = np.zeros(2), []
    for (push,) in u:
        places.append(x[:1])
        for _ in range(4):
            middle = x + np.array([x[1], push + force(*x)]) / 8
            x = x + np.array([middle[1], push + force(*middle)]) / 4
    return np.array(places) + 0.003 * np.random.default_rng(1).normal(size=u.shape)


def test_a_stiffening_spring_has_its_poles_and_forecasts_at_a_finer_step():
    u = 0.09 * levels(4500, 8)
    y = on_a_spring(u, lambda q, v: -0.09 * (q + 0.5 * q**3) - 0.06 * v)
    model = trained(y, u, field="modal", order=2, steps=300)
    pole = latent_ssm.equilibrium(model, [0.0]).poles[0]
    assert (pole.real, abs(pole.imag)) == pytest.approx((-0.03, 0.2985), abs=0.003)
    n = model.history
    finer = model.predict(y[None, :n], u[None, : n - 1], u[None, n - 1 : 300].repeat(4, 1), dt=0.25)
    assert np.std(finer[0, 3::4] - y[n:301]) < 0.02 * y.std()


def test_dry_friction_holds_a_small_push():
    u = 0.09 * levels(4500, 8)
    y = on_a_spring(u, lambda q, v: -0.09 * q - 0.02 * v - 0.01 * np.tanh(v / 0.005))
    model = trained(y, u, field="modal", order=2, steps=300)
    rest = np.zeros((1, model.history, 1)), np.zeros((1, model.history - 1, 1))
    # With no friction, it would swing out to 0.09.
    assert abs(model.predict(*rest, np.full((1, 10, 1), 0.004))).max() < 0.035


@pytest.mark.parametrize(("period", "repeats"), [(900, True), (6000, False)])
def test_a_log_that_repeats_its_moves_is_noticed(period, repeats):
    noise = 0.05 * np.random.default_rng(2).normal(size=(6000, 2))
    u = np.resize(levels(period, 30, inputs=2), (6000, 2)) + noise
    assert repeats_itself(Signals(u, u, np.array([6000]), np.isfinite(u))) is repeats


def test_a_long_dead_time():
    u = levels(5000, 45)
    y = np.roll(respond([0.05], [1, 0.05], u), 60)[60:]
    model = trained(y, u[60:], field="linear", steps=40)
    assert float(guessed(model)["dead_time"].removesuffix(" s")) == pytest.approx(60, abs=3)
    assert miss(model, y, u[60:]) < 0.05


@pytest.mark.parametrize("field", ["linear", "mlp"])
def test_another_origin_shifts_the_forecasts_of_an_integrator(field):
    u = levels(4500, 15)
    y = respond([0.2], [1, 0.2, 0], u)
    model = trained(y, u, field=field, steps=40)
    assert guessed(model)["integrators"] == "y0"
    n = model.history
    near, far = (
        model.predict(y[None, :n] + shift, u[None, : n - 1], u[None, n - 1 : 100])
        for shift in (0, 2000)
    )
    np.testing.assert_allclose(far - 2000, near, atol=0.1)


def test_an_unstable_plant_under_feedback():
    rng, y, u = np.random.default_rng(0), [0.0], []
    for (wanted,) in levels(4500, 10):
        u.append(0.4 * (wanted - y[-1]))
        y.append(1.05 * y[-1] + u[-1] + 0.002 * rng.normal())
    model = trained(np.array(y[:-1])[:, None], np.array(u)[:, None], field="linear", steps=60)
    np.testing.assert_allclose(poles(model), [np.log(1.05)], rtol=0.03)
    assert guessed(model)["feedthrough"] == "false"


def test_a_start_at_rest_is_an_equilibrium():
    u = np.repeat([0, 1, 0.3, 0.8, 0.5], [10, 150, 150, 150, 140])[:, None]
    y = 20 + respond([30], np.polymul([120, 1], [15, 1]), u, noise=0.1)
    model = trained(y, u, field="linear", order=2, steps=100)
    assert guessed(model)["from_rest"] == "true"
    cooled = model.predict(y[None, 300:400], u[None, 300:399], np.zeros((1, 1500, 1)))
    assert cooled[0, -1] == pytest.approx(20, abs=0.2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"order": 100}, "cannot give a model of that many states"),
        ({"integrators": ["x"]}, "the sensors that are no angle are y0"),
        ({"order": 2, "field": "mlp"}, "needs the field 'linear' or 'modal'"),
    ],
)
def test_settings_that_cannot_be_met_are_refused(spring_log, settings, message):
    with pytest.raises(ConfigError, match=message):
        latent_ssm.train(spring_log, Config(steps=1, **settings), progress=False)


def test_a_linear_field_is_refused_for_frames(spring_film):
    with pytest.raises(ConfigError, match="sensors alone"):
        latent_ssm.train(spring_film, Config(field="linear", steps=1), progress=False)


def test_a_drifting_zero_becomes_an_integrator():
    u, rng = levels(4000, 10), np.random.default_rng(3)
    y = respond([1], [6, 1], u)
    model = trained(y + 0.005 * rng.normal(size=y.shape).cumsum(0), u, field="linear")
    assert guessed(model)["integrators"] == "y0"
    assert miss(model, y[:200] + 30, u[:200]) < 0.1


def test_the_end_of_a_short_log_counts():
    """The second input first moves just before the block that is held out."""
    u = np.hstack([levels(600, 70), np.arange(600)[:, None] > 500])
    y = respond([1], [60, 1], u[:, :1] + 0.5 * u[:, 1:])
    assert miss(trained(y, u, field="linear"), y, u) < 0.05


def test_no_network_is_tried_where_only_rounding_is_left():
    u = levels(3000, 50)
    model = trained((300 * respond([1], [5, 1], u, noise=0)).round(), u)
    assert {each["kind"] for each in model.spec.findings["candidates"]} == {"linear"}


@pytest.mark.parametrize(
    ("errors", "hold", "field"),
    [
        ((0.75, 0.4, 1.2), 10, "linear"),  # the best on average, by less than the folds differ
        ((0.1, 0.9, 0.9), 10, "modal"),
        ((0.3, 0.2, 1.02), 10, "modal"),
        ((0.7, 0.7, 0.7), 10, "modal"),
        ((0.7, 0.7, 0.7), 150, "linear"),  # three steps of the input
        ((0.2, 0.2, 0.2), 150, "modal"),
    ],
)
def test_on_a_short_log_a_network_must_win_by_more_than_chance(monkeypatch, errors, hold, field):
    def scored(self, spec, *_):
        own = {"linear": (1, 1, 1), "modal": errors}.get(spec.field.kind, (9, 9, 9))
        return Outcome(stats.gmean(own), spec, own)

    monkeypatch.setattr(BriefFits, "__call__", scored)
    u = levels(600, hold)
    data = Trajectories.from_arrays(respond([1], [9, 1], u + u**2)[None], u[None, :-1], dt=1.0)
    assert latent_ssm.identify(data, progress=False).field.kind == field
