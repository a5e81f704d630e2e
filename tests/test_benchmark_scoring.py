"""The benchmarks' scores, on forecasts whose errors are known."""

import importlib
import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

from latent_ssm import Trajectories
from latent_ssm.data.recording import generate_data

ROOT = Path(__file__).parents[1]

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(ROOT)  # benchmarks/ is not installed
    jobs, linear, recordings, report, scoring = (
        importlib.import_module(f"benchmarks.{name}")
        for name in ("jobs", "peers.linear", "recordings", "report", "scoring")
    )


@pytest.fixture(scope="module")
def pendulum(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "free.h5"
    arguments = {"obs_type": "state", "max_episode_steps": 40}
    return Trajectories.load(generate_data(path, policy="random", steps=2000, env_args=arguments))


class Simulator:
    """A perfect model of the pendulum, from its observed cosine, sine and speed."""

    history = 2

    def __init__(self, data):
        self.data = data

    def encode(self, observations, actions):
        return observations[:, -1]

    def rollout(self, state, actions, dt=None):
        substeps = round(self.data.dt / dt) if dt else 1
        first = np.column_stack([np.arctan2(state[:, 1], state[:, 0]), state[:, 2]])
        path = scoring.simulate(self.data, first, actions[:, ::substeps], substeps)
        return np.stack([np.cos(path[..., 0]), np.sin(path[..., 0]), path[..., 1]], -1, dtype="f")


def test_a_perfect_model_scores_near_zero_and_holding_still_does_not(pendulum):
    probed = scoring.Probed(Simulator(pendulum), pendulum, probe_steps=500)
    assert max(scoring.score(probed, {"free": pendulum}).values()) < 0.1
    assert max(scoring.in_between(probed, pendulum).values()) < 0.1
    assert min(scoring.score(scoring.hold_still, {"free": pendulum}).values()) > 20


def test_the_true_equations_err_only_by_their_readings(pendulum):
    rows = scoring.start_rows(pendulum)
    assert rows[:6].tolist() == [4, 8, 12, 16, 20, 45]
    truth = pendulum.labels[scoring.following(rows) + 1]
    exact = scoring.true_equations(pendulum, rows, reading_error=0)
    assert scoring.errors(pendulum, exact, truth).max() < 1e-3
    assert 0.03 < scoring.errors(pendulum, scoring.true_equations(pendulum, rows), truth)[3] < 0.2


def test_errors_wrap_and_a_diverged_forecast_ranks_last(pendulum):
    truth, forecast = np.radians([[[179, 0], [0, 0]]]), np.radians([[[-179, 5], [np.nan, 0]]])
    assert scoring.errors(pendulum, forecast, truth).tolist() == pytest.approx([2, np.inf])


def test_other_systems_are_scored_in_standard_deviations():
    ramp = np.arange(61.0)[None]
    data = Trajectories.from_arrays(ramp[..., None], dt=1, labels={"a": ramp, "b": -9 * ramp})
    expected = {"ramp, 4 steps": 4 / ramp.std(), "ramp, 20 steps": 20 / ramp.std()}
    assert scoring.score(scoring.hold_still, {"ramp": data}) == pytest.approx(expected)


def test_a_history_never_reaches_into_another_episode(pendulum):
    with pytest.raises(ValueError, match="needs 6 observations"):
        scoring.history(pendulum, np.array([45]), 6)


def test_a_linear_system_is_simulated_exactly_after_the_given_samples():
    inputs, outputs = np.random.default_rng(0).normal(size=400), np.zeros(401)
    for k in range(1, 400):
        outputs[k + 1] = 1.5 * outputs[k] - 0.7 * outputs[k - 1] + inputs[k - 1]
    data = Trajectories.from_arrays(outputs[None, :, None], inputs[None, :, None], dt=1)
    assert recordings.score("disk", data, linear.fit_arx(data))["simulation"] < 1e-8
    with pytest.raises(ValueError, match="needs 51 observations"):
        recordings.score("disk", data, linear.Arx(data, 51))


def test_a_failed_seed_counts_in_the_table(tmp_path):
    for seed, scores in enumerate([{"error": 1.0}, {"error": 2.0}, {}]):
        job = jobs.Job("disk", jobs.OURS, seed, 10.0)
        result = {"job": asdict(job), "curve": [{"seconds": 10.0, "scores": scores}]}
        result |= {} if scores else {"failure": "collapsed"}
        (tmp_path / f"{job.name}.json").write_text(json.dumps(result))
    assert "| latent-ssm | 10 | 1 | 3 | 2 (inf) |" in report.write_tables(tmp_path, {"disk": "rad"})
