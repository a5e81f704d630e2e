import numpy as np
import pytest
from scipy import signal, stats

import latent_ssm

POLE, KICK = 0.9, 0.1


def record(seed, episodes, steps):
    pushes, kicks = np.random.default_rng(seed).normal(size=(2, episodes, steps + 1, 1))
    return signal.lfilter([0, 1], [1, -POLE], pushes + KICK * kicks, axis=1), pushes[:, :-1]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    y, u = record(0, 1, 8000)
    data = latent_ssm.Trajectories.from_arrays(y, u, dt=0.5, labels={"twice": 2 * y[..., 0]})
    config, run = latent_ssm.Config(field="linear", order=1, steps=60), tmp_path_factory.mktemp("a")
    latent_ssm.train(data, config, out=run, progress=False)
    return latent_ssm.load(run)


@pytest.mark.filterwarnings("ignore::latent_ssm.ExtrapolationWarning")
@pytest.mark.parametrize("level", [0.6, 0.9, 0.995])
def test_bands_are_those_of_the_closed_form(model, level):
    n, (y, u) = model.history, record(1, 1000, model.history + 30)
    given = y[:, :n], u[:, : n - 1], u[:, n - 1 : n + 29]
    band, true = model.predict_bands(*given, level=level), y[:, n : n + 30]
    spread = KICK * np.sqrt(np.cumsum(POLE ** (2 * np.arange(30))))
    assert np.array_equal(band.mean, model.predict(*given))
    assert (band.high - band.mean)[0, :, 0] == pytest.approx(
        stats.norm.interval(level)[1] * spread, rel=0.2
    )
    label = band.labels["twice"]
    for low, high in ((band.low[..., 0], band.high[..., 0]), (label.low / 2, label.high / 2)):
        held = ((low <= true[..., 0]) & (true[..., 0] <= high)).mean(0)
        assert held[[0, 9, 29]] == pytest.approx(level, abs=0.07)


def test_the_table_of_a_forecast_has_the_same_band(model):
    n, (y, u) = model.history, record(2, 1, 300)
    table = latent_ssm.forecast(
        model, latent_ssm.Trajectories.from_arrays(y / 2, u / 2, dt=0.5)
    ).table()
    band = model.predict_bands(y[:, :n] / 2, u[:, : n - 1] / 2, u[:, n - 1 :] / 2)
    assert table["y0 (low)"].array == pytest.approx(band.low.ravel(), abs=1e-4)
    assert table["twice (high)"].array == pytest.approx(band.labels["twice"].high[0], abs=1e-4)
    with pytest.raises(latent_ssm.LatentSSMError, match="level is 90"):
        model.predict_bands(y[:, :n] / 2, u[:, : n - 1] / 2, u[:, n - 1 :] / 2, level=90)


@pytest.mark.filterwarnings("ignore::latent_ssm.ExtrapolationWarning")
def test_a_cameras_band_surrounds_its_frames(film_model, spring_film):
    n, episode = film_model.history, spring_film[0]
    u = episode.actions[None]
    band = film_model.predict_bands(episode.observations[None, :n], u[:, : n - 1], u[:, n - 1 : 20])
    assert band.low.shape == band.mean.shape == band.high.shape
    assert ((band.low <= band.mean) & (band.mean <= band.high)).all()
    assert (band.low < band.high).any()
