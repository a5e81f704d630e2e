"""Frames become polynomial moments. They are fixed, so training runs no convolution."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from latent_ssm.config import Config
from latent_ssm.data.description import Stream
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.errors import DataError
from latent_ssm.model.encoders import backgrounds
from latent_ssm.model.encoders.base import Survey, register_encoder
from latent_ssm.model.encoders.features import FeatureEncoder
from latent_ssm.model.images import ENCODER_PIXELS, Frames
from latent_ssm.model.reading import map_rows, pick_rows, random_rows
from latent_ssm.model.spec import Guess

MOST_NOISE = 0.1  # a larger change in a pixel is never ignored
CLIP = 15  # frames of an episode from which its background is taken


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


@register_encoder("moments")
class MomentEncoder(FeatureEncoder):
    """`pixel_noise` is what is left in the frames after any mask, on a scale of 0 to 1."""

    background: Tensor

    def __init__(
        self,
        stream: Stream,
        *,
        coordinates: int,
        size: int,
        masks_background: bool,
        pixel_noise: float,
    ) -> None:
        super().__init__(stream, coordinates=coordinates, size=size)
        self.masks_background, self.pixel_noise = masks_background, pixel_noise
        self.frames = Frames(stream, ENCODER_PIXELS)
        channels, height, width = self.frames.shape
        self.mask = None
        if masks_background:
            self.mask = backgrounds.ForegroundMask(channels).requires_grad_(False)
        self.register_buffer("background", torch.zeros(self.frames.shape))
        self.moments = Moments((1 if masks_background else channels, height, width), size)

    def foreground(self, images: Tensor) -> Tensor:
        frames: Tensor = self.frames(images)
        if self.mask is not None:
            return self.mask(frames).clamp(0, 1)
        if not self.pixel_noise:
            return frames
        # Moments sum over the whole frame, so they would gather the noise of all the background.
        change = frames - self.background
        return change - change.clamp(-self.pixel_noise, self.pixel_noise)

    def prepare(self, *observations: Tensor) -> Tensor:
        return self.moments(self.foreground(*observations))

    @classmethod
    def survey(cls, sample: Trajectories, config: Config, **modules: nn.Module) -> Survey:
        (stream,), rows = sample.description.streams, sample.rows
        frames = Frames(stream, ENCODER_PIXELS)
        values = math.prod(frames.shape)
        episodes = sample.spans[random_rows(len(sample), CLIP * values, most=100)]
        clips = np.linspace(episodes[:, 0], episodes[:, 1] - 1, CLIP, axis=1).astype(int)
        shown = pick_rows(sample, clips.ravel(), frames).unflatten(0, clips.shape)
        mask, why = _mask_for(shown, config.mask_background)
        noise = min(MOST_NOISE, backgrounds.pixel_noise(shown)) if mask is None else 0.0
        noise = noise if config.pixel_noise is None else config.pixel_noise
        size = int(np.clip(len(rows) // 16, 8, 128))
        size = max(size, config.coordinates or 0)
        encoder = cls(
            stream, coordinates=1, size=size, masks_background=mask is not None, pixel_noise=noise
        )
        encoder.mask, encoder.background = mask, shown.flatten(0, 1).median(0).values
        encoder.moments.fit(
            pick_rows(sample, rows[random_rows(len(rows), values)], encoder.foreground)
        )
        (features,) = map_rows(sample, lambda observations: [encoder.prepare(*observations)])
        if not features.std(0).max() > 1e-3 or encoder.moments.projection.abs().max() > 1e6:
            raise DataError(f"Nothing moves in stream {stream.name!r}: its frames are all alike.")
        found = encoder.start_from(features, features * encoder.moments.strength, sample, config)
        found.settings |= {"masks_background": mask is not None, "pixel_noise": noise}
        found.guesses += [
            Guess(setting="mask_background", choice="no" if mask is None else "yes", reason=why),
            Guess(
                setting="pixel_noise",
                choice=f"{noise:.2g}",
                reason="A typical pixel rarely flickers by more. Smaller changes are ignored.",
            ),
        ]
        return found


def _mask_for(clips: Tensor, wanted: bool | None) -> tuple[backgrounds.ForegroundMask | None, str]:
    """A mask for `clips` [episodes, n, C, h, w] if they need one, and the reason."""
    if not (backgrounds.backgrounds_differ(clips) if wanted is None else wanted):
        return None, "The episodes share their background, or are too few to tell."
    with torch.enable_grad():
        mask = backgrounds.learn_mask(clips)
    if mask is None and wanted:
        raise DataError("No mask can tell what moves from the background. Unset mask_background.")
    if mask is None:
        return None, "Backgrounds differ, but one frame does not show which part moves."
    return mask, "Most pixels differ more between episodes than within one."
