"""The formulas behind the losses. Equation numbers are those of Ulmen et al. 2025.

States and coordinates are [B, T, D]: batch, time and dimension.
"""

import math

import torch
from torch import Tensor

from latent_ssm.model.gaps import mean_of_known


def variance(states: Tensor, enough: float = math.inf, epsilon: float = 1e-4) -> Tensor:
    """Equations 8 and 9: the mean reciprocal of each dimension's spread over the batch.

    Spread beyond `enough` earns nothing. Without that bound a sigmoid is driven to 0 and 1.
    """
    return (1 / ((states.var(0) + epsilon).sqrt().clamp(max=enough) + epsilon)).mean()


def invariance(predicted: Tensor, encoded: Tensor) -> Tensor:
    """Equation 10: the mean squared distance between predicted and encoded states."""
    return (predicted - encoded).square().sum(-1).mean()


def covariance(states: Tensor) -> Tensor:
    """Equation 11 in VICReg's form: centred, and squared so that no sign is rewarded."""
    centred = (states - states.mean(0)).transpose(0, 1)  # [T, B, D]
    matrices = centred.mT @ centred / (len(states) - 1)
    return 2 * matrices.triu(1).square().sum((1, 2)).mean() / states.shape[-1]


def contractive(states: Tensor, observations: list[Tensor]) -> Tensor:
    """Equation 12 for each row [B], from one random projection: unbiased, and one backward pass.

    For independent signs r, the mean of |rᵀJ|² is the squared Frobenius norm of J.
    """
    signs = torch.randint_like(states, 2) * 2 - 1
    gradients = torch.autograd.grad((states * signs).sum(), observations, create_graph=True)
    return torch.stack([g.square().flatten(1).sum(1) for g in gradients]).sum(0)


def lipschitz(stepped: Tensor, states: Tensor, constant: float) -> Tensor:
    """Equations 13 to 15: how far one-step predictions move beyond `constant` times the states."""
    return (stepped.diff(dim=1).abs() - constant * states.diff(dim=1).abs()).relu().mean()


def log_error(predicted: Tensor, encoded: Tensor) -> Tensor:
    """The log of the mean absolute error, averaged over times and dimensions.

    Halving any error then counts the same, so a noisy dimension or a far horizon does not drown
    the rest. Errors above one count logarithmically, so that neither does a diverged forecast.
    """
    return ((predicted - encoded).abs().log1p().mean(0) + 1e-5).log().mean()


def log_error_of_known(predicted: Tensor, encoded: Tensor, spread: Tensor) -> Tensor:
    """The same where `encoded` holds NaN. Few readings are left at a time, so all times are one."""
    misses = ((predicted - encoded.nan_to_num()) / spread).abs().log1p()
    return (mean_of_known(misses, ~encoded.isnan(), (0, 1)) + 1e-5).log().mean()


def whitening(codes: Tensor) -> Tensor:
    """How far coordinates are from zero mean and unit covariance: what stops a collapse."""
    rows = codes.flatten(0, 1)
    mean = rows.mean(0)
    centred = rows - mean
    excess = centred.T @ centred / (len(rows) - 1) - torch.eye(len(mean), device=rows.device)
    return (excess.square().sum() + mean.square().sum()) / len(mean)


def reconstruction_mse(decoded: Tensor, observed: Tensor) -> Tensor:
    """Equation 16, for observations [B, ...]."""
    return (decoded - observed).square().flatten(1).sum(1).mean()


def reconstruction_cosine(decoded: Tensor, observed: Tensor, epsilon: float = 1e-8) -> Tensor:
    """Equation 17, for observations [B, ...]."""
    decoded, observed = decoded.flatten(1), observed.flatten(1)
    lengths = decoded.norm(dim=1) * observed.norm(dim=1)
    return (1 - (decoded * observed).sum(1) / (lengths + epsilon)).mean()
