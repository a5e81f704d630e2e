"""The filter as a controller needs it: it estimates a constant load, and doubts a wild reading.

A load that the model does not know makes the filter correct it the same way at every step. The
running mean of those corrections is a `drift` of the state, and that of what they leave over is a
`bias` of the readings. With both added, the model rests where the machine does, whatever the load
acts on. It follows the action that was applied, so nothing winds up at a limit.
"""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from latent_ssm.estimation import readings
from latent_ssm.estimation.dynamics import Dynamics
from latent_ssm.estimation.filter import Gaussian, StateEstimator
from latent_ssm.model.api import LatentSSM

LOAD_STEPS = 10  # over which a load is averaged, by default
INPUT_DOUBT = 0.1  # of an input's spread, in each step: keeps a near-perfect model listening
PAUSE = 100  # steps between calls, after which the state is found afresh
WILD = 25  # times the last reading's surprise, or the usual one: five standard deviations


class Load(NamedTuple):
    drift: np.ndarray  # [D], per second
    bias: np.ndarray  # [Q]


def load_seconds(model: LatentSSM, dt: float, given: float | None) -> float:
    """The time constant of the load's estimate. With infinity, no load is estimated."""
    if given is None:
        return LOAD_STEPS * max(dt, model.timing.stride_dt)
    return given if given == math.inf else readings.positive("load_seconds", given)


def input_noise(dynamics: Dynamics, effects: np.ndarray, seconds: float) -> np.ndarray:
    """The covariance [k, k] that doubt of the inputs adds, given their `effects` [k, m] in a step.

    Without the diagonal, the filter of a quiet sensor would ring at the plant's sampling zeros.
    """
    doubts = INPUT_DOUBT * effects * dynamics.input_scales
    covariance = doubts @ doubts.T * dynamics.model.timing.stride_dt / seconds
    return covariance + 0.3 * np.diag(covariance.diagonal())


class LoadObserver(StateEstimator):
    def __init__(self, model: LatentSSM, dt: float, seconds: float | None) -> None:
        self._load_seconds = load_seconds(model, dt, seconds)
        super().__init__(model, dt=dt)

    def reset(self, mean: None = None, covariance: None = None) -> None:
        super().reset()
        self.load = Load(np.zeros(self.dynamics.size), np.zeros(self.model.spec.coordinates))
        self.ignored = False  # whether the last reading was left out as wild
        self._embed = readings.Embedder(self.model, starts_still=True)
        self._last_surprise, self._followed, self._unread = math.inf, 0.0, 0.0

    @property
    def state(self) -> np.ndarray | None:
        """None before the first reading, and once a long gap has lost the state."""
        return self._belief and self._belief[0]

    def follow(self, action: np.ndarray, streams: list[Tensor] | None, seconds: float) -> None:
        """Take in an observation, or its absence, after `seconds` of `action` [m]."""
        self._action, self._unread = action, self._unread + seconds
        if seconds > PAUSE * max(self._clock.dt, self.model.timing.stride_dt):
            self._belief = None
        self._belief = self._predict(self._belief, action, seconds)
        codes, doubted, self.ignored = self._embed(streams) - self.load.bias, self.ignored, False
        if not np.isfinite(codes).any():
            return
        if self._belief is None:
            self._start(codes)
            return
        innovation, slope, update = self._compare(self._belief, codes)
        surprise, usual = float(update.surprise) / len(innovation), max(1, self._last_surprise)
        self._last_surprise = surprise
        if not doubted and not surprise < WILD * usual:
            self.ignored = True  # if the change is real, the next reading will show it too
        elif surprise > WILD and np.linalg.norm(innovation) > self.dynamics.code_spread:
            self._start(codes)
        else:
            self._belief = self._belief[0] + update.gain @ innovation, update.covariance
            self._followed += self._unread
            # Until the state is known, the corrections say nothing of a load.
            if self._followed >= self.model.timing.lags * self.model.timing.stride_dt:
                self._average_load(np.isfinite(codes), innovation, slope, update.gain)
            self._unread = 0.0

    def _start(self, codes: np.ndarray) -> None:
        self._belief = self._first_belief(codes)
        self._last_surprise, self._followed, self._unread = 1.0, 0.0, 0.0

    def _average_load(
        self, known: np.ndarray, innovation: np.ndarray, slope: np.ndarray, gain: np.ndarray
    ) -> None:
        (drift, bias), seconds = self.load, self._unread
        unloaded = innovation + slope @ drift * seconds + bias[known]
        # With a sensor missing, the gain cannot tell which part of the drift was that sensor's.
        correction = gain @ unloaded if known.all() else drift * seconds + gain @ innovation
        share, left_over = -math.expm1(-seconds / self._load_seconds), bias.copy()
        left_over[known] = unloaded - slope @ correction
        self.load = Load(
            drift + share * (correction / seconds - drift), bias + share * (left_over - bias)
        )

    def _advance(
        self, belief: Gaussian, action: np.ndarray, seconds: float
    ) -> tuple[Gaussian, np.ndarray]:
        (mean, covariance), effects = super()._advance(belief, action, seconds)
        covariance = covariance + input_noise(self.dynamics, effects, seconds)
        return (mean + self.load.drift * seconds, covariance), effects
