import os
import pickle
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scipy import ndimage

from pendulum_env import ENV_ID, Physics, draw

FLAWS = {
    "pixel_noise": 10,
    "brightness_drift": 0.3,
    "random_background": True,
    "passer_by": 0.3,
    "wobble": 2,
}
VARIANTS = [{}, {"frame_stack": 4}, {"obs_type": "state"}, {"image_size": 48, **FLAWS}]
variants = pytest.mark.parametrize("arguments", VARIANTS, ids=["plain", "stack", "state", "flaws"])


@pytest.fixture(autouse=True)
def no_real_window(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")


def hanging_frames(seed=0, steps=199, **arguments):
    env = gym.make(ENV_ID, **arguments)
    first, _ = env.reset(seed=seed, options={"theta": 0})
    return np.array([first, *(env.step([0])[0] for _ in range(steps))], float)


@variants
@pytest.mark.filterwarnings("error")
def test_gymnasiums_checker_has_no_warning(arguments):
    check_env(gym.make(ENV_ID, **arguments).unwrapped)


@variants
def test_stable_baselines_checker_has_no_warning(arguments, recwarn):
    checker = pytest.importorskip("stable_baselines3.common.env_checker")
    recwarn.clear()
    checker.check_env(gym.make(ENV_ID, **arguments))
    assert [str(warning.message) for warning in recwarn] == []


def test_a_step_applies_the_scaled_torque_and_pays_the_documented_cost():
    env = gym.make(ENV_ID, max_torque=20, goal_angle=-3)
    env.reset(options={"theta": 3, "theta_dot": 2})
    frame, reward, _, _, info = env.step(np.array([7.0]))
    theta, speed = Physics().step(3.0, 2.0, 20.0)
    assert info == pytest.approx({"theta": theta - 2 * np.pi, "theta_dot": speed, "step": 1})
    assert reward == pytest.approx(-((theta - 2 * np.pi + 3) ** 2 + 0.1 * speed**2 + 0.01))
    np.testing.assert_array_equal(frame, draw(theta))


def test_episodes_are_truncated_at_200_steps():
    env = gym.make(ENV_ID)
    env.reset(seed=0)
    assert [env.step([0])[2:4] for _ in range(200)] == [(False, False)] * 199 + [(False, True)]


def test_state_observation():
    state, _ = gym.make(ENV_ID, obs_type="state").reset(options={"theta": 1, "theta_dot": -2})
    assert state == pytest.approx([np.cos(1), np.sin(1), -2])


def test_stacked_frames_run_from_oldest_to_newest():
    env = gym.make(ENV_ID, frame_stack=4)
    first, info = env.reset(seed=0)
    results = [env.step([0.5]) for _ in range(2)]
    angles = [info["theta"]] * 2 + [result[4]["theta"] for result in results]
    np.testing.assert_array_equal(results[-1][0], np.concatenate(draw(angles), axis=-1))
    np.testing.assert_array_equal(first, draw(info["theta"]).repeat(4, axis=-1))


@pytest.mark.parametrize("make", [gym.make, gym.make_vec])
def test_mass_changes_within_an_episode(make):
    env = make(ENV_ID, gravity=0)
    env.reset(seed=0)
    assert env.step([0.2])[4]["theta_dot"] == pytest.approx(1)
    env.unwrapped.mass = 4
    assert env.step([0.2])[4]["theta_dot"] == pytest.approx(1.5)
    with pytest.raises(ValueError, match="mass is 0"):
        env.unwrapped.mass = 0


def test_a_pickled_env_carries_on_alike():
    env = gym.make(ENV_ID, frame_stack=2, **FLAWS)
    env.reset(seed=0)
    twin = pickle.loads(pickle.dumps(env))
    np.testing.assert_array_equal(twin.step([0.3])[0], env.step([0.3])[0])


@variants
def test_the_vector_env_repeats_single_envs_through_autoresets(arguments):
    native = gym.make_vec(ENV_ID, 3, max_episode_steps=4, **arguments)
    singles = gym.make_vec(ENV_ID, 3, "sync", max_episode_steps=4, **arguments)
    np.testing.assert_array_equal(native.reset(seed=5)[0], singles.reset(seed=5)[0])
    endings = 0
    for actions in np.random.default_rng(0).uniform(-1.2, 1.2, (12, 3, 1)):
        (*ours, our_info), (*theirs, their_info) = native.step(actions), singles.step(actions)
        assert ours[0] in native.observation_space
        assert our_info.keys() == their_info.keys()
        for key in our_info:
            np.testing.assert_allclose(our_info[key], their_info[key], atol=1e-9)
        for our, their in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(our, their, atol=1e-6)
        endings += ours[3].sum()
    assert endings == 6


def test_the_vector_env_takes_one_start_each():
    _, info = gym.make_vec(ENV_ID, 2).reset(options={"theta": [1, 2], "theta_dot": 3})
    assert (info["theta"].tolist(), info["theta_dot"].tolist()) == ([1, 2], [3, 3])


def test_pixel_noise_has_the_given_sigma():
    flawless = hanging_frames(random_background=True)
    noise = hanging_frames(random_background=True, pixel_noise=10) - flawless
    unclipped = noise[:, (flawless[0] > 40) & (flawless[0] < 215)]
    assert unclipped.std(axis=0).mean() == pytest.approx(10, rel=0.02)
    assert abs(unclipped.mean()) < 0.1


def test_brightness_drifts_smoothly_within_its_range():
    gains = [hanging_frames(seed, brightness_drift=0.3).max(axis=(1, 2, 3)) for seed in range(5)]
    gains = np.array(gains) * 1.3 / 255
    assert 0.69 < gains.min() < 0.75
    assert 1.25 < gains.max() <= 1.3
    assert abs(np.diff(gains)).max() < 0.06


def test_the_background_is_static_dim_and_new_in_each_episode():
    frames = hanging_frames(steps=3, random_background=True)
    assert (frames == frames[0]).all()
    behind = draw(0.0) == 0
    assert 100 < frames[0][behind].max() <= 153
    assert (frames[0][draw(0.0) == 255] == 255).all()

    env = gym.make(ENV_ID, random_background=True)
    np.testing.assert_array_equal(env.reset(seed=0, options={"theta": 0})[0], frames[0])
    assert abs(env.reset(options={"theta": 0})[0] - frames[0]).mean() > 10


def test_the_wall_is_the_same_in_every_episode():
    first, second = (hanging_frames(seed, steps=0, wall=True) for seed in (0, 1))
    np.testing.assert_array_equal(first, second)
    assert first[0][draw(0.0) == 0].std() > 10


def test_the_passer_by_has_its_size_wanders_and_hides_the_pendulum():
    frames, plain = hanging_frames(passer_by=0.25)[..., 0], draw(0.0)[..., 0]
    covered = frames != plain
    assert covered.sum(axis=(1, 2)).max() == pytest.approx(np.pi * 8.5**2, rel=0.05)
    assert covered.any(axis=0).mean() > 0.5
    assert frames[:, plain == 255].min() <= 230


def test_the_wobble_moves_the_whole_picture_within_its_range():
    frames = hanging_frames(wobble=1.5)[..., 0]
    centres = np.array([ndimage.center_of_mass(frame) for frame in frames])
    offsets = centres - ndimage.center_of_mass(draw(0.0)[..., 0])
    assert (abs(offsets).max(axis=0) > 1.2).all()
    assert abs(offsets).max() < 1.51

    still = hanging_frames(steps=0, wall=True)[0, ..., 0]
    moved = hanging_frames(steps=9, wall=True, wobble=1.5)[9, ..., 0]
    assert abs(moved - ndimage.shift(still, offsets[9], order=1, mode="nearest")).max() < 4


@pytest.mark.parametrize("make", [gym.make, gym.make_vec])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight": 1}, "Unknown env argument 'weight'.*mass"),
        ({"mass": -1}, "mass is -1; expected a number above 0"),
        ({"mass": "heavy"}, "mass is 'heavy'"),
        ({"dt": float("nan")}, "dt is nan"),
        ({"image_size": 64.5}, "image_size is 64.5; expected a whole number"),
        ({"random_background": "no"}, "expected True or False"),
        ({"wall": True, "random_background": True}, "Choose one"),
        ({"passer_by": 20}, "a share of the frame's side"),
        ({"obs_type": "rgb"}, "expected 'pixels' or 'state'"),
        ({"obs_type": "state", "pixel_noise": 3}, "act on frames"),
    ],
)
def test_bad_arguments_are_named(make, arguments, message):
    with pytest.raises(ValueError, match=message):
        make(ENV_ID, **arguments)


@pytest.mark.parametrize("make", [gym.make, gym.make_vec])
def test_bad_actions_and_options_are_named(make):
    env = make(ENV_ID).unwrapped
    env.reset()
    for action in ([np.nan], [0.1, 0.2]):
        with pytest.raises(ValueError, match=r"action.*finite"):
            env.step(action)
    with pytest.raises(ValueError, match="Unknown reset option 'angle'"):
        env.reset(options={"angle": 1})
    with pytest.raises(ValueError, match="max_speed"):
        env.reset(options={"theta_dot": 30})


def test_closing_one_window_leaves_another_working_and_starts_no_audio():
    first, second = (gym.make(ENV_ID, render_mode="human", dt=0.01) for _ in range(2))
    first.reset()
    second.reset()
    first.close()
    info = second.step([1])[4]

    import pygame

    shown = pygame.surfarray.array3d(second.unwrapped._window._window.get_surface())
    np.testing.assert_array_equal(shown[..., 0].T, draw(info["theta"], 384)[..., 0])
    assert pygame.mixer.get_init() is None
    second.close()


def test_headless_use_is_silent_and_needs_no_import_or_variable():
    script = (
        "import sys, gymnasium as gym\n"
        "env = gym.make('pendulum_env:ActuatedPendulum-v0', render_mode='rgb_array')\n"
        "env.reset(); env.step(env.action_space.sample())\n"
        "assert env.render().shape == (384, 384, 3)\n"
        "assert not {'pygame', 'torch'} & set(sys.modules)"
    )
    bare = {k: v for k, v in os.environ.items() if not k.startswith(("SDL", "DISPLAY", "PYGAME"))}
    result = subprocess.run(
        [sys.executable, "-c", script], env=bare, capture_output=True, text=True, check=False
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
