"""An extended Kalman filter on the latent ODE."""

import math
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latent_ssm.control import checks
from latent_ssm.control.history import Clock, one_action, one_observation
from latent_ssm.data.angles import wrap
from latent_ssm.errors import ControlError
from latent_ssm.estimation import kalman
from latent_ssm.estimation.noise import (
    ALARM_MARGIN,
    ALARM_WINDOW,
    FLOOR,
    STRAINS,
    Noise,
    anomaly_score,
    fitted_noise,
    strain,
)
from latent_ssm.model import arguments
from latent_ssm.model.api import LatentSSM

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
        process_noise: Any = None,
        measurement_noise: Any = None,
        threshold: float | None = None,
        dt: float | None = None,
    ) -> None:
        self.model = model = checks.on_cpu(model)
        self._clock = Clock(model.dt if dt is None else dt)
        self._seen = model.spec.coordinates
        given: dict[str, Any] = {}
        if process_noise is not None:
            given["process"] = kalman.as_covariance(
                "process_noise", process_noise, model.state_size
            )
            given["growth"] = torch.zeros(STRAINS, dtype=torch.float64)
        if measurement_noise is not None:
            given["measurement"] = kalman.as_covariance(
                "measurement_noise", measurement_noise, self._seen, definite=True
            )
        if process_noise is None or measurement_noise is None:
            self.noise = replace(fitted_noise(model), **given)
        else:
            self.noise = Noise(**given, threshold=ALARM_MARGIN * STILL_GAUSSIAN)
        self.threshold = checks.positive(
            "threshold", self.noise.threshold if threshold is None else threshold
        )
        self._states = model.samples["states"].double()
        self.reset()

    def reset(self, mean: Any = None, covariance: Any = None) -> None:
        """Start anew, from the data's spread or from your belief at the time of the next step."""
        if (mean is None) != (covariance is None):
            raise ControlError("Give reset both mean and covariance, or neither.")
        size = self.model.state_size
        self._belief: tuple[Tensor, Tensor] | None = None
        self._widest = LOST * (self._states.var(0).sum() + self.noise.process.trace())
        if mean is not None:
            start = arguments.as_tensor("mean", mean, (size,)).detach().cpu().double()
            self._belief = start, kalman.as_covariance("covariance", covariance, size)
            self._widest = self._widest + LOST * self._belief[1].trace()
        self._clock.now, self._started = None, False
        self._surprises = deque([0.0] * ALARM_WINDOW, ALARM_WINDOW)
        frames = (self.model.span - 1) * self.model.timing.stride + 1
        self._recent: deque[list[Tensor]] = deque(maxlen=frames)

    @property
    def belief(self) -> Belief:
        mean, covariance = self._belief or _moments(self._states)
        score = float(anomaly_score(torch.tensor(self._surprises)))
        return Belief(mean.numpy().copy(), covariance.numpy().copy(), score, score > self.threshold)

    @torch.no_grad()
    def step(self, action: Any, observation: Any = None, time: float | None = None) -> Belief:
        """Move on under `action`, applied since the last call, and take in `observation`.

        `observation` is None where one is missing. `time` is the present in seconds. The first
        call has no past, so its action is ignored and may be None.
        """
        streams = None if observation is None else one_observation(self.model, observation)
        seconds = self._clock.until(time)
        if self._started:
            applied = one_action(self.model, action)
            self._belief = self._predict(self._belief, applied, seconds)
        self._clock.move(time)
        self._started = True
        if streams is None:
            self._recent.clear()
        else:
            self._recent.append(streams)
        if len(self._recent) == self._recent.maxlen:
            window = list(self._recent)[:: self.model.timing.stride]
            stacks = [torch.stack(frames, 1) for frames in zip(*window, strict=True)]
            self._measure(self.model.embed(stacks)[0, 0].double())
        return self.belief

    def _measure(self, code: Tensor) -> None:
        if self._belief is None:
            # Speeds and hidden states start as those of the data that looks most alike.
            distances = (self._states[:, : self._seen] - code).norm(dim=1)
            mean, covariance = _moments(self._states[distances.argsort()[:PRIOR_NEIGHBOURS]])
            mean[: self._seen] = code
            covariance[: self._seen], covariance[:, : self._seen] = 0, 0
            covariance[: self._seen, : self._seen] = self.noise.measurement
            self._belief = mean, covariance
            return
        mean, covariance = self._belief
        correction, covariance, surprise, _ = kalman.update(
            covariance, code - mean[: self._seen], self.noise.measurement
        )
        self._belief = mean + correction, covariance
        self._surprises.append(float(surprise) / self._seen)

    def _predict(
        self, belief: tuple[Tensor, Tensor] | None, action: Tensor, seconds: float
    ) -> tuple[Tensor, Tensor] | None:
        """None once the state is lost, so that the next observation starts afresh."""
        model = self.model
        pieces = max(1, math.ceil(seconds / model.timing.stride_dt - 0.25))
        if belief is None:
            return None
        if pieces > 1:
            model.substeps_for(seconds)  # refuses a gap that would take minutes to cross
        mean, covariance = belief
        for _ in range(pieces):
            noise = self.noise.added(strain(model, mean, action), seconds / pieces / model.dt)
            mean, covariance = kalman.predict(
                model, mean, covariance, action, seconds / pieces, noise
            )
            if not (covariance.trace() < self._widest and mean.isfinite().all()):
                return None
        return mean, covariance

    @torch.no_grad()
    def forecast(
        self, future_actions: Any = None, dt: float | None = None, *, steps: int | None = None
    ) -> Belief:
        """The beliefs after each of `future_actions` [H, m]. With no inputs, give `steps`."""
        seconds = self._clock.dt if dt is None else checks.positive("dt", dt)
        length = "H" if steps is None else checks.positive("steps", steps, whole=True)
        actions = arguments.action_tensor(
            self.model.description.actions, future_actions, (length,), "future_actions"
        )
        belief, beliefs = self._belief, []
        for action in actions.cpu():
            belief = self._predict(belief, action, seconds)
            beliefs.append(belief or _moments(self._states))
        means, covariances = (torch.stack(parts).numpy() for parts in zip(*beliefs, strict=True))
        return Belief(means, covariances)

    @torch.no_grad()
    def bands(self, belief: Belief, level: float = 0.95) -> dict[str, Band]:
        """Where each sensor's reading and each label lies with probability `level`, by name."""
        if not 0 < level < 1:
            raise ControlError(f"level is {level}; expected a probability, such as 0.95.")
        model, size = self.model, self.model.state_size
        means = torch.from_numpy(belief.mean).reshape(-1, 1, size)
        covariances = torch.from_numpy(belief.covariance).reshape(-1, size, size).clone()
        covariances[:, : self._seen, : self._seen] += self.noise.measurement
        axes = torch.stack([kalman.spread_axes(covariance) for covariance in covariances])
        points = torch.cat([means, means + axes, means - axes], 1).float()  # [H, 1 + 2 D, D]
        width = float(torch.special.ndtri(torch.tensor((1 + level) / 2, dtype=torch.float64)))
        # The readout's own error in each label, which no filter can remove.
        residuals = () if model.readout is None else model.readout.residual
        misreading = {
            x.name: float(r) for x, r in zip(model.description.labels, residuals, strict=False)
        }
        bands = {}
        for name, period, values in _quantities(model, points):
            centre, offsets = values[:, 0], values[:, 1:] - values[:, :1]
            offsets = wrap(offsets, period) if period else offsets
            half = width * np.sqrt(np.square(offsets).sum(1) / 2 + misreading.get(name, 0) ** 2)
            ends = centre, centre - half, centre + half
            bands[name] = Band(*(end.reshape(belief.mean.shape[:-1]) for end in ends))
        if not bands:
            raise ControlError(
                "Bands are for sensors and labels, and this model has neither. Decode states "
                "drawn from belief.mean and belief.covariance instead."
            )
        return bands


def _moments(states: Tensor) -> tuple[Tensor, Tensor]:
    size = states.shape[1]
    return states.mean(0), states.T.cov().view(size, size) + FLOOR * torch.eye(size)


def _quantities(model: LatentSSM, states: Tensor) -> list[tuple[str, float | None, np.ndarray]]:
    """The name, period and values [...] of each sensor and label, at states [..., D]."""
    found = []
    for index in model.decodable("vector"):
        stream = model.description.streams[index]
        columns = model.restore(model.output(states), index).movedim(-1, 0).double().numpy()
        found += list(zip(stream.column_names, stream.column_periods, columns, strict=True))
    if model.readout is not None:
        values = model.read_labels(states)
        found += [
            (label.name, label.period, values[label.name].double().numpy())
            for label in model.description.labels
        ]
    return found
