"""Find how many coordinates a moving picture has, and a first guess at them, in closed form.

This is slow feature analysis, one coordinate at a time. Each is the smoothest part of the features
that the earlier ones leave unexplained, so a second moving part is found before the square of the
first, which is slower but says nothing new.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from latent_ssm.model.layers import ridge, spread_out

FEATURES = 48
SAMPLE = 3000
LARGE = 0.03  # variance of a large pattern, as a share of the largest
RIDGES = (1.0, 0.03, 0.001)  # from large patterns in the picture to fine ones


class Coordinates(NamedTuple):
    guess: Tensor  # [N, Q], of unit variance
    residuals: Tensor  # [N, Q]: the part of each that the earlier ones leave unexplained
    trusted: Tensor  # []: whether all are large patterns in the picture
    found: int  # how many the data asked for


def unexplained(features: Tensor, known: Tensor, sample: Tensor) -> Tensor:
    """What is left of features [N, K] after a smooth regression on the coordinates [N, Q]."""
    points = known[sample]
    centres, gap = spread_out(points, 1 + min(len(known) // 25, 40 * known.shape[1]))
    width = 3 * gap.clamp(min=1e-3)
    bumps = (-0.5 * (torch.cdist(known, points[centres]) / width) ** 2).exp()
    basis = torch.cat([bumps, known, torch.ones(len(known), 1)], 1)
    left: Tensor = features - basis @ ridge(basis, features, 1e-6 * len(basis))
    size = left.norm(dim=1, keepdim=True).clamp(min=1e-12)
    return left * (size.quantile(0.98) / size).clamp(max=1)  # a few odd frames must not lead


def _scatter_among_neighbours(left: Tensor, known: Tensor, sample: Tensor) -> Tensor:
    """The covariance of `left` between frames of other times that have nearly equal coordinates.

    Unlike the plain covariance, it leaves out what the regression merely failed to fit.
    """
    distances = torch.cdist(known[sample].float(), known[sample].float())
    distances[(sample[:, None] - sample).abs() < 10] = math.inf
    rank = min(8, len(known) // 200 + 1)  # not the nearest, which may be the very same picture
    neighbours = sample[distances.topk(rank, largest=False).indices[:, -1]]
    differences = left[sample] - left[neighbours]
    return differences.T @ differences / (2 * len(sample))


def _smoothest(signal: Tensor, roughness: Tensor) -> Tensor:
    """[K, ridges]: the unit direction with the most signal for its roughness, at each ridge."""
    strongest = torch.linalg.eigh(signal)[1][:, -1]
    floor = strongest @ roughness @ strongest + 1e-9 * roughness.trace() + 1e-30
    directions = []
    for penalty in RIDGES:
        factor = torch.linalg.cholesky(roughness + penalty * floor * torch.eye(len(signal)))
        whiten = torch.linalg.inv(factor)
        directions.append(whiten.T @ torch.linalg.eigh(whiten @ signal @ whiten.T)[1][:, -1])
    return torch.nn.functional.normalize(torch.stack(directions, 1), dim=0)


def find_coordinates(features: Tensor, triples: Tensor, count: int | None = None) -> Coordinates:
    """`features` [N, K] are in order of time, strongest first and of spread 1 at most.

    `triples` are the rows that start three consecutive frames. `count` overrides the number found.
    """
    features = features[:, : max(FEATURES, count or 0)].double()
    features = features - features.mean(0)
    rows = len(features)
    sample = torch.randperm(rows)[:SAMPLE]
    # Each further coordinate needs about twice the data to tell it from chance.
    most = min(features.shape[1], max(2, round(math.log2(rows / 64))))
    known, residuals = features[:, :0], features[:, :0]
    left, signal = features, features.T @ features / rows
    smooth_enough, found, large = 0.0, None, []
    # The search goes on past `count`, to tell whether the data has more.
    while known.shape[1] < max(count or 0, 0 if found else most):
        if known.shape[1]:
            left = unexplained(features, known, sample)
            signal = _scatter_among_neighbours(left, known, sample)
        bends = left[triples] - 2 * left[triples + 1] + left[triples + 2]
        roughness = bends.T @ bends / (6 * len(bends))  # equals the variance, for white noise
        directions = _smoothest(signal, roughness)
        strength = (signal @ directions * directions).sum(0)
        smoothness = strength / (roughness @ directions * directions).sum(0).clamp(min=1e-30)
        # A faint pattern must be clearly smooth, or it is more likely a flaw of the camera.
        usable = (smoothness > torch.where(strength > LARGE, 2.0, smooth_enough)) & (
            strength > 1e-6
        )
        usable &= strength > 0.5 * (left @ directions).var(0)
        if not known.shape[1]:
            smooth_enough = float((smoothness[0] ** (1 / 3)).clamp(6, 12))
        elif not usable.any() and found is None:
            found = known.shape[1]
            if found >= (count or 0):
                break
        usable |= ~usable.any()
        choice = int((usable & (smoothness >= smoothness[usable].max() / 3)).int().argmax())
        guess, new = features @ directions[:, choice], left @ directions[:, choice]
        guess = guess - known @ (known.T @ guess / rows)
        if strength[choice] < 0.02 * guess.var():
            guess = new  # the linear feature adds almost nothing to the earlier ones
        large.append(bool(strength[choice] > LARGE))
        known = torch.column_stack([known, guess / guess.std().clamp(min=1e-12)])
        residuals = torch.column_stack([residuals, new / new.std().clamp(min=1e-12)])
    found = min(most, found or known.shape[1])
    kept = count or found
    guess, residuals = known[:, :kept].float(), residuals[:, :kept].float()
    return Coordinates(guess, residuals, torch.tensor(all(large[:kept])), found)
