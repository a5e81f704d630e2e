"""Signals at their own rates, in one table or in a file each."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from latent_ssm.cli.importing import import_command
from latent_ssm.data.readers import read, read_with_notes
from latent_ssm.errors import DataError

ROWS = np.arange(200)
TIME = ROWS / 100


@pytest.fixture
def save(tmp_path):
    def write(name, time, **signals):
        path = tmp_path / f"{name}.csv"
        path.parent.mkdir(exist_ok=True)
        pd.DataFrame({"time": time, **signals}).to_csv(path, index=False)
        return path

    return write


def every(count, values):
    return np.where(ROWS % count == 0, values, np.nan)


def test_a_slow_sensor_is_missing_between_its_readings(save):
    drive, slow = 1e7 + np.sin(ROWS), every(10, np.cos(ROWS / 9))
    path = save("log", TIME, u=drive, fast=np.cos(ROWS), slow=slow)
    (episode,), notes = read_with_notes(path, inputs="u")
    assert episode.times == pytest.approx(TIME)
    np.testing.assert_allclose(episode.observations.T, [np.cos(ROWS), slow])
    assert episode.actions[:, 0] == pytest.approx(drive[:-1], abs=1e-8, rel=0)
    assert "180 of 200 rows lack a sensor's reading" in " ".join(notes)


def test_an_input_in_a_faster_file_is_averaged(save):
    drive = 1e7 + np.sin(ROWS)
    paths = save("drive", TIME, u=drive), save("slow", TIME[::10], y=np.cos(ROWS[::10] / 9))
    (episode,), notes = read_with_notes(paths, inputs="u")
    assert episode.times == pytest.approx(TIME[::10])
    means = drive.reshape(-1, 10).mean(1)[:-1]
    assert episode.actions[:, 0] == pytest.approx(means, abs=1e-8, rel=0)
    assert "'u' changes within 19 of 19 steps" in " ".join(notes)


def test_an_input_that_is_logged_when_it_changes_is_held(save):
    drive = np.full(200, np.nan)
    drive[[3, 5, 6, 20, 90, 95, 120]] = range(7)
    (episode,) = read(save("log", TIME, u=drive, y=np.cos(ROWS)), inputs="u")
    assert episode.times == pytest.approx(TIME[3:])  # nothing is known of it before
    assert episode.actions[:, 0].tolist() == pd.Series(drive).ffill()[3:-1].tolist()


def test_an_input_that_falls_silent_and_comes_back_changed_cuts_the_log(save):
    drive = np.where((ROWS > 50) & (ROWS < 80) | (ROWS > 120) & (ROWS < 140), np.nan, ROWS > 60)
    first, second = read(save("log", TIME, u=drive, y=np.cos(ROWS)), inputs="u")
    assert (first.times[-1], second.times[0], second.times[-1]) == (0.51, 0.8, 1.99)


def test_scattered_empty_cells_stay_empty_and_cut_nothing(save):
    random = np.random.default_rng(0)
    a, b = (np.where(random.random(200) < 0.3, np.nan, np.cos(k * ROWS)) for k in (1, 2))
    (episode,) = read(save("log", TIME, u=ROWS // 20 % 2, a=a, b=b), inputs="u")
    assert episode.times == pytest.approx(TIME)
    np.testing.assert_allclose(episode.observations.T, [a, b])


def test_a_logger_may_write_one_signal_in_each_row(save):
    path = save("log", ROWS // 2 / 10, u=every(2, ROWS % 6), y=np.where(ROWS % 2, ROWS % 5, np.nan))
    (episode,) = read(path, inputs="u")
    assert episode.observations[:, 0].tolist() == (ROWS[1::2] % 5).tolist()
    assert episode.actions[:, 0].tolist() == (ROWS[:-2:2] % 6).tolist()


@pytest.mark.parametrize("outputs", [None, "y"])
@pytest.mark.parametrize("start", [0, 1_700_000_000, pd.Timestamp("2024-03-05")])
def test_files_are_joined_on_their_clock(save, start, outputs):
    time = start + (pd.to_timedelta(10 * ROWS, "ms") if isinstance(start, pd.Timestamp) else TIME)
    files = [save("y", time[4:], y=np.cos(ROWS[4:])), save("u", time[::2], u=ROWS[::2] % 7)]
    for order in (files, files[::-1]):
        (episode,) = read(order, inputs="u", outputs=outputs, rows="1:")
        assert np.diff(episode.times) == pytest.approx(0.01)
        assert episode.observations[:, 0] == pytest.approx(np.cos(ROWS[5:]))
        assert episode.actions[:, 0].tolist() == (ROWS // 2 * 2 % 7)[5:-1].tolist()


def test_runs_of_files_whose_columns_share_a_name(save, tmp_path):
    for run in (1, 2):
        save(f"run{run}/drive", TIME, value=run + 0 * ROWS)
        save(f"run{run}/swing", TIME, value=run + np.cos(ROWS))
    with pytest.raises(DataError, match=r"no column 'drive.value'"):
        read(tmp_path / "run1/swing.csv", inputs="drive.value")
    data = read(tmp_path, inputs="drive.value", outputs="swing.value")
    assert [(e.actions[0, 0], e.observations[0, 0]) for e in data] == [(1, 2), (2, 3)]
    assert read(tmp_path, inputs="drive", outputs="swing").actions.tolist() == data.actions.tolist()
    (tmp_path / "run2/drive.csv").unlink()
    with pytest.raises(DataError, match="one file of each kind"):
        read(tmp_path, inputs="drive.value", outputs="swing.value")


def test_a_run_that_lacks_a_column_is_named_and_not_joined(save):
    files = [save("a", TIME, y=np.cos(ROWS)), save("b", TIME, u=ROWS % 2, y=np.cos(ROWS))]
    for order in (files, files[::-1]):
        with pytest.raises(DataError, match=r"a.csv has no column 'u'"):
            read(order, inputs="u", outputs="y")


def test_sensors_that_are_never_read_together_keep_their_own_times(save):
    paths = save("a", TIME, a=np.cos(ROWS)), save("b", TIME + 0.004, b=np.sin(ROWS))
    (episode,) = read(paths, outputs="a,b")
    assert episode.times == pytest.approx(np.sort([*TIME, *TIME + 0.004]))
    for first, values in enumerate((np.cos(ROWS), np.sin(ROWS))):
        assert episode.observations[first::2, first] == pytest.approx(values)
        assert np.isnan(episode.observations[1 - first :: 2, first]).all()
    (together,) = read(paths, outputs="a,b", tolerance=0.005)
    np.testing.assert_allclose(together.observations.T, [np.cos(ROWS), np.sin(ROWS)])


def test_signals_on_different_clocks_are_refused(save):
    files = [save("u", TIME, u=ROWS % 2), save("y", TIME + 1.7e9, y=np.cos(ROWS))]
    with pytest.raises(DataError, match=r"u.csv.*y.csv.*do not overlap"):
        read(files, inputs="u")


def test_without_inputs_the_signals_are_listed(save, tmp_path):
    path = str(save("log", TIME, u=ROWS % 3, y=every(10, -ROWS)))
    listed = CliRunner().invoke(import_command, [path]).output
    with pytest.raises(DataError) as refusal:
        read(path)
    for text in (listed, str(refusal.value)):
        lines = [line.split() for line in text.splitlines()]
        assert ["u", "200", "100", "Hz", "0", "to", "2"] in lines
        assert ["y", "20", "10", "Hz", "-190", "to", "0"] in lines
        assert f"latent-ssm import {path} -o" in text


def test_a_row_with_no_time_stamp_is_reported(tmp_path):
    rows = [f"{'' if k == 3 else k},{k % 2},{k * k}" for k in range(12)]
    (tmp_path / "log.csv").write_text("\n".join(["time,u,y", *rows]))
    data, notes = read_with_notes(tmp_path / "log.csv", inputs="u", outputs="y")
    assert data.time.tolist() == [0, 1, 2, *range(4, 12)]
    assert any("1 row(s) with no time stamp, from line 5" in note for note in notes)
    assert not any("is held" in note for note in notes)
