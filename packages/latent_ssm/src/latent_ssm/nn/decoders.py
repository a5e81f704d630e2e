"""From coordinates back to observations. Decoders train after the encoder is frozen."""

import math

import torch
from torch import Tensor, nn

from latent_ssm.data.description import Stream
from latent_ssm.nn.encoders import ENCODER_PIXELS, PAPER_CHANNELS, paper_grid
from latent_ssm.nn.images import Frames
from latent_ssm.nn.layers import mlp

DECODER_VALUES = 128 * 128  # larger frames are decoded at this size, and then enlarged


class BasisDecoder(nn.Module):
    """An MLP gives the weights of the training frames' principal components."""

    RANK = 192
    WAVES = 32
    mean: Tensor
    basis: Tensor
    waves: Tensor

    def __init__(self, stream: Stream, coordinates: int) -> None:
        super().__init__()
        self.frames = Frames(stream, DECODER_VALUES // stream.channels)
        values = math.prod(self.frames.shape)
        self.register_buffer("mean", torch.zeros(values))
        self.register_buffer("basis", torch.zeros(self.RANK, values))
        # Sines of the coordinates let a small network draw edges that move a long way.
        self.register_buffer("waves", 3 * torch.randn(coordinates, self.WAVES) / coordinates**0.5)
        self.network = mlp(coordinates + 2 * self.WAVES, 128, 128, self.RANK, quiet=True)

    def fit(self, frames: Tensor) -> None:
        """`frames` is a sample [N, C, h, w] of the training data."""
        rows = frames.flatten(1)
        self.mean.copy_(rows.mean(0))
        rank = min(self.RANK, *rows.shape)
        _, spread, directions = torch.svd_lowrank(rows - rows.mean(0), rank, niter=1)
        self.basis[:rank] = directions.T * spread[0] / len(rows) ** 0.5

    def forward(self, codes: Tensor) -> Tensor:
        phases = codes @ self.waves
        weights = self.network(torch.cat([codes, phases.sin(), phases.cos()], -1))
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
        for before, after in zip(widths, widths[1:], strict=False):
            self.network.extend([nn.ELU(), nn.ConvTranspose2d(before, after, 4, 2, 1)])
        self.brightness = nn.Parameter(torch.zeros(1))

    @torch.no_grad()
    def fit(self, frames: Tensor) -> None:
        """Start at the mean brightness: on the way there the sigmoid would saturate."""
        self.brightness.copy_(frames.mean().clamp(0.01, 0.99).logit())

    def forward(self, codes: Tensor) -> Tensor:
        _, height, width = self.frames.shape
        logits = self.network(8 * (codes - 0.5))[..., :height, :width]
        return (logits + self.brightness).sigmoid()
