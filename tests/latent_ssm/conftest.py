"""Small simulated machines, made without pendulum_env, and models trained on them once."""

import numpy as np
import pytest
import torch

import latent_ssm
from latent_ssm import Config, Trajectories


class Machines:
    @staticmethod
    def simulate(field, size, *, inputs=1, episodes=20, steps=60, dt=0.1, delay=0, hold=3, seed=0):
        """States [E, T + 1, size] and actions [E, T, inputs] of x' = field(x, u), by fine RK4."""
        rng = np.random.default_rng(seed)
        actions = rng.uniform(-1, 1, (episodes, steps, inputs)).repeat(hold, axis=1)[:, :steps]
        states = [rng.uniform(-0.7, 0.7, (episodes, size))]
        for k in range(steps):
            x, u = states[-1], actions[:, k - delay] * (k >= delay)
            k1 = field(x, u)
            k2 = field(x + dt / 2 * k1, u)
            k3 = field(x + dt / 2 * k2, u)
            states.append(x + dt / 6 * (k1 + 2 * k2 + 2 * k3 + field(x + dt * k3, u)))
        return np.stack(states, 1), actions

    @staticmethod
    def spring(x, u):
        """Poles at -0.2 ± 1.99i."""
        return np.stack([x[:, 1], -4 * x[:, 0] - 0.4 * x[:, 1] + 2 * u.sum(1)], 1)

    @staticmethod
    def draw(x, y=0.0, shape=(20, 28)):
        """Frames [..., H, W] of a blob at positions from about -2 to 2."""
        down, across = np.linspace(-3, 3, shape[0])[:, None], np.linspace(-3, 3, shape[1])
        x, y = (np.asarray(value)[..., None, None] for value in (x, y))
        return (255 * np.exp(-3 * ((across - x) ** 2 + (down - y) ** 2))).round().astype(np.uint8)

    @staticmethod
    def miss(model, observations, actions, steps=10, **options):
        """The RMS error of forecasts from the start of each episode, as a share of the spread."""
        n = model.history
        truth = observations[:, n : n + steps].astype(float)
        forecast = model.predict(
            observations[:, :n], actions[:, : n - 1], actions[:, n - 1 : n - 1 + steps], **options
        )
        return np.sqrt(np.mean((forecast - truth) ** 2) / truth.var((0, 1)).mean())


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def machines():
    return Machines


@pytest.fixture(scope="session")
def spring_log():
    states, actions = Machines.simulate(Machines.spring, 2, episodes=50)
    return Trajectories.from_arrays(states[..., :1], actions, dt=0.1)


@pytest.fixture(scope="session")
def spring_film():
    states, actions = Machines.simulate(Machines.spring, 2, episodes=50)
    frames = Machines.draw(states[..., 0])
    return Trajectories.from_arrays(frames, actions, dt=0.1, labels={"x": states[..., 0]})


@pytest.fixture(scope="session")
def film_model(spring_film):
    return latent_ssm.train(spring_film, Config(steps=600, device="cpu"), progress=False)
