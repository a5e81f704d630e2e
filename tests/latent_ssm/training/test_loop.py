import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

import latent_ssm
from latent_ssm import Config, Trajectories
from latent_ssm.config import PRESETS, LatentLoss
from latent_ssm.data import splits
from latent_ssm.errors import ConfigError, DataError, RunError, TrainingError
from latent_ssm.training import feed, pool


def fit(data, **settings):
    options = {key: settings.pop(key) for key in ("out", "overwrite", "encoder") if key in settings}
    return latent_ssm.train(
        data, Config(**{"steps": 12, "device": "cpu"} | settings), progress=False, **options
    )


def differing(first, second):
    theirs = second.state_dict()
    return [
        name for name, ours in first.state_dict().items() if not torch.equal(ours, theirs[name])
    ]


@pytest.fixture(scope="module")
def film(spring_film):
    return spring_film[:10]


@pytest.mark.parametrize("preset", PRESETS)
def test_a_seed_repeats_exactly_and_leaves_the_callers_random_state(film, preset):
    state = torch.get_rng_state()
    model = fit(film, preset=preset)
    assert torch.equal(torch.get_rng_state(), state)
    assert model.metrics["steps"] == 12
    assert not differing(model, fit(film, preset=preset))
    assert differing(model, fit(film, preset=preset, seed=1))


def test_labels_never_reach_the_model(film):
    assert not differing(fit(film), fit(replace(film, labels=film.labels[::-1] * 7)))


def test_held_out_data_reaches_neither_weights_nor_normalisation(film, monkeypatch):
    monkeypatch.setattr("latent_ssm.training.objective.Objective.score", lambda *_: 0.5)
    model = fit(film)
    held = splits.separate(film, model.spec.trained_parts)[1].rows
    frames, actions = film.streams["observation"].copy(), film.actions.copy()
    frames[held], actions[held] = 255 - frames[held], 9 * actions[held]
    assert len(held) == 61
    assert not differing(
        model, fit(replace(film, streams={"observation": frames}, actions=actions))
    )


@pytest.mark.parametrize("preset", PRESETS)
def test_the_decoder_never_reaches_the_encoder(film, preset):
    stages = copy.deepcopy(PRESETS[preset]["stages"])
    stages[-1]["losses"] = {"cosine": 1.0}
    changed = differing(fit(film, preset=preset), fit(film, preset=preset, stages=stages))
    assert {name.split(".")[0] for name in changed} == {"decoders"}


@pytest.mark.parametrize("preset", PRESETS)
def test_every_loss_can_be_switched_on_in_either_preset(film, preset):
    names = set(LatentLoss.__args__)
    curves = fit(film, preset=preset, losses=dict.fromkeys(names, 0.1)).metrics["curves"]
    logged = {name for point in curves for name in point["losses"]}
    assert names - logged == ({"retention", "anchor"} if preset == "paper" else set())


@pytest.mark.parametrize("solver", ["euler", "dopri5", "discrete"])
def test_the_papers_other_predictors_learn(spring_log, solver):
    curves = fit(spring_log, preset="paper", solver=solver, decoder=False, steps=60).metrics[
        "curves"
    ]
    assert curves[-1]["losses"]["invariance"] < 0.7 * max(p["losses"]["invariance"] for p in curves)


@pytest.mark.parametrize(("episodes", "kept", "other"), [(50, 2, -1), (8, -1, 2)])
def test_the_best_model_is_kept_if_validation_can_tell(
    spring_log, monkeypatch, episodes, kept, other
):
    seen = []

    def score(objective, batch):
        seen.append(copy.deepcopy(objective.model))
        return 0.1 if len(seen) == 3 else 0.5

    monkeypatch.setattr("latent_ssm.training.objective.Objective.score", score)
    stage = PRESETS["default"]["stages"][1]
    model = fit(spring_log[:episodes], stages=[stage | {"horizon": 6}])
    assert differing(model, seen[kept]) == ["code_range", "bounds"]  # set after the last step
    assert "field.linear" in differing(model, seen[other])


def test_data_on_disk_trains_the_same_through_changing_pools(spring_film, tmp_path, monkeypatch):
    spring_film.save(tmp_path / "film.h5")
    whole = fit(spring_film, steps=30)
    monkeypatch.setattr(pool, "POOL_FRAMES", 600)
    monkeypatch.setattr(feed, "POOL_STEPS", 7)
    streamed = fit(Trajectories.load(tmp_path / "film.h5", in_memory=False), steps=30)
    assert not differing(streamed, fit(spring_film, steps=30))
    assert differing(streamed, whole)


def test_a_diverging_loss_ends_with_the_last_good_model_and_the_cause(spring_log, machines):
    sound = PRESETS["default"]["stages"][1]
    wild = sound | {"name": "wild", "learning_rate": 1e9}
    model = fit(spring_log, stages=[sound, wild], steps=400)
    assert "diverged 5 times, last in the stage 'wild'" in model.metrics["stopped_early"]
    episode = spring_log[0]
    assert machines.miss(model, episode.observations[None], episode.actions[None]) < 0.5


def test_a_milder_divergence_is_recovered_from(spring_log):
    model = fit(
        spring_log, stages=[PRESETS["default"]["stages"][1] | {"learning_rate": 10.0}], steps=400
    )
    assert model.metrics["recoveries"] > 0
    assert model.metrics["stopped_early"] is None
    assert model.metrics["curves"][-1]["validation"] < 0.5


class Blind(torch.nn.Module):
    def forward(self, frames):
        return frames.new_ones(len(frames), 3)


def test_a_collapsed_model_fails_and_saves_nothing(film, tmp_path):
    with pytest.raises(TrainingError, match="collapsed"):
        fit(film, encoder=Blind(), out=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("observations", "message"),
    [
        (np.random.default_rng(0).random((9, 4, 2)), "too short: the longest has 4"),
        (np.random.default_rng(0).random((1, 8, 2)), "or one of 10"),
        (np.ones((9, 30, 2)), "Nothing moves"),
        (np.full((9, 30, 8, 8), 0.3), "Nothing moves"),
        (np.random.default_rng(0).random((9, 1, 8, 8)).repeat(30, 1), "Nothing moves"),
        (np.random.default_rng(0).random((2, 30, 300)), "at most 256"),
    ],
)
def test_data_that_cannot_train_says_why(observations, message):
    with pytest.raises(DataError, match=message):
        fit(Trajectories.from_arrays(observations, dt=0.1))


def test_a_device_that_is_not_there_is_refused(spring_log):
    with pytest.raises(ConfigError, match="'cuda:99' is not available"):
        fit(spring_log, device="cuda:99")


def test_a_run_is_not_replaced_unasked(spring_log, tmp_path):
    first = fit(spring_log, out=tmp_path)
    with pytest.raises(RunError, match="already holds a run"):
        fit(spring_log, out=tmp_path, seed=1)
    assert not differing(first, latent_ssm.load(tmp_path))
    second = fit(spring_log, out=tmp_path, seed=1, overwrite=True)
    assert not differing(second, latent_ssm.load(tmp_path))


def test_tensorboard_gets_the_curves(spring_log, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    curves = fit(spring_log, out=tmp_path, tensorboard=True).metrics["curves"]
    logged = (
        events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss/simulation")
    )
    assert [e.value for e in logged] == pytest.approx([p["losses"]["simulation"] for p in curves])
