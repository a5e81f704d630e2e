"""Coordinates back to readings in the user's units."""

import torch
from torch import Tensor, nn

from latent_ssm.data.description import Stream
from latent_ssm.model.calibration import Columns
from latent_ssm.model.decoders.base import Decoder, register_decoder
from latent_ssm.model.layers import mlp, no_limits


@register_decoder("sensors")
class SensorDecoder(Decoder):
    """It has a network only where the coordinates are `learned`."""

    stops: Tensor  # [2, n]: where each sensor saturates, or infinity

    def __init__(self, stream: Stream, coordinates: int, learned: bool) -> None:
        super().__init__()
        self.columns = Columns.of(stream)
        self.network = mlp(coordinates, 64, 64, self.columns.size) if learned else nn.Identity()
        self.register_buffer("stops", no_limits(stream.channels).to(getattr(torch, stream.dtype)))

    def forward(self, codes: Tensor) -> Tensor:
        return self.network(codes)

    def target(self, observations: Tensor) -> Tensor:
        return self.columns(observations)

    def restore(self, targets: Tensor) -> Tensor:
        return self.columns.inverse(targets).clamp(self.stops[0], self.stops[1])

    def code_stops(self) -> Tensor:
        """[2, size]: `stops`, standardised."""
        free = no_limits(2 * len(self.columns.angles)).to(self.stops)
        return self.columns.standardise(torch.cat([self.stops[:, self.columns.plain], free], 1))
