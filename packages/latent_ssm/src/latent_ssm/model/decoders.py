"""From coordinates back to observations. Decoders train after the encoder is frozen."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from latent_ssm.data.description import Stream
from latent_ssm.model.encoders import (
    ENCODER_PIXELS,
    PAPER_CHANNELS,
    PAPER_STRIDES,
    PaperEncoder,
    paper_grid,
)
from latent_ssm.model.images import Frames
from latent_ssm.model.layers import mlp, ridge

DECODER_VALUES = 128 * 128  # larger frames are decoded at this size, and then enlarged


class BasisDecoder(nn.Module):
    """An MLP gives the weights of the training frames' principal components."""

    RANK = 192
    WAVES = 48
    mean: Tensor
    basis: Tensor
    waves: Tensor
    guess: Tensor

    def __init__(self, stream: Stream, coordinates: int) -> None:
        super().__init__()
        self.frames = Frames(stream, DECODER_VALUES // stream.channels)
        values = math.prod(self.frames.shape)
        self.register_buffer("mean", torch.zeros(values))
        self.register_buffer("basis", torch.zeros(self.RANK, values))
        # Sines of the coordinates let a small network draw edges that move a long way.
        self.register_buffer("waves", 3 * torch.randn(coordinates, self.WAVES) / coordinates**0.5)
        features = coordinates + 2 * self.WAVES
        self.register_buffer("guess", torch.zeros(features, self.RANK))
        self.network = mlp(features, 128, 128, self.RANK, quiet=True)

    def _features(self, codes: Tensor) -> Tensor:
        phases = codes @ self.waves
        return torch.cat([codes, phases.sin(), phases.cos()], -1)

    def fit(self, codes: Tensor, frames: Tensor) -> None:
        """Set the basis, and a first guess by least squares, from [N, Q] and [N, C, h, w]."""
        rows, features = frames.flatten(1).cpu(), self._features(codes).cpu().double()
        self.mean.copy_(rows.mean(0))
        rank = min(self.RANK, *rows.shape)
        scores, spread, directions = torch.svd_lowrank(rows - rows.mean(0), rank, niter=1)
        unit = spread[0].clamp(min=1e-9) / len(rows) ** 0.5
        self.basis[:rank] = directions.T * unit
        weights = (scores * spread / unit).double()
        self.guess[:, :rank] = ridge(features, weights, 1 + 1e-4 * len(rows))

    def forward(self, codes: Tensor) -> Tensor:
        features = self._features(codes)
        weights = torch.addmm(self.network(features), features, self.guess)
        return torch.addmm(self.mean, weights, self.basis).view(-1, *self.frames.shape)


class PaperDecoder(nn.Module):
    """Equation 6: the encoder in reverse, with transposed convolutions and a sigmoid."""

    def __init__(self, stream: Stream, coordinates: int) -> None:
        super().__init__()
        self.frames = Frames(stream, ENCODER_PIXELS)
        grid = paper_grid(self.frames.shape)
        self.network = nn.Sequential(
            mlp(coordinates, 128, 128, math.prod(grid)), nn.Unflatten(1, grid)
        )
        widths = (*reversed(PAPER_CHANNELS), stream.channels)
        for (before, after), stride in zip(pairwise(widths), PAPER_STRIDES[::-1], strict=True):
            enlarge = nn.ConvTranspose2d(before, after, 2 * stride, stride, stride // 2)
            self.network.extend([nn.ELU(), enlarge])
        self.brightness = nn.Parameter(torch.zeros(1))

    @torch.no_grad()
    def fit(self, codes: Tensor, frames: Tensor) -> None:
        """Start at the mean brightness: on the way there the sigmoid would saturate."""
        self.brightness.copy_(frames.mean().clamp(0.01, 0.99).logit())

    def forward(self, codes: Tensor) -> Tensor:
        _, height, width = self.frames.shape
        logits = self.network((codes - PaperEncoder.centre) / PaperEncoder.spread)[
            ..., :height, :width
        ]
        return (logits + self.brightness).sigmoid()
