"""Planning from pixels by LeWM's protocol, with a run that `benchmarks.scenes` has trained."""

import argparse
import time
import warnings
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

import latent_ssm
from benchmarks import scene_sets
from benchmarks.scene_sets import Task

GOAL_STEPS, BUDGET = 25, 50  # of the env
ACROSS_BUDGET = 100  # the longest way through the door takes about 65
FIRST_SEEDS = {"published": 1000, "tuning": 2000}  # no such episode is trained on
TASKS = ("two-room", "reacher", "push-t")


class Aim(NamedTuple):
    frame: np.ndarray
    pose: np.ndarray
    budget: int


def replay(scene: Task, seed: int, steps: int) -> None:
    """Take `scene` through the first steps of the env in the episode that `seed` records."""
    scene.reset(seed)
    held = (a for a in scene_sets.inputs_of(scene, seed) for _ in range(scene.repeat))
    for action in islice(held, steps):
        scene.advance(action)


def ahead(scene: Task, seed: int) -> Aim:
    """From a random frame of an episode to the one 25 steps of the env later."""
    frames = scene_sets.STEPS - GOAL_STEPS
    start = scene.repeat * int(np.random.default_rng([seed, 1]).integers(frames))
    replay(scene, seed, start + GOAL_STEPS)
    aim = Aim(scene.frame(), scene.pose(), BUDGET)
    replay(scene, seed, start)
    return aim


def across(scene: Task, seed: int) -> Aim:
    """From anywhere in one of TwoRoom's rooms to anywhere in the other."""
    scene.reset(seed)
    side, other = scene.pose()[0] < scene_sets.TwoRoom.WALL, 1000 * seed
    while (scene.pose()[0] < scene_sets.TwoRoom.WALL) == side:
        replay(scene, other := other + 1, 1)
    aim = Aim(scene.frame(), scene.pose(), ACROSS_BUDGET)
    scene.reset(seed)
    return aim


def succeeds(scene: Task, aim: Aim, act: Callable[[], np.ndarray]) -> bool:
    """Whether the goal is met after any step of the env."""
    for _ in range(aim.budget // scene.repeat):
        action = act()
        for _ in range(scene.repeat):
            scene.advance(action)
            if scene.meets(aim.pose):
                return True
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scene", choices=TASKS)
    parser.add_argument("run", type=Path)
    parser.add_argument("--episodes", type=int, default=50)
    parser.add_argument("--group", choices=FIRST_SEEDS, default="published")
    parser.add_argument("--across", action="store_true", help="TwoRoom: goals in the other room")
    parser.add_argument("--no-detours", action="store_true", help="plan by straight distances")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", latent_ssm.errors.ExtrapolationWarning)
    model, scene = latent_ssm.load(arguments.run), scene_sets.make_scene(arguments.scene)
    set_task, seconds = across if arguments.across else ahead, []

    def planned(seed: int) -> bool:
        aim = set_task(scene, seed)
        planner = latent_ssm.Planner(model, aim.frame, detours=not arguments.no_detours)

        def act() -> np.ndarray:
            frame, began = scene.frame(), time.process_time()
            action = planner.act(frame)
            seconds.append(time.process_time() - began)
            return action

        return succeeds(scene, aim, act)

    def by_chance(seed: int) -> bool:
        rng = np.random.default_rng(seed)
        return succeeds(scene, set_task(scene, seed), lambda: rng.uniform(-1, 1, scene.inputs))

    seeds = range(FIRST_SEEDS[arguments.group], FIRST_SEEDS[arguments.group] + arguments.episodes)
    for name, play in (("planner", planned), ("random inputs", by_chance)):
        failed = [seed for seed in seeds if not play(seed)]
        print(f"{arguments.scene}, {name}: {len(seeds) - len(failed)} of {len(seeds)}")
    print(f"A call of act takes {1000 * np.median(seconds):.0f} ms in the median.")


if __name__ == "__main__":
    main()
