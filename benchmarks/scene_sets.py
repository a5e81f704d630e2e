"""Simulated scenes, recorded as 64×64 frames, with the places of marked points as labels."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import gymnasium as gym
import numpy as np
from PIL import Image

import pendulum_env
from benchmarks.scene_machines import DrawnMachine
from latent_ssm import Trajectories

SIDE = 64
EPISODES, TRAINING_EPISODES, STEPS = 220, 200, 100


class Scene(Protocol):
    dt: float
    inputs: int

    def reset(self, seed: int) -> None: ...

    def step(self, action: np.ndarray) -> None: ...

    def frame(self) -> np.ndarray: ...

    def points(self) -> np.ndarray:
        """[P, 2]: the marked points."""


class Task:
    """A scene that can be planned in. It takes `repeat` steps of its env for each frame."""

    inputs: int
    repeat: int

    def step(self, action: np.ndarray) -> None:
        for _ in range(self.repeat):
            self.advance(action)

    def advance(self, action: np.ndarray) -> None:
        self.env.step(action)

    def pose(self) -> np.ndarray:
        """What a goal fixes."""
        raise NotImplementedError

    def meets(self, goal: np.ndarray) -> bool:
        """Whether the pose is near enough to `goal`, by the published rule."""
        raise NotImplementedError


def shrink(picture: np.ndarray) -> np.ndarray:
    return np.array(Image.fromarray(picture).resize((SIDE, SIDE), Image.Resampling.BOX))


class Pendulum:
    dt, inputs = 0.1, 1

    def __init__(self, **camera: Any) -> None:
        self.env = gym.make(pendulum_env.ENV_ID, max_torque=40, damping=0.3, wall=True, **camera)

    def reset(self, seed: int) -> None:
        self._frame, self._info = self.env.reset(seed=seed)

    def step(self, action: np.ndarray) -> None:
        self._frame, *_, self._info = self.env.step(action)

    def frame(self) -> np.ndarray:
        return self._frame

    def points(self) -> np.ndarray:
        return np.array([[np.sin(self._info["theta"]), np.cos(self._info["theta"])]])


class ControlSuite(Task):
    """A task of dm_control, at two env steps a frame. Points are in the plane of `axes`."""

    repeat = 2

    def __init__(
        self, task: tuple[str, str], marks: list[str], axes: list[int], origin: str | None = None
    ) -> None:
        os.environ.setdefault("MUJOCO_GL", "osmesa")
        os.environ.setdefault("DISABLE_RENDER_THREAD_OFFLOADING", "1")  # it fails noisily at exit
        from dm_control import suite

        self.env = suite.load(*task, task_kwargs={"time_limit": np.inf})
        self.marks, self.axes, self.origin = marks, axes, origin
        self.dt, self.inputs = 2 * self.env.control_timestep(), self.env.action_spec().shape[0]
        # Without a graphics card, shadows, multisampling and fine meshes take most of the time.
        quality = self.env.physics.model.vis.quality
        quality.shadowsize = quality.offsamples = 0
        quality.numslices, quality.numstacks, quality.numquads = 12, 4, 1

    def reset(self, seed: int) -> None:
        self.env.task.random.seed(seed)
        self.env.reset()

    def pose(self) -> np.ndarray:
        return self.env.physics.data.qpos.copy()

    def meets(self, goal: np.ndarray) -> bool:
        return bool((np.abs(self.pose() - goal) < 0.05).all())

    def frame(self) -> np.ndarray:
        plain = {"reflection": False}
        return shrink(self.env.physics.render(2 * SIDE, 2 * SIDE, 0, render_flag_overrides=plain))

    def points(self) -> np.ndarray:
        places = self.env.physics.named.data.geom_xpos
        return (places[self.marks] - (places[self.origin] if self.origin else 0))[:, self.axes]


def _world_model_env(module: str) -> Any:
    """An env's module from stable-worldmodel, whose `__init__` files want its training stack."""
    for name in ("stable_worldmodel", "stable_worldmodel.envs", f"stable_worldmodel.envs.{module}"):
        sys.modules.setdefault(
            name, importlib.util.module_from_spec(importlib.util.find_spec(name))
        )
    importlib.import_module("stable_worldmodel.utils")
    return importlib.import_module(f"stable_worldmodel.envs.{module}.env")


class TwoRoom(Task):
    dt, inputs, repeat = 0.2, 2, 2
    WALL = 112

    def __init__(self) -> None:
        self.env = _world_model_env("two_room").TwoRoomEnv()

    def reset(self, seed: int) -> None:
        self.env.reset(seed=seed)

    def pose(self) -> np.ndarray:
        return self.points()[0]

    def meets(self, goal: np.ndarray) -> bool:
        return bool(np.linalg.norm(self.pose() - goal) < 16)

    def frame(self) -> np.ndarray:
        return shrink(self.env.render())

    def points(self) -> np.ndarray:
        return self.env.agent_position.numpy()[None].copy()


class PushT(Task):
    dt, inputs, repeat = 0.1, 2, 1
    ENDS = ((-60, 15), (60, 15), (0, 120))

    def __init__(self) -> None:
        self.env = _world_model_env("pusht").PushT(resolution=2 * SIDE)

    def reset(self, seed: int) -> None:
        self.env.reset(seed=seed)

    def steer(self, action: np.ndarray) -> np.ndarray:
        """Draw the pusher towards the block, which it would otherwise seldom meet.

        It is drawn to the outer side, and away from the edges, so that both stay in view.
        """
        block = np.array(self.env.block.local_to_world((0, 45)))
        goal = np.clip(block + 0.2 * (block - self.env.window_size / 2), 100, 412)
        return np.clip(0.5 * action + (goal - self.env.agent.position) / 400, -1, 1)

    def pose(self) -> np.ndarray:
        block = self.env.block
        return np.array([*self.env.agent.position, *block.position, block.angle % (2 * np.pi)])

    def meets(self, goal: np.ndarray) -> bool:
        return bool(self.env.eval_state(goal, self.pose())[0])

    def frame(self) -> np.ndarray:
        return shrink(self.env.render())

    def points(self) -> np.ndarray:
        ends = map(self.env.block.local_to_world, self.ENDS)
        return np.array([self.env.agent.position, *ends])


SCENES: dict[str, Callable[[], Scene]] = {
    "reacher": partial(ControlSuite, ("reacher", "hard"), ["hand", "finger"], [0, 1]),
    "passer-by": partial(Pendulum, passer_by=0.3),
    "wobble": partial(Pendulum, wobble=2),
    "two-room": TwoRoom,
    "cheetah": partial(
        ControlSuite,
        ("cheetah", "run"),
        ["head", "bshin", "bfoot", "fshin", "ffoot"],
        [0, 2],
        "torso",
    ),
    "push-t": PushT,
}


def make_scene(name: str) -> Scene:
    """One of `SCENES`, or `drawn-N`: the machine that seed N draws."""
    return SCENES[name]() if name in SCENES else DrawnMachine(int(name.removeprefix("drawn-")))


def inputs_of(scene: Scene, seed: int) -> Iterator[np.ndarray]:
    """Those of the episode that `seed` records, one for each frame."""
    rng, noise = np.random.default_rng(seed), np.zeros(scene.inputs)
    while True:
        noise = np.clip(0.6 * noise + 0.55 * rng.standard_normal(scene.inputs), -1, 1)
        yield np.float32(scene.steer(noise) if isinstance(scene, PushT) else noise)


def _episode(scene: Scene, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    scene.reset(seed)
    frames, actions, points = [scene.frame()], [], [scene.points()]
    for action in islice(inputs_of(scene, seed), STEPS):
        actions.append(action)
        scene.step(actions[-1])
        frames.append(scene.frame())
        points.append(scene.points())
    return np.array(frames), np.array(actions), np.array(points).reshape(STEPS + 1, -1)


def recorded(name: str, folder: Path) -> tuple[Trajectories, Trajectories]:
    """The training and test episodes of a scene, recorded into `folder` unless they are there."""
    parts = {"train": range(TRAINING_EPISODES), "test": range(TRAINING_EPISODES, EPISODES)}
    paths = [folder / f"{name}-{part}.h5" for part in parts]
    if not all(path.exists() for path in paths):
        scene = make_scene(name)
        for path, seeds in zip(paths, parts.values(), strict=True):
            frames, actions, points = zip(*(_episode(scene, seed) for seed in seeds), strict=True)
            labels = {
                f"{'xy'[column % 2]}{column // 2}": [places[:, column] for places in points]
                for column in range(points[0].shape[1])
            }
            data = Trajectories.from_arrays(list(frames), list(actions), dt=scene.dt, labels=labels)
            data.save(path)
    training, test = map(Trajectories.load, paths)
    return training, test
