"""Between the user's images and the frames that networks take."""

import math

import torch
from torch import Tensor, nn

from latent_ssm.data.description import Stream

ENCODER_PIXELS = 64 * 64


def fit_within(shape: tuple[int, ...], pixels: int) -> tuple[int, int]:
    """A height and width of the same aspect, no larger than `shape` or than `pixels` in all."""
    scale = min(1.0, math.sqrt(pixels / (shape[0] * shape[1])))
    return max(1, round(shape[0] * scale)), max(1, round(shape[1] * scale))


def area_weights(before: int, after: int) -> Tensor:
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
            self.register_buffer("rows", area_weights(stream.shape[0], height), persistent=False)
            self.register_buffer("columns", area_weights(stream.shape[1], width), persistent=False)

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
