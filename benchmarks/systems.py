"""The simulated systems of the accuracy benchmark, and how each is recorded."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from latent_ssm import Trajectories
from latent_ssm.data.recording import Policy, generate_data

PENDULUM = "ActuatedPendulum-v0"
EPISODE_STEPS = 200
TRAINING_STEPS = 20_000
# The first seed of each group of datasets. Settings are chosen on the tuning data alone.
DATA_SEEDS = {"published": 0, "tuning": 1000}


def held(rng: np.random.Generator, low: float, high: float, longest: int) -> Iterator[float]:
    """Uniform values, each held for 1 to `longest` steps."""
    while True:
        yield from [rng.uniform(low, high)] * rng.integers(1, longest + 1)


def pump_pendulum(rng: np.random.Generator) -> Policy:
    """Steer the energy to a level that changes, from small swings to full turns, plus noise."""
    levels, noise = held(rng, -15, 20, 100), held(rng, -1.5, 1.5, 6)

    def pump_pendulum(observation: np.ndarray) -> list[float]:
        cosine, _, speed = observation
        shortfall = next(levels) - (speed**2 / 2 + 15 * cosine)
        return [np.clip(0.1 * shortfall * speed, -1, 1) + next(noise)]

    return pump_pendulum


def rock_car(rng: np.random.Generator) -> Policy:
    """Push with or against the motion, at a gain that changes, plus noise."""
    gains, noise = held(rng, -0.35, 0.5, 60), held(rng, -0.8, 0.8, 8)

    def rock_car(observation: np.ndarray) -> list[float]:
        return [next(gains) * np.sign(observation[1]) + next(noise)]

    return rock_car


def balance_and_roam(rng: np.random.Generator) -> Policy:
    """Balance towards a goal that jumps along the track. Noise decides many of the pushes."""
    goals, noise = held(rng, -2, 2, 200), held(rng, -1, 1, 4)

    def balance_and_roam(observation: np.ndarray) -> int:
        x, x_dot, theta, theta_dot = observation
        lean = np.clip(0.1 * (next(goals) - x) - 0.12 * x_dot, -0.12, 0.12)
        return int(10 * (theta - lean) + 1.5 * theta_dot + next(noise) > 0)

    return balance_and_roam


def swing_acrobot(rng: np.random.Generator) -> Policy:
    """Torque with or against the elbow's motion, at a gain that changes, plus noise."""
    gains, noise = held(rng, -0.6, 0.8, 40), held(rng, -1.5, 1.5, 3)

    def swing_acrobot(observation: np.ndarray) -> int:
        return 1 + int(np.clip(round(next(gains) * np.sign(observation[5]) + next(noise)), -1, 1))

    return swing_acrobot


@dataclass(frozen=True)
class System:
    """An env, the policy of its training data, and the policy of each of its test sets."""

    env_id: str
    policy: str | Callable[[np.random.Generator], Policy]
    tests: dict[str, str | None] = field(default_factory=lambda: {"test": None})
    env_args: dict[str, Any] = field(default_factory=dict)
    reset_options: dict[str, float] | None = None
    seconds: float = 300  # the training time of the published figures
    test_steps: int = 6000


def pendulum(**env_args: Any) -> System:
    tests = {"tracking": None, "free": "random"}
    return System(PENDULUM, "pid", tests, env_args, seconds=120, test_steps=20_000)


GYMNASIUM = {
    "Pendulum-v1": System("Pendulum-v1", pump_pendulum),
    "MountainCarContinuous-v0": System(
        "MountainCarContinuous-v0", rock_car, reset_options={"low": -1.0, "high": 0.2}
    ),
    "CartPole-v1": System("CartPole-v1", balance_and_roam),
    "Acrobot-v1": System("Acrobot-v1", swing_acrobot, reset_options={"low": -1.0, "high": 1.0}),
}
CAMERAS = {
    "pixel-noise": pendulum(pixel_noise=10.0),
    "brightness-drift": pendulum(brightness_drift=0.3),
    "random-background": pendulum(random_background=True),
}
SYSTEMS = {"pendulum": pendulum(), **GYMNASIUM, **CAMERAS}
SLOW = {"pendulum-slow": pendulum(dt=0.025)}  # less motion in each step; for the ablations


def dataset_path(name: str, part: str, folder: Path, group: str) -> Path:
    """The file of a system's "train" part or of one of its test sets, recorded on first use."""
    system, path = (SYSTEMS | SLOW)[name], folder / group / f"{name}-{part}.h5"
    if not path.exists():
        seed = DATA_SEEDS[group] + ["train", *system.tests].index(part)
        policy = system.tests.get(part) or system.policy
        generate_data(
            path,
            system.env_id,
            env_args={"max_episode_steps": EPISODE_STEPS, **system.env_args},
            policy=policy(np.random.default_rng([seed, 1])) if callable(policy) else policy,
            steps=TRAINING_STEPS if part == "train" else system.test_steps,
            seed=seed,
            reset_options=system.reset_options,
        )
    return path


def dataset(name: str, part: str, folder: Path, group: str) -> Trajectories:
    return Trajectories.load(dataset_path(name, part, folder, group))
