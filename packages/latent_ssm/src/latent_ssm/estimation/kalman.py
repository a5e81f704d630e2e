"""The algebra of a Kalman filter, in float64, on any leading batch axes."""

from typing import NamedTuple

import numpy as np

from latent_ssm.errors import ControlError
from latent_ssm.model import arguments
from latent_ssm.model.arguments import Values


class Update(NamedTuple):
    gain: np.ndarray  # [..., D, Q]
    covariance: np.ndarray  # [..., D, D], after the reading
    surprise: np.ndarray  # [...]: eᵀ S⁻¹ e
    innovation_covariance: np.ndarray  # S, [..., Q, Q]


def as_covariance(name: str, values: Values, size: int, definite: bool = False) -> np.ndarray:
    """A symmetric matrix [size, size], from itself, its diagonal or one number."""
    matrix = arguments.as_tensor(name, values).detach().cpu().double().numpy()
    if matrix.shape in ((), (size,)):
        matrix = matrix * np.eye(size)
    arguments.check_shape(name, matrix.shape, (size, size))
    least, scale = np.linalg.eigvalsh(matrix)[0], np.abs(matrix).max()
    if np.abs(matrix - matrix.T).max() > 1e-6 * scale or (
        least <= 0 if definite else least < -1e-6 * scale
    ):
        raise ControlError(
            f"{name} must be symmetric and positive {'' if definite else 'semi-'}definite; its "
            f"smallest eigenvalue is {least:.3g}."
        )
    return (matrix + matrix.T) / 2


def spread_axes(covariance: np.ndarray) -> np.ndarray:
    """Rows [..., D, D] along the principal axes, each one standard deviation long."""
    variances, axes = np.linalg.eigh(covariance)
    return np.sqrt(variances.clip(min=0))[..., None] * axes.swapaxes(-1, -2)


def update(
    covariance: np.ndarray, slope: np.ndarray, innovation: np.ndarray, noise: np.ndarray
) -> Update:
    """Take in a reading that was off by `innovation` e [..., Q], with Jacobian H [..., Q, D].

    S = H P Hᵀ + R and K = P Hᵀ S⁻¹. The covariance becomes (I - K H) P (I - K H)ᵀ + K R Kᵀ.
    """
    cross = slope @ covariance
    spread = cross @ slope.swapaxes(-1, -2) + noise
    solved = np.linalg.solve(spread, np.concatenate([cross, innovation[..., None]], -1))
    gain = solved[..., :-1].swapaxes(-1, -2)
    rest = np.eye(covariance.shape[-1]) - gain @ slope
    after = rest @ covariance @ rest.swapaxes(-1, -2) + gain @ noise @ solved[..., :-1]
    surprise = (innovation * solved[..., -1]).sum(-1)
    return Update(gain, (after + after.swapaxes(-1, -2)) / 2, surprise, spread)
