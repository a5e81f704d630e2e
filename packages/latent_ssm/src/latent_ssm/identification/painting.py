"""Teach a detector to put its points on what moves, by painting frames from them.

This reconstruction loss is the only one that shapes an encoder. It ends before the dynamics train.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d

from latent_ssm.identification.quick_forecasts import standardised
from latent_ssm.model.encoders.keypoints import CELL, FAINTEST, POINTS, Detector
from latent_ssm.model.layers import mlp
from latent_ssm.model.strides import Strides

CLIPS = 4  # in a batch; each is two triples of frames from one episode
FIRST_BLUR = 4.0  # pixels
# Weights, beside the log of the painting's error.
FOCUS, SMOOTHNESS, TURNING, INVERSE = 0.1, 0.08, 0.4, 0.5
WELL_PAINTED = 0.75  # of the error removed, from which the first three have their full weight


class Painter(nn.Module):
    """Lays a soft dab of one colour at each point over the background, at half the resolution.

    So simple a painter can draw a part only if points sit on it. Its weights are scaled to learn
    as fast as the detector's.
    """

    base: Tensor
    xs: Tensor
    ys: Tensor

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        channels, height, width = detector.background.shape
        mean = detector.background.mean((1, 2), keepdim=True)
        self.register_buffer("base", -avg_pool2d(detector.change(mean), 2))
        self.register_buffer("ys", 2 * torch.arange(self.base.shape[1]) + 1 - height / 2)
        self.register_buffer("xs", 2 * torch.arange(self.base.shape[2]) + 1 - width / 2)
        self.backdrop = nn.Parameter(torch.zeros(self.base.numel()))
        self.colours = nn.Parameter(torch.zeros(POINTS * channels))
        self.sizes = nn.Parameter(torch.zeros(POINTS))
        self.opacities = nn.Parameter(torch.zeros(POINTS))

    def forward(self, points: Tensor, blur: Tensor) -> Tensor:
        """[N, K, 2] -> the change from the background, [N, C, h / 2, w / 2]."""
        variances = (4 * (4 * self.sizes).exp() + blur**2)[:, None]
        across, down = (
            (-0.5 * (points[..., i, None] - axis) ** 2 / variances).clamp(min=FAINTEST / 2).exp()
            for i, axis in enumerate((self.xs, self.ys))
        )
        opacities = (3 * self.opacities[:, None] - 1).exp()
        paints = torch.cat([opacities, 8 * opacities * self.colours.view(POINTS, -1)], 1)
        dabs = (down[:, :, None] * paints[..., None]).flatten(2).mT @ across
        layers = dabs.unflatten(1, (-1, len(self.ys)))
        cover, colour = layers[:, :1], layers[:, 1:]
        return (colour - cover * (self.base + 4 * self.backdrop.view_as(self.base))) / (1 + cover)


def _error(misses: Tensor) -> Tensor:
    """The size of `misses` [3 * clips * 2, C, h, w]."""
    misses = misses.unflatten(0, (3, -1, 2))
    # What stays the same through an episode needs no points, whatever it looks like.
    misses = misses - misses.mean((0, 2), keepdim=True)
    # The robust error keeps a large thing of changing colour from drawing all the points.
    return (misses.square().mean(3) / 0.3).log1p().mean() + 1e-4


def _length(vectors: Tensor) -> Tensor:
    """The mean of [..., 2], rounded off near zero."""
    return (vectors.square().sum(-1) + 0.1).sqrt().mean()


class PaintingTask(nn.Module):
    """The detector's loss on `frames`, uint8 [N, C, h, w], whose rows are those of `steps`."""

    frames: Tensor
    actions: Tensor

    def __init__(self, detector: Detector, frames: Tensor, steps: Strides) -> None:
        super().__init__()
        self.detector, self.painter = detector.requires_grad_(), Painter(detector)
        self.register_buffer("frames", frames)
        self.register_buffer("actions", standardised(steps.actions))
        inputs = steps.actions.shape[1]
        self.inverse = mlp(6 * POINTS, 64, 2 * inputs) if inputs else None
        self.starts = steps.starts(3)
        self.episodes = self.starts + steps.steps_left[self.starts]  # each one's last row
        self.fresh = True  # whether the points have yet to find the parts
        self.turning = True

    def draw(self, batches: int) -> Tensor:
        """The rows [clips, 2] at which triples start."""
        first = torch.randint(len(self.starts), (batches * CLIPS,))
        low, high = (
            torch.searchsorted(self.episodes, self.episodes[first], right=right)
            for right in (False, True)
        )
        second = low + (torch.rand(len(first), dtype=torch.float64) * (high - low)).long()
        return self.starts[torch.stack([first, second], 1)]

    def forward(self, starts: Tensor, done: Tensor, precision: torch.dtype) -> Tensor:
        """`done` is the share of this round that is over."""
        rows = starts.flatten() + torch.arange(3, device=starts.device)[:, None]  # [3, triples]
        change = self.detector.change(self.frames[rows.flatten()] / 255)
        points, variances = self.detector(change, 0, precision)
        done = done if self.fresh else torch.ones_like(done)
        painted = self.painter(points, FIRST_BLUR * (1 - 2 * done).clamp(min=0))
        target = avg_pool2d(change, 2)
        error = _error(painted - target)
        # Where most of what changes cannot be painted, still points would otherwise do best.
        painted_share = (1 - error.detach() / _error(target)).clamp(min=0)

        first, middle, last = points.chunk(3)
        bends = first - 2 * middle + last
        focus = (variances + CELL**2).log().mean()
        weight = (2 * done).clamp(max=1) * (painted_share / WELL_PAINTED).clamp(max=1)
        shaping = FOCUS * focus + SMOOTHNESS * _length(bends)
        if self.turning:  # or points hop between the arms of a thing that turns
            some = slice(0, len(first), 2)
            turned, _ = self.detector(change[some], 1, precision)
            shaping = shaping + TURNING * _length(turned - first[some])
        loss = error.log() + weight * shaping
        if self.inverse is None:
            return loss
        # Points that reveal the inputs are on the machine, however small it is in the picture.
        motion = torch.cat([middle / 10, (last - first) / 3, bends], 1).flatten(1)
        pushes = self.actions[rows[:2].T].flatten(1)
        return loss + INVERSE * (self.inverse(motion) - pushes).square().mean()
