"""The tasks of the control benchmark. The simulator's state only sets them up and scores them."""

import time
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

import latent_ssm
import pendulum_env
from benchmarks.systems import PENDULUM

Figures = dict[str, Any]

WEAK_ACTION = 0.05  # 20 N m of the default 400
FAULT_STEP = 100


def degrees_off(theta: Any, target: Any) -> Any:
    return np.degrees(np.abs(pendulum_env.wrap(np.asarray(theta) - target)))


def _episode(
    controller: Any, seed: int, start: float, steps: int, mass_factor: float = 1.0
) -> tuple[list[float], list[float]]:
    """The angle after each step, and the processor's milliseconds from each frame to its action."""
    env = gym.make(PENDULUM)
    frame, _ = env.reset(seed=seed, options={"theta": start})
    env.unwrapped.mass *= mass_factor
    angles, milliseconds = [], []
    for _ in range(steps):
        began = time.process_time()
        action = controller.act(frame)
        milliseconds.append(1000 * (time.process_time() - began))
        frame, *_, info = env.step(action)
        angles.append(info["theta"])
    return angles, milliseconds


def _summary(errors: Sequence[Any], times: Sequence[Any], settled: int, limit: float) -> Figures:
    """An episode passes if it is within `limit` degrees from step `settled` to its end."""
    worst = np.array(errors)[:, settled - 1 :].max(1)
    return {
        "passed": int((worst < limit).sum()),
        "worst_error": float(worst.max()),
        "final_errors": [float(episode[-1]) for episode in errors],
        "median_ms": float(np.median(times)),
        "p99_ms": float(np.percentile(times, 99)),
    }


def reach(model: Any, seeds: range, kind: Any = latent_ssm.Planner, **settings: Any) -> Figures:
    """From rest at any angle to a goal image. Every tenth goal is upright."""
    errors, times = [], []
    for seed in seeds:
        start, goal = np.random.default_rng(seed).uniform(-np.pi, np.pi, 2)
        goal = goal if seed % 10 else np.pi
        planner = kind(model, pendulum_env.draw(goal, 64), seed=seed, **settings)
        angles, milliseconds = _episode(planner, seed, start, 50)
        errors.append(degrees_off(angles, goal))
        times.append(milliseconds)
    return _summary(errors, times, 30, 1.0)


def swing_up(model: Any, seeds: range, kind: Any = latent_ssm.Planner, **settings: Any) -> Figures:
    """From rest within 0.1 rad of hanging. It must be up from 15 s to 17 s."""
    errors, times = [], []
    upright = pendulum_env.draw(np.pi, 64)
    for seed in seeds:
        planner = kind(model, upright, -WEAK_ACTION, WEAK_ACTION, seed=seed, **settings)
        start = np.random.default_rng(seed).uniform(-0.1, 0.1)
        angles, milliseconds = _episode(planner, seed, start, 170)
        errors.append(degrees_off(angles, np.pi))
        times.append(milliseconds)
    return _summary(errors, times, 150, 5.0)


def lqr(model: Any, seeds: range) -> Figures:
    """Balance from rest within 0.5 rad of upright."""
    regulator = latent_ssm.LQR(model, pendulum_env.draw(np.pi, 64))
    errors, times = [], []
    for seed in seeds:
        regulator.reset()
        start = np.pi + np.random.default_rng(seed).uniform(-0.5, 0.5)
        angles, milliseconds = _episode(regulator, seed, start, 50)
        errors.append(degrees_off(angles, np.pi))
        times.append(milliseconds)
    return _summary(errors, times, 30, 1.0)


def other_mass(model: Any, seeds: range) -> Figures:
    """Hold any angle from 0.3 rad away, with 30% more or less mass: the worst error after 8 s."""
    worst = {"planner": 0.0, "lqr": 0.0, "planner_without": 0.0}
    for seed in seeds:
        goal = np.random.default_rng(seed).uniform(-np.pi, np.pi)
        picture = pendulum_env.draw(goal, 64)
        controllers = {
            "planner": latent_ssm.Planner(model, picture, seed=seed),
            "lqr": latent_ssm.LQR(model, picture),
            "planner_without": latent_ssm.Planner(model, picture, load_seconds=np.inf, seed=seed),
        }
        for name, controller in controllers.items():
            angles, _ = _episode(controller, seed, goal + 0.3, 100, 1.3 if seed % 2 else 0.7)
            worst[name] = max(worst[name], float(degrees_off(angles[80:], goal).max()))
    return worst


def poles(model: Any, seeds: range) -> Figures:
    """The poles at two goal images, and the larger error of each pair in percent."""
    physics = pendulum_env.Physics()
    rate = np.sqrt(physics.gravity / physics.length)
    figures: Figures = {}
    for name, theta, pole in (("hanging", 0.0, 1j * rate), ("upright", np.pi, rate)):
        found = latent_ssm.equilibrium(model, pendulum_env.draw(theta, 64)).poles
        misses = np.abs(found[:, None] - np.array([pole, -pole]))
        worst = max(misses.min(0).max(), misses.min(1).max())  # a spurious pole counts too
        figures[name] = {"poles": [f"{p:.3f}" for p in found], "percent": 100 * worst / rate}
    return figures


def _driven(seed: int, mass_factor: float = 1.0) -> Any:
    """Yields each action, with the frame and angle after it, as the `mix` data has them."""
    env = gym.make(PENDULUM)
    frame, info = env.reset(seed=seed)
    kind = pendulum_env.PIDPolicy if seed % 10 < 7 else pendulum_env.RandomPolicy
    policy = kind(env, seed=seed)
    yield None, frame, info["theta"]
    for step in range(200):
        if step == FAULT_STEP:
            env.unwrapped.mass *= mass_factor
        action = policy(frame, info)
        frame, *_, info = env.step(action)
        yield action, frame, info["theta"]


def dropped_frames(model: Any, seeds: range) -> Figures:
    """Each frame is lost with probability one half. The first second is not scored."""
    estimator = latent_ssm.StateEstimator(model)
    errors, widths = [], []
    for seed in seeds:
        estimator.reset()
        rng = np.random.default_rng([seed, 1])
        for step, (action, frame, theta) in enumerate(_driven(seed)):
            belief = estimator.step(action, frame if rng.random() < 0.5 else None)
            if step >= 10:
                band = estimator.bands(belief)["theta"]
                errors.append(degrees_off(band.mean, theta))
                widths.append(np.degrees(band.high - band.mean))
    return {
        "mean_error": float(np.mean(errors)),
        "median_half_width": float(np.median(widths)),
        "percent_inside": 100 * float(np.mean(np.array(errors) <= widths)),
    }


def fault(model: Any, seeds: range) -> Figures:
    """Each episode runs twice: unchanged, and with 30% more mass from 10 s on."""
    estimator = latent_ssm.StateEstimator(model)
    flagged, calm_peaks, fault_peaks = 0, [], []
    for seed in seeds:
        estimator.reset()
        calm = [estimator.step(action, frame).anomaly for action, frame, _ in _driven(seed)]
        estimator.reset()
        steps = zip(range(FAULT_STEP + 11), _driven(seed, 1.3), strict=False)
        scores = [estimator.step(action, frame).anomaly for _, (action, frame, _) in steps]
        flagged += scores[FAULT_STEP] <= estimator.threshold < max(scores[FAULT_STEP + 1 :])
        calm_peaks.append(max(calm))
        fault_peaks.append(max(scores[FAULT_STEP + 1 :]))
    return {
        "flagged": flagged,
        "false_alarms": sum(peak > estimator.threshold for peak in calm_peaks),
        "threshold": estimator.threshold,
        "highest_unchanged": max(calm_peaks),
        "lowest_changed": min(fault_peaks),
    }
