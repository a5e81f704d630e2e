import numpy as np
import pytest
import torch

from latent_ssm import Planner
from latent_ssm.control.history import History
from latent_ssm.errors import ControlError, DataError
from latent_ssm.estimation.readings import one_observation


def test_it_reaches_a_goal_and_repeats_itself_after_a_reset(spring):
    planner = Planner(spring.model, goal=[0.5])
    positions, actions = spring.run(planner, [-0.5, 0], 35)
    assert positions[-5:] == pytest.approx(0.5, abs=0.01)
    planner.reset()
    assert np.array_equal(spring.run(planner, [-0.5, 0], 5)[1], actions[:5])


def test_several_inputs_keep_their_own_limits(machine):
    a = [[0, 0, 1, 0], [0, 0, 0, 1], [-4, 0, -1, 0], [0, -1, 0, -1]]
    pair = machine(a, [[0, 0], [0, 0], [4, 0], [0, 4]])
    low, high = [-0.7, -0.3], [0.7, 0.1]
    positions, actions = pair.run(Planner(pair.model, [0.3, -0.4], low, high), [0] * 4, 40)
    assert positions[-1] == pytest.approx([0.3, -0.4], abs=0.02)
    assert ((actions.astype(float) >= low) & (actions.astype(float) <= high)).all()


def test_discrete_actions(machine, spring):
    switched = machine(spring.a, [[0, 0, 0], [-2, 0, 2]], discrete=True)
    positions, actions = switched.run(Planner(switched.model, [0.25]), [0, 0], 30)
    assert positions[-10:] == pytest.approx(0.25, abs=0.03)
    assert actions.dtype.kind == "i"


def test_a_fast_log_is_controlled_before_its_history_fills(machine, spring):
    fast = machine(spring.a, spring.b, stride=4)
    positions, _ = fast.run(Planner(fast.model, [0.3], iterations=1), [0, 0], 100)
    assert positions[fast.model.history] > 0.02
    assert positions[-1] == pytest.approx(0.3, abs=0.02)


def test_a_reference_is_followed_without_lag(spring):
    reference = 0.4 * np.sin(0.15 * np.arange(50))[:, None]
    positions, _ = spring.run(Planner(spring.model, reference=reference), [0, 0], 35)
    assert positions[15:] == pytest.approx(reference[16:36], abs=0.02)


@pytest.mark.parametrize("broken", [torch.nan, -torch.inf])
def test_a_cost_that_is_not_finite_never_wins(spring, broken):
    def cost(states, actions):
        return (-actions[..., 0]).where(actions[..., 0] < 0.25, broken)

    _, actions = spring.run(Planner(spring.model, cost=cost, horizon=2), [0, 0], 5)
    assert ((actions > 0.15) & (actions < 0.25)).all()


def test_a_diverged_model_still_gives_an_action_within_the_limits(spring):
    planner = Planner(spring.model, [0.0], 0.1, 0.2)
    for reading in (1e38, -1e38, 0.0):
        assert 0.1 <= planner.act([reading]).item() <= 0.2


@pytest.mark.parametrize("stride", [1, 4])
def test_the_running_state_is_that_of_encode(machine, spring, stride):
    model, rng = machine(spring.a, spring.b, stride=stride).model, np.random.default_rng(0)
    readings, actions = rng.normal(size=(2, 12, 1)).astype(np.float32)
    dts = model.dt * rng.uniform(0.8, 1.2, 12)
    history = History(model)
    for reading, action, dt in zip(readings, actions, dts.tolist(), strict=True):
        history.push(one_observation(model, reading), torch.tensor(action), dt)
    expected = model.encode(readings[None], actions[None, 1:], dts.cumsum())[0]
    assert history.state().numpy() == pytest.approx(expected, rel=1e-4)


def test_the_time_and_the_applied_action_reach_the_state(spring):
    planner, state, time = Planner(spring.model, [0.0]), np.array([0.1, 0.0]), 5.0
    planner.act(state[:1], time)
    for dt, applied in zip([0.08, 0.12, 0.1, 0.2] * 3, np.sin(np.arange(12.0)), strict=True):
        step, push = spring.sampled(dt)
        state = step @ state + push[:, 0] * applied
        planner.act(state[:1], time := time + dt, applied)
    assert planner.observer.state == pytest.approx(state, abs=2e-3)
    with pytest.raises(ControlError, match="must increase"):
        planner.act([0.0], time=5.2)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"goal": [0, 0]}, DataError, r"goal has shape \(2,\); expected \(1\)"),
        ({"goal": [np.nan]}, DataError, "goal"),
        ({}, ControlError, "exactly one"),
        ({"goal": [0], "action_low": 1, "action_high": -1}, ControlError, "is above action_high"),
        ({"goal": [0], "action_low": -np.inf}, ControlError, "finite number"),
        ({"goal": [0], "action_high": [1, 2]}, ControlError, "each of the 1 inputs"),
        ({"goal": [0], "horizon": 0}, ControlError, "horizon is 0"),
        ({"cost": lambda states, actions: states}, ControlError, "cost returned shape"),
    ],
)
def test_bad_settings(spring, settings, error, message):
    with pytest.raises(error, match=message):
        Planner(spring.model, **settings).act([0.0])


@pytest.mark.parametrize(
    ("b", "options", "message"),
    [
        ([[], []], {}, "has no inputs"),
        ([[0], [1e-3]], {"process": 0.01}, "has no effect"),
        ([[0], [4]], {"feedback": np.array([[-1.0], [-0.3]])}, "pure feedback"),
    ],
)
def test_models_that_cannot_steer_are_refused(machine, spring, b, options, message):
    with pytest.raises(ControlError, match=message):
        Planner(machine(spring.a, b, **options).model, [0.0])


def test_a_weak_motor_swings_up_an_angle_that_does_not_wrap(machine):
    """The angle is 3 x. Nothing marks it as one, so the planner must notice that it swings back."""
    model = machine([[0, 1], [-4, 0]], [[0], [4]]).model
    planner = Planner(model, [np.pi / 3], -0.15, 0.15, candidates=64, iterations=2)
    model.field.learned = lambda _: (
        lambda s: torch.stack([0 * s[0], 4 * (s[0] - (3 * s[0]).sin() / 3)])
    )
    state = np.zeros((1, 2))
    for _ in range(110):
        state = model.rollout(state, planner.act(state[0, :1])[None, None])[:, 0]
    assert state[0] == pytest.approx([np.pi / 3, 0], abs=0.02)


def test_a_machine_that_goes_the_wrong_way_for_longer_than_the_plan_settles(machine):
    """A zero at +0.2 per second: a step of the input shows the wrong sign for 60 steps."""
    contrary = machine([[0, 1], [-0.16, -0.8]], [[-0.8], [0.8]])
    positions, _ = contrary.run(Planner(contrary.model, [0.3]), [0, 0], 300)
    assert positions.min() < -0.1
    assert positions[250:] == pytest.approx(0.3, abs=0.01)
