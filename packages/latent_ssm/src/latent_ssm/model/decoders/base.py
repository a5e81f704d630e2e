"""What a decoder is. One with weights trains after the encoder is frozen."""

import torch
from torch import Tensor, nn

from latent_ssm.data.description import Stream
from latent_ssm.model.images import Frames
from latent_ssm.model.registry import Registry


class Decoder(nn.Module):
    """Made as `Decoder(stream, coordinates, **settings)`. `forward` takes [N, q] to targets."""

    cache_dtype = torch.float32

    def target(self, observations: Tensor) -> Tensor:
        """Observations [N, *shape] in the size and the units that `forward` gives."""
        raise NotImplementedError

    def restore(self, targets: Tensor) -> Tensor:
        """The inverse of `target`."""
        raise NotImplementedError

    def start(self, codes: Tensor, targets: Tensor) -> None:
        """Fit what can be fitted in closed form, before training."""


class FrameDecoder(Decoder):
    cache_dtype = torch.half  # still finer than 8 bits

    def __init__(self, stream: Stream, pixels: int) -> None:
        super().__init__()
        self.frames = Frames(stream, pixels)

    def target(self, observations: Tensor) -> Tensor:
        return self.frames(observations)

    def restore(self, targets: Tensor) -> Tensor:
        return self.frames.inverse(targets)


DECODERS = Registry[Decoder]("decoder")
register_decoder = DECODERS.register
