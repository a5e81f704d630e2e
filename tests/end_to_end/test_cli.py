import html
import json
import shlex
import signal
from contextlib import chdir
from functools import partial
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from PIL import Image
from scipy.signal import lfilter

import latent_ssm
from latent_ssm.cli import demo, main
from latent_ssm.files import Purpose, replacing
from latent_ssm.training.progress import Reporter

ANGLE = "=1+1 ü"
FORECAST = "latent_ssm.evaluation.forecast.forecast"


def call(line, status=0):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def write_log(path, seed):
    volts = np.random.default_rng(seed).normal(size=400)
    angle = lfilter([0, 0.3], [1, -1.6, 0.8], volts)
    table = pd.DataFrame({"spare": 1, ANGLE: angle, "t": 0.05 * np.arange(400), "volts": volts})
    table.to_csv(path, index=False)
    return table


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder with runs/pendulum, made with no paths given, and runs/rig."""
    folder = tmp_path_factory.mktemp("project")
    with chdir(folder):
        call("generate-data --steps 400 --env-arg damping=0.1")
        call("train --steps 6")
        write_log("rig.csv", 0)
        call(f"import rig.csv -o rig.h5 --inputs volts --outputs '{ANGLE}'")
        call("train rig.h5 --steps 6")
    return folder


@pytest.fixture(autouse=True)
def _inside(project, monkeypatch):
    monkeypatch.chdir(project)


def test_the_chain_needs_no_paths():
    result = call("evaluate --json --check", status=3)
    figures = json.loads(result.stdout, parse_constant=pytest.fail)
    assert figures["scope"]["part"] == "validation"
    assert not figures["verdict"]["passed"]
    assert [curve["name"] for curve in figures["curves"]][:3] == ["theta", "theta_dot", "frames"]
    page = html.unescape(Path("runs/pendulum/report.html").read_text())
    assert figures["verdict"]["headline"] in page


@pytest.mark.parametrize(
    ("path", "text"), [("data/pendulum.h5", "damping=0.1"), ("runs/rig", ANGLE)]
)
def test_inspect(path, text):
    shown = call(f"inspect {path}").stdout
    assert text in shown
    with Image.open(shown.split("Preview: ")[1].strip()) as picture:
        assert picture.width > 500


def test_a_raw_table_is_read_with_the_runs_column_names():
    table = write_log("fresh.csv", 1)
    call("predict runs/rig fresh.csv -o out.csv --start 50 --steps 5")
    written = pd.read_csv("out.csv")
    band = [f"'{ANGLE} (low)", f"'{ANGLE} (high)"]
    assert list(written) == ["time", f"'{ANGLE}", f"'{ANGLE} (measured)", "volts", *band]
    assert written.iloc[:, [0, 2, 3]].to_numpy() == pytest.approx(
        table[["t", ANGLE, "volts"]][51:56].to_numpy(), rel=1e-5
    )
    y, u = (table[[name]].to_numpy()[None] for name in (ANGLE, "volts"))
    expected = latent_ssm.load("runs/rig").predict(y[:, :51], u[:, :50], u[:, 50:55])
    assert written.iloc[:, 1].to_numpy() == pytest.approx(expected.ravel(), abs=1e-4)

    table.rename(columns={ANGLE: "y", "volts": "u"}).to_csv("renamed.csv", index=False)
    call("predict runs/rig renamed.csv -o same.csv --start 50 --steps 5 --inputs u --outputs y")
    assert pd.read_csv("same.csv").equals(written)

    table.drop(columns="t").to_csv("untimed.csv", index=False)
    result = call("evaluate runs/rig untimed.csv")
    assert "step of 0.05 s" in result.stderr
    assert "Linear fit" in result.stdout


def test_a_camera_forecast_in_each_format():
    for name in ("f.csv", "f.h5", "f.mp4"):
        result = call(f"predict runs/pendulum data/pendulum.h5 -o {name} --episode 1 --steps 7")
    assert "trained on this stretch" in result.stderr
    saved = latent_ssm.Trajectories.load("f.h5")[0]
    assert saved.observations.shape == (7, 64, 64, 1)
    assert pd.read_csv("f.csv")["theta"].to_numpy() == pytest.approx(saved.labels["theta"])
    with av.open("f.mp4") as container:
        assert len(list(container.decode(video=0))) == 7


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("evaluate nowhere", "No run at nowhere"),
        ("evaluate runs/rig missing.h5", "missing.h5"),
        ("evaluate runs/rig data/pendulum.h5", "64x64 frames"),
        ("predict runs/rig rig.csv -o ./rig.csv", "one of the sources"),
        ("predict runs/rig rig.csv -o rig.h5", "one of the sources"),
        ("predict runs/rig rig.h5 -o out.txt", ".csv"),
        ("predict runs/rig rig.h5 -o out.gif", "no camera"),
        ("predict runs/rig rig.h5 -o out.csv --episode 3", "expected 0 to 0"),
        ("predict runs/rig rig.h5 -o out.csv --steps 999", "steps is 999"),
        ("predict runs/rig rig.h5 -o rig.csv/out.csv", "rig.csv"),
        ("train rig.h5", "--overwrite"),
        ("train rig.csv -o new", "--inputs"),
        ("train rig.h5 -o new --preset best", "preset"),
        ("train rig.h5 -o new --minutes 0", "minutes"),
        ("generate-data -o rig.h5", "Choose another name"),
        ("generate-data -o new.h5 --env-arg colour=3", "colour"),
        ("generate-data --env Nothing-v0", "Nothing"),
        ("demo -o runs", "not an empty folder"),
    ],
)
def test_a_mistake_gets_a_short_message_and_damages_nothing(line, message):
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    result = call(line, status=1)
    assert message in result.stderr
    assert not result.stdout
    assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("line", "name", "work"),
    [
        ("generate-data --steps 5 -o {}", "a.h5", "pendulum_env.dataset._run"),
        ("import rig.csv --inputs volts -o {}", "a.h5", "latent_ssm.data.readers.assemble"),
        ("inspect rig.h5 -o {}", "a.png", "latent_ssm.data.preview.summarise"),
        ("inspect runs/rig -o {}", "a.png", "latent_ssm.model.building.load"),
        ("evaluate runs/rig -o {}", "a.html", "latent_ssm.evaluation.run.evaluate"),
        ("predict runs/rig rig.h5 -o {}", "a.csv", FORECAST),
        ("predict runs/rig rig.h5 -o {}", "a.h5", FORECAST),
        ("predict runs/pendulum data/pendulum.h5 --steps 3 -o {}", "a.gif", FORECAST),
    ],
)
def test_a_command_repeats_and_refuses_other_files_before_it_works(
    line, name, work, tmp_path, monkeypatch
):
    ours, foreign, other = (tmp_path / f"{kind}-{name}" for kind in ("ours", "foreign", "other"))
    call(line.format(ours))
    call(line.format(ours))
    foreign.write_text("time,y,y (measured),volts\n0.1,1,1,0\n")
    if name == "a.h5":
        latent_ssm.Trajectories.load("rig.h5").save(other)
    else:
        with replacing(other, Purpose.VIDEO) as scratch:
            scratch.write_bytes(ours.read_bytes())
    monkeypatch.setattr(work, lambda *_, **__: pytest.fail("The work began."))
    for path in (foreign, other):
        before = path.read_bytes()
        assert f"{path} " in call(line.format(path), status=1).stderr
        assert path.read_bytes() == before


def test_control_refuses_a_forecast_before_it_works(tmp_path):
    call(f"predict runs/pendulum data/pendulum.h5 --steps 3 -o {tmp_path}/a.mp4")
    refusal = call(f"control runs/pendulum -o {tmp_path}/a.mp4", status=1).stderr
    assert "forecast, which no control result replaces" in refusal


def test_ctrl_c_saves_the_model_and_resume_needs_no_settings(monkeypatch):
    with monkeypatch.context() as patch:
        press = partial(signal.raise_signal, signal.SIGINT)
        patch.setattr(Reporter, "say", lambda _, text: text.startswith("Training on") and press())
        stopped = call("train rig.h5 -o stopped --steps 120 --seed 3", status=130)
    taken = latent_ssm.load("stopped").metrics["steps"]
    call(stopped.stdout.split("latent-ssm ")[-1])
    model = latent_ssm.load("stopped")
    assert model.metrics["steps"] > taken
    assert (model.config.seed, model.metrics["stopped_early"]) == (3, None)


def test_the_demo_takes_the_next_free_folder(monkeypatch):
    def briefly(path, env_id, steps=0, seed=0):
        return latent_ssm.generate_data(path, env_id, steps=200, seed=seed)

    monkeypatch.setattr(demo, "generate_data", briefly)
    Path("runs/demo").mkdir()
    Path("runs/demo/mine.txt").touch()
    shown = call("demo --minutes 0.01").stdout
    assert shown.splitlines()[-1] == f"Report: {Path('runs/demo-2/report.html')}"
    assert Path("runs/demo-2/report.html").is_file()
    assert [path.name for path in Path("runs/demo").iterdir()] == ["mine.txt"]


def test_the_demo_says_how_to_get_its_environment(monkeypatch):
    monkeypatch.setattr(demo, "entry_points", lambda **_: [])
    assert "pip install" in call("demo", status=1).stderr
