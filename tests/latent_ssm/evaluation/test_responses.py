import numpy as np
import pytest
from scipy import signal

from latent_ssm import Trajectories, write_report
from latent_ssm.control.linear import LinearModel
from latent_ssm.evaluation.run import evaluate
from latent_ssm.report import responses
from latent_ssm.report.summary import guess_text, summarise_run

PLANT = signal.tf2ss([2, 6], [1, 0.8, 4])  # a zero at -3
SYSTEM = LinearModel(np.zeros(2), np.zeros(1), np.zeros(1), *PLANT, np.eye(2), np.eye(2))


def test_the_step_response_and_the_zeros_are_scipys():
    seconds, changes = responses.step_response(SYSTEM, 0.1, 100)
    assert changes.ravel() == pytest.approx(signal.step(PLANT, T=seconds)[1], abs=1e-8)
    assert changes[-1].item() == pytest.approx(1.5, rel=0.02)
    assert responses.zeros(SYSTEM) == pytest.approx([-3])


def test_the_spectral_estimate_meets_the_frequency_response():
    pushes = np.random.default_rng(0).normal(size=(6000, 1))
    readings = signal.dlsim(signal.cont2discrete(PLANT, 0.1), pushes)[1]
    data = Trajectories.from_arrays(readings[None], pushes[None, :-1], dt=0.1)
    speeds, gains = responses.estimate_spectra(data)
    assert np.abs(gains / responses.frequency_response(SYSTEM, 0.1, speeds) - 1).max() < 0.1


def test_an_input_that_does_nothing_gets_no_spectral_estimate():
    pushes = np.random.default_rng(0).normal(size=(6000, 2))
    readings = signal.dlsim(signal.cont2discrete(PLANT, 0.1), pushes[:, 0])[1]
    data = Trajectories.from_arrays(readings[None], pushes[None, :-1], dt=0.1)
    strong, idle = np.isfinite(responses.estimate_spectra(data).gains[:, 0]).mean(0)
    assert strong > 0.95
    assert idle < 0.05


def test_a_run_shows_its_responses_guesses_and_physics(linear_model, log, tmp_path, monkeypatch):
    physics = [{"name": "mass", "value": 1.5, "standard_error": 0.02}]
    physics += [{"name": "drag", "value": 3.0, "standard_error": None}]
    monkeypatch.setitem(linear_model.metrics, "physics", physics)
    assert {("Physics", "mass = 1.5 ± 0.02"), ("", "drag = 3")} < set(summarise_run(linear_model))
    assert "\n  feedthrough: " in guess_text(linear_model, 80)
    page = write_report(linear_model, evaluate(linear_model, log), tmp_path / "a.html").read_text()
    for text in ("push to x", "x with push", "Poles and zeros", "Error against order", "mass"):
        assert text in page
