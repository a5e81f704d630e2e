import gymnasium as gym
import numpy as np
import pytest

from pendulum_env import ENV_ID, MixPolicy, PIDPolicy, RandomPolicy


def run(policy, num_envs=50, steps=200):
    """Return angles and torques, each [steps, num_envs]."""
    env = gym.make_vec(ENV_ID, num_envs, obs_type="state")
    observation, info = env.reset(seed=0)
    angles, torques = [], []
    for _ in range(steps):
        action = policy(observation, info)
        observation, *_, info = env.step(action)
        angles.append(info["theta"])
        torques.append(400 * action[:, 0])
    return np.array(angles), np.array(torques)


def test_pid_torque_is_the_implicit_form():
    action = PIDPolicy(noise=0, reference=1.5)(None, {"theta": 0.5, "theta_dot": 2.0, "step": 0})
    assert 400 * action == pytest.approx([(500 * 0.8 + 0.2 * 0.1 - 200 * 2) / 3.5])


def test_pid_settles_where_its_spring_balances_gravity():
    angles, torques = run(PIDPolicy(noise=0, ki=0, reference=1.0), steps=80)
    assert abs(np.diff(torques[-10:], axis=0)).max() < 1e-3
    np.testing.assert_allclose(500 / 3.5 * (1 - angles[-1]), 39.24 * np.sin(angles[-1]), atol=1e-3)


def test_pid_holds_upright_while_noise_pushes_it_across_the_top():
    angles, torques = run(PIDPolicy(seed=0, reference=np.pi))
    assert (angles[50:] < 0).mean() > 0.3
    assert abs(angles[50:]).min() > 2.5
    assert abs(torques[50:]).max() < 400


def test_pid_rarely_saturates_and_covers_the_circle():
    angles, torques = run(PIDPolicy(seed=0))
    assert 0 < (abs(torques) == 400).mean() < 0.03
    assert np.histogram(angles, 12, (-np.pi, np.pi))[0].min() > 0.02 * angles.size


def test_pid_noise_is_30_newton_metres():
    _, torques = run(PIDPolicy(seed=0, kp=0, ki=0, kd=0))
    assert torques.std() == pytest.approx(30, rel=0.03)


def test_random_torque_is_uniform_within_20_newton_metres():
    _, torques = run(RandomPolicy(seed=0))
    assert abs(torques).max() <= 20
    assert torques.std() == pytest.approx(20 / np.sqrt(3), rel=0.03)


def test_three_in_ten_mixed_episodes_are_random():
    _, torques = run(MixPolicy(seed=0))
    assert (abs(torques).max(axis=0) <= 20).sum() == 15
