import numpy as np
import pytest
import torch

from latent_ssm import StateEstimator
from latent_ssm.errors import ControlError

PROCESS, NOISE = 0.02, 0.03


@pytest.fixture(scope="module")
def noisy(machine, spring):
    return machine(spring.a, spring.b, process=PROCESS, noise=NOISE)


def simulate(system, steps, seed, gain=1.0):
    """Yields each action, and the reading after it."""
    rng, state, (step, push) = np.random.default_rng(seed), np.zeros(2), system.sampled()
    for action in rng.uniform(-1, 1, (steps, 1)):
        state = step @ state + gain * push @ action + PROCESS * rng.normal(size=2)
        yield action, state[:1] + NOISE * rng.normal(size=1)


def test_it_is_the_kalman_filter_on_a_linear_system(spring):
    rng, process, noise = np.random.default_rng(0), np.array([[2e-3, 1e-3], [1e-3, 4e-3]]), 0.01
    estimator = StateEstimator(spring.model, process_noise=process, measurement_noise=noise)
    mean, covariance, time = np.array([0.3, -0.2]), np.eye(2), 100.0
    estimator.reset(mean, covariance)
    estimator.step(None, None, time)
    for dt in rng.uniform(0.03, 0.12, 40):
        action, reading = rng.normal(size=(2, 1))
        step, push = spring.sampled(dt)
        mean = step @ mean + push @ action
        covariance = step @ covariance @ step.T + process * dt / 0.1
        if dropped := rng.random() < 0.4:
            reading = None
        if not dropped:
            gain = covariance[:, 0] / (covariance[0, 0] + noise)
            mean = mean + gain * (reading - mean[0])
            covariance = covariance - np.outer(gain, covariance[0])
        belief = estimator.step(action, reading, time := time + dt)
        assert belief.mean == pytest.approx(mean, abs=1e-3)
        assert belief.covariance == pytest.approx(covariance, rel=1e-3, abs=1e-7)


def test_fitted_noise_is_near_the_truth(noisy):
    with torch.inference_mode():
        estimator = StateEstimator(noisy.model)
    assert estimator.noise.measurement.sqrt().item() == pytest.approx(NOISE, rel=0.15)
    assert estimator.noise.process[0, 0].sqrt().item() == pytest.approx(PROCESS, rel=0.35)


def test_forecast_bands_hold_their_share(noisy):
    estimator, inside = StateEstimator(noisy.model), []
    actions, readings = zip(*simulate(noisy, 300, seed=1), strict=True)
    for k in range(len(actions) - 3):
        before = estimator.step(actions[k], readings[k] if k % 3 else None)
        band = estimator.bands(estimator.forecast(actions[k + 1 : k + 3]), 0.9)["y0"]
        inside.append(band.low[-1] < readings[k + 2][0] < band.high[-1])
    assert 0.85 < np.mean(inside) < 0.96
    assert np.array_equal(estimator.belief.mean, before.mean)


def test_a_changed_machine_raises_the_alarm(noisy):
    estimator = StateEstimator(noisy.model)
    assert not any(estimator.step(*pair).alarm for pair in simulate(noisy, 200, seed=2))
    estimator.reset()
    assert any(estimator.step(*pair).alarm for pair in simulate(noisy, 40, seed=2, gain=-10))


def test_a_lost_state_is_found_again(machine):
    tipping = machine([[0, 1], [4, 0]], [[], []])
    estimator = StateEstimator(tipping.model, process_noise=1e-4, measurement_noise=1e-4)
    assert estimator.step(None).covariance[0, 0] > 0.1
    estimator.step(None, [0.1], time=0)
    assert np.isfinite(estimator.step(None, None, time=600).covariance).all()
    assert estimator.step(None, [0.3]).mean[0] == pytest.approx(0.3, abs=0.01)


def test_bad_settings(spring):
    with pytest.raises(ControlError, match="measurement_noise must be symmetric and positive"):
        StateEstimator(spring.model, measurement_noise=-1)
    estimator = StateEstimator(spring.model, process_noise=0, measurement_noise=1)
    with pytest.raises(ControlError, match="both mean and covariance"):
        estimator.reset([0, 0])
    with pytest.raises(ControlError, match="level is 95"):
        estimator.bands(estimator.belief, 95)
