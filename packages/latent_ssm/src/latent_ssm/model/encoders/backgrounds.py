"""Learn to mask out backgrounds that differ between episodes, from motion alone.

Within an episode, what differs from the median frame is what moves. A small network learns to
mark that in single frames, and so also works on backgrounds that it has never seen.
"""

import math

import torch
from torch import Tensor, nn

from latent_ssm.model.soap import Soap

MIN_EPISODES = 4
STEPS = 300
CROP = 32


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


def pixel_noise(frames: Tensor) -> float:
    """The flicker that a typical pixel of `frames` [episodes, n, C, h, w] rarely exceeds.

    Only what also differs from the next pixel counts, or a picture that all moves would be noise.
    """
    change = (frames - frames.median(1, keepdim=True).values).flatten(0, 1)
    rank = math.ceil(0.97 * len(change))
    grain = (change - change.roll(1, -1)) / 2**0.5
    return min(float(x.abs().kthvalue(rank, 0).values.median()) for x in (change, grain))


def backgrounds_differ(frames: Tensor) -> bool:
    """Whether most pixels of `frames` [episodes, n, C, h, w] change between episodes alone."""
    if len(frames) < MIN_EPISODES:
        return False
    medians = frames.median(1).values
    within = (frames - medians[:, None]).abs().mean((0, 1)).median()
    between = (medians - medians.median(0).values).abs().mean(0).median()
    return bool(between > 0.01 and between > 1.5 * within)


def learn_mask(frames: Tensor) -> ForegroundMask | None:
    """A mask for `frames` [episodes, n, C, h, w], or None if one frame does not show what moves."""
    change = (frames - frames.median(1, keepdim=True).values).abs().amax(2, keepdim=True)
    noise = 3 * change.median() + 0.01
    change, frames = (change.flatten(0, 1) - noise).relu(), frames.flatten(0, 1)
    if not change.any():
        return None
    contrast = change.square().sum() / change.sum()
    targets = (change / contrast).clamp(max=1)  # [N, 1, h, w], soft at the edges
    mask = ForegroundMask(frames.shape[1]).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimiser = Soap(mask.parameters())
    for step in range(STEPS):
        rows = torch.randint(len(frames), (16,))
        top, left = (int(torch.randint(max(1, side - CROP + 1), ())) for side in frames.shape[2:])
        patch = (rows, slice(None), slice(top, top + CROP), slice(left, left + CROP))
        marks, target = mask(frames[patch]), targets[patch]
        # The output is clamped in use, so overshoot is free. Squared errors first, since absolute
        # ones are least for a mask that marks nothing.
        error = torch.where(target > 0, marks - target, marks.relu())
        error = torch.where(target < 1, error, error.clamp(max=0))
        loss = error.square().mean() if step < STEPS // 3 else error.abs().mean()
        optimiser.prepare(step, 1e-2 * min(1, (step + 1) / 10) * (1 - step / STEPS))
        optimiser.step(
            torch.autograd.grad(loss / loss.detach().clamp(min=1e-9), optimiser.parameters)
        )
    mask.requires_grad_(False)
    rows = torch.randperm(len(frames))[:256]
    missed = (mask(frames[rows]).clamp(0, 1) - targets[rows]).abs().sum()
    return mask if missed < 0.7 * targets[rows].sum() else None
