"""Undo small shifts of the view, by aligning each frame with a reference (Lucas and Kanade)."""

import torch
from torch import Tensor, nn

from latent_ssm.model.images import area_weights

ITERATIONS = 4
COARSE_SIDE = 24  # alignment sees a blurred frame of this size, and so finds shifts of some pixels
GREY_LEVEL = 1 / 255


def _interpolation(length: int, offsets: Tensor) -> Tensor:
    """[N, 1, length, length]: reads one side at `offsets` [N] pixels further on."""
    pixels = torch.arange(length, device=offsets.device)
    sources = (pixels + offsets[:, None]).clamp(0, length - 1)
    return (1 - (sources[..., None] - pixels).abs()).clamp(min=0)[:, None]


def shifted(frames: Tensor, offsets: Tensor) -> Tensor:
    """`frames` [N, C, h, w] as they would be if the picture had not moved by `offsets` (x, y)."""
    down, across = (_interpolation(frames.shape[2 + i], offsets[:, 1 - i]) for i in range(2))
    return down @ frames @ across.mT


class Stabiliser(nn.Module):
    """Frames [N, C, h, w] -> how far each picture has moved, [N, 2] as (x, y) in pixels."""

    reference: Tensor
    slopes: Tensor  # [pixels, 5]: the reference's gradients (x, y), and their products
    trust: Tensor  # low where the machine often is
    down: Tensor
    across: Tensor

    def __init__(self, shape: tuple[int, int, int]) -> None:
        super().__init__()
        self.step = max(1, round(max(shape[1:]) / COARSE_SIDE))
        for name, side in zip(("down", "across"), shape[1:], strict=True):
            halves = area_weights(side, side // self.step)
            self.register_buffer(name, (halves[1:] + halves[:-1]) / 2, persistent=False)
        pixels = len(self.down) * len(self.across)
        self.register_buffer("reference", torch.zeros(pixels))
        self.register_buffer("slopes", torch.zeros(pixels, 5))
        self.register_buffer("trust", torch.ones(pixels))

    def _coarse(self, grey: Tensor, offsets: Tensor) -> Tensor:
        """[N, h, w] -> shifted back and blurred, [N, pixels]."""
        down = self.down @ _interpolation(grey.shape[1], offsets[:, 1])[:, 0]
        across = self.across @ _interpolation(grey.shape[2], offsets[:, 0])[:, 0]
        return (down @ grey @ across.mT).flatten(1)

    def forward(self, frames: Tensor) -> Tensor:
        grey, offsets = frames.mean(1), torch.zeros_like(frames[:, 0, 0, :2])
        weights = self.trust[None]
        for _ in range(ITERATIONS):
            coarse = self._coarse(grey, offsets)
            # On a shaded wall, a change of exposure would pass for a shift.
            exposure = (weights * coarse).sum(1) / ((weights * self.reference).sum(1) + 1e-6)
            misses = coarse / exposure.clamp(min=0.1)[:, None] - self.reference
            usual = (weights * misses**2).sum(1, keepdim=True) / weights.sum(1, keepdim=True)
            # What moves on its own misses by far more than the background, and so has no say.
            weights = self.trust / (1 + misses**2 / (4 * usual + GREY_LEVEL**2)) ** 2
            x, y = ((weights * misses) @ self.slopes[:, :2]).unbind(1)
            xx, xy, yy = (weights @ self.slopes[:, 2:]).unbind(1)
            ridge = 1e-3 * (xx + yy) + 1e-9
            xx, yy = xx + ridge, yy + ridge
            change = torch.stack([yy * x - xy * y, xx * y - xy * x], 1)
            offsets = offsets - change / (xx * yy - xy * xy)[:, None]
        return offsets

    def fit(self, frames: Tensor) -> float:
        """Set the reference. Gives the share of a typical pixel's change that alignment leaves.

        Only changes in detail count, since those in lighting are no sign of a shift.
        """
        offsets, changes = frames.new_zeros(len(frames), 2), []
        for _ in range(4):
            coarse = self._coarse(frames.mean(1), offsets)
            self.reference = coarse.median(0).values
            misses = (coarse - self.reference).unflatten(1, (len(self.down), -1))
            detail = misses - nn.functional.avg_pool2d(misses, 5, 1, 2, count_include_pad=False)
            changes.append((detail.abs() + GREY_LEVEL / 2).log().mean(0))
            busy = misses.abs().mean(0).flatten()
            self.trust = 1 / (1 + (busy / (2 * busy.median() + GREY_LEVEL)) ** 2)
            grid = self.reference.view(len(self.down), -1)
            y, x = (slope.flatten() for slope in torch.gradient(grid, spacing=self.step))
            self.slopes = torch.stack([x, y, x * x, x * y, y * y], 1)
            offsets = self(frames)
        # The median, or a machine before a plain background would be taken for the view.
        return float((changes[-1] - changes[0]).median().exp())
