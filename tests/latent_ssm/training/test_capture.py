"""A step may do nothing that a CUDA graph forbids. That shows in its operations on the CPU."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import latent_ssm
from latent_ssm import Config, Trajectories
from latent_ssm.config import PRESETS, LatentLoss
from latent_ssm.errors import ConfigError
from latent_ssm.identification.painting import PaintingTask
from latent_ssm.model import devices
from latent_ssm.model.encoders.keypoints import Detector
from latent_ssm.model.readout import Readout
from latent_ssm.model.soap import Soap
from latent_ssm.model.strides import Strides
from latent_ssm.training.optimisers.first_order import SoapOptimiser, descend_on

# These read a value back from the device, or send it one that Python made.
WAITS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "lift_fresh"}
WAITS |= {"_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "repeat_interleave"}


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, result = operation.overloadpacket.__name__, operation(*args, **(kwargs or {}))
        assert name not in WAITS, f"{name} waits for the device"
        if name in ("index", "index_put_"):
            assert all(i is None or i.dtype != torch.bool for i in args[1]), "a mask waits too"
        made = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        assert not any(x.is_meta for x in made), f"{name} makes a tensor on the host"
        shapes = tree_map_only(torch.Tensor, lambda x: x.shape, (args, kwargs))
        self.operations.append((name, shapes))
        return result


def recorded(work, *arguments):
    """With "meta" as the default device, a tensor that names no device gives itself away."""
    with torch.device("meta"), Recorder() as recorder:
        return work(*arguments), recorder.operations


@pytest.mark.parametrize(
    "forbidden",
    [
        lambda x: x[..., range(2)],
        lambda x: x[x > 0],
        lambda x: float(x.sum()),
        lambda x: x + torch.eye(3).sum(),
    ],
)
def test_the_recorder_finds_what_capture_forbids(forbidden):
    with pytest.raises((AssertionError, RuntimeError)):
        recorded(forbidden, torch.ones(3, 3))


def streams(machines, kind):
    states, actions = machines.simulate(machines.spring, 2, episodes=8, steps=30)
    frames, sensors = machines.draw(states[..., 0], shape=(8, 12)), states * [200, 1] % [360, 99]
    grain = np.random.default_rng(0).integers(20, size=frames.shape)
    observations = {
        "camera": frames,
        "noisy camera": (frames // 2 + grain).astype(np.uint8),
        "sensors": sensors,
        "far sensors": states + 1e6,
        "both": {"camera": frames, "sensors": sensors},
    }[kind]
    actions = {"both": (actions[..., 0] > 0).astype(int), "far sensors": actions + 1e6}.get(
        kind, actions
    )
    return Trajectories.from_arrays(observations, actions, dt=0.1)


KINDS = ["camera", "noisy camera", "sensors", "far sensors", "both"]
EVERY_LOSS = {"losses": dict.fromkeys(LatentLoss.__args__, 0.1), "field": "gated"}
OWN = {"encoder": torch.nn.Sequential(torch.nn.Conv2d(1, 2, 4, 4), torch.nn.BatchNorm2d(2))}


@pytest.mark.parametrize(
    ("preset", "kind", "extra"),
    [(preset, kind, {}) for preset in PRESETS for kind in KINDS]
    + [("default", "camera", EVERY_LOSS), ("default", "camera", OWN)],
)
def test_every_stage_can_be_captured(machines, monkeypatch, preset, kind, extra):
    descend, steps = SoapOptimiser.descend, {}

    def watched(self, starts):
        terms, operations = recorded(descend, self, starts)
        steps.setdefault(self.stage.name, []).append(operations)
        return terms

    monkeypatch.setattr(SoapOptimiser, "descend", watched)
    settings = {key: value for key, value in extra.items() if key != "encoder"}
    stages = [stage | {"share": 1, "batch_size": 8} for stage in PRESETS[preset]["stages"]]
    config = Config(preset=preset, steps=2 * len(stages), stages=stages, device="cpu", **settings)
    latent_ssm.train(streams(machines, kind), config, encoder=extra.get("encoder"), progress=False)
    assert steps
    for first, *later in steps.values():
        assert later
        assert all(operations == first for operations in later), "a replay would differ"


@pytest.mark.parametrize("turning", [False, True])
def test_the_keypoints_pretraining_can_be_captured_in_mixed_precision(spring_film, turning):
    frames = torch.tensor(np.concatenate([episode.observations for episode in spring_film]))
    task = PaintingTask(Detector((1, 20, 28)), frames[:, None], Strides(spring_film, 1.0, 1))
    task.turning, soap = turning, Soap(task.parameters())

    def step(starts, done):
        descend_on(task(starts, done, torch.bfloat16), soap)

    first, second = (recorded(step, task.draw(1), torch.tensor(done))[1] for done in (0.0, 0.9))
    assert first == second


def test_soap_prepares_a_step_without_waiting():
    soap = Soap([torch.nn.Parameter(torch.ones(3, 4))])
    soap.iterates = True
    soap.step([torch.rand(3, 4)])
    assert "linalg_qr" in [name for name, _ in recorded(soap.prepare, 20, 0.1)[1]]


def test_no_generator_of_a_gpu_is_seeded_by_work_on_the_cpu(machines, monkeypatch):
    monkeypatch.setattr(torch.cuda, "manual_seed_all", lambda _: pytest.fail("CUDA was reseeded"))
    Readout(2, [None])
    latent_ssm.train(streams(machines, "camera"), Config(steps=3, device="cpu"), progress=False)


def test_tf32_is_off_in_training_and_back_afterwards(machines):
    seen, before = set(), torch.backends.cudnn.conv.fp32_precision

    class Spy(torch.nn.Flatten):
        def forward(self, frames):
            seen.add(torch.backends.cudnn.conv.fp32_precision)
            return super().forward(frames)

    config = Config(steps=3, device="cpu")
    latent_ssm.train(streams(machines, "camera"), config, encoder=Spy(), progress=False)
    assert (seen, torch.backends.cudnn.conv.fp32_precision) == ({"ieee"}, before)


@pytest.mark.parametrize(
    ("gpus", "processes", "name", "float64", "expected"),
    [
        ({"cuda": 4}, 4, "auto", False, "cuda:3"),
        ({"cuda": 4}, 4, "cuda:0", False, "a GPU of its own"),
        ({"cuda": 1}, 2, "auto", False, "a GPU of its own"),
        ({"mps": 1}, 1, "auto", False, "mps"),
        ({"mps": 1}, 1, "auto", True, "cpu"),
        ({"mps": 1}, 2, "auto", False, "cpu"),
        ({"mps": 1}, 1, "mps", True, "neither float64"),
    ],
)
def test_the_device_suits_the_job(monkeypatch, gpus, processes, name, float64, expected):
    for kind in ("cuda", "mps"):
        monkeypatch.setattr(getattr(torch, kind), "device_count", lambda k=kind: gpus.get(k, 0))
    for variable in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        monkeypatch.setenv(variable, str(processes))
    monkeypatch.setenv("LOCAL_RANK", str(processes - 1))
    if " " in expected:
        with pytest.raises(ConfigError, match=expected):
            devices.pick_device(name, float64)
    else:
        assert str(devices.pick_device(name, float64)) == expected
