"""From observations to coordinates q, and from a history of coordinates to the state.

Each encoder has a fixed `prepare`, whose result training caches, and a learned `forward`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from latent_ssm.data.description import MAX_IMAGE_SIDE, Stream
from latent_ssm.model.fields import DROPOUT
from latent_ssm.model.images import ForegroundMask, Frames, Moments
from latent_ssm.model.layers import Columns, Corrected, Residual, mlp
from latent_ssm.model.spec import Architecture, StreamEncoding

ENCODER_PIXELS = 64 * 64
PAPER_CHANNELS = (16, 32, 32)
PAPER_STRIDES = (4, 2, 2)


def columns_of(stream: Stream) -> Columns:
    return Columns(stream.column_periods).to(getattr(torch, stream.dtype))


class ImageFeatures(nn.Module):
    """Images [N, H, W(, C)] to a few whitened moments [N, K]."""

    background: Tensor

    def __init__(self, stream: Stream, size: int, masks_background: bool, noise: float) -> None:
        super().__init__()
        self.noise = noise
        self.frames = Frames(stream, ENCODER_PIXELS)
        channels, height, width = self.frames.shape
        self.mask = ForegroundMask(channels).requires_grad_(False) if masks_background else None
        self.register_buffer("background", torch.zeros(self.frames.shape))
        self.moments = Moments((1 if masks_background else channels, height, width), size)

    def foreground(self, images: Tensor) -> Tensor:
        frames: Tensor = self.frames(images)
        if self.mask is not None:
            return self.mask(frames).clamp(0, 1)
        if not self.noise:
            return frames
        # Moments sum over the whole frame, so they would gather the noise of all the background.
        change = frames - self.background
        return change - change.clamp(-self.noise, self.noise)

    def forward(self, images: Tensor) -> Tensor:
        return self.moments(self.foreground(images))


class StreamEncoder(nn.Module):
    """One stream's coordinates. Standardised sensor readings are coordinates as they stand."""

    def __init__(self, stream: Stream, plan: StreamEncoding, custom: nn.Module | None) -> None:
        super().__init__()
        self.prepare: nn.Module
        if stream.kind == "vector":
            self.prepare = columns_of(stream)
        elif plan.kind == "custom":
            self.prepare = Frames(stream, MAX_IMAGE_SIDE**2)
        else:
            self.prepare = ImageFeatures(
                stream, plan.features, plan.masks_background, plan.pixel_noise
            )
        self.custom = custom
        self.head = None
        if plan.kind != "sensors":
            self.head = Corrected(plan.features, 64, plan.coordinates)

    def forward(self, prepared: Tensor) -> Tensor:
        if self.custom is not None:
            prepared = self.custom(prepared).flatten(1)
        return prepared if self.head is None else self.head(prepared)


class CoordinateEncoder(nn.Module):
    """Each observation is encoded once, on its own."""

    span = 1  # observations behind one set of coordinates
    centre, spread = 0.0, 1.0  # of a coordinate, once trained

    def __init__(self, streams: Sequence[StreamEncoder]) -> None:
        super().__init__()
        self.streams = nn.ModuleList(streams)
        self.preparers = [stream.prepare for stream in streams]

    def forward(self, prepared: Sequence[Tensor]) -> Tensor:
        """Each [B, L, ...] -> [B, L, Q]."""
        parts = [
            encoder(values.flatten(0, 1)).unflatten(0, values.shape[:2])
            for encoder, values in zip(self.streams, prepared, strict=True)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def paper_grid(shape: tuple[int, int, int]) -> tuple[int, int, int]:
    """The shape of a frame after the paper's three convolutions."""
    return PAPER_CHANNELS[-1], -(-shape[1] // 16), -(-shape[2] // 16)


class PaperEncoder(nn.Module):
    """Equation 1: a CNN on a stack of frames, then a linear layer and a sigmoid."""

    centre, spread = 0.5, 0.15  # this much leaves the sigmoid unsaturated

    def __init__(self, streams: Sequence[Stream], span: int, size: int) -> None:
        super().__init__()
        self.span = span
        self.preparers: list[nn.Module] = [
            Frames(stream, ENCODER_PIXELS) if stream.kind == "image" else columns_of(stream)
            for stream in streams
        ]
        self.fixed = nn.ModuleList(self.preparers)
        self.trunks = nn.ModuleList()
        features = 0
        for preparer in self.preparers:
            if isinstance(preparer, Columns):
                self.trunks.append(mlp(span * preparer.size, 128, 128))
                features += 128
            elif isinstance(preparer, Frames):
                self.trunks.append(
                    self._convolutions(span * preparer.shape[0], *preparer.shape[1:])
                )
                features += torch.Size(paper_grid(preparer.shape)).numel()
        self.head = nn.Linear(features, size)

    @staticmethod
    def _convolutions(channels: int, height: int, width: int) -> nn.Module:
        blocks = nn.Sequential()
        if height % 4 or width % 4:
            blocks.append(nn.ZeroPad2d((0, -width % 4, 0, -height % 4)))
        for after, stride in zip(PAPER_CHANNELS, PAPER_STRIDES, strict=True):
            kernel = max(3, stride)
            convolution = nn.Conv2d(channels, after, kernel, stride, padding=kernel % 2)
            blocks.extend([convolution, nn.ELU(), nn.BatchNorm2d(after), nn.Dropout2d(DROPOUT)])
            channels = after
        return blocks

    def forward(self, prepared: Sequence[Tensor]) -> Tensor:
        """Each [B, L, ...] -> [B, L - span + 1, D]."""
        count = prepared[0].shape[1] - self.span + 1
        features = []
        for trunk, values in zip(self.trunks, prepared, strict=True):
            stack = values.unfold(1, self.span, 1).movedim(2, -2).flatten(-2).flatten(0, 1)
            features.append(trunk(stack.movedim(-1, 1)).flatten(1))  # channels last runs faster
        return self.head(torch.cat(features, -1)).sigmoid().unflatten(0, (-1, count))


class Observer(nn.Module):
    """The state (q, v, z) from n coordinates: finite differences, plus a learned correction."""

    rates: Tensor

    def __init__(self, plan: Architecture, inputs: int) -> None:
        super().__init__()
        self.timed, self.usual_dt = plan.uneven, plan.knot_dt
        coordinates, knots, size = plan.coordinates, plan.knots, plan.state_size
        features = coordinates + (knots - 1) * (coordinates + inputs + self.timed)
        start = torch.zeros(size, features)
        start[: 2 * coordinates, : 2 * coordinates] = torch.eye(2 * coordinates)
        for lag in range(plan.hidden_states if inputs else 0):
            start[2 * coordinates + lag, knots * coordinates + lag % inputs] = 1
        self.linear = nn.Parameter(start)
        self.network = Residual(features, plan.width, size, gated=not plan.plain)
        self.register_buffer("rates", torch.ones(coordinates))  # q' per second at v = 1

    def forward(self, codes: Tensor, actions: Tensor, dts: Tensor) -> Tensor:
        """[B, n, Q], standardised [B, n - 1, m] and seconds [B, n - 1] -> [B, D]."""
        velocities = (codes[:, 1:] - codes[:, :-1]) / (dts[..., None] * self.rates)
        parts = [codes[:, -1], velocities.flip(1).flatten(1), actions.flip(1).flatten(1)]
        features = torch.cat([*parts, (dts / self.usual_dt).log()] if self.timed else parts, -1)
        return torch.addmm(self.network.on_columns()(features.T), self.linear, features.T).T
