"""Fit the filter's noise levels and alarm threshold to the held-out data that a run keeps."""

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from latent_ssm.control import checks
from latent_ssm.errors import ControlError
from latent_ssm.estimation import kalman
from latent_ssm.model.api import LatentSSM

FLOOR = 1e-10  # a variance near float32's round-off
PIECE = 20  # steps of a filter run in the fit; many short runs go faster than a few long ones
SETTLING = 3  # first steps of a run, in which the starting belief still shows
WORK = 1 << 21  # bounds the fit's steps times the cube of the state's size
ITERATIONS = 25
STRAINS = 5
ALARM_WINDOW = 5
ALARM_MARGIN = 3.0


@dataclass(frozen=True)
class Noise:
    """Covariances in float64. A learned model errs more when it is driven hard or moves fast."""

    process: Tensor  # [D, D], added in `model.dt` seconds at rest
    measurement: Tensor  # [Q, Q]
    growth: Tensor  # [STRAINS], the weights of `strain`
    threshold: float = torch.inf  # of the anomaly score

    def added(self, strains: Tensor, steps: Tensor | float) -> Tensor:
        """The process noise [..., D, D] of so many usual steps."""
        return self.process * (steps * (1 + strains @ self.growth))[..., None, None]


def strain(model: LatentSSM, states: Tensor, actions: Tensor) -> Tensor:
    """[..., STRAINS]: terms in the speed and the standardised action that are zero at rest."""
    size = model.spec.coordinates
    parts = states[..., size : 2 * size], model.actions(actions.float()).double()
    speed, effort = (part.square().sum(-1) / max(1, part.shape[-1]) for part in parts)
    return torch.stack([speed / (speed + 0.01), speed, effort, effort**2, speed * effort], -1)


def anomaly_score(surprises: Tensor) -> Tensor:
    """Of the last few surprises [..., n]. A mean of logarithms lets one bad frame pass."""
    return surprises.log1p().mean(-1).expm1()


_FITTED: weakref.WeakKeyDictionary[LatentSSM, tuple[float, Noise]] = weakref.WeakKeyDictionary()


def fitted_noise(model: LatentSSM) -> Noise:
    """The fit is repeated only when the weights have changed."""
    fingerprint = sum(float(weights.detach().double().sum()) for weights in model.parameters())
    if model not in _FITTED or _FITTED[model][0] != fingerprint:
        with torch.inference_mode(False):
            _FITTED[model] = fingerprint, _fit(model)
    return _FITTED[model][1]


class _Runs:
    """The model linearised along held-out sequences, about the states that it encodes there."""

    @torch.no_grad()
    def __init__(self, model: LatentSSM) -> None:
        codes, actions, dts = checks.validation(model)
        count, size = model.code_lags, model.state_size
        steps = codes.shape[1] - count
        if steps <= SETTLING:
            raise ControlError(
                "The held-out episodes are too short to fit noise levels. Give process_noise and "
                "measurement_noise, or train on longer episodes."
            )
        piece = min(steps, PIECE)
        starts = torch.cartesian_prod(
            torch.arange(len(codes)), torch.arange(0, steps - piece + 1, piece - SETTLING)
        )
        most = min(256, max(4, WORK // (piece * size**3)))
        sequence, first = starts[:: -(-len(starts) // most)].T[..., None, None]
        lags = first + torch.arange(piece + 1)[:, None] + torch.arange(count)  # [W, T + 1, n]
        windows = codes[sequence, lags], *(x[sequence, lags[..., :-1]] for x in (actions, dts))
        states = model.observe(*(x.flatten(0, 1) for x in windows)).unflatten(0, lags.shape[:2])
        applied, seconds = (x[sequence[..., 0], lags[:, :-1, -1]] for x in (actions, dts))
        after, slopes = kalman.step_jacobians(
            model, states[:, :-1].flatten(0, 1), applied.flatten(0, 1), seconds.flatten()
        )
        states = states.double()
        self.slopes = slopes.unflatten(0, seconds.shape)  # [W, T, D, D]
        self.misses = after.unflatten(0, seconds.shape) - states[:, 1:]  # [W, T, D]
        self.readings = windows[0][:, 1:, -1] - states[:, 1:, : codes.shape[-1]]  # [W, T, Q]
        self.strains = strain(model, states[:, :-1], applied)
        self.steps = seconds.double() / model.dt
        if not (self.slopes.isfinite().all() and self.misses.isfinite().all()):
            raise ControlError("The model diverges on its own held-out data. Train it again.")
        misses = self.misses.flatten(0, 1)
        self.usual = misses.T @ misses / len(misses) + FLOOR * torch.eye(size)

    def filter(self, noise: Noise) -> tuple[Tensor, Tensor]:
        """The surprise and log det S, both [W, T'], once the filter has settled."""
        added = noise.added(self.strains, self.steps)
        offset, covariance = torch.zeros_like(self.misses[:, 0]), 10 * self.usual
        results = []
        for slope, miss, reading, extra in zip(
            *(x.unbind(1) for x in (self.slopes, self.misses, self.readings, added)), strict=True
        ):
            offset = (slope @ offset[..., None])[..., 0] + miss
            correction, covariance, *fit = kalman.update(
                slope @ covariance @ slope.mT + extra,
                reading - offset[:, : reading.shape[1]],
                noise.measurement,
            )
            offset = offset + correction
            results.append(torch.stack(fit))
        surprises, volumes = torch.stack(results[SETTLING:], -1)
        return surprises, volumes


def _fit(model: LatentSSM) -> Noise:
    """Maximise the likelihood of the innovations."""
    runs = _Runs(model)
    size, seen = model.state_size, model.spec.coordinates
    root = torch.linalg.cholesky(runs.usual + 0.01 * runs.usual.diag().diag()) / 3
    per_step = float(runs.steps.mean())
    usual_strain = runs.strains.mean((0, 1)) + 1e-9
    free = [
        torch.zeros(shape, dtype=torch.float64, requires_grad=True)
        for shape in ((size, size), (seen,), (STRAINS,))
    ]

    def noise() -> Noise:
        shape, levels, growth = (10 * torch.tanh(values / 10) for values in free)
        factor = root @ (shape.tril(-1) + shape.diag().exp().diag())
        return Noise(
            process=(factor @ factor.T + FLOOR * torch.eye(size)) / per_step,
            measurement=(runs.usual.diag()[:seen] / 9 * (2 * levels).exp() + FLOOR).diag(),
            growth=0.2 * (2 * growth).exp() / usual_strain,
        )

    optimiser = torch.optim.LBFGS(
        free, max_iter=ITERATIONS, tolerance_change=1e-4, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimiser.zero_grad()
        surprises, volumes = runs.filter(noise())
        # The small prior keeps what the data does not settle near its start.
        value = (surprises + volumes).mean() + 1e-3 * sum(x.square().sum() for x in free)
        value.backward()
        return value

    optimiser.step(loss)
    with torch.no_grad():
        best = noise()
        surprises = runs.filter(best)[0] / seen
        worst = anomaly_score(surprises.unfold(1, min(ALARM_WINDOW, surprises.shape[1]), 1)).max()
    return Noise(best.process, best.measurement, best.growth, ALARM_MARGIN * max(1, float(worst)))
