"""An actuated pendulum seen through a camera. Importing this registers `ActuatedPendulum-v0`."""

import gymnasium

from pendulum_env.dataset import generate, record
from pendulum_env.dynamics import Physics, wrap
from pendulum_env.env import PendulumEnv
from pendulum_env.policies import MixPolicy, PIDPolicy, RandomPolicy
from pendulum_env.rendering import draw
from pendulum_env.settings import ENV_ID, EPISODE_STEPS
from pendulum_env.vector import PendulumVectorEnv

__all__ = [
    "ENV_ID",
    "MixPolicy",
    "PIDPolicy",
    "PendulumEnv",
    "PendulumVectorEnv",
    "Physics",
    "RandomPolicy",
    "draw",
    "generate",
    "record",
    "wrap",
]

gymnasium.register(
    ENV_ID,
    entry_point="pendulum_env.env:PendulumEnv",
    vector_entry_point="pendulum_env.vector:PendulumVectorEnv",
    max_episode_steps=EPISODE_STEPS,
)
