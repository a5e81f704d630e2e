"""A run remembers how its data was read, and a later file still speaks for itself."""

import numpy as np
import pandas as pd
import pytest

import latent_ssm
from latent_ssm.data.readers import import_recordings, read
from latent_ssm.errors import DataError
from latent_ssm.evaluation.matching import read_for

ROWS = np.arange(300)
U, Y = np.sign(np.sin(ROWS / 7)) + 0.25, np.sin(ROWS / 5).round(3)


def save(path, clock, **style):
    pd.DataFrame(clock | {"u": U, "y (°C)": Y}).to_csv(path, index=False, **style)
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    log = save(folder / "log.csv", {"tick": 10 * ROWS}, sep=";", decimal=",", encoding="cp1252")
    options = {"time": "tick", "time_format": "ms", "decimal": ",", "encoding": "cp1252"}
    data = import_recordings(log, folder / "log.h5", inputs="u", rows="5:", **options).data
    assert data.description.reading.options == options | {"inputs": ["u"], "rows": "5:"}
    latent_ssm.train(data, latent_ssm.Config(steps=2), progress=False).save(folder / "run")
    return latent_ssm.load(folder / "run")


@pytest.mark.parametrize(
    ("clock", "style"),
    [
        ({"tick": 10 * ROWS}, {"sep": ";", "decimal": ",", "encoding": "cp1252"}),
        ({"tick": 10 * ROWS}, {}),
        ({"time": 10 * ROWS}, {"sep": ";"}),
        ({"tick": ROWS / 100}, {"sep": "\t"}),
        ({"time_us": 10_000 * ROWS}, {}),
        ({"time": 1.7e9 + ROWS / 100}, {}),
        ({"tick": pd.date_range("2024-03-05", periods=300, freq="10ms")}, {}),
        ({}, {}),
    ],
)
def test_a_later_file_reads_right_however_it_is_spelled(model, tmp_path, clock, style):
    (episode,) = read_for(model, [save(tmp_path / "later.csv", clock, **style)]).data
    assert episode.times - episode.times[0] == pytest.approx(ROWS / 100, abs=1e-6)
    assert episode.observations[:, 0] == pytest.approx(Y)
    assert episode.actions[:, 0] == pytest.approx(U[:-1])


def test_a_unit_unlike_the_runs_is_asked_for(model, tmp_path):
    later = save(tmp_path / "later.csv", {"tick": 10_000 * ROWS})
    with pytest.raises(DataError, match="--time-format"):
        read_for(model, [later])
    assert read_for(model, [later], time_format="us").data.dt == 0.01


def test_a_column_may_drop_its_unit_but_not_change_it(model, tmp_path):
    later = save(tmp_path / "later.csv", {"time": ROWS / 100})
    text = later.read_text("utf-8")
    later.write_text(text.replace(" (°C)", ""), "utf-8")
    assert read_for(model, [later]).data[0].observations[:, 0] == pytest.approx(Y)
    later.write_text(text.replace("°C", "°F"), "utf-8")
    with pytest.raises(DataError, match="no column"):
        read_for(model, [later])


def test_dt_replaces_only_stamps_like_those_that_it_replaced(tmp_path):
    first = read(save(tmp_path / "a.csv", {"time": ROWS}), inputs="u", dt=0.5)
    options = {"inputs": "u", "earlier": first.description.reading}
    assert read(tmp_path / "a.csv", **options).dt == 0.5
    assert read(save(tmp_path / "b.csv", {"time": ROWS / 4}), **options).dt == 0.25


def test_files_read_with_different_options_load_together(tmp_path):
    slow, fast = save(tmp_path / "a.csv", {}), save(tmp_path / "b.csv", {"time": ROWS})
    import_recordings(slow, tmp_path / "a.h5", inputs="u", dt=0.001)
    import_recordings(fast, tmp_path / "b.h5", inputs="U", time_format="ms")
    assert len(latent_ssm.Trajectories.load([tmp_path / "a.h5", tmp_path / "b.h5"])) == 2


def test_inputs_keep_their_digits(tmp_path):
    pd.DataFrame({"f": 1e7 + U / 1000, "y": Y}).to_csv(tmp_path / "log.csv", index=False)
    data = import_recordings(tmp_path / "log.csv", tmp_path / "log.h5", inputs="f", dt=1).data
    assert data[0].actions[:, 0] - 1e7 == pytest.approx(U[:-1] / 1000, abs=1e-8)
