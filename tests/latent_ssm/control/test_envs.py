import gymnasium as gym
import numpy as np
import pytest
from click.testing import CliRunner
from gymnasium.utils.env_checker import check_env
from PIL import Image

import latent_ssm
import pendulum_env
from latent_ssm.cli.control import control_command
from latent_ssm.control.goal_files import read_goal
from latent_ssm.errors import ControlError

ENV_ID, SIZE = "ActuatedPendulum-v0", 32


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pendulum")
    path = latent_ssm.generate_data(folder / "data.h5", steps=2000, env_args={"image_size": SIZE})
    config = latent_ssm.Config(steps=300, decoder=False)
    latent_ssm.train(latent_ssm.Trajectories.load(path), config, progress=False).save(
        folder / "run"
    )
    return folder / "run"


def test_the_command_reaches_a_goal_picture(run, tmp_path):
    Image.fromarray(pendulum_env.draw(1.0, SIZE)[..., 0]).convert("RGB").save(tmp_path / "goal.png")
    arguments = [run, "--goal", tmp_path / "goal.png", "-o", tmp_path / "out.gif", "--steps", 20]
    result = CliRunner().invoke(control_command, [*map(str, arguments), "--reset", "theta=-1"])
    assert result.exit_code == 0, result.exception
    assert float(result.output.split("theta ")[1].split(",")[0]) == pytest.approx(1.0, abs=0.15)
    with Image.open(tmp_path / "out.gif") as video:
        assert video.n_frames > 5


def test_bad_goal_files(run, tmp_path):
    model = latent_ssm.load(run)
    Image.new("L", (50, 40)).save(tmp_path / "wide.png")
    with pytest.raises(ControlError, match=r"\(40, 50\); expected \(32, 32\)"):
        read_goal(tmp_path / "wide.png", model)
    with pytest.raises(ControlError, match="Cannot read the goal"):
        read_goal(tmp_path / "missing.npy", model)


def test_latent_states_are_those_of_encode(run):
    model, plain = latent_ssm.load(run), gym.make(ENV_ID, image_size=SIZE)
    env = latent_ssm.LatentStates(gym.make(ENV_ID, image_size=SIZE), model)
    env.reset(seed=3)
    frames, actions = [plain.reset(seed=3)[0]], np.float32([[0.1], [0], [-0.2], [1.5], [-0.3]])
    for action in actions:
        state = env.step(action)[0]
        frames.append(plain.step(action)[0])
    assert state in env.observation_space
    expected = model.encode(np.array(frames)[None], actions.clip(-1, 1)[None])[0]
    assert state == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"image_size": 48}, "observation space"),
        ({"dt": 0.05}, r"steps of 0\.05 s"),
        ({"max_torque": 20}, "max_torque=20"),
    ],
)
def test_an_env_unlike_the_data_is_refused(run, arguments, message):
    env = gym.make(ENV_ID, **{"image_size": SIZE} | arguments)
    with pytest.raises(ControlError, match=message):
        latent_ssm.LatentStates(env, latent_ssm.load(run))


def test_the_learned_env_follows_the_equations(spring):
    env = latent_ssm.LearnedEnv(spring.model, lambda s, u: s[0] - u[0], max_episode_steps=2)
    check_env(env, skip_render_check=True)
    assert (spring.model.samples["states"].numpy() == env.reset(seed=0)[0]).all(1).any()
    env.reset(options={"state": [0.2, -0.1]})
    state, reward, _, truncated, _ = env.step([5.0])  # clipped to 1
    step, push = spring.sampled()
    assert state == pytest.approx(step @ [0.2, -0.1] + push[:, 0], abs=1e-5)
    assert reward == pytest.approx(state[0] - 1)
    assert (truncated, env.step([0.0])[3]) == (False, True)


def test_discrete_actions_pass_through_both_envs(machine, spring):
    switched = machine(spring.a, [[0, 0], [-4, 4]], discrete=True).model
    learned = latent_ssm.LearnedEnv(switched, lambda state, action: state[1])
    sensor = gym.wrappers.TransformObservation(
        learned, lambda s: s[:1], gym.spaces.Box(-9, 9, (1,))
    )
    env = latent_ssm.LatentStates(sensor, switched)
    env.reset(seed=0)
    for action in (0, 1, 1):
        state, speed, *_ = env.step(action)
    assert state[1] == pytest.approx(speed, abs=1e-3)
    with pytest.raises(ControlError, match="action space"):
        latent_ssm.LatentStates(sensor, spring.model)
