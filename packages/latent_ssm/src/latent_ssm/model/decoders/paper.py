"""The decoder of Ulmen et al. 2025."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from latent_ssm.data.description import Stream
from latent_ssm.model.decoders.base import FrameDecoder, register_decoder
from latent_ssm.model.encoders.paper import PAPER_CHANNELS, PAPER_STRIDES, PaperEncoder, paper_grid
from latent_ssm.model.images import ENCODER_PIXELS
from latent_ssm.model.layers import mlp


@register_decoder("paper")
class PaperDecoder(FrameDecoder):
    """Equation 6: the encoder in reverse, with transposed convolutions and a sigmoid."""

    def __init__(self, stream: Stream, coordinates: int) -> None:
        super().__init__(stream, ENCODER_PIXELS)
        grid = paper_grid(self.frames.shape)
        self.network = nn.Sequential(
            mlp(coordinates, 128, 128, math.prod(grid)), nn.Unflatten(1, grid)
        )
        widths = (*reversed(PAPER_CHANNELS), stream.channels)
        for (before, after), stride in zip(pairwise(widths), PAPER_STRIDES[::-1], strict=True):
            enlarge = nn.ConvTranspose2d(before, after, 2 * stride, stride, stride // 2)
            self.network.extend([nn.ELU(), enlarge])
        self.brightness = nn.Parameter(torch.zeros(1))

    def start(self, codes: Tensor, targets: Tensor) -> None:
        """Start at the mean brightness: on the way there the sigmoid would saturate."""
        self.brightness.copy_(targets.mean().clamp(0.01, 0.99).logit())

    def forward(self, codes: Tensor) -> Tensor:
        _, height, width = self.frames.shape
        logits = self.network((codes - PaperEncoder.centre) / PaperEncoder.spread)[
            ..., :height, :width
        ]
        return (logits + self.brightness).sigmoid()
