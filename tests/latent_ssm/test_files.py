import json
import shutil
from pathlib import Path

import av
import h5py
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from PIL import Image

import latent_ssm
import pendulum_env
from latent_ssm import Trajectories
from latent_ssm.data.films import write_video
from latent_ssm.data.preview import save_preview
from latent_ssm.data.readers import import_recordings
from latent_ssm.data.recording import generate_data
from latent_ssm.errors import OutputError
from latent_ssm.export.onnx import export_onnx
from latent_ssm.files import Purpose, check_replaceable, purpose_of, replacing, write_files

FIXTURES = Path(__file__).parent / "fixtures"
FRAMES = np.arange(3 * 8 * 8, dtype=np.uint8).reshape(3, 8, 8)


def dataset(seed=0):
    values = np.random.default_rng(seed).normal(size=(2, 2, 9, 1))
    return Trajectories.from_arrays(values[0], values[1, :, 1:], dt=0.1)


def log(path, seed=0):
    u, y = np.random.default_rng(seed).normal(size=(2, 20))
    pd.DataFrame({"time": np.arange(20) / 10, "u": u, "y": y}).to_csv(path, index=False)
    return path


def forecast(path):
    data = Trajectories.load(FIXTURES / "v1.h5")
    latent_ssm.forecast(latent_ssm.load(FIXTURES / "v1"), data).save(path)


def as_format_1(path):
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 1
        for name in {"purpose", "sources"} & set(file.attrs):
            del file.attrs[name]


WRITERS = {
    "saved.h5": lambda path: dataset().save(path),
    "imported.h5": lambda path: import_recordings(log(path.with_name("u.csv")), path, inputs="u"),
    "pendulum.h5": lambda path: pendulum_env.generate(path, steps=3),
    "recorded.h5": lambda path: generate_data(path, "Pendulum-v1", steps=3),
    "forecast.h5": forecast,
    "forecast.csv": forecast,
    "picture.png": lambda path: save_preview(dataset(), path),
    "film.gif": lambda path: write_video(path, FRAMES, 10),
    "film.mp4": lambda path: write_video(path, FRAMES, 10),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_writer_replaces_only_its_own_kind(tmp_path, name):
    path, write = tmp_path / name, WRITERS[name]
    path.touch()
    write(path)
    write(path)
    content = path.read_bytes()
    path.unlink()
    if path.suffix == ".h5":
        dataset().save(path, Purpose.REPORT)
    else:
        write_files(tmp_path, {name: content}, Purpose.REPORT)
    for before in (path.read_bytes(), b"time,y,y (measured),u\n0.1,1,1,0\n"):
        path.write_bytes(before)
        with pytest.raises(ValueError, match=f"{name}.*Choose another name"):
            write(path)
        assert path.read_bytes() == before


@pytest.mark.parametrize("name", ["a.html", "a.c", "a.json", "a.csv"])
def test_an_edited_file_is_the_users(tmp_path, name):
    write_files(tmp_path, {name: b'{\n "gain": 1\n}'}, Purpose.EXPORT)
    path = tmp_path / name
    assert purpose_of(path) == Purpose.EXPORT
    path.write_bytes(path.read_bytes().replace(b": 1", b": 2"))
    with pytest.raises(OutputError, match="unchanged export"):
        check_replaceable(path, Purpose.EXPORT)


def test_marked_files_stay_valid(tmp_path):
    for name in ("picture.png", "film.gif", "film.mp4", "forecast.csv"):
        WRITERS[name](tmp_path / name)
    with Image.open(tmp_path / "picture.png") as picture:
        assert picture.text["Comment"].startswith("latent-ssm preview")
    with Image.open(tmp_path / "film.gif") as film, av.open(tmp_path / "film.mp4") as container:
        assert film.n_frames == len(list(container.decode())) == 3
    assert "latent-ssm" not in (tmp_path / "forecast.csv").read_text()


def test_an_export_writes_all_its_files_or_none(tmp_path):
    onnx, model = pytest.importorskip("onnx"), latent_ssm.load(FIXTURES / "v1")
    (tmp_path / "model.json").write_text('{"mine": 1}')
    with pytest.raises(OutputError, match=r"model\.json"):
        export_onnx(model, tmp_path)
    assert list(tmp_path.iterdir()) == [tmp_path / "model.json"]
    (tmp_path / "model.json").unlink()
    export_onnx(model, tmp_path)
    assert {purpose_of(path) for path in tmp_path.iterdir()} == {Purpose.EXPORT}
    assert json.loads((tmp_path / "model.json").read_text())["history"] == model.history
    onnx.checker.check_model(tmp_path / "step.onnx")


def test_links_modes_and_folders(tmp_path):
    link, target = tmp_path / "link.h5", tmp_path / "target.h5"
    link.symlink_to(target)
    for write in (WRITERS["saved.h5"], WRITERS["pendulum.h5"]):
        write(link)
        target.chmod(0o600)
        write(link)
        assert link.is_symlink()
        assert target.stat().st_mode & 0o777 == 0o600
        target.chmod(0o400)
        with pytest.raises(ValueError, match="read-only"):
            write(link)
        target.unlink()
    with pytest.raises(OutputError, match="is a folder"):
        check_replaceable(tmp_path, Purpose.REPORT)
    with pytest.raises(OutputError, match="cannot be written in"):
        check_replaceable(log(tmp_path / "u.csv") / "new" / "a.html", Purpose.REPORT)


def test_a_failed_write_leaves_the_old_file_replaceable(tmp_path):
    write_files(tmp_path, {"a.csv": b"1"}, Purpose.FORECAST)
    with pytest.raises(ZeroDivisionError), replacing(tmp_path / "a.csv", Purpose.FORECAST) as new:
        new.write_text(str(1 / 0))
    assert purpose_of(tmp_path / "a.csv") == Purpose.FORECAST


def test_a_dataset_may_be_saved_over_its_own_file_but_not_imported(tmp_path):
    path = pendulum_env.generate(tmp_path / "a.h5", steps=30, env_args={"max_episode_steps": 10})
    Trajectories.load(path, in_memory=False)[:2].save(path)
    assert len(Trajectories.load(path)) == 2
    path = tmp_path / "b.h5"
    WRITERS["imported.h5"](path)
    with pytest.raises(OutputError, match="one of the sources"):
        import_recordings(path, path, rows=":5")


def test_an_import_keeps_the_only_copy_of_a_recording(tmp_path):
    monday, tuesday = log(tmp_path / "monday.csv"), log(tmp_path / "tuesday.csv", 1)
    for source in (tuesday, monday):
        import_recordings(source, tmp_path / "rig.h5", inputs="u")
    monday.unlink()
    with pytest.raises(OutputError, match=r"monday\.csv, and may be its only copy"):
        import_recordings(tuesday, tmp_path / "rig.h5", inputs="u")


@pytest.mark.parametrize("name", ["saved.h5", "imported.h5", "pendulum.h5", "recorded.h5"])
def test_a_dataset_of_format_1_gives_way_only_to_a_repeat(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    as_format_1(path)
    before = path.read_bytes()
    with pytest.raises(OutputError):
        dataset(seed=1).save(path)
    assert path.read_bytes() == before
    WRITERS[name](path)
    assert path.read_bytes() != before


def test_an_unmarked_preview_is_known_by_its_name_and_content(tmp_path):
    for name, width in (("a.preview.png", 10), ("b.preview.png", 7), ("a.png", 10)):
        Figure(figsize=(width, 1)).savefig(tmp_path / name, dpi=100)
        assert (purpose_of(tmp_path / name) == Purpose.PREVIEW) == (name == "a.preview.png")


def test_format_1_opens_whole_and_is_saved_as_format_2(tmp_path):
    path = Path(shutil.copy(FIXTURES / "v1.h5", tmp_path))
    old = Trajectories.load(path)
    old.save(path)
    assert Trajectories.load(path).description == old.description
    with h5py.File(FIXTURES / "v1.h5") as before, h5py.File(path) as after:
        assert (before.attrs["format_version"], after.attrs["format_version"]) == (1, 2)
        for key in ("observations/0", "observations/1", "actions", "time", "labels"):
            np.testing.assert_array_equal(after[key], before[key])


def test_inputs_keep_their_digits(tmp_path):
    inputs = 1e7 + np.linspace(-0.3, 0.3, 8).reshape(1, 8, 1)
    Trajectories.from_arrays(np.zeros((1, 9, 1)), inputs, dt=0.1).save(tmp_path / "far.h5")
    np.testing.assert_array_equal(Trajectories.load(tmp_path / "far.h5")[0].actions, inputs[0])
