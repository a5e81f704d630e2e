import copy

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import latent_ssm
from latent_ssm import Config, Trajectories
from latent_ssm.cli import main
from latent_ssm.errors import ConfigError, DataError

pytestmark = pytest.mark.filterwarnings("ignore::latent_ssm.ExtrapolationWarning")


def spring(mass, hardening=0.0):
    def field(x, u):
        force = 2 * u[:, 0] - 4 * x[:, 0] - hardening * x[:, 0] ** 3 - 0.4 * x[:, 1]
        return np.stack([x[:, 1], force / mass], 1)

    return field


def log(machines, mass, steps, seed, name="x"):
    states, actions = machines.simulate(spring(mass, 3), 2, episodes=1, steps=steps, seed=seed)
    return Trajectories.from_arrays(states[..., :1], actions, dt=0.1, columns=[name])


@pytest.fixture(scope="module")
def first(machines):
    config = Config(steps=300, field="modal", order=2, feedthrough=False)
    return latent_ssm.train(log(machines, 1.0, 4500, 0), config, progress=False)


def test_300_samples_adapt_a_model_to_another_mass(machines, first):
    before = copy.deepcopy(first.state_dict())
    tuned = latent_ssm.train(
        log(machines, 1.2, 300, 1), Config(steps=200), start=first, progress=False
    )
    fresh = log(machines, 1.2, 400, 2)[0]
    old, new = (
        machines.miss(model, fresh.observations[None], fresh.actions[None], steps=340)
        for model in (first, tuned)
    )
    assert new < 0.1 < 0.4 < old
    torch.testing.assert_close(first.state_dict(), before, rtol=0, atol=0)
    assert (tuned.code_range[0] <= first.code_range[0]).all()
    assert tuned.spec.trained_parts.keys() > first.spec.trained_parts.keys()


def test_a_camera_model_adapts_and_keeps_its_coordinates(machines, film_model):
    states, actions = machines.simulate(spring(1.3), 2, episodes=14, seed=3)
    frames = machines.draw(states[..., 0])
    data = Trajectories.from_arrays(frames[4:], actions[4:], dt=0.1)
    tuned = latent_ssm.train(data, Config(steps=150), start=film_model, progress=False)
    old, new = (machines.miss(model, frames[:4], actions[:4]) for model in (film_model, tuned))
    assert new < 0.3 * old
    assert torch.equal(*(model.embed([torch.tensor(frames)]) for model in (film_model, tuned)))
    n = tuned.history
    read = tuned.read_labels(tuned.encode(frames[:4, :n], actions[:4, : n - 1]))["x"]
    assert read == pytest.approx(states[:4, n - 1, 0], abs=0.03)


def test_other_channels_and_other_sizes_are_refused(machines, first):
    with pytest.raises(DataError, match=r"sensors '?speed.*trained on '?x"):
        latent_ssm.train(log(machines, 1.2, 300, 1, "speed"), start=first)
    with pytest.raises(ConfigError, match="order cannot change"):
        latent_ssm.train(log(machines, 1.2, 300, 1), Config(order=5), start=first)


def test_the_command_adapts_a_copy(machines, first, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first.save("old")
    log(machines, 1.2, 300, 1).save("new.h5")
    words = ["train", "new.h5", "--from", "old", "--steps", "20", "-o"]
    assert "Name another folder" in CliRunner().invoke(main, [*words, "old", "--overwrite"]).output
    for more in ([], ["--resume"]):
        assert CliRunner().invoke(main, [*words, "new", *more]).exit_code == 0
    assert [latent_ssm.load(run).metrics["fine_tuned"] for run in ("old", "new")] == [False, True]
