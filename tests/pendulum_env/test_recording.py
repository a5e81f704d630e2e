import json
import subprocess
import sys
import tracemalloc
from importlib.metadata import entry_points
from itertools import count, pairwise

import gymnasium as gym
import h5py
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from pendulum_env import ENV_ID, MixPolicy, RandomPolicy, draw, generate, record

COLUMNS = ("observations/0", "labels", "actions", "rewards", "time")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.h5"


def read(path):
    with h5py.File(path) as file:
        names = (*COLUMNS, "episode_offsets", "terminated", "truncated")
        description = json.loads(file.attrs["description"])
        return description | {name: file[name][:] for name in names}


def assert_replays(data):
    """Every stored episode is what the stored arguments and actions give, frame by frame."""
    env = gym.make(data["source"]["env_id"], **data["source"]["env_args"])
    for start, stop in pairwise(data["episode_offsets"]):
        theta, theta_dot = data["labels"][start]
        frame, _ = env.reset(options={"theta": theta, "theta_dot": theta_dot})
        np.testing.assert_array_equal(frame, data["observations/0"][start])
        for row in range(start + 1, stop):
            frame, reward, _, _, info = env.step(data["actions"][row - 1])
            assert (info["theta"], info["theta_dot"]) == pytest.approx(data["labels"][row])
            assert reward == pytest.approx(data["rewards"][row - 1])
            np.testing.assert_array_equal(frame, data["observations/0"][row])
        assert data["actions"][stop - 1] == data["rewards"][stop - 1] == 0


def test_the_file_follows_the_schema(path):
    data = read(generate(path, policy="pid", steps=450, seed=3, env_args={"dt": 0.05}))
    with h5py.File(path) as file:
        assert (file.attrs["format"], file.attrs["format_version"]) == ("latent-ssm-dataset", 2)
        assert file["observations/0"].chunks == (16, 64, 64, 1)
    assert [(data[name].dtype, data[name].shape) for name in COLUMNS] == [
        (np.uint8, (453, 64, 64, 1)),
        (np.float64, (453, 2)),
        (np.float32, (453, 1)),
        (np.float32, (453,)),
        (np.float64, (453,)),
    ]
    assert data["episode_offsets"].tolist() == [0, 201, 402, 453]
    assert data["time"][199:203] == pytest.approx([9.95, 10, 0, 0.05])
    assert data["truncated"].tolist() == [True] * 3
    assert data["terminated"].tolist() == [False] * 3
    assert data["streams"] == [{"name": "observation", "kind": "image", "shape": [64, 64, 1]}]
    assert (data["source"]["policy"], data["source"]["seed"]) == ("pid", 3)


@pytest.mark.parametrize("mode", [None, "vector_entry_point", "sync"])
@pytest.mark.parametrize("steps", [1, 30, 47])
def test_stored_actions_replay_and_no_transition_crosses_a_reset(path, mode, steps):
    arguments = {"max_episode_steps": 5, "mass": 3, "max_torque": 100}
    env = gym.make_vec(ENV_ID, 3, mode, **arguments) if mode else gym.make(ENV_ID, **arguments)
    data = read(record(env, MixPolicy(), path, steps=steps))
    lengths = np.diff(data["episode_offsets"]) - 1
    assert lengths.sum() == steps
    assert 1 <= lengths.min() <= lengths.max() <= 5
    assert data["source"]["env_args"].items() >= arguments.items()
    assert_replays(data)


def test_uneven_episodes_that_terminate_are_kept_apart(path):
    class EndsWhenFast(gym.Wrapper):
        def step(self, action):
            observation, reward, _, truncated, info = self.env.step(action)
            return observation, reward, abs(info["theta_dot"]) > 2, truncated, info

    env = gym.make_vec(ENV_ID, 3, "sync", wrappers=[EndsWhenFast])
    data = read(record(env, RandomPolicy(), path, steps=100))
    assert len(set(np.diff(data["episode_offsets"]))) > 2
    fast = abs(data["labels"][data["episode_offsets"][1:] - 1, 1]) > 2
    np.testing.assert_array_equal(data["terminated"], fast)
    np.testing.assert_array_equal(data["truncated"], ~fast)
    assert_replays(data)


def test_a_seed_fixes_the_data_and_the_camera_changes_only_the_frames(path):
    flaws = {"pixel_noise": 10, "brightness_drift": 0.3, "random_background": True}
    plain = read(generate(path, steps=450, env_args={"image_size": 16}))
    first, again = (read(generate(path, steps=450, env_args=flaws)) for _ in range(2))
    for name in COLUMNS:
        np.testing.assert_array_equal(first[name], again[name])
    for name in COLUMNS[1:]:
        np.testing.assert_array_equal(first[name], plain[name])
    other = read(generate(path, steps=450, seed=1))
    assert not np.isin(other["labels"][:, 0], plain["labels"][:, 0]).any()


def test_free_episodes_start_at_rest_within_range(path):
    data = read(generate(path, policy="random", steps=100, env_args={"max_episode_steps": 1}))
    theta, theta_dot = data["labels"][::2].T
    assert 2.3 < abs(theta).max() <= 2.5
    assert not theta_dot.any()


def test_a_function_is_recorded_as_clipped_with_the_observations_it_saw(path):
    def meddling(state):
        action = -3 * state[1]
        state[:] = 0
        return action

    data = read(record(gym.make(ENV_ID, obs_type="state"), meddling, path, steps=30))
    assert data["streams"][0]["columns"] == ["cos_theta", "sin_theta", "theta_dot"]
    expected = np.clip(-3 * data["observations/0"][:-1, 1], -1, 1)
    np.testing.assert_array_equal(data["actions"][:-1, 0], expected)
    assert_replays(data)


def test_a_stable_baselines_agent_is_recorded(path):
    sb3 = pytest.importorskip("stable_baselines3")
    agent = sb3.PPO("CnnPolicy", gym.make(ENV_ID, frame_stack=4), n_steps=64, device="cpu", seed=0)
    data = read(record(gym.make_vec(ENV_ID, 2, frame_stack=4), agent, path, steps=10))
    assert data["source"]["policy"] == "PPO"
    assert data["actions"].any()
    assert_replays(data)


def test_one_long_episode_is_streamed(path):
    draw(0.0)  # builds the table outside the measurement
    tracemalloc.start()
    generate(path, policy="random", steps=8000, env_args={"max_episode_steps": 8000})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    data = read(path)
    assert peak < data["observations/0"].nbytes / 2
    np.testing.assert_array_equal(data["observations/0"], draw(data["labels"][:, 0]))
    np.testing.assert_allclose(data["time"], 0.1 * np.arange(8001))


def test_a_failure_leaves_the_old_file_and_nothing_else(path):
    old = generate(path, steps=5).read_bytes()
    calls = count()
    with pytest.raises(ValueError, match="The policy returned nan"):
        record(gym.make(ENV_ID), lambda _: 0 if next(calls) < 300 else np.nan, path)
    assert path.read_bytes() == old
    assert list(path.parent.iterdir()) == [path]


def test_a_reader_of_the_old_file_is_undisturbed(path):
    with h5py.File(generate(path, steps=5)) as old:
        generate(path, steps=9)
        assert len(old["time"][:]) == 6
    assert len(read(path)["time"]) == 10


def test_a_killed_run_leaves_nothing_that_passes_for_a_dataset(path):
    script = (
        "import itertools, os, sys, gymnasium as gym, pendulum_env\n"
        "calls = itertools.count()\n"
        "policy = lambda _: 0 if next(calls) < 500 else os._exit(9)\n"
        "pendulum_env.record(gym.make(pendulum_env.ENV_ID), policy, sys.argv[1])"
    )
    assert subprocess.call([sys.executable, "-c", script, path]) == 9
    (left,) = path.parent.iterdir()
    assert left.suffix == ".partial"
    assert b"latent-ssm-dataset" not in left.read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"policy": "lqr"}, "Unknown policy 'lqr'; expected one of mix, pid, random"),
        ({"steps": 0}, "steps is 0"),
        ({"seed": -1}, "seed is -1"),
        ({"env_args": {"colour": "red"}}, "Unknown env argument 'colour'"),
        ({"env_args": {"length": "long"}}, "length is 'long'"),
        ({"env_args": {"max_episode_steps": 0}}, "max_episode_steps is 0"),
    ],
)
def test_bad_requests_are_named_and_write_nothing(path, arguments, message):
    with pytest.raises(ValueError, match=message):
        generate(path, **arguments)
    assert not list(path.parent.iterdir())


def test_what_cannot_be_recorded_is_named(path):
    with pytest.raises(ValueError, match="is a folder"):
        generate(path.parent)
    with pytest.raises(TypeError, match="expected ActuatedPendulum-v0"):
        record(gym.make("CartPole-v1"), RandomPolicy(), path)
    with pytest.raises(TypeError, match="policy is 'pid'"):
        record(gym.make(ENV_ID), "pid", path)
    with pytest.raises(TypeError, match="expected an instance"):
        record(gym.make(ENV_ID), RandomPolicy, path)
    same_step = gym.make_vec(ENV_ID, 2, "sync", {"autoreset_mode": AutoresetMode.SAME_STEP})
    with pytest.raises(ValueError, match="NEXT_STEP"):
        record(same_step, RandomPolicy(), path)


def test_generate_is_published_as_an_entry_point():
    assert entry_points(group="latent_ssm.environments")[ENV_ID].load() is generate
