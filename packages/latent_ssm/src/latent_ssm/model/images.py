"""What is done to frames before any dynamics are learned: resize, mask and take moments."""

import math

import torch
from torch import Tensor, nn

from latent_ssm.data.description import Stream


def fit_within(shape: tuple[int, ...], pixels: int) -> tuple[int, int]:
    """A height and width of the same aspect, no larger than `shape` or than `pixels` in all."""
    scale = min(1.0, math.sqrt(pixels / (shape[0] * shape[1])))
    return max(1, round(shape[0] * scale)), max(1, round(shape[1] * scale))


def _area_weights(before: int, after: int) -> Tensor:
    """[after, before]: how much of each new pixel each old one covers."""
    edges, old = torch.linspace(0, before, after + 1)[:, None], torch.arange(before)
    overlap = (torch.minimum(edges[1:], old + 1) - torch.maximum(edges[:-1], old)).clamp(min=0)
    return overlap / overlap.sum(1, keepdim=True)


class Frames(nn.Module):
    """Between the user's images [N, H, W(, C)] and floats [N, C, h, w] from 0 to 1."""

    rows: Tensor
    columns: Tensor

    def __init__(self, stream: Stream, pixels: int) -> None:
        super().__init__()
        self.stream = stream
        height, width = fit_within(stream.shape, pixels)
        self.shape = (stream.channels, height, width)
        self.resizes = (height, width) != stream.shape[:2]
        if self.resizes:
            self.register_buffer("rows", _area_weights(stream.shape[0], height), persistent=False)
            self.register_buffer("columns", _area_weights(stream.shape[1], width), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        frames = images[:, None] if images.ndim == 3 else images.permute(0, 3, 1, 2)
        frames = frames.float() / 255 if frames.dtype == torch.uint8 else frames.float()
        if self.stream.value_range:
            frames = (frames - self.stream.black) / self.stream.span
        return self.rows @ frames @ self.columns.T if self.resizes else frames

    def inverse(self, frames: Tensor) -> Tensor:
        if self.resizes:
            frames = nn.functional.interpolate(frames, self.stream.shape[:2], mode="bilinear")
        images = frames.clamp(0, 1).permute(0, 2, 3, 1).reshape(-1, *self.stream.shape)
        if self.stream.value_range:
            return self.stream.black + self.stream.span * images
        return (images * 255).round().to(torch.uint8) if self.stream.dtype == "uint8" else images


class ForegroundMask(nn.Sequential):
    """Marks what looks like the moving parts. Its view is too narrow to memorise a background."""

    def __init__(self, channels: int) -> None:
        super().__init__(
            nn.Conv2d(channels, 8, 3, padding=1, padding_mode="replicate"),
            nn.ReLU(),
            nn.Conv2d(8, 8, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(8, 1, 1),
        )


def _polynomials(length: int, degree: int) -> Tensor:
    """[degree, length]: orthonormal polynomials over the pixels of one side."""
    position = torch.linspace(-1, 1, length, dtype=torch.float64)[:, None]
    return torch.linalg.qr(torch.cos(torch.arange(min(degree, length)) * position.acos()))[0].T


class Moments(nn.Module):
    """The principal components of a frame's polynomial moments, low degrees weighted most.

    The first moments of a moving part are its position, to far less than a pixel, and they change
    smoothly however far it moves. Pixels do neither.
    """

    DEGREE = 28
    FLOOR = 1e-3  # components weaker than this share of the first are not fully whitened
    projection: Tensor
    offset: Tensor
    strength: Tensor

    def __init__(self, shape: tuple[int, int, int], size: int) -> None:
        super().__init__()
        self.register_buffer("projection", torch.zeros(size, math.prod(shape)))
        self.register_buffer("offset", torch.zeros(size))
        self.register_buffer("strength", torch.ones(size))  # undoes the whitening

    def fit(self, frames: Tensor) -> None:
        """`frames` is a sample [N, C, h, w] of the training data."""
        _, channels, height, width = frames.shape
        degree = self.DEGREE if channels <= 3 else self.DEGREE // 2
        down, across = _polynomials(height, degree), _polynomials(width, degree)
        i, j = torch.arange(len(down))[:, None], torch.arange(len(across))
        longest = max(height, width)
        weight = (1 + (i * longest / height) ** 2 + (j * longest / width) ** 2) ** -1.5
        used = i + j < degree
        mean = frames.mean(0)
        moments = (down.float() @ (frames - mean) @ across.float().T * weight)[..., used]
        rows = moments.flatten(1).double()
        variances, directions = torch.linalg.eigh(rows.T @ rows / len(rows))
        count = min(len(self.offset), len(variances))
        spread = variances.flip(0)[:count].clamp(min=1e-30).sqrt()
        grids = torch.zeros(count, channels, *used.shape, dtype=torch.float64)
        grids[..., used] = directions.flip(1).T[:count].reshape(count, channels, -1)
        scale = spread + self.FLOOR * spread[0]
        self.projection[:count] = (down.T @ (grids * weight) @ across).flatten(1) / scale[:, None]
        self.offset.copy_(-self.projection @ mean.flatten())
        self.strength[:count] = scale / spread[0]

    def forward(self, frames: Tensor) -> Tensor:
        return nn.functional.linear(frames.flatten(1), self.projection, self.offset)
