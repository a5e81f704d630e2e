import importlib.util
import os
import subprocess
import sys
from ctypes.util import find_library

import gymnasium as gym
import numpy as np
import pytest

from latent_ssm import LatentSSMError, Trajectories
from latent_ssm.data import recording
from latent_ssm.data.angles import wrap
from latent_ssm.data.recording import RenderedFrames, generate_data, make_env, random_policy


class Dial(gym.Env):
    """A user's env: no `state`, no `dt`, actions from -1, and a picture as bright as its angle."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}  # noqa: RUF012
    observation_space = gym.spaces.Box(-180, 180, (1,), np.float64)

    def __init__(self, render_mode=None, switches=False):
        self.render_mode = render_mode
        self.action_space = (
            gym.spaces.MultiBinary(2) if switches else gym.spaces.Discrete(3, start=-1)
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.angle = np.zeros(1)
        return self.angle, {}

    def step(self, action):
        self.angle = wrap(self.angle + 7 * action, 360)
        return self.angle, 0.0, False, False, {}

    def render(self):
        return np.full((20, 40, 3), abs(self.angle[0]), np.uint8)


@pytest.fixture
def dial():
    gym.register("Dial-v0", entry_point=Dial)
    yield "Dial-v0"
    del gym.registry["Dial-v0"]


@pytest.fixture
def record(tmp_path):
    return lambda *args, **kwargs: Trajectories.load(
        generate_data(tmp_path / "data.h5", *args, **kwargs)
    )


@pytest.mark.parametrize(
    ("env_id", "dt", "shape", "angles"),
    [
        ("Pendulum-v1", 0.05, (64, 64, 1), ["theta"]),
        ("MountainCarContinuous-v0", 1 / 30, (43, 64, 1), []),
        ("CartPole-v1", 0.02, (43, 64, 1), ["theta"]),
        ("Acrobot-v1", 0.2, (64, 64, 1), ["theta1", "theta2"]),
    ],
)
def test_replaying_the_actions_gives_the_stored_episodes(
    record, monkeypatch, env_id, dt, shape, angles
):
    monkeypatch.setattr(recording, "BLOCK_BYTES", 20_000)  # several writes in an episode
    data = record(env_id, env_args={"max_episode_steps": 25}, steps=60, seed=3)
    assert (data.steps, data.description.streams[0].shape) == (60, shape)
    assert data.dt == pytest.approx(dt)
    assert [label.name for label in data.description.labels if label.period] == angles

    with RenderedFrames(make_env(env_id, data.description.source.env_args)) as env:
        for start, stop in data.spans:
            frame, _ = env.reset(seed=None if start else 3)
            for row in range(start, stop):
                np.testing.assert_array_equal(frame, data.streams["observation"][row])
                miss = wrap(env.unwrapped.state - data.labels[row], 2 * np.pi)
                np.testing.assert_allclose(miss, 0, atol=1e-6)
                if row < stop - 1:
                    frame, reward, terminated, *_ = env.step(data.actions[row])
                    assert data.rewards[row] == pytest.approx(reward)
            assert (stop - 1 in data.endings["terminated"]) == terminated
    assert len(data.time) - 1 in np.concatenate(list(data.endings.values()))


def test_frames_do_not_show_the_torque():
    with RenderedFrames(make_env("Pendulum-v1")) as env:
        env.reset(seed=0)
        pushed = env.step(np.array([2.0]))[0]
        state = env.unwrapped.state
        env.reset()
        env.unwrapped.state = state
        np.testing.assert_array_equal(pushed, env.observation(None))


def test_a_users_env_and_policy(record, dial):
    data = record(dial, policy=lambda _: 1, steps=120, size=16, colour=True)
    (stream,), (label,) = data.description.streams, data.description.labels
    assert (stream.shape, stream.source_shape) == ((8, 16, 3), (20, 40, 3))
    assert (data.dt, label.period) == (1 / 8, 360)
    assert set(data[0].actions) == {2}  # the index of the action +1
    np.testing.assert_array_equal(data[0].observations[:, 0, 0, 0], abs(data.labels[:, 0]))


def test_actions_are_stored_as_they_were_applied(record):
    data = record("Pendulum-v1", policy=lambda _: 9.0, steps=2)
    assert data[0].actions.tolist() == [[2.0], [2.0]]


def test_the_random_policy_is_seeded_and_holds_its_actions():
    def draw(seed):
        policy = random_policy(gym.spaces.Box(-1, 1), seed)
        return np.concatenate([policy(None) for _ in range(2000)])

    actions = draw(0)
    assert np.array_equal(actions, draw(0))
    assert not np.array_equal(actions, draw(1))
    assert np.corrcoef(actions[1:], actions[:-1])[0, 1] > 0.7
    assert np.ptp(actions) > 1.9


def test_a_packages_own_recorder_is_used(record):
    data = record(policy="random", steps=5, seed=2, env_args={"image_size": 32})
    assert (data.steps, data.description.streams[0].shape) == (5, (32, 32, 1))
    assert (data.description.source.policy, data.description.source.seed) == ("random", 2)


@pytest.mark.parametrize(
    ("env_id", "arguments", "message"),
    [
        ("CartPol-v1", {}, "Did you mean: `CartPole`"),
        ("CartPole-v1", {"env_args": {"mass": 1}}, "refused the arguments {'mass': 1}"),
        ("CartPole-v1", {"policy": "pid"}, "no policy 'pid'"),
        ("CartPole-v1", {"policy": lambda _: 0.5}, "returned 0.5"),
        ("CartPole-v1", {"steps": 0}, "steps is 0"),
        ("CartPole-v1", {"size": 0}, "size is 0"),
        ("Pendulum-v1", {"policy": lambda _: np.nan}, "returned nan"),
        ("Dial-v0", {"env_args": {"switches": True}}, "expected a Box or Discrete"),
        ("Dial-v0", {"env_args": {"render_mode": None}}, "frames need 'rgb_array'"),
        ("ActuatedPendulum-v0", {"policy": "lqr"}, "Unknown policy 'lqr'"),
        ("ActuatedPendulum-v0", {"size": 32}, "has its own recorder"),
    ],
)
def test_mistakes_are_named_and_the_old_file_survives(tmp_path, dial, env_id, arguments, message):
    path = generate_data(tmp_path / "data.h5", dial, steps=2)
    old = path.read_bytes()
    with pytest.raises(LatentSSMError, match=message):
        generate_data(path, env_id, **arguments)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [old]


def test_recording_is_silent_and_needs_no_display_or_torch(tmp_path):
    script = (
        "import os, sys; from latent_ssm.data.recording import generate_data, make_env;"
        "generate_data('data.h5', 'CartPole-v1', steps=3); make_env('ActuatedPendulum-v0');"
        "assert 'torch' not in sys.modules and 'SDL_VIDEODRIVER' not in os.environ"
    )
    bare = {k: v for k, v in os.environ.items() if not k.startswith(("SDL", "PYGAME", "DISPLAY"))}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=bare, capture_output=True, check=False
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def record_reacher(path, **variables):
    """In a process of its own, since MuJoCo chooses how to render when it is imported."""
    if not all(map(importlib.util.find_spec, ("shimmy", "dm_control", "imageio"))):
        pytest.skip("dm_control is not installed")
    hidden = ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL")
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    command = ["generate-data", "--env", "dm_control/reacher-hard-v0", "--steps", "4", "-o", path]
    return subprocess.run(
        [sys.executable, "-m", "latent_ssm", *command],
        env=environment | variables,
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.mark.skipif(not find_library("OSMesa"), reason="OSMesa is not installed")
def test_dm_control_is_recorded_with_its_observations_as_labels(tmp_path):
    assert record_reacher(tmp_path / "data.h5", MUJOCO_GL="osmesa").returncode == 0
    data = Trajectories.load(tmp_path / "data.h5")
    names = [label.name for label in data.description.labels]
    assert names == [f"{key}{i}" for key in ("position", "to_target", "velocity") for i in (0, 1)]
    assert data.dt == pytest.approx(0.02)
    assert np.diff(data[0].observations, axis=0).any()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_mujoco_without_a_display_names_the_fix(tmp_path):
    result = record_reacher(tmp_path / "data.h5")
    assert result.returncode == 1
    assert "MUJOCO_GL=osmesa" in result.stderr
    assert "Traceback" not in result.stderr
    assert not list(tmp_path.iterdir())
