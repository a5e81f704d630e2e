"""No training loses a run, and a run can be handed on."""

import shutil
import signal
from pathlib import Path

import pytest
import torch

import latent_ssm
from latent_ssm import Config, LatentSSMError
from latent_ssm.config import PRESETS
from latent_ssm.errors import RunError, TrainingError
from latent_ssm.files import Purpose, write_files
from latent_ssm.model import storage
from latent_ssm.training.feed import Feed

STAGE = PRESETS["default"]["stages"][1]


@pytest.fixture(scope="module")
def film(spring_film):
    return spring_film[:8]


def train(data, folder, seed=0, stage=STAGE, steps=6, **options):
    config = Config(steps=steps, seed=seed, stages=[stage], decoder=False, device="cpu")
    return latent_ssm.train(data, config, out=folder, progress=False, **options)


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def once_in_training(monkeypatch, action):
    draw = Feed.draw

    def act_and_draw(self, step):
        monkeypatch.setattr(Feed, "draw", draw)
        action()
        return draw(self, step)

    monkeypatch.setattr(Feed, "draw", act_and_draw)


@pytest.fixture
def run(film, tmp_path):
    """A finished run, with an export, and a file of the user's beside it."""
    train(film, tmp_path / "run")
    write_files(tmp_path / "run/onnx", {"step.onnx": b"graph"}, Purpose.EXPORT)
    (tmp_path / "run/notes.txt").write_text("mine")
    return tmp_path / "run"


def test_a_second_writer_is_refused_at_once(film, run, monkeypatch):
    refusals, model = [], latent_ssm.load(run)

    def intrude():
        for write in (lambda: train(film, run, overwrite=True), lambda: model.save(run)):
            with pytest.raises(RunError, match="Another training is using") as refusal:
                write()
            refusals.append(refusal)

    once_in_training(monkeypatch, intrude)
    train(film, run, seed=1, overwrite=True)
    assert (len(refusals), latent_ssm.load(run).config.seed) == (2, 1)


def test_the_old_run_stays_until_a_finished_one_replaces_all_of_it(film, run, monkeypatch):
    before = contents(run)
    for options in ({"overwrite": True}, {"resume": True}):
        once_in_training(monkeypatch, lambda: signal.raise_signal(signal.SIGINT))
        train(film, run, seed=1, **options)
        assert contents(run).items() >= before.items()
    train(film, run, seed=1, resume=True)
    assert latent_ssm.load(run).metrics["steps"] == 6
    assert latent_ssm.load(run).config.seed == 1
    assert {path.name for path in run.iterdir()} == {*storage.MODEL_FILES, "notes.txt"}


def test_a_diverged_training_replaces_nothing(film, run):
    before = contents(run)
    with pytest.raises(TrainingError, match="is kept"):
        train(film, run, stage=STAGE | {"learning_rate": 1e12}, steps=40, overwrite=True)
    assert contents(run) == before


def test_a_kill_between_two_renames_leaves_one_whole_model(film, run, monkeypatch):
    other, replace = train(film, None, seed=1), Path.replace

    def die_after_one(path, target):
        replace(path, target)
        if path.parent.name == storage.PENDING and Path(target).parent == run:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", die_after_one)
        with pytest.raises(KeyboardInterrupt):
            other.save(run)
    loaded = latent_ssm.load(run)
    assert loaded.config.seed == 1
    torch.testing.assert_close(loaded.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_saving_the_same_model_keeps_its_exports(run):
    before = contents(run)
    latent_ssm.load(run).save(run)
    assert contents(run) == before


def test_a_finished_run_resumes_with_its_own_data_alone(film, spring_film, run):
    assert train(film, run, resume=True).metrics == latent_ssm.load(run).metrics
    with pytest.raises(RunError, match="other data"):
        train(spring_film[:12], run, resume=True)


@pytest.mark.parametrize("name", [*storage.MODEL_FILES, storage.CHECKPOINT])
def test_another_programs_file_is_never_replaced(film, run, tmp_path, name):
    (folder := tmp_path / "theirs").mkdir()
    (folder / name).write_text("{}")
    for write in (
        lambda: train(film, folder, overwrite=True),
        lambda: latent_ssm.load(run).save(folder),
    ):
        with pytest.raises(RunError, match=name):
            write()
    assert contents(folder) == {Path(name): b"{}"}


def test_a_run_that_cannot_be_written_is_found_before_training(film, run, monkeypatch):
    once_in_training(monkeypatch, lambda: pytest.fail("It trained."))
    (run / storage.WEIGHTS).chmod(0o444)
    with pytest.raises(LatentSSMError, match="read-only"):
        train(film, run, overwrite=True)


def test_a_run_moves_with_its_data_and_names_no_folder_above_them(film, tmp_path):
    project = tmp_path / "private"
    film.save(project / "film.h5")
    train(film, project / "runs/a", data_files=[project / "film.h5"])
    assert not any(b"private" in content for content in contents(project / "runs").values())
    moved = Path(shutil.move(project, tmp_path / "elsewhere")).resolve()
    assert latent_ssm.load(moved / "runs/a").spec.data_files == (str(moved / "film.h5"),)
