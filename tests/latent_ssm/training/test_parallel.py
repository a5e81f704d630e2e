"""Two processes on loopback, started as torchrun starts them."""

import os
import socket
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import latent_ssm

# Saves the first gradient of each stage. The tiny rate keeps both jobs at the same weights.
SCRIPT = """
import os, sys, latent_ssm, safetensors.torch
from latent_ssm.config import PRESETS
from latent_ssm.model.soap import Soap

gradients, step = {}, Soap.step
def spy(self, given):
    stage = len({key.split(".")[0] for key in gradients})
    if stage < 5:
        gradients.update({f"{stage}.{i}": g.clone() for i, g in enumerate(given)})
    step(self, given)
Soap.step = spy

stages = [s | {"share": 1, "learning_rate": 1e-7} for s in PRESETS["default"]["stages"]]
losses = {"variance": 1, "covariance": 1, "invariance": 1, "lipschitz": 1, "contractive": 0}
config = latent_ssm.Config(steps=5, stages=stages, losses=losses, device="cpu")
model = latent_ssm.train(latent_ssm.Trajectories.load("film.h5"), config, out=sys.argv[1])
safetensors.torch.save_file(gradients, f"{sys.argv[1]}-{os.environ.get('RANK', 0)}.safetensors")
"""


KEYPOINTS = """
import os, sys, latent_ssm, safetensors.torch
from latent_ssm.identification.painting import PaintingTask

seen, forward = {}, PaintingTask.forward
def spy(self, starts, *rest):
    seen["rows"] = starts
    return forward(self, starts, *rest)
PaintingTask.forward = spy

config = latent_ssm.Config(encoder="keypoints", steps=20, decoder=False, device="cpu")
model = latent_ssm.train(latent_ssm.Trajectories.load("film.h5"), config, out=sys.argv[1])
name = f"{sys.argv[1]}-{os.environ.get('RANK', 0)}.safetensors"
tensors = {key: x.contiguous() for key, x in (model.state_dict() | seen).items()}
safetensors.torch.save_file(tensors, name)
"""
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


def run(script, folder, alone):
    """What each says: one process `alone` if so wanted, and then two together."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    group = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    jobs = [("one", {}), ("two", group | {"RANK": "0"}), ("two", group | {"RANK": "1"})]
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", script, name],
            cwd=folder,
            env=os.environ | {"OMP_NUM_THREADS": "1"} | variables,
            stderr=subprocess.PIPE,
            text=True,
        )
        for name, variables in jobs[not alone :]
    ]
    said = [process.communicate(timeout=300)[1] for process in processes]
    assert not any(process.returncode for process in processes), said
    return said


def test_two_processes_train_one_detector_on_different_frames(spring_film, tmp_path):
    spring_film[:6].save(tmp_path / "film.h5")
    run(KEYPOINTS, tmp_path, alone=False)
    first, second = (load_file(tmp_path / f"two-{rank}.safetensors") for rank in range(2))
    assert not torch.equal(first.pop("rows"), second.pop("rows"))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_two_processes_get_the_gradients_of_one_on_the_joined_batch(spring_film, tmp_path):
    spring_film[:10].save(tmp_path / "film.h5")
    said = run(SCRIPT, tmp_path, alone=True)
    assert ["Training on cpu" in text for text in said] == [True, True, False]
    one, first, second = (
        load_file(tmp_path / f"{n}.safetensors") for n in ("one-0", "two-0", "two-1")
    )
    assert {key.split(".")[0] for key in one} == set("01234")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, one, rtol=1e-2, atol=2e-3)
    assert latent_ssm.load(tmp_path / "two").metrics["steps"] == 5
