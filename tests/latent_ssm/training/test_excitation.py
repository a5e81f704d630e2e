import numpy as np
import pytest
from scipy import signal

from latent_ssm.training.excitation import Log, find_faults

STEP, PUSH = signal.cont2discrete(
    (np.array([[0, 1], [-4, -0.4]]), np.array([[0], [4]]), np.eye(2), 0), 0.1
)[:2]


def record(policy, episodes=1, steps=1500, kicks=0.0, noise=0.0, direct=0.0, sensors=1):
    """A spring's position, or its speed too, under `policy(k, x)`."""
    rng, rows = np.random.default_rng(0), []
    for _ in range(episodes):
        x = rng.uniform(-1, 1, 2)
        for k in range(steps):
            u = np.atleast_1d(policy(k, x))
            rows.append([*(x[:sensors] + direct * u[0] + noise * rng.normal()), *u])
            x = STEP @ x + PUSH[:, 0] * u.sum() + [0, kicks * rng.normal()]
    table = np.round(rows, 5)
    return Log(table[:, :sensors], table[:, sensors:], np.full(episodes, steps))


WHITE = np.random.default_rng(1).normal(size=(2, 1500))
SMOOTH = signal.lfilter(*signal.butter(4, 0.1), WHITE[0])


def pd(x):
    return -1.5 * x[0] - 0.4 * x[1]


SOUND = {
    "noise": lambda: record(lambda k, x: WHITE[:, k], noise=0.05),
    "smooth noise": lambda: record(lambda k, x: SMOOTH[k]),
    "long steps": lambda: record(lambda k, x: WHITE[0, k // 150]),
    "square wave": lambda: record(lambda k, x: k // 60 % 2),
    "pulses": lambda: record(lambda k, x: k % 2 and k % 20 < 10 + 5 * WHITE[0, k // 90], 1, 5000),
    "sweep": lambda: record(lambda k, x: np.sin(2e-4 * k * k)),
    "dithered feedback": lambda: record(lambda k, x: pd(x) + 0.1 * WHITE[0, k], kicks=0.2),
    "set points": lambda: record(lambda k, x: pd(x) + WHITE[0, k // 100]),
}
UNSOUND = {
    "constant": lambda: record(lambda k, x: 2.0, kicks=0.1),
    "feedback, released": lambda: record(lambda k, x: pd(x), episodes=12, steps=80),
    "feedback, kicked": lambda: record(lambda k, x: pd(x), kicks=0.2, sensors=2),
    "feedback, cubic": lambda: record(
        lambda k, x: -(x[0] ** 3) - np.tanh(x[1]), kicks=0.6, sensors=2
    ),
    "feedback, clipped": lambda: record(
        lambda k, x: np.clip(pd(x), -0.3, 0.3), kicks=0.3, sensors=2
    ),
    "feedback, clipped and released": lambda: record(
        lambda k, x: np.clip(pd(x), -0.5, 0.5), 20, 60
    ),
    "few frequencies, one": lambda: record(lambda k, x: np.sin(0.21 * k), noise=0.02),
    "few frequencies, noisy": lambda: record(lambda k, x: np.sin(0.21 * k) + 0.03 * WHITE[0, k]),
    "few frequencies, two": lambda: record(lambda k, x: np.sin(0.05 * k) + np.cos(0.31 * k)),
    "few frequencies, repeated": lambda: record(lambda k, x: np.sin(0.3 * k), 20, 100),
    "few changes": lambda: record(lambda k, x: WHITE[0, k // 400], noise=0.01),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_free_input_has_no_fault(name):
    assert not any(find_faults(SOUND[name](), feedthrough=False))


@pytest.mark.parametrize("name", UNSOUND)
def test_each_fault_is_named(name):
    assert find_faults(UNSOUND[name](), feedthrough=False) == [name.split(",")[0]]


def test_each_input_is_judged_alone():
    log = record(lambda k, x: [WHITE[0, k], WHITE[1, k // 5], 1 - 2 * WHITE[1, k // 5], 3, pd(x)])
    assert find_faults(log, False) == [None, "collinear", "collinear", "constant", "feedback"]


@pytest.mark.parametrize("pushes", [WHITE[0], WHITE[0].repeat(7), SMOOTH])
def test_feedthrough_is_no_feedback(pushes):
    assert find_faults(record(lambda k, x: pushes[k], direct=0.5), feedthrough=True) == [None]


def test_feedback_does_not_pass_for_feedthrough():
    log = record(lambda k, x: -np.tanh(x[0]), kicks=0.3)
    assert find_faults(log, feedthrough=True) == ["feedback"]
