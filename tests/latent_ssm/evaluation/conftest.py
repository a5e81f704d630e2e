import numpy as np
import pytest
from scipy.signal import cont2discrete, dlsim

import latent_ssm


@pytest.fixture(scope="session")
def spring():
    """Makes logs of a driven, damped spring, as keywords of `from_arrays`."""

    def make(seed, episodes=4, steps=200, dt=0.1, hold=2):
        plant = np.array([[0, 1], [-9, -1.2]]), np.array([[0], [9]]), np.eye(2), np.zeros((2, 1))
        system = cont2discrete(plant, dt)
        pushes = np.random.default_rng(seed).uniform(-1, 1, (episodes, steps // hold + 1, 1))
        pushes = pushes.repeat(hold, 1)[:, : steps + 1]
        states = np.stack([dlsim(system, u)[1] for u in pushes])
        return {"observations": states[..., :1], "actions": pushes[:, :-1], "dt": dt}

    return make


@pytest.fixture(scope="session")
def film():
    """Draws positions [E, T, 1] as frames of a blob."""

    def draw(positions, colour=False):
        rows, columns = np.mgrid[:12, :20]
        squares = (columns - 9.5 - 3.5 * positions[..., None]) ** 2 + (rows - 5.5) ** 2
        frames = (255 * np.exp(-squares / 6)).astype(np.uint8)
        return np.stack([frames, frames // 2, 0 * frames], -1) if colour else frames

    return draw


@pytest.fixture(scope="session")
def quick():
    """Makes configs that train in about a second."""

    def make(steps, **settings):
        common = {"batch_size": 48, "learning_rate": 6e-3}
        stages = [
            {"name": "warm", "trains": ["encoder"], "share": 0.2, "losses": {"imitation": 1}},
            {"name": "fit", "trains": ["encoder", "dynamics"], "share": 1, "horizon": 3},
            {"name": "draw", "trains": ["decoder"], "share": 0.5, "losses": {"mse": 1}},
        ][settings.get("preset") == "paper" :]
        stages = [stage | common for stage in stages]
        return latent_ssm.Config(steps=steps, stages=stages, substeps=1, device="cpu", **settings)

    return make


@pytest.fixture(scope="session")
def log(spring):
    return latent_ssm.Trajectories.from_arrays(**spring(0), columns=["x"], input_columns=["push"])


@pytest.fixture(scope="session")
def sensor_model(log, quick):
    return latent_ssm.train(log, quick(150), progress=False)


@pytest.fixture(scope="session")
def linear_model(log):
    return latent_ssm.train(
        log, latent_ssm.Config(field="linear", order=2, steps=30), progress=False
    )


@pytest.fixture(scope="session")
def footage(spring, film):
    def make(seed, labelled=False):
        arrays = spring(seed, episodes=10, steps=80)
        positions = arrays.pop("observations")
        labels = {"x": positions[..., 0]} if labelled else None
        return latent_ssm.Trajectories.from_arrays(film(positions), **arrays, labels=labels)

    return make


@pytest.fixture(scope="session")
def camera_model(footage, quick):
    return latent_ssm.train(footage(0), quick(350), progress=False)
