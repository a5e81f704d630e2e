"""Plants with known answers, from their logs alone."""

import numpy as np
import pytest
from scipy import signal

import latent_ssm
from latent_ssm import Config, Trajectories
from latent_ssm.errors import ConfigError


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
    return latent_ssm.train(data, Config(**{"steps": 200} | settings), progress=False)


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
