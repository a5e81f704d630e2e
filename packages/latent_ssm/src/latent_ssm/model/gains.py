"""The gains of a Kalman filter along a history, for whichever readings it holds."""

from typing import NamedTuple

import torch
from torch import Tensor


class NoisyLinear(NamedTuple):
    """x ← A x + w and y = C x + v, from one reading to the next."""

    transition: Tensor  # [D, D]
    sensing: Tensor  # [Q, D]
    first_covariance: Tensor  # [D, D]
    process_noise: Tensor  # [D, D]
    sensor_noise: Tensor  # [Q, Q]


def kalman_gains(model: NoisyLinear, known: Tensor) -> Tensor:
    """[..., n, D, Q], which is zero for the readings that are not `known` [..., n, Q]."""
    step, covariance, noise = model.transition, model.first_covariance, model.sensor_noise
    eye, gains = torch.eye(len(step)).to(step), []
    for sensing in torch.where(known[..., None], model.sensing, 0).unbind(-3):
        seen = sensing @ covariance
        gains.append(gain := _solve(seen @ sensing.mT + noise, seen).mT)
        kept = eye - gain @ sensing
        covariance = step @ (kept @ covariance @ kept.mT + gain @ noise @ gain.mT) @ step.T
        covariance = covariance + model.process_noise
    return torch.stack(gains, -3)


def _solve(matrix: Tensor, right: Tensor) -> Tensor:
    """`matrix` is positive definite. A model's own filter is in float32, and must export."""
    if matrix.dtype == torch.float64:
        return torch.linalg.solve_ex(matrix, right).result  # type: ignore[no-any-return]
    both, size = torch.cat([matrix, right], -1), matrix.shape[-1]
    for k, axis in enumerate(torch.eye(size).to(matrix)[..., None].unbind()):
        row = both[..., k, None, :] / both[..., k, None, k, None]
        both = both - (both[..., k, None] - axis) * row
    return both[..., size:]
