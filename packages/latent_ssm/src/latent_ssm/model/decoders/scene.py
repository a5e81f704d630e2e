"""Put decoded frames into an episode's own scene, of which the state holds nothing."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d, softshrink

from latent_ssm.model.decoders.base import Decoder
from latent_ssm.model.encoders.base import Encoder

MOVED = 0.1  # a change in a decoded pixel, from 0 to 1, which shows that a part came or went


class Scene(NamedTuple):
    """A few frames of each episode, oldest first. Both fields are [B, n, C, h, w]."""

    decoded: Tensor
    left_out: Tensor  # of the decoded frames: the background, and whatever else the state ignores

    @classmethod
    def of(cls, images: Tensor, encoder: Encoder, decoder: Decoder) -> Self:
        """`images` is [B, n, *shape], as recorded. Its first, middle and last are used."""
        count = images.shape[1]
        images = images[:, sorted({0, count // 2, count - 1})]
        rows = images.flatten(0, 1)
        decoded = decoder(encoder(encoder.prepare(rows)))
        left_out = softshrink(decoder.target(rows) - decoded, encoder.pixel_noise)
        return cls(*(frames.unflatten(0, images.shape[:2]) for frames in (decoded, left_out)))

    def around(self, frames: Tensor, episodes: Tensor) -> Tensor:
        """Add to decoded `frames` [N, C, h, w] the scene of each one's episode [N].

        A pixel takes it from the newest frame in which the machine looked the same there.
        """
        scene = torch.zeros_like(frames)
        for decoded, left_out in zip(self.decoded.unbind(1), self.left_out.unbind(1), strict=True):
            change = max_pool2d((frames - decoded[episodes]).abs().amax(1, keepdim=True), 3, 1, 1)
            scene = scene.lerp(left_out[episodes], (-((change / MOVED) ** 2)).exp())
        return frames + scene
