"""What an encoder is."""

from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch
from pydantic import JsonValue
from torch import Tensor, nn

from latent_ssm.config import Config
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.model.registry import Registry
from latent_ssm.model.spec import Guess


class Anchors(NamedTuple):
    """A fixed sample of prepared observations, with the coordinates that they start with."""

    prepared: Tensor  # [A, ...]
    guess: Tensor  # [A, q]
    residuals: Tensor  # [A, q]: the part of each that the earlier ones leave unexplained
    trusted: Tensor  # []: whether training should stay near the guess


@dataclass
class Survey:
    """What an encoder makes of a sample of N observations."""

    coordinates: int
    codes: Tensor  # [N, q], a first guess of unit variance, which shows how fast things move
    settings: dict[str, JsonValue] = field(default_factory=dict)  # the constructor's keywords
    calibration: dict[str, Tensor] = field(default_factory=dict)  # part of the state dict
    anchors: Anchors | None = None
    guesses: list[Guess] = field(default_factory=list)
    coordinates_found: int = 0  # in the data, whatever was asked for


class Encoder(nn.Module):
    """Made as `Encoder(*streams, coordinates=q, **settings)`.

    `prepare` is its fixed part, which training runs once for each observation and caches.
    `forward` is its learned part.
    """

    learned: ClassVar[bool] = True  # if not, its coordinates are the standardised readings
    joint: ClassVar[bool] = False  # whether one encoder takes all the streams
    decoder: ClassVar[str] = "basis"  # for its cameras
    centre: ClassVar[float] = 0.0  # of a coordinate, once trained
    spread: ClassVar[float] = 1.0
    span = 1  # observations behind one set of coordinates; several make them a whole state
    heavy = False  # whether `forward` is enough work for several threads
    cache_dtype = torch.float32
    masks_background = False
    pixel_noise = 0.0

    @classmethod
    def survey(cls, sample: Trajectories, config: Config, **modules: nn.Module) -> Survey:
        """Choose the settings and the start. `sample` is training data of its own streams."""
        raise NotImplementedError

    def prepare(self, *observations: Tensor) -> Tensor:
        """Observations [N, *shape] of each of its streams, as recorded -> [N, ...]."""
        raise NotImplementedError

    def forward(self, prepared: Tensor) -> Tensor:
        """[N, ...] -> coordinates [N, q]."""
        return prepared

    def followed(self, images: Tensor) -> Tensor | None:
        """The points [N, K, 2] that it follows, as (x, y) in the images' pixels, if it has any."""
        return None

    def encode(self, prepared: Tensor) -> Tensor:
        """Sequences [B, L, ...] -> [B, L - span + 1, q]."""
        return self(prepared.flatten(0, 1)).unflatten(0, prepared.shape[:2])


ENCODERS = Registry[Encoder]("encoder")
register_encoder = ENCODERS.register
