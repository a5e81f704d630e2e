"""The encoder of Ulmen et al. 2025. It reads a stack of observations from all the streams."""

import math

import torch
from torch import Tensor, nn

from latent_ssm.config import Config
from latent_ssm.data.description import Stream
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.model.calibration import Columns
from latent_ssm.model.encoders.base import Encoder, Survey, register_encoder
from latent_ssm.model.encoders.moments import MomentEncoder
from latent_ssm.model.encoders.sensors import SensorEncoder
from latent_ssm.model.images import ENCODER_PIXELS, Frames
from latent_ssm.model.layers import PAPER_DROPOUT, mlp
from latent_ssm.model.reading import stream_alone

PAPER_CHANNELS = (16, 32, 32)
PAPER_STRIDES = (4, 2, 2)
PAPER_SPAN, PAPER_SIZE = 4, 6


def paper_grid(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """The shape of a frame after the paper's three convolutions."""
    return PAPER_CHANNELS[-1], -(-shape[1] // 16), -(-shape[2] // 16)


@register_encoder("paper")
class PaperEncoder(Encoder):
    """Equation 1: a CNN on a stack of frames, then a linear layer and a sigmoid."""

    joint = True
    heavy = True
    decoder = "paper"
    centre, spread = 0.5, 0.15  # this much leaves the sigmoid unsaturated

    def __init__(self, *streams: Stream, coordinates: int, span: int) -> None:
        super().__init__()
        self.span = span
        self.fixed, self.trunks = nn.ModuleList(), nn.ModuleList()
        self.shapes: list[tuple[int, ...]] = []
        features = 0
        for stream in streams:
            if stream.kind == "image":
                self.fixed.append(frames := Frames(stream, ENCODER_PIXELS))
                self.trunks.append(self._convolutions(span * stream.channels, *frames.shape[1:]))
                self.shapes.append(frames.shape)
                features += math.prod(paper_grid(frames.shape))
            else:
                self.fixed.append(columns := Columns.of(stream))
                self.trunks.append(mlp(span * columns.size, 128, 128))
                self.shapes.append((columns.size,))
                features += 128
        self.head = nn.Linear(features, coordinates)
        if any(stream.kind == "image" for stream in streams):
            self.cache_dtype = torch.half

    @staticmethod
    def _convolutions(channels: int, height: int, width: int) -> nn.Module:
        blocks = nn.Sequential()
        if height % 4 or width % 4:
            blocks.append(nn.ZeroPad2d((0, -width % 4, 0, -height % 4)))
        for after, stride in zip(PAPER_CHANNELS, PAPER_STRIDES, strict=True):
            kernel = max(3, stride)
            convolution = nn.Conv2d(channels, after, kernel, stride, padding=kernel % 2)
            blocks.extend(
                [convolution, nn.ELU(), nn.BatchNorm2d(after), nn.Dropout2d(PAPER_DROPOUT)]
            )
            channels = after
        return blocks

    def prepare(self, *observations: Tensor) -> Tensor:
        pairs = zip(self.fixed, observations, strict=True)
        return torch.cat([fixed(values).flatten(1) for fixed, values in pairs], 1)

    def encode(self, prepared: Tensor) -> Tensor:
        count, features = prepared.shape[1] - self.span + 1, []
        parts = prepared.split([math.prod(shape) for shape in self.shapes], -1)
        for trunk, values, shape in zip(self.trunks, parts, self.shapes, strict=True):
            stack = values.unflatten(-1, shape).unfold(1, self.span, 1)
            stack = stack.movedim(2, -2).flatten(-2).flatten(0, 1)
            features.append(trunk(stack.movedim(-1, 1)).flatten(1))  # channels last runs faster
        return self.head(torch.cat(features, -1)).sigmoid().unflatten(0, (-1, count))

    @classmethod
    def survey(cls, sample: Trajectories, config: Config, **modules: nn.Module) -> Survey:
        """It starts at random, so the pace of the motion is taken from the other encoders."""
        calibration, codes = {}, []
        for index, stream in enumerate(sample.description.streams):
            other = MomentEncoder if stream.kind == "image" else SensorEncoder
            unsized = config.model_copy(update={"coordinates": None})
            found = other.survey(stream_alone(sample, index), unsized)
            codes.append(found.codes)
            if other is SensorEncoder:
                for name, values in found.calibration.items():
                    calibration[name.replace("columns", f"fixed.{index}", 1)] = values
        return Survey(
            coordinates=config.coordinates or PAPER_SIZE,
            codes=torch.cat(codes, 1),
            settings={"span": config.history or PAPER_SPAN},
            calibration=calibration,
        )
