import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import latent_ssm
from latent_ssm.cli.export import export_command
from latent_ssm.identification import freedoms

onnxruntime = pytest.importorskip("onnxruntime")
onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxscript")

EXAMPLE = Path(__file__).parents[3] / "examples" / "run_onnx.py"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A camera and a sensor in the user's own units, with discrete actions and a stride."""
    folder, rng = tmp_path_factory.mktemp("export"), np.random.default_rng(0)
    actions = rng.integers(3, size=(8, 40))
    position = np.sin(np.cumsum(np.pad(0.1 * actions, ((0, 0), (1, 0))), 1))
    blob = np.exp(-np.square(np.linspace(-2, 2, 12) - position[..., None]))
    observations = {
        "camera": (255 * blob[..., None, :].repeat(10, 2)).astype(np.uint8),
        "gauge": (300 + 50 * position[..., None]).astype(np.float32),
    }
    data = latent_ssm.Trajectories.from_arrays(observations, actions, dt=0.05)
    config = latent_ssm.Config(steps=30, decoder=False, stride=2, history=3, substeps=1)
    model = latent_ssm.train(data, config, progress=False)
    model.save(folder)
    result = CliRunner().invoke(export_command, [str(folder)])
    assert result.exit_code == 0, result.exception
    return model, folder / "onnx", observations, actions


@pytest.mark.parametrize("batch", [1, 7])
def test_both_graphs_match_torch_at_any_batch_size(exported, batch):
    model, folder, observations, actions = exported
    n = json.loads((folder / "model.json").read_text())["history"]
    past = {name: values[:batch, :n] for name, values in observations.items()}
    dts = np.random.default_rng(0).uniform(0.04, 0.06, (batch, n)).astype(np.float32)
    feed = {"observations_0": past["camera"], "observations_1": past["gauge"], "dts": dts[:, 1:]}
    feed["actions"] = actions[:batch, : n - 1]
    (state,) = onnxruntime.InferenceSession(folder / "encoder.onnx").run(None, feed)
    assert state == pytest.approx(model.encode(past, feed["actions"], dts.cumsum(1)), abs=1e-4)
    feed = {"state": state, "action": actions[:batch, n], "dt": dts[:, 0]}
    (after,) = onnxruntime.InferenceSession(folder / "step.onnx").run(None, feed)
    expected = model.rollout(state, actions[:batch, n, None], times=dts[:, :1])
    assert after == pytest.approx(expected[:, 0], abs=1e-4)


def test_the_example_forecasts_without_torch(exported, tmp_path):
    model, folder, observations, actions = exported
    n, episode, output = model.history, tmp_path / "episode.npz", tmp_path / "states.npy"
    streams = {f"observations_{i}": x[0, :12] for i, x in enumerate(observations.values())}
    np.savez(episode, **streams, actions=actions[0, :11])
    command = [sys.executable, "-X", "importtime", EXAMPLE, folder, episode, output]
    imports = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    assert " torch\n" not in imports
    assert " onnxruntime\n" in imports
    state = model.encode({k: x[:1, :n] for k, x in observations.items()}, actions[:1, : n - 1])
    expected = model.rollout(state, actions[:1, n - 1 : 11])[0]
    assert np.load(output) == pytest.approx(expected, abs=1e-4)


def test_the_files_name_no_folder_of_this_machine(exported):
    package = str(Path(latent_ssm.__file__).parent).encode()
    assert not any(package in file.read_bytes() for file in exported[1].iterdir())


def test_the_outputs_keep_angles_stops_and_the_digits_of_float64(stored, tmp_path):
    model, past, actions, _ = stored("stride_angle_stop")
    latent_ssm.export_onnx(model, tmp_path)
    about = json.loads((tmp_path / "model.json").read_text())
    assert about["opset"] == onnx.load(tmp_path / "output.onnx").opset_import[0].version
    state = model.encode(past, actions)
    session = onnxruntime.InferenceSession(tmp_path / "output.onnx")
    (sensors,) = session.run(["sensors"], {"state": state, "action": np.float32(actions[:, 0])})
    np.testing.assert_allclose(sensors, model.decode(state), rtol=0, atol=1e-3)
    far = about["sensors"]["y2"]
    assert np.float64(state[:, far["index"]]) * far["scale"] + far["mean"] == pytest.approx(
        sensors[:, 2], abs=1e-5
    )


def test_a_plain_state_is_read_through_the_outputs_alone(oven, tmp_path):
    model, episode = oven.model, oven.data[0]
    latent_ssm.export_onnx(model, tmp_path)
    assert "sensors" not in json.loads((tmp_path / "model.json").read_text())
    readings, actions, n = episode.observations[:31], episode.actions[:30], model.history
    forecast = runpy.run_path(str(EXAMPLE))["forecast"]
    columns = forecast(tmp_path, {"observations": readings, "actions": actions})[1]
    expected = model.predict(readings[None, :n], actions[None, : n - 1], actions[None, n - 1 :])
    np.testing.assert_allclose(columns["temp"], expected[0, :, 0], atol=1e-4)


def test_keypoints_with_moments_and_a_steadied_view_match_torch(spring_film, tmp_path, monkeypatch):
    monkeypatch.setattr(freedoms, "CLUTTER", 2)  # so few steps find no machine
    config = latent_ssm.Config(encoder="keypoints", stabilise=True, steps=60, decoder=False)
    model = latent_ssm.train(spring_film[:12], config, progress=False)
    assert model.spec.encoders[0].settings["moments"]
    model.save(tmp_path)
    result = CliRunner().invoke(export_command, [str(tmp_path)])
    assert result.exit_code == 0, result.exception
    windows = spring_film.windows(spring_film.window_starts(model.history)[:7], model.history)
    (frames,), actions = windows.observations.values(), windows.actions.astype(np.float32)
    session = onnxruntime.InferenceSession(tmp_path / "onnx" / "encoder.onnx")
    steps = np.full(actions.shape[:2], 0.1, np.float32)
    feed = {"observations": frames, "actions": actions, "dts": steps}
    (state,) = session.run(None, {x.name: feed[x.name] for x in session.get_inputs()})
    assert state == pytest.approx(model.encode(frames, actions), abs=1e-2)
