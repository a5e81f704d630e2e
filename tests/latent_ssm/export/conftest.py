import ctypes
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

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
