import multiprocessing
import os
import signal
import time

import numpy as np
import pytest
import torch

import latent_ssm
from latent_ssm import Config
from latent_ssm.errors import ConfigError, RunError
from latent_ssm.training import feed, pool
from latent_ssm.training.feed import Feed
from latent_ssm.training.optimisers.levenberg_marquardt import LevenbergMarquardt

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and fork")


def fit(data, folder, preset="default", field=None, **options):
    config = Config(preset=preset, field=field, steps=60, checkpoint_seconds=0, device="cpu")
    return latent_ssm.train(data, config, out=folder, progress=False, **options)


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def signal_at(monkeypatch, step, number):
    draw = Feed.draw

    def draw_and_signal(self, now):
        if now == step:
            monkeypatch.setattr(Feed, "draw", draw)
            signal.raise_signal(number)
        return draw(self, now)

    monkeypatch.setattr(Feed, "draw", draw_and_signal)


@pytest.mark.parametrize(
    ("preset", "step"), [("default", 9), ("default", 22), ("default", 55), ("paper", 20)]
)
def test_ctrl_c_leaves_a_usable_model_and_resumes_exactly(
    spring_film, tmp_path, monkeypatch, preset, step
):
    monkeypatch.setattr(pool, "POOL_FRAMES", 400)
    monkeypatch.setattr(feed, "POOL_STEPS", 8)
    monkeypatch.setattr("latent_ssm.training.loop.PARTING_DECODER_STEPS", 10)
    film = spring_film[:10]
    unbroken = fit(film, None, preset)
    signal_at(monkeypatch, step, signal.SIGINT)
    fit(film, tmp_path, preset)
    partial = latent_ssm.load(tmp_path)
    assert partial.metrics["stopped_early"] == "it was interrupted"
    assert partial.decode(partial.samples["states"]).float().std() > 0
    assert_same(latent_ssm.train(film, out=tmp_path, resume=True, progress=False), unbroken)
    assert not (tmp_path / "checkpoint.safetensors").exists()


@pytest.mark.parametrize("in_the_race", [True, False])
def test_a_sensor_log_resumes_exactly(spring_log, tmp_path, monkeypatch, in_the_race):
    config = Config(field="modal", order=2, steps=100, checkpoint_seconds=0, device="cpu")
    step = LevenbergMarquardt.step

    def step_and_signal(self, schedule):
        if in_the_race or (schedule.config == config and schedule.at.step == 40):
            monkeypatch.setattr(LevenbergMarquardt, "step", step)
            signal.raise_signal(signal.SIGINT)
        return step(self, schedule)

    unbroken = latent_ssm.train(spring_log, config, progress=False)
    monkeypatch.setattr(LevenbergMarquardt, "step", step_and_signal)
    stopped = latent_ssm.train(spring_log, config, out=tmp_path, progress=False)
    assert stopped.metrics["stopped_early"] == "it was interrupted"
    assert stopped.spec.findings["cut_short"] == in_the_race
    assert_same(latent_ssm.train(spring_log, out=tmp_path, resume=True, progress=False), unbroken)


def test_sigterm_saves_and_exits_and_only_the_same_job_resumes(spring_log, tmp_path, monkeypatch):
    signal_at(monkeypatch, 5, signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        fit(spring_log, tmp_path, field="mlp")
    assert latent_ssm.load(tmp_path).metrics["steps"] == 6
    with pytest.raises(RunError, match="other data"):
        fit(spring_log[:30], tmp_path, field="mlp", resume=True)
    with pytest.raises(ConfigError, match=r"other settings for .*steps"):
        latent_ssm.train(spring_log, Config(steps=7), out=tmp_path, resume=True)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_kill_9_at_random_moments_changes_nothing(spring_film, tmp_path):
    film, checkpoint = spring_film[:10], tmp_path / "checkpoint.safetensors"
    unbroken = fit(film, None)
    kills = 0
    for delay in np.random.default_rng(0).uniform(0, 0.1, 4):
        before = checkpoint.stat().st_mtime_ns if checkpoint.exists() else 0
        child = multiprocessing.get_context("fork").Process(
            target=fit, args=(film, tmp_path), kwargs={"resume": True}
        )
        child.start()
        while child.is_alive() and (
            not checkpoint.exists() or checkpoint.stat().st_mtime_ns == before
        ):
            time.sleep(0.005)
        time.sleep(delay)
        child.kill()
        child.join()
        kills += child.exitcode == -signal.SIGKILL
    assert kills > 0
    assert_same(fit(film, tmp_path, resume=True), unbroken)
    assert not list(tmp_path.glob(".*partial*"))
