import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import latent_ssm
from latent_ssm.cli import main

pytest.importorskip("casadi")
pytestmark = pytest.mark.filterwarnings("ignore::latent_ssm.ExtrapolationWarning")

RUNS = Path(__file__).parents[1] / "fixtures" / "format_1"


def as_c(values):
    types = {"u": np.uint8, "i": np.intc, "f": float}
    return np.ascontiguousarray(values, types[values.dtype.kind])


@pytest.mark.parametrize("name", ["v1", "masked", "gated", "stride_angle_stop", "paper_field"])
def test_the_compiled_code_forecasts_as_torch_does(name, stored, compiled, tmp_path):
    model, past, actions, future = stored(name)
    latent_ssm.export_c(model, tmp_path)
    call, state = compiled(tmp_path / "model.c"), np.empty(model.state_size)
    streams = past.values() if isinstance(past, dict) else [past]
    call("model_encode", *(as_c(x[0]) for x in (*streams, actions)), state)
    for expected, action in zip(
        model.rollout(model.encode(past, actions), future)[0], future[0], strict=True
    ):
        call("model_step", state, as_c(action), state)
        np.testing.assert_allclose(state, expected, atol=1e-4)
    if name == "v1":
        sensors, labels = np.empty((2, 1))
        call("model_output", state, as_c(future[0, -1]), None, sensors, labels)
        assert sensors == pytest.approx(model.decode(state)["speed"], abs=1e-5)
        assert labels[0] == pytest.approx(model.read_labels(state)["x"], abs=1e-5)
    if name == "stride_angle_stop":
        sensors = np.empty(3)
        call("model_output", state, as_c(future[0, -1]), None, sensors)
        np.testing.assert_allclose(sensors, model.decode(state), rtol=0, atol=1e-3)


def test_two_models_link_together_and_one_has_another_sample_time(stored, compiled, tmp_path):
    model, past, actions, future = stored("stride_angle_stop")
    latent_ssm.export_c(model, tmp_path, name="fast")
    latent_ssm.export_c(model, tmp_path, name="slow", dt=3 * model.dt)
    call, state = compiled(tmp_path / "fast.c", tmp_path / "slow.c"), np.empty(model.state_size)
    past, actions = past[:1, ::3], actions[:1, ::3]
    assert f"#define SLOW_HISTORY {past.shape[1]} " in (tmp_path / "slow.h").read_text()
    call("slow_encode", as_c(past), as_c(actions), state)
    call("slow_step", state, as_c(future[0, 0]), state)
    start = model.encode(past, actions, times=3 * model.dt * np.arange(past.shape[1]))
    expected = model.rollout(start, future[:1, :1], dt=3 * model.dt)
    np.testing.assert_allclose(state, expected[0, 0], atol=1e-4)


def test_names_stay_text_and_the_code_stays_within_its_workspace(stored, compiled, tmp_path):
    model = stored("stride_angle_stop")[0]
    names = ("a */ #error x /* b", "°C\n#error y\\", "\u202e??/")
    stream = model.description.streams[0].model_copy(update={"columns": names})
    model.revise(description=model.description.model_copy(update={"streams": (stream,)}))
    latent_ssm.export_c(model, tmp_path)
    (tmp_path / "main.c").write_text("""
        #include "model.h"
        int main(void) {
            static model_workspace work;
            static double y[MODEL_HISTORY * MODEL_SENSORS], u[MODEL_HISTORY - 1], x[MODEL_STATES];
            model_encode(&work, y, u, x);
            model_step(&work, x, u, x);
            model_output(&work, x, u, 0, y);
            return 0;
        }""")
    flags = [
        "-std=c99",
        "-Wall",
        "-Werror",
        "-fsanitize=address,undefined",
        "-fno-sanitize-recover",
    ]
    subprocess.run(["gcc", *flags, "main.c", "model.c", "-lm"], cwd=tmp_path, check=True)
    subprocess.run([tmp_path / "a.out"], check=True, env={"ASAN_OPTIONS": "detect_leaks=0"})
    assert "alloc" not in (tmp_path / "model.c").read_text()


@pytest.mark.parametrize(
    ("run", "options", "message"),
    [
        ("paper_camera", ["--format", "c"], "has the encoder 'paper'"),
        ("gated", ["--format", "c", "--name", "../x"], "expected a C name"),
        ("gated", ["--format", "c", "--dt", "nan"], "expected a positive number"),
        ("paper_sensors", ["--format", "casadi", "--dt", "1"], "steps of 0.1 s only"),
        ("gated", ["--dt", "1"], "--format onnx takes no --dt"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(run, options, message, tmp_path):
    result = CliRunner().invoke(main, ["export", str(RUNS / run), "-o", str(tmp_path), *options])
    assert result.exit_code != 0
    assert message in result.output
    assert not list(tmp_path.iterdir())


def test_a_missing_library_gives_the_command_that_installs_it(stored, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "casadi", None)
    with pytest.raises(latent_ssm.LatentSSMError, match=r'pip install ".\[casadi\]"'):
        latent_ssm.export_c(stored("gated")[0], tmp_path)


def test_an_export_goes_with_its_run_unless_the_user_has_edited_it(stored, tmp_path):
    stored("gated")[0].save(tmp_path)
    for kind in ("c", "casadi", "c"):
        result = CliRunner().invoke(main, ["export", str(tmp_path), "--format", kind])
        assert result.exit_code == 0, result.output
    header = tmp_path / "c" / "model.h"
    header.write_text("/* mine */" + header.read_text())
    assert CliRunner().invoke(main, ["export", str(tmp_path), "--format", "c"]).exit_code != 0
    stored("masked")[0].save(tmp_path)
    assert list((tmp_path / "c").iterdir()) == [header]
    assert not list(tmp_path.glob("casadi/*.casadi"))
