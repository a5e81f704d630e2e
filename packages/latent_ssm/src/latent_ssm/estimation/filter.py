"""An extended Kalman filter on the latent ODE."""

import math
from collections import deque
from dataclasses import dataclass, field, replace

import numpy as np
import scipy.special
import torch
from torch import Tensor

from latent_ssm.data.angles import wrap
from latent_ssm.errors import ControlError
from latent_ssm.estimation import kalman, readings
from latent_ssm.estimation.dynamics import Dynamics
from latent_ssm.estimation.noise import (
    ALARM_MARGIN,
    ALARM_WINDOW,
    FLOOR,
    GROWTH_TERMS,
    Noise,
    activity,
    anomaly_score,
    fitted_noise,
)
from latent_ssm.estimation.outputs import Outputs
from latent_ssm.model import arguments
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.arguments import Values

Gaussian = tuple[np.ndarray, np.ndarray]  # a mean [D] and a covariance [D, D]

PRIOR_NEIGHBOURS = 100
LOST = 100  # times the data's variance: a belief this wide knows less than the data alone
STILL_GAUSSIAN = 3.0  # the anomaly score that noise of the stated size all but never passes


@dataclass(frozen=True)
class Belief:
    """A Gaussian over the state. A forecast's has a leading axis of steps."""

    mean: np.ndarray  # [D]
    covariance: np.ndarray  # [D, D]
    anomaly: float = 0.0  # about 1 or less while the machine behaves as it did in the data
    alarm: bool = False
    action: np.ndarray | None = field(default=None, repr=False)  # [m], that led to it


@dataclass(frozen=True)
class Band:
    """In the user's units. Around an angle, `low` and `high` are not wrapped."""

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


class StateEstimator:
    """Follows the state through noisy, missing and unevenly timed observations.

    The noise levels are fitted to the run's held-out data unless they are given:
    `process_noise` [D, D] is what `model.dt` seconds add, and `measurement_noise` [Q, Q] is that
    of the coordinates. Each may be a number, a diagonal or a matrix.
    """

    def __init__(
        self,
        model: LatentSSM,
        *,
        process_noise: Values = None,
        measurement_noise: Values = None,
        threshold: float | None = None,
        dt: float | None = None,
    ) -> None:
        self.model = model = readings.on_cpu(model)
        self.dynamics = Dynamics(model)
        self._clock = readings.Clock(model.dt if dt is None else dt)
        given: dict[str, Tensor] = {}
        if process_noise is not None:
            process = kalman.as_covariance("process_noise", process_noise, model.state_size)
            given = {"process": torch.tensor(process), "growth": torch.zeros(GROWTH_TERMS).double()}
        if measurement_noise is not None:
            size = model.spec.coordinates
            matrix = kalman.as_covariance("measurement_noise", measurement_noise, size, True)
            given["measurement"] = torch.tensor(matrix)
        if process_noise is None or measurement_noise is None:
            self.noise = replace(fitted_noise(model), **given)  # type: ignore[arg-type]
        else:
            self.noise = Noise(**given, threshold=ALARM_MARGIN * STILL_GAUSSIAN)
        self.threshold = readings.positive(
            "threshold", self.noise.threshold if threshold is None else threshold
        )
        states = self.dynamics.states
        self._data = states.mean(0), _moments(states - states.mean(0))
        self.reset()

    def reset(self, mean: Values = None, covariance: Values = None) -> None:
        """Start anew, from the data's spread or from your belief at the time of the next step."""
        if (mean is None) != (covariance is None):
            raise ControlError("Give reset both mean and covariance, or neither.")
        size = self.model.state_size
        self._belief: Gaussian | None = None
        self._widest = LOST * (self._data[1].trace() + float(self.noise.process.trace()))
        if mean is not None:
            start = arguments.as_tensor("mean", mean, (size,)).detach().cpu().double().numpy()
            self._belief = start, kalman.as_covariance("covariance", covariance, size)
            self._widest += LOST * self._belief[1].trace()
        self._clock.now, self._started = None, False
        self._action = self.dynamics.points[:, size:].mean(0)
        self._surprises = deque([0.0] * ALARM_WINDOW, ALARM_WINDOW)
        self._embed = readings.Embedder(self.model, starts_still=False)

    @property
    def belief(self) -> Belief:
        mean, covariance = self._belief or self._data
        score = float(anomaly_score(np.array(self._surprises)))
        return Belief(mean.copy(), covariance.copy(), score, score > self.threshold, self._action)

    def step(self, action: Values, observation: Values = None, time: float | None = None) -> Belief:
        """Move on under `action`, applied since the last call, and take in `observation`.

        `observation` is None where one is missing, and a missing sensor is NaN. `time` is the
        present in seconds. The first call has no past, so its action is ignored and may be None.
        """
        streams = None if observation is None else readings.one_observation(self.model, observation)
        seconds = self._clock.until(time)
        if self._started:
            self._action = readings.one_action(self.model, action)
            self._belief = self._predict(self._belief, self._action, seconds)
        self._clock.move(time)
        self._started = True
        codes = self._embed(streams)
        if np.isfinite(codes).any() and self._belief is None:
            self._belief = self._first_belief(codes)
        elif np.isfinite(codes).any() and self._belief is not None:
            innovation, _, update = self._compare(self._belief, codes)
            self._belief = self._belief[0] + update.gain @ innovation, update.covariance
            self._surprises.append(float(update.surprise) / len(innovation))
        return self.belief

    def _first_belief(self, codes: np.ndarray) -> Gaussian:
        """The machine is taken to be still, with the doubt that the data most like it shows."""
        dynamics = self.dynamics
        alike = np.nansum(np.square(dynamics.codes - codes), 1).argsort()[:PRIOR_NEIGHBOURS]
        whole = np.where(np.isfinite(codes), codes, dynamics.codes[alike].mean(0))
        mean = dynamics.still(whole, dynamics.points[alike, dynamics.size :].mean(0))
        mean = mean if np.isfinite(mean).all() else self._data[0]
        offsets = dynamics.states[alike] - dynamics.states[alike].mean(0)
        innovation, _, update = self._compare((mean, _moments(offsets)), codes)
        return mean + update.gain @ innovation, update.covariance

    def _compare(
        self, belief: Gaussian, codes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, kalman.Update]:
        """The innovation, its Jacobian and the update, for those of `codes` [Q] that are known."""
        known, point = np.isfinite(codes), np.append(belief[0], self._action)
        shown, slope = self.dynamics.linearise(self.model.output, point)
        innovation, slope = (codes - shown)[known], slope[known, : self.dynamics.size]
        noise = self.noise.measurement.numpy()[known][:, known]
        return innovation, slope, kalman.update(belief[1], slope, innovation, noise)

    def _predict(
        self, belief: Gaussian | None, action: np.ndarray, seconds: float
    ) -> Gaussian | None:
        """None once the state is lost, so that the next observation starts afresh."""
        pieces = max(1, math.ceil(seconds / self.model.timing.stride_dt - 0.25))
        if belief is None:
            return None
        if pieces > 1:
            self.model.substeps_for(seconds)  # refuses a gap that would take minutes to cross
        for _ in range(pieces):
            belief = self._advance(belief, action, seconds / pieces)[0]
            if not (belief[1].trace() < self._widest and np.isfinite(belief[0]).all()):
                return None
        return belief

    def _advance(
        self, belief: Gaussian, action: np.ndarray, seconds: float
    ) -> tuple[Gaussian, np.ndarray]:
        """m ← step(m) and P ← F P Fᵀ + Q + Σ cᵢ cᵢᵀ / 2. Also returns the inputs' Jacobian.

        cᵢ is the step's second difference along axis i of P. It is zero for a linear system, and
        otherwise keeps a wide belief from trusting a linearisation that is too narrow for it.
        """
        dynamics, size, (mean, covariance) = self.dynamics, self.dynamics.size, belief
        point = np.append(mean, action)
        axes = np.concatenate([dynamics.nudges, np.zeros((size, len(point)))])
        axes[-size:, :size] = kalman.spread_axes(covariance)
        after, first, second = dynamics.differences(dynamics.step(seconds), point, axes)
        slopes, bends = dynamics.slopes(first[:-size]), second[-size:]
        noise = self.noise.added(activity(dynamics, point, after, seconds), seconds / self.model.dt)
        covariance = slopes[:, :size] @ covariance @ slopes[:, :size].T + bends.T @ bends / 2
        return (after, covariance + noise), slopes[:, size:]

    def forecast(
        self, future_actions: Values = None, dt: float | None = None, *, steps: int | None = None
    ) -> Belief:
        """The beliefs after each of `future_actions` [H, m]. With no inputs, give `steps`."""
        seconds = self._clock.dt if dt is None else readings.positive("dt", dt)
        length = "H" if steps is None else readings.count("steps", steps)
        vectors = arguments.action_tensor(
            self.model.description.actions, future_actions, (length,), "future_actions"
        )
        actions, belief, beliefs = vectors.detach().cpu().double().numpy(), self._belief, []
        for action in actions:
            belief = self._predict(belief, action, seconds)
            beliefs.append(belief or self._data)
        means, covariances = map(np.stack, zip(*beliefs, strict=True))
        return Belief(means, covariances, action=actions)

    @torch.no_grad()
    def bands(self, belief: Belief, level: float = 0.95) -> dict[str, Band]:
        """Where each sensor's reading and each label lies with probability `level`, by name."""
        if not 0 < level < 1:
            raise ControlError(f"level is {level}; expected a probability, such as 0.95.")
        model, outputs = self.model, Outputs(self.model)
        if not outputs.names:
            raise ControlError(
                "Bands are for sensors and labels, and this model has neither. Decode states "
                "drawn from belief.mean and belief.covariance instead."
            )
        # The mean, then a point either way along each axis of the state and of the readings' noise.
        size, seen = model.state_size, model.spec.coordinates
        axes = np.zeros((*belief.mean.shape[:-1], size + seen, size + seen))
        axes[..., :size, :size] = kalman.spread_axes(belief.covariance)
        axes[..., size:, size:] = kalman.spread_axes(self.noise.measurement.numpy())
        offsets = torch.tensor(np.concatenate([0 * axes[..., :1, :], axes, -axes], -2)).float()
        states = torch.tensor(belief.mean[..., None, :]).float() + offsets[..., :size]
        action = None
        if belief.action is not None:
            action = torch.tensor(belief.action[..., None, :]).expand(*states.shape[:-1], -1)
        values = outputs(states, model.output(states, action) + offsets[..., size:]).numpy()
        width, bands = scipy.special.ndtri((1 + level) / 2), {}
        for output, column in zip(outputs.each, np.moveaxis(values, -1, 0), strict=True):
            centre, changes = column[..., 0], column[..., 1:] - column[..., :1]
            variance = np.square(wrap(changes, output.period) if output.period else changes).sum(-1)
            if output.stream is None and model.readout:  # its own error, which no filter removes
                variance = variance + 2 * float(model.readout.residual[output.column]) ** 2
            half = width * np.sqrt(variance / 2)
            bands[output.name] = Band(*map(np.asarray, (centre, centre - half, centre + half)))
        return bands


def _moments(offsets: np.ndarray) -> np.ndarray:
    return offsets.T @ offsets / len(offsets) + FLOOR * np.eye(offsets.shape[1])
