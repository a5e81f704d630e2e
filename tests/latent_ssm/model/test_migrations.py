"""Runs that version 0.1.0 wrote open whole, and forecast what they did."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import latent_ssm

STORED = Path(__file__).parents[1] / "fixtures"
NAMES = sorted(path.stem for path in (STORED / "format_1").glob("*.npz"))
pytestmark = pytest.mark.filterwarnings("ignore::latent_ssm.ExtrapolationWarning")


def load(path):
    own = runpy.run_path(str(STORED / "write_format_1.py"))["own_encoder"]
    return latent_ssm.load(path, encoder=own() if path.name == "own_encoder" else None)


@pytest.mark.parametrize("name", NAMES)
def test_each_kind_of_run_forecasts_what_it_did_and_saves_again(name, tmp_path):
    old, expected = load(STORED / "format_1" / name), np.load(STORED / f"format_1/{name}.npz")
    old.save(tmp_path / name)
    given = expected["observations"], expected["actions"], expected["future_actions"]
    for model in (old, load(tmp_path / name)):
        states = model.rollout(model.encode(*given[:2]), given[2])
        np.testing.assert_allclose(states, expected["states"], atol=1e-4)
        held = model.rollout(np.outer([-50, 50], np.ones(model.state_size)), given[2][:, :1])
        np.testing.assert_allclose(held, expected["held"], rtol=1e-3, atol=1e-3)
        assert model.can_decode == ("forecast" in expected)
        if model.can_decode:
            forecast, slack = model.predict(*given), 1 if name == "paper_camera" else 1e-3
            assert forecast.dtype == expected["forecast"].dtype
            np.testing.assert_allclose(forecast.astype(float), expected["forecast"], 0, slack)


def test_a_killed_training_goes_on_from_its_best_weights(tmp_path):
    run = shutil.copytree(STORED / "format_1/unfinished", tmp_path / "run")
    stored = load_file(run / "checkpoint.safetensors")["best.model.field.linear"]
    log = runpy.run_path(str(STORED / "write_format_1.py"))["log"]()
    latent_ssm.train(log, out=run, resume=True, progress=False)
    model = latent_ssm.load(run)
    assert (model.metrics["steps"], model.metrics["fine_tuned"]) == (60, True)
    assert 0 < np.abs(model.field.linear.numpy() - stored).max() < 0.05


def test_a_dataset_and_a_run_with_several_streams_and_labels():
    episode, model = latent_ssm.Trajectories.load(STORED / "v1.h5")[0], load(STORED / "v1")
    n, expected = model.history, json.loads((STORED / "v1.json").read_text())
    past = {name: values[None, :n] for name, values in episode.observations.items()}
    state = model.encode(past, episode.actions[None, : n - 1])
    states = model.rollout(state, episode.actions[None, n - 1 : n + 2])[0]
    np.testing.assert_allclose(states, expected["states"], atol=1e-3)
    np.testing.assert_allclose(model.read_labels(states)["x"], expected["x"], atol=1e-3)
    for name, decoded in model.decode(states[-1]).items():
        np.testing.assert_allclose(decoded, expected[name], atol=1 if name == "camera" else 1e-3)
