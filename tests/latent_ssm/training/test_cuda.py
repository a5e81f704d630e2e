import numpy as np
import pytest
import torch

import latent_ssm
from latent_ssm import Config

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def forecast(model, data):
    (frames, actions, *_), n = data[0], model.history
    return model.rollout(
        model.encode(frames[None, :n], actions[None, : n - 1]), actions[None, n - 1 : n + 9]
    )


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_model_trained_on_either_device_agrees_with_itself_on_both(
    spring_film, tmp_path, preset, device
):
    latent_ssm.train(spring_film, Config(preset=preset, steps=200, device=device), out=tmp_path)
    on_cpu, on_gpu = (latent_ssm.load(tmp_path, device=name) for name in ("cpu", "cuda"))
    assert on_gpu.device.type == "cuda"
    np.testing.assert_allclose(
        forecast(on_gpu, spring_film), forecast(on_cpu, spring_film), atol=1e-2
    )


@pytest.mark.parametrize("graphs", [True, False])
def test_training_learns_with_and_without_graphs(spring_film, machines, graphs):
    model = latent_ssm.train(spring_film, Config(steps=600, device="cuda", cuda_graphs=graphs))
    assert (
        machines.miss(model, spring_film[0].observations[None], spring_film[0].actions[None]) < 0.15
    )
