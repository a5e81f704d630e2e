"""Train a Stable-Baselines3 agent to balance the pendulum, on the latent states of a run.

pip install stable-baselines3
python examples/train_agent.py runs/pendulum
"""

import argparse
import time

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import latent_ssm

ENV_ID = "pendulum_env:ActuatedPendulum-v0"
STEPS = 50_000


def train_agent(make_env, policy="MlpPolicy", steps=STEPS, seconds=np.inf, seed=0):
    """PPO on 16 copies of an env, until `steps` or `seconds` run out."""
    deadline = time.monotonic() + seconds
    envs = VecNormalize(DummyVecEnv([make_env] * 16), norm_obs=False, gamma=0.9)
    agent = PPO(
        policy,
        envs,
        n_steps=128,
        batch_size=128,
        gamma=0.9,
        learning_rate=1e-3 if policy == "MlpPolicy" else 3e-4,
        policy_kwargs={"log_std_init": -1.5},  # a full action is ten times gravity's torque
        seed=seed,
        device="cpu",
    )
    return agent.learn(steps, callback=lambda *_: time.monotonic() < deadline)


def worst_degrees(agent, env, seed):
    """How far from upright the pendulum gets in the second half of an episode."""
    observation, _ = env.reset(seed=seed)
    angles, truncated = [], False
    while not truncated:
        action, _ = agent.predict(observation, deterministic=True)
        observation, _, _, truncated, info = env.step(action)
        angles.append(info["theta"])
    return float(180 - np.degrees(np.abs(angles[len(angles) // 2 :]).min()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run")
    parser.add_argument("--steps", type=int, default=STEPS)
    arguments = parser.parse_args()
    model = latent_ssm.load(arguments.run)

    def latent_env():
        return latent_ssm.LatentStates(gym.make(ENV_ID), model)

    agent = train_agent(latent_env, steps=arguments.steps)
    errors = [worst_degrees(agent, latent_env(), seed) for seed in range(100, 110)]
    print(f"In 10 new episodes it stayed within {max(errors):.1f}° of upright.")
