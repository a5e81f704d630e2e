import ctypes
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from scipy import signal

import latent_ssm

STORED = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="session")
def stored():
    """A stored run by its name, and a history with the actions that follow it."""

    def load(name):
        if name != "v1":
            given = np.load(STORED / f"format_1/{name}.npz")
            model = latent_ssm.load(STORED / "format_1" / name)
            return model, given["observations"], given["actions"], given["future_actions"]
        model, episode = (
            latent_ssm.load(STORED / name),
            latent_ssm.Trajectories.load(STORED / "v1.h5")[0],
        )
        n, actions = model.history, episode.actions[None]
        past = {key: values[None, :n] for key, values in episode.observations.items()}
        return model, past, actions[:, : n - 1], actions[:, n - 1 : n + 2]

    return load


class Compiled:
    """Exported C files in one library, whose functions take arrays."""

    def __init__(self, *sources):
        library = sources[0].with_suffix(".so")
        flags = ["-std=c99", "-Wall", "-Werror", "-pedantic", "-shared", "-fPIC"]
        subprocess.run(["gcc", *flags, *sources, "-o", library, "-lm"], check=True)
        self.library, self.memory = ctypes.CDLL(str(library)), np.full(2**20, np.nan)

    def __call__(self, function, *arrays):
        pointers = (
            None if x is None else np.ctypeslib.as_ctypes(x) for x in (self.memory, *arrays)
        )
        getattr(self.library, function)(*pointers)


@pytest.fixture(scope="session")
def compiled():
    if shutil.which("gcc") is None:
        pytest.skip("gcc is not installed")
    return Compiled


class Oven:
    """Heat warms a wall, which warms the air. A draught cools the air. Only the air is read."""

    STEP, PUSH = np.array([[0.8, 0], [0.1, 0.9]]), np.array([[0.16, 0], [0, -0.2]])

    def __init__(self):
        rng = np.random.default_rng(0)
        inputs = rng.uniform(0, [100, 8], (80, 2)).repeat(10, 0)
        states = signal.dlsim((self.STEP, self.PUSH, np.eye(2), np.zeros((2, 2)), 1), inputs)[1]
        readings = rng.normal(20 + states[:, 1:], 0.02)
        names = {"columns": ["temp"], "input_columns": ["heat", "draught"]}
        self.data = latent_ssm.Trajectories.from_arrays([readings], [inputs[:-1]], dt=1.0, **names)
        config = latent_ssm.Config(field="modal", order=2, history=4, feedthrough=True, steps=40)
        self.model = latent_ssm.train(self.data, config, progress=False)


@pytest.fixture(scope="session")
def oven():
    """Its model has a plain state, a network, and inputs that reach the output at once."""
    return Oven()
