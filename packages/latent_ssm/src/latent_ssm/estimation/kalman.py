"""The two steps of an extended Kalman filter, in float64, on any leading batch axes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from latent_ssm.errors import ControlError
from latent_ssm.model import arguments
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.jacobians import with_jacobians


def as_covariance(name: str, values: Any, size: int, definite: bool = False) -> Tensor:
    """A symmetric matrix [size, size], from itself, its diagonal or one number."""
    matrix = arguments.as_tensor(name, values).detach().cpu().double()
    if matrix.shape in ((), (size,)):
        matrix = matrix.expand(size).diag()
    arguments.check_shape(name, matrix.shape, (size, size))
    least, scale = torch.linalg.eigvalsh(matrix)[0], matrix.abs().max()
    if (matrix - matrix.T).abs().max() > 1e-6 * scale or (
        least <= 0 if definite else least < -1e-6 * scale
    ):
        raise ControlError(
            f"{name} must be symmetric and positive {'' if definite else 'semi-'}definite; its "
            f"smallest eigenvalue is {least:.3g}."
        )
    return (matrix + matrix.T) / 2


def step_jacobians(
    model: LatentSSM, states: Tensor, actions: Tensor, dts: Tensor, substeps: int | None = None
) -> tuple[Tensor, Tensor]:
    """`model.step` [B, D] and its Jacobian [B, D, D]."""
    step = partial(model.step, substeps=substeps)
    after, slopes = with_jacobians(step, states, actions, dts, wanted=1)
    return after.double(), slopes.double()


def spread_axes(covariance: Tensor) -> Tensor:
    """Rows [D, D] along the principal axes, each one standard deviation long."""
    variances, axes = torch.linalg.eigh(covariance)
    return (axes * variances.clamp(min=0).sqrt()).T


def predict(
    model: LatentSSM, mean: Tensor, covariance: Tensor, action: Tensor, dt: float, noise: Tensor
) -> tuple[Tensor, Tensor]:
    """m ← step(m) and P ← F P Fᵀ + Q + Σ cᵢ cᵢᵀ / 2, for one belief.

    cᵢ is the step's second difference along axis i of P. It is zero for a linear system, and
    otherwise keeps a wide belief from trusting a linearisation that is too narrow for it.
    """
    substeps, axes = model.substeps_for(dt), spread_axes(covariance)
    (after,), (slope,) = step_jacobians(
        model, mean[None], action[None], torch.tensor([dt]), substeps
    )
    around = torch.cat([mean + axes, mean - axes]).float()
    moved = model.step(
        around, action.expand(len(around), -1), torch.full((len(around),), dt), substeps
    )
    bends = moved.double().unflatten(0, (2, -1)).sum(0) - 2 * after
    return after, slope @ covariance @ slope.T + noise + bends.T @ bends / 2


def update(
    covariance: Tensor, innovation: Tensor, noise: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Measure the state's first Q numbers, which were off by `innovation` e [..., Q].

    With S = H P Hᵀ + R and K = P Hᵀ S⁻¹, returns the mean's correction K e, the covariance
    (I - K H) P (I - K H)ᵀ + K R Kᵀ, the surprise eᵀ S⁻¹ e, and log det S.
    """
    seen, size = innovation.shape[-1], covariance.shape[-1]
    root = torch.linalg.cholesky(covariance[..., :seen, :seen] + noise)
    both = torch.cat([covariance[..., :seen, :], innovation[..., None]], -1)
    solved = torch.cholesky_solve(both, root)
    gain, weighted = solved[..., :size].mT, solved[..., size]
    rest = torch.eye(size, dtype=gain.dtype) - torch.nn.functional.pad(gain, (0, size - seen))
    after = rest @ covariance @ rest.mT + gain @ noise @ gain.mT
    return (
        (gain @ innovation[..., None])[..., 0],
        (after + after.mT) / 2,
        (innovation * weighted).sum(-1),
        2 * root.diagonal(dim1=-2, dim2=-1).log().sum(-1),
    )
