"""Fit the filter's noise levels and alarm threshold to the held-out data that a run keeps.

The shapes of both covariances are those of the model's own one-step errors there. Only their two
sizes are fitted, and a growth with motion and effort where the likelihood pays for it.
"""

import weakref
from dataclasses import dataclass, replace

import numpy as np
import scipy.optimize
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from latent_ssm.errors import ControlError
from latent_ssm.estimation import kalman
from latent_ssm.estimation.dynamics import Dynamics
from latent_ssm.model.api import LatentSSM

FLOOR = 1e-10  # a variance near float32's round-off
RUN_STEPS = 20  # of a filter in the fit; many short runs go faster than a few long ones
SETTLING = 3  # first steps of a run, in which the starting belief still shows
MOST_RUNS, WORK = 192, 1 << 24  # the second bounds the steps times the cube of the state's size
GROWTH_TERMS = 2
ALARM_WINDOW = 5
ALARM_MARGIN = 3.0


@dataclass(frozen=True)
class Noise:
    """Covariances in float64. A learned model errs more when it is driven hard or moves fast."""

    process: Tensor  # [D, D], added in `model.dt` seconds at rest
    measurement: Tensor  # [Q, Q]
    growth: Tensor  # [GROWTH_TERMS], the weights of `activity`
    threshold: float = torch.inf  # of the anomaly score

    def added(self, activities: np.ndarray, steps: np.ndarray | float) -> np.ndarray:
        """The process noise [..., D, D] of so many usual steps."""
        factor = np.asarray(steps * (1 + activities @ self.growth.numpy()))
        return self.process.numpy() * factor[..., None, None]


def activity(
    dynamics: Dynamics, points: np.ndarray, after: np.ndarray, seconds: np.ndarray | float
) -> np.ndarray:
    """[..., GROWTH_TERMS]: how far the state moves in a stride from `points`, squared and to the
    fourth power. Both are zero at rest."""
    size, strides = dynamics.size, np.asarray(seconds / dynamics.model.timing.stride_dt)
    motion = np.square((after - points[..., :size]) / dynamics.scales[:size]).mean(-1) / strides**2
    return np.stack([motion, motion**2], -1)


def anomaly_score(surprises: np.ndarray) -> np.ndarray:
    """Of the last few surprises [..., n]. A mean of logarithms lets one bad frame pass."""
    return np.expm1(np.log1p(surprises).mean(-1))


_FITTED: weakref.WeakKeyDictionary[LatentSSM, tuple[float, Noise]] = weakref.WeakKeyDictionary()


def fitted_noise(model: LatentSSM) -> Noise:
    """The fit is repeated only when the weights have changed."""
    fingerprint = sum(float(weights.detach().double().sum()) for weights in model.parameters())
    if model not in _FITTED or _FITTED[model][0] != fingerprint:
        _FITTED[model] = fingerprint, _fit(_Runs(Dynamics(model)))
    return _FITTED[model][1]


class _Runs:
    """The model linearised along held-out sequences, about the states that it encodes there."""

    @torch.no_grad()
    def __init__(self, dynamics: Dynamics) -> None:
        model, size = dynamics.model, dynamics.size
        samples, lags = model.samples, model.timing.lags
        codes, actions, dts = (samples[f"validation_{x}"] for x in ("codes", "actions", "dts"))
        steps = min(RUN_STEPS, dts.shape[1] - lags + 1)
        if steps < 1:
            raise ControlError(
                "The held-out episodes are too short to fit noise levels. Train on longer episodes."
            )
        starts = torch.cartesian_prod(
            torch.arange(len(codes)),
            torch.arange(0, dts.shape[1] - lags + 2 - steps, RUN_STEPS - SETTLING),
        )
        most = min(MOST_RUNS, max(8, WORK // (steps * size**3)))
        sequence, first = starts[:: -(-len(starts) // most)].T[..., None]
        codes = codes[sequence, first + torch.arange(model.code_lags + steps)]
        actions, dts = (x[sequence, first + torch.arange(lags - 1 + steps)] for x in (actions, dts))
        states = model.observe_along(codes, actions, dts).double().numpy()  # [W, T + 1, D]
        applied, seconds = actions[:, -steps:].double().numpy(), dts[:, -steps:]

        def step(states: Tensor, actions: Tensor) -> Tensor:
            spans = seconds.flatten().repeat_interleave(len(states) // seconds.numel())
            return model.step(states, actions, spans)

        before, after = (np.concatenate([x, applied], -1) for x in (states[:, :-1], states[:, 1:]))
        moved, slopes = dynamics.linearise(step, before)
        # In a loop, a reading is taken under the action that led up to it.
        shown, output_slopes = dynamics.linearise(model.output, after)
        self.slopes, self.output_slopes = slopes[..., :size], output_slopes[..., :size]
        self.misses = moved - states[:, 1:]  # [W, T, D]
        self.known = ~codes[:, -steps:].isnan().numpy()  # a missing reading shows nothing
        self.residuals = np.nan_to_num(codes[:, -steps:].numpy() - shown)  # [W, T, Q]
        self.output_slopes = self.output_slopes * self.known[..., None]
        self.activities = activity(dynamics, before, moved, seconds.numpy())
        self.steps = seconds.double().numpy() / model.dt
        if not (np.isfinite(slopes).all() and np.isfinite(self.misses).all()):
            raise ControlError("The model diverges on its own held-out data. Train it again.")
        misses = self.misses.reshape(-1, size)
        moments, doubt = misses.T @ misses / len(misses), max(0.01, size / len(misses))
        self.state_errors = moments + np.diag(doubt * moments.diagonal() + FLOOR)
        innovations = self.residuals - _apply(self.output_slopes, self.misses)
        self.reading_errors = np.diag(
            np.square(innovations).sum((0, 1)) / self.known.sum((0, 1)).clip(1)
        )

    def filter(self, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        """The surprise and log det S, both [W, T'], once the filter has settled."""
        added, measurement = noise.added(self.activities, self.steps), noise.measurement.numpy()
        offset, covariance = np.zeros_like(self.misses[:, 0]), 10 * self.state_errors
        surprises, spreads = [], []
        each = self.slopes, self.output_slopes, self.misses, self.residuals, added
        for slope, shown, miss, residual, extra in zip(
            *(x.swapaxes(0, 1) for x in each), strict=True
        ):
            offset = _apply(slope, offset) + miss
            innovation = residual - _apply(shown, offset)
            prior = slope @ covariance @ slope.swapaxes(1, 2) + extra
            gain, covariance, surprise, spread = kalman.update(
                prior, shown, innovation, measurement
            )
            offset = offset + _apply(gain, innovation)
            surprises.append(surprise)
            spreads.append(spread)
        settled = min(SETTLING, len(surprises) - 1)
        unread = ~self.known[:, settled:] @ np.log(measurement.diagonal())
        return np.stack(surprises[settled:], 1), np.linalg.slogdet(spreads[settled:])[1].T - unread


def _apply(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return (matrices @ vectors[..., None])[..., 0]


def _fit(runs: _Runs) -> Noise:
    """Maximise the likelihood of the innovations. Growth must pay by Schwarz's criterion."""
    usual = runs.activities.mean((0, 1)) + 1e-30
    floors = [FLOOR * np.eye(len(x)) for x in (runs.state_errors, runs.reading_errors)]

    def noise(logs: np.ndarray) -> Noise:
        process, measurement, *growth = np.exp(logs)
        return Noise(
            torch.from_numpy((process * runs.state_errors + floors[0]) / runs.steps.mean()),
            torch.from_numpy(measurement * runs.reading_errors + floors[1]),
            torch.from_numpy(np.array(growth) / process / usual if growth else 0 * usual),
        )

    def deviance(logs: np.ndarray) -> float:
        surprises, volumes = runs.filter(noise(logs))
        return float((surprises + volumes).mean())

    def fitted(start: np.ndarray) -> scipy.optimize.OptimizeResult:
        options = {"maxiter": 15, "ftol": 1e-4, "gtol": 3e-3, "eps": 1e-4}
        bounds = [(-12, 4)] * len(start)
        return scipy.optimize.minimize(deviance, start, bounds=bounds, options=options)

    steady = fitted(np.full(2, -1.0))
    growing = fitted(np.append(steady.x, [steady.x[0]] * GROWTH_TERMS) - [1, 0, 1, 2])
    count = runs.steps.size
    pays = (steady.fun - growing.fun) * count > GROWTH_TERMS * np.log(count)
    best = noise((growing if pays else steady).x)
    surprises = runs.filter(best)[0]
    counts = runs.known.sum(2)[:, -surprises.shape[1] :]
    surprises = surprises / counts.clip(1)
    if not counts.all():  # a step with no reading adds no surprise
        surprises = surprises[counts > 0][None]
    windows = sliding_window_view(surprises, min(ALARM_WINDOW, surprises.shape[1]), 1)
    return replace(best, threshold=ALARM_MARGIN * max(1, float(anomaly_score(windows).max())))
