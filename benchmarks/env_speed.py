"""Frames per second of our pendulum beside Gymnasium's Pendulum-v1, both drawing 64x64 frames.

python benchmarks/env_speed.py            speed
python benchmarks/env_speed.py --memory   peak memory while recording 2 million steps (Linux)
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import gymnasium as gym
import numpy as np

import pendulum_env

NUM_ENVS = 256
ROUNDS = 7
PEER = "Gymnasium Pendulum-v1"


def peer_env() -> gym.Env:
    """Pendulum-v1 drawn straight at 64x64, much faster than shrinking its 500x500 frames."""
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    env = gym.make("Pendulum-v1", render_mode="rgb_array")
    env.unwrapped.screen_dim = 64
    return gym.wrappers.AddRenderObservation(env)


def episode_runner(env: gym.Env | gym.vector.VectorEnv, episodes: int) -> Callable[[], int]:
    """Return a function that runs whole episodes, resets included, and counts their frames."""
    observation, _ = env.reset(seed=0)
    assert observation.shape[-3:-1] == (64, 64)
    env.action_space.seed(0)
    actions = [np.float32(0.1) * env.action_space.sample() for _ in range(200)]

    def run() -> int:
        for _ in range(episodes):
            env.reset()
            for action in actions:
                env.step(action)
        return episodes * (len(actions) + 1) * getattr(env, "num_envs", 1)

    return run


def compare_speed() -> None:
    runners = {
        PEER: episode_runner(peer_env(), 2),
        "One env": episode_runner(gym.make(pendulum_env.ENV_ID), 40),
        f"Vector env of {NUM_ENVS}": episode_runner(gym.make_vec(pendulum_env.ENV_ID, NUM_ENVS), 2),
    }
    rates: dict[str, list[float]] = {name: [] for name in runners}
    # Taking turns, and counting this process's own time, keeps other load out of the ratios.
    for _ in range(ROUNDS):
        for name, run in runners.items():
            start = time.process_time()
            frames = run()
            rates[name].append(frames / (time.process_time() - start))
    medians = {name: statistics.median(values) for name, values in rates.items()}
    print("| | Frames a second | Ratio |\n| --- | --- | --- |")
    for name, rate in medians.items():
        print(f"| {name} | {rate:,.0f} | {rate / medians[PEER]:.1f} |")


def time_recording(steps: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        path = pendulum_env.generate(Path(folder, "pendulum.h5"), steps=steps)
        seconds = time.perf_counter() - start
        print(f"{steps:,} steps on disk in {seconds:.1f} s ({path.stat().st_size / 1e6:.1f} MB)\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--memory", action="store_true", help="record 2 million steps instead")
    if parser.parse_args().memory:
        import resource

        time_recording(2_000_000)
        print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB")
    else:
        time_recording(20_000)  # first, so that the time includes building the drawing table
        compare_speed()


if __name__ == "__main__":
    main()
