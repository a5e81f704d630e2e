import copy
import json
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import latent_ssm
from latent_ssm.errors import LatentSSMError, RunError


@pytest.fixture(scope="module")
def fresh(machines):
    """Episodes that no model has seen: frames, actions and true positions."""
    states, actions = machines.simulate(machines.spring, 2, episodes=8, seed=1)
    return machines.draw(states[..., 0]), actions, states[..., 0]


@pytest.fixture(scope="module")
def start(film_model, fresh):
    """States, and the ten actions that follow them."""
    (frames, actions, _), n = fresh, film_model.history
    return film_model.encode(frames[:, :n], actions[:, : n - 1]), actions[:, n - 1 : n + 9]


def test_forecasts_follow_unseen_frames_and_labels(film_model, fresh, start, machines):
    frames, actions, positions = fresh
    assert machines.miss(film_model, frames, actions) < 0.1
    n, read = film_model.history, film_model.read_labels(film_model.rollout(*start))
    assert np.abs(read["x"] - positions[:, n : n + 10]).mean() < 0.02


def test_answers_come_in_the_form_given(film_model, start):
    frames = film_model.decode(film_model.rollout(*start))
    assert (frames.shape, frames.dtype) == ((8, 10, 20, 28), np.uint8)
    state = torch.tensor(start[0], requires_grad=True)
    film_model.rollout(state, start[1]).sum().backward()
    assert state.grad.abs().min() > 0


def test_a_state_depends_on_its_own_history_alone(film_model, fresh, start):
    (frames, actions, _), n = fresh, film_model.history
    alone = film_model.encode(frames[:1, :n] / 255, actions[:1, : n - 1])
    np.testing.assert_allclose(alone, start[0][:1], atol=1e-4)
    longer = film_model.encode(frames[:, : n + 3], actions[:, : n + 2])
    np.testing.assert_array_equal(
        longer, film_model.encode(frames[:, 3 : n + 3], actions[:, 3 : n + 2])
    )


def test_the_state_is_markov(film_model, start):
    whole = film_model.rollout(*start)
    np.testing.assert_array_equal(film_model.rollout(whole[:, 3], start[1][:, 4:]), whole[:, 4:])


@pytest.mark.parametrize("solver", ["euler", "rk4", "dopri5", "bosh3"])
def test_a_later_action_never_leaks_into_an_earlier_state(film_model, start, solver):
    state, actions = start
    changed = np.concatenate([actions[:, :3], actions[:, 3:] + 1], axis=1)
    first, second = (film_model.rollout(state, a, solver=solver) for a in (actions, changed))
    np.testing.assert_array_equal(first[:, :3], second[:, :3])
    assert np.abs(first[:, 3] - second[:, 3]).max() > 0.01


def test_any_step_size_or_list_of_times_follows_one_path(film_model, start):
    state, held = start[0], start[1][:, :1]
    path = film_model.rollout(state, held.repeat(40, 1), dt=0.025)
    np.testing.assert_allclose(
        film_model.rollout(state, held, dt=1.0)[:, 0], path[:, -1], atol=1e-3
    )
    uneven = film_model.rollout(state, held.repeat(3, 1), times=[0.0, 0.075, 0.9], solver="dopri5")
    np.testing.assert_allclose(uneven, np.stack([state, path[:, 2], path[:, 35]], 1), atol=1e-3)


def test_clock_times_keep_their_precision(film_model, fresh):
    (frames, actions, _), n = fresh, film_model.history
    given, clock = (
        (frames[:, :n], actions[:, : n - 1], actions[:, :5]),
        1.7e9 + 0.1 * np.arange(n + 5),
    )
    timed = film_model.predict(*given, times=clock[:n], future_times=clock[n:])
    np.testing.assert_allclose(timed.astype(int), film_model.predict(*given), atol=1)


def test_linearize_finds_the_poles_from_pixels_and_matches_differences(film_model, machines):
    n = film_model.history
    rest = film_model.encode(machines.draw(np.zeros((1, n))), np.zeros((1, n - 1, 1)))
    a, b = film_model.linearize(rest[0], [0.0])
    assert np.abs(np.linalg.eigvals(a) - (-0.2 + 1.99j)).min() < 0.1
    pushed, pulled = (
        film_model.derivative(torch.tensor(rest), torch.full((1, 1), u)) for u in (0.01, -0.01)
    )
    np.testing.assert_allclose(b[:, 0], (pushed - pulled)[0] / 0.02, atol=0.01)
    assert film_model.linearize(rest, [[0.0]])[1].shape == (1, *b.shape)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, f, a: m.encode(f[:, :2], a[:, :1]), "2 steps of history; this model needs"),
        (lambda m, f, a: m.encode(f[0], a[0]), r"shape \(61, 20, 28\); expected \(B, n, 20, 28\)"),
        (lambda m, f, a: m.encode(f, a[:, 1:]), r"actions has shape .* expected \(8, 60, 1\)"),
        (lambda m, f, a: m.encode(f), "trained with inputs"),
        (lambda m, f, a: m.encode(f.astype(float), a), "floats from 0 to 1"),
        (lambda m, f, a: m.encode(f, a * np.nan), "NaN"),
        (lambda m, f, a: m.encode(f, a, times=np.zeros(61)), "times must increase"),
        (lambda m, f, a: m.rollout(np.zeros((8, 99)), a), "state has shape"),
        (lambda m, f, a: m.rollout(m.encode(f, a), a, dt=-1), "positive"),
        (lambda m, f, a: m.rollout(m.encode(f, a), a, dt=1e9), "too long"),
        (lambda m, f, a: m.rollout(m.encode(f, a), a, solver="leapfrog"), "Unknown solver"),
        (lambda m, f, a: m.decode(np.zeros(99)), "states has shape"),
    ],
)
def test_mistakes_are_named(film_model, fresh, call, message):
    with pytest.raises(LatentSSMError, match=message):
        call(film_model, *fresh[:2])


@pytest.fixture
def run(film_model, tmp_path):
    film_model.save(tmp_path / "run")
    return tmp_path / "run"


def test_a_saved_or_copied_model_answers_the_same(film_model, run, start):
    loaded = latent_ssm.load(run)
    assert not loaded.training
    assert (loaded.spec, loaded.metrics) == (film_model.spec, film_model.metrics)
    assert {path.suffix for path in run.iterdir()} == {".json", ".safetensors"}
    states = film_model.rollout(*start)
    for other in (loaded, copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))):
        np.testing.assert_array_equal(
            other.decode(other.rollout(*start)), film_model.decode(states)
        )
        np.testing.assert_array_equal(
            other.read_labels(states)["x"], film_model.read_labels(states)["x"]
        )


@pytest.mark.parametrize(
    "name", ["config.json", "metrics.json", "model.safetensors", "readout.safetensors"]
)
def test_a_truncated_file_is_named(run, name):
    (run / name).write_bytes((run / name).read_bytes()[:-40])
    with pytest.raises(RunError, match=f"{name} is .*truncated"):
        latent_ssm.load(run)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format_version": 3}, "format version 3"), ({"format": "other"}, "not written by")],
)
def test_a_newer_or_foreign_run_is_refused(run, change, message):
    (run / "config.json").write_text(
        json.dumps(json.loads((run / "config.json").read_text()) | change)
    )
    with pytest.raises(RunError, match=message):
        latent_ssm.load(run)


def test_a_failed_save_leaves_the_old_run_whole(film_model, run, monkeypatch):
    before = {path.name: path.read_bytes() for path in run.iterdir()}
    write = Path.write_bytes

    def fill_the_disk(path, content):
        if path.name == "metrics.json":
            raise OSError(28, "No space left on device")
        write(path, b"another model")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        film_model.save(run)
    assert {path.name: path.read_bytes() for path in run.iterdir()} == before


def test_saving_does_not_replace_another_programs_files(film_model, tmp_path):
    (tmp_path / "config.json").write_text('{"mine": 1}')
    with pytest.raises(RunError, match="not written by latent-ssm"):
        film_model.save(tmp_path)
    assert (tmp_path / "config.json").read_text() == '{"mine": 1}'


def test_a_forecast_beyond_the_data_says_so(film_model, start):
    with warnings.catch_warnings(action="error"):
        film_model.rollout(*start)
    with pytest.warns(latent_ssm.ExtrapolationWarning, match="u0 reaches 4, where the data has"):
        film_model.rollout(start[0], np.full((8, 1, 1), 4.0))
    with pytest.warns(latent_ssm.ExtrapolationWarning, match="where it was not recorded"):
        film_model.rollout(start[0] + 20, start[1])


def test_a_missing_run_is_named(tmp_path):
    with pytest.raises(RunError, match=r"No run at .*nowhere"):
        latent_ssm.load(tmp_path / "nowhere")
