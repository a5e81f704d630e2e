"""The fitted parameters of the user's equations, each with a standard error.

With J the Jacobian of the simulation errors and Σ their covariance, that of the weights is
(JᵀJ)⁻¹ JᵀΣJ (JᵀJ)⁻¹. Σ comes from the errors themselves, which are far from independent.
"""

import numpy as np
import scipy.linalg
import torch
from torch.nn.utils import parameters_to_vector

from latent_ssm.files import Json
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.equations import Equations
from latent_ssm.training.feed import Feed
from latent_ssm.training.gauss_newton import Simulation

HORIZON, MOST_WINDOWS = 64, 200
MOST_LISTED = 64
WEIGHT_SPREAD = 0.5  # the prior on the filter's and the remainder's weights
UNKNOWN = 10.0  # times its size: the data says nothing of a parameter so uncertain


def estimates(model: LatentSSM, equations: Equations, feed: Feed) -> list[Json]:
    """`feed` holds the training data's frozen codes."""
    deviations = _covariance(model, equations, feed).diagonal()[: len(equations.change)] ** 0.5
    rows, errors = [], iter(zip(deviations.tolist(), equations.units.tolist(), strict=True))
    for name, values in equations.values().items():
        for index, value in np.ndenumerate(values.detach().cpu().numpy()):
            deviation, unit = next(errors)
            error = deviation * unit if deviation < UNKNOWN * max(1, abs(value) / unit) else None
            label = name + (str(list(index)) if values.numel() > 1 else "")
            rows.append({"name": label, "value": float(value), "standard_error": error})
    return rows[:MOST_LISTED]


def _covariance(model: LatentSSM, equations: Equations, feed: Feed) -> np.ndarray:
    """Of `equations.change`, and then of the other weights."""
    pool, lags = feed.pool, model.timing.lags
    horizon = min(HORIZON, feed.most_horizon, int(pool.steps_left.max()) + 1 - lags)
    starts = pool.starts(lags + horizon)
    # Forecasts follow one another, so that no reading is counted twice.
    strides = pool.strides.cpu()[starts]
    lap = (pool.steps_left[starts] - (lags + horizon - 1)) % horizon == 0
    starts = starts[lap & (starts % strides == 0)]
    starts = starts[:: -(-len(starts) // MOST_WINDOWS)]
    every = (*model.layout.parameters(), *model.field.parameters())
    free = [equations.change, *(p for p in every if p.requires_grad and p is not equations.change)]
    simulation = Simulation(model, free, pool.batch(starts.to(pool.device), lags + horizon))

    def errors_of(weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return (simulation.run(weights)[1],) * 2

    found = torch.func.jacfwd(errors_of, has_aux=True)(parameters_to_vector(free).detach())
    slopes, errors = (x.detach().cpu().double().nan_to_num(0, 0, 0).numpy() for x in found)
    scales = 1 / np.sqrt(np.square(errors).mean((0, 1)) + 1e-12)
    slopes, errors = slopes * scales[:, None], errors * scales  # [B, H, Q, P] and [B, H, Q]
    length, size = errors.shape[1], slopes.shape[-1]
    scatter = np.zeros((size, size))
    for misses, own in zip(errors.transpose(2, 0, 1), slopes.transpose(2, 0, 1, 3), strict=True):
        lagged = [
            (misses[:, k:] * misses[:, : length - k]).sum() / misses.size for k in range(length)
        ]
        scatter += own.reshape(-1, size).T @ (scipy.linalg.toeplitz(lagged) @ own).reshape(-1, size)
    known = np.arange(size) >= len(equations.change)
    prior = np.diag(np.where(known, WEIGHT_SPREAD**-2, (10 * UNKNOWN) ** -2))
    inverse = np.linalg.inv(slopes.reshape(-1, size).T @ slopes.reshape(-1, size) + prior)
    return np.asarray(inverse @ (scatter + prior) @ inverse)
