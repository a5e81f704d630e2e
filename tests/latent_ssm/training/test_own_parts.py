"""The three steps alone, and parts that come from outside the package."""

import copy
import json
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import latent_ssm
from latent_ssm import Config, Trajectories
from latent_ssm.config import PRESETS
from latent_ssm.data.readers import Table, read, register_reader
from latent_ssm.errors import ConfigError


@latent_ssm.register_encoder("centroid")
class Centroid(latent_ssm.FeatureEncoder):
    def prepare(self, frames):
        columns = frames.float().sum(1)
        return (columns @ torch.linspace(-1, 1, columns.shape[1]) / columns.sum(1))[:, None]


@latent_ssm.register_field("affine")
class Affine(latent_ssm.Field):
    def __init__(self, layout, width):
        super().__init__(layout)
        prior = layout.prior()
        self.rates = nn.Linear(layout.size + layout.inputs, layout.size)
        self.rates.weight.data = torch.cat([prior.A, prior.B], 1)

    def forward(self, states, actions):
        return self.rates(torch.cat([states, actions], 1))


def test_an_encoder_and_a_field_from_outside(spring_film, tmp_path):
    config = Config(encoder="centroid", field="affine", steps=500, decoder=False, device="cpu")
    latent_ssm.train(spring_film, config, out=tmp_path, progress=False)
    model = latent_ssm.load(tmp_path)
    assert (type(model.encoders[0]), type(model.field)) == (Centroid, Affine)
    assert model.metrics["curves"][-1]["validation"] < 0.3  # of holding still's error


def test_a_reader_from_outside_feeds_training(machines, tmp_path):
    def read_rig(path, options):
        signals = json.loads(path.read_text())
        yield Table.of(path, signals, 0.1 * np.arange(len(signals["x"])))

    register_reader(read_rig, ".bench")
    states, actions = machines.simulate(machines.spring, 2, episodes=1, steps=200)
    signals = {"x": states[0, :-1, 0].tolist(), "push": actions[0, :, 0].tolist()}
    (tmp_path / "a.bench").write_text(json.dumps(signals))
    data = read(tmp_path / "a.bench", inputs="push")
    model = latent_ssm.train(data, Config(steps=3, field="affine"), progress=False)
    assert model.description.streams[0].columns == ("x",)


def test_an_unknown_part_lists_the_known(spring_film):
    with pytest.raises(ConfigError, match=r"Unknown field 'gaited'.*gated"):
        latent_ssm.identify(spring_film[:8], Config(field="gaited"), progress=False)


def test_train_is_identify_build_and_fit(spring_film):
    film, config = spring_film[:10], Config(steps=12, device="cpu")
    spec = latent_ssm.identify(film, config, progress=False)
    assert b"torch" not in pickle.dumps(spec)
    assert {guess.setting for guess in spec.guesses} <= set(Config.model_fields)
    model = latent_ssm.build(spec)
    sizes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    latent_ssm.fit(model, film, config, progress=False)
    assert sizes == {name: tensor.shape for name, tensor in model.state_dict().items()}
    whole = latent_ssm.train(film, config, progress=False)
    torch.testing.assert_close(model.state_dict(), whole.state_dict(), rtol=0, atol=0)


class Counting(nn.Sequential):
    frames = 0

    def forward(self, frames):
        self.frames += len(frames)
        return super().forward(frames)


def test_a_frozen_encoder_runs_once_a_frame_and_gives_any_number_of_coordinates(machines):
    states, actions = machines.simulate(machines.spring, 2, episodes=10)
    frames = machines.draw(states[..., 0], states[..., 1] / 2)
    torch.manual_seed(0)
    encoder = Counting(nn.BatchNorm2d(1), nn.Flatten(), nn.Linear(20 * 28, 9)).requires_grad_(False)
    before = copy.deepcopy(encoder.state_dict())
    data = Trajectories.from_arrays(frames, actions, dt=0.1)
    model = latent_ssm.train(data, Config(steps=12), encoder=encoder, progress=False)
    assert encoder.frames <= 10 * 61 + 2  # two frames try the module out
    assert model.spec.coordinates == 9
    torch.testing.assert_close(encoder.state_dict(), before, rtol=0, atol=0)


def test_the_frozen_part_of_an_encoder_keeps_its_statistics(spring_film):
    trunk = nn.Sequential(nn.Conv2d(1, 2, 4, 4), nn.BatchNorm2d(2)).requires_grad_(False)
    encoder = nn.Sequential(trunk, nn.Flatten(), nn.Linear(70, 12))
    before = copy.deepcopy(encoder)
    config = Config(steps=12, coordinates=8, decoder=False)
    model = latent_ssm.train(spring_film[:10], config, encoder=encoder, progress=False)
    assert model.spec.coordinates == 8
    torch.testing.assert_close(trunk.state_dict(), before[0].state_dict(), rtol=0, atol=0)
    assert not torch.equal(encoder[2].weight, before[2].weight)


@pytest.mark.parametrize("horizon", [0, 2])
def test_a_stage_may_have_the_whitening_loss_alone(spring_film, horizon):
    trains = ["encoder", "dynamics"][: 1 + bool(horizon)]
    usual = PRESETS["default"]["stages"][1]
    alone = usual | {
        "name": "white",
        "trains": trains,
        "horizon": horizon,
        "losses": {"whitening": 1},
    }
    config = Config(steps=8, stages=[alone, usual], decoder=False)
    curves = latent_ssm.train(spring_film[:10], config, progress=False).metrics["curves"]
    assert list(curves[0]["losses"]) == ["whitening"]
