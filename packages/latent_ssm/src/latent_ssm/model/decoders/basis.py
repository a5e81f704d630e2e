"""Frames as sums of the principal components of those in the training data."""

import math

import torch
from torch import Tensor

from latent_ssm.data.description import Stream
from latent_ssm.model.decoders.base import FrameDecoder, register_decoder
from latent_ssm.model.layers import mlp, ridge

DECODER_VALUES = 128 * 128  # larger frames are decoded at this size, and then enlarged


@register_decoder("basis")
class BasisDecoder(FrameDecoder):
    """An MLP gives the weights of the training frames' principal components."""

    RANK = 192
    WAVES = 48
    mean: Tensor
    basis: Tensor
    waves: Tensor
    regression: Tensor

    def __init__(self, stream: Stream, coordinates: int) -> None:
        super().__init__(stream, DECODER_VALUES // stream.channels)
        values = math.prod(self.frames.shape)
        self.register_buffer("mean", torch.zeros(values))
        self.register_buffer("basis", torch.zeros(self.RANK, values))
        # Sines of the coordinates let a small network draw edges that move a long way.
        self.register_buffer("waves", 3 * torch.randn(coordinates, self.WAVES) / coordinates**0.5)
        features = coordinates + 2 * self.WAVES
        self.register_buffer("regression", torch.zeros(features, self.RANK))
        self.network = mlp(features, 128, 128, self.RANK, quiet=True)

    def _features(self, codes: Tensor) -> Tensor:
        phases = codes @ self.waves
        return torch.cat([codes, phases.sin(), phases.cos()], -1)

    def start(self, codes: Tensor, targets: Tensor) -> None:
        """Set the basis, and a first guess by least squares, from [N, Q] and [N, C, h, w]."""
        rows, features = targets.flatten(1).cpu(), self._features(codes).cpu().double()
        self.mean.copy_(rows.mean(0))
        rank = min(self.RANK, *rows.shape)
        scores, spread, directions = torch.svd_lowrank(rows - rows.mean(0), rank, niter=1)
        unit = spread[0].clamp(min=1e-9) / len(rows) ** 0.5
        self.basis[:rank] = directions.T * unit
        weights = (scores * spread / unit).double()
        self.regression[:, :rank] = ridge(features, weights, 1 + 1e-4 * len(rows)).float()

    def forward(self, codes: Tensor) -> Tensor:
        features = self._features(codes)
        weights = torch.addmm(self.network(features), features, self.regression)
        return torch.addmm(self.mean, weights, self.basis).view(-1, *self.frames.shape)
