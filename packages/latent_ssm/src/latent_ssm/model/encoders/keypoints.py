"""Frames become the places of points on the machine. identification/keypoints.py learns them."""

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, pad, silu

from latent_ssm.data.description import Stream
from latent_ssm.model.encoders.base import register_encoder
from latent_ssm.model.encoders.features import FeatureEncoder
from latent_ssm.model.encoders.moments import Moments
from latent_ssm.model.encoders.stabiliser import Stabiliser, shifted
from latent_ssm.model.images import ENCODER_PIXELS, Frames

POINTS = 24
CELL = 4  # pixels in the side of a heat map's cell
WIDTH = 24
MOMENT_PIXELS = 2.0  # the spread of each moment, beside that of the points
FAINTEST = -30.0  # a logarithm; smaller weights would become denormal numbers, which are slow


class Detector(nn.Module):
    """A small CNN gives a heat map for each point, and the point is that map's mean."""

    background: Tensor
    contrast: Tensor
    cells: Tensor  # [cells, 3]: x, y and x² + y², in pixels from the frame's centre

    def __init__(self, shape: tuple[int, int, int]) -> None:
        super().__init__()
        channels, height, width = shape
        self.padding = (0, -width % CELL, 0, -height % CELL)
        rows, columns = (torch.arange(CELL / 2, side + CELL / 2, CELL) for side in (height, width))
        y, x = torch.meshgrid(rows - height / 2, columns - width / 2, indexing="ij")
        self.register_buffer("cells", torch.stack([x, y, x * x + y * y], -1).flatten(0, 1), False)
        self.register_buffer("background", torch.zeros(shape))
        self.register_buffer("contrast", torch.ones(()))
        self.shrink = nn.Sequential(
            nn.Conv2d(channels, 16, 4, 2, 1), nn.SiLU(), nn.Conv2d(16, WIDTH, 4, 2, 1)
        )
        # Tells parts that look alike apart, by where they are.
        self.place = nn.Parameter(torch.zeros(x.numel() * WIDTH))
        self.context = nn.ModuleList(nn.Conv2d(WIDTH, WIDTH, 3, 1, d, d) for d in (1, 2))
        self.heat = nn.Conv2d(WIDTH, POINTS, 1)

    def change(self, frames: Tensor) -> Tensor:
        """[N, C, h, w] -> the difference from the usual frame, padded to whole cells."""
        return pad((frames - self.background) / self.contrast, self.padding)

    def forward(
        self, change: Tensor, turns: int = 0, precision: torch.dtype = torch.float32
    ) -> tuple[Tensor, Tensor]:
        """Points [N, K, 2] as (x, y) from the frame's centre, and their maps' variances [N, K].

        The CNN sees the picture after `turns` quarter turns, which should not move a point.
        """
        # Points start on whatever differs from the usual frame, and need not search for it.
        saliency = (avg_pool2d(change.square(), CELL).mean(1, keepdim=True) + 0.05).log()
        place = self.place.view(1, *saliency.shape[2:], WIDTH).permute(0, 3, 1, 2)
        if turns:
            change, place = (image.rot90(turns, (2, 3)) for image in (change, place))
        mixed = precision != torch.float32
        with torch.autocast(change.device.type, precision if mixed else None, mixed, False):
            hidden = self.shrink(change.contiguous(memory_format=torch.channels_last))
            hidden = silu(hidden + place.to(hidden.dtype))
            for layer in self.context:
                hidden = hidden + silu(layer(hidden))
        logits = self.heat(hidden.float())
        logits = ((logits.rot90(-turns, (2, 3)) if turns else logits) + saliency).flatten(2)
        logits = (logits - logits.detach().amax(2, keepdim=True)).clamp(min=FAINTEST)
        moments = logits.softmax(2) @ self.cells
        points = moments[..., :2]
        return points, (moments[..., 2] - points.square().sum(2)).clamp(min=0)


@register_encoder("keypoints")
class KeypointEncoder(FeatureEncoder):
    """Its features are the x and y of the `kept` points, and then so many `moments` of the frame.

    Points tell which part is where. Moments change more smoothly, and so are the more precise.
    With `stabilised`, the view's own shift is one more point, numbered `POINTS`: a camera may be
    part of the machine.
    """

    kept: Tensor

    def __init__(
        self, stream: Stream, *, coordinates: int, kept: list[int], stabilised: bool, moments: int
    ) -> None:
        super().__init__(stream, coordinates=coordinates, size=2 * len(kept) + moments)
        self.frames = Frames(stream, ENCODER_PIXELS)
        self.moments = Moments(self.frames.shape, moments) if moments else None
        self.stabiliser = Stabiliser(self.frames.shape) if stabilised else None
        self.detector = Detector(self.frames.shape).requires_grad_(False)
        self.register_buffer("kept", torch.tensor(kept), persistent=False)

    def steady(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Images as recorded -> frames [N, C, h, w] in one view, and their shifts [N, 2]."""
        frames = self.frames(images)
        if self.stabiliser is None:
            return frames, torch.zeros_like(frames[:, 0, 0, :2])
        offsets = self.stabiliser(frames)
        return shifted(frames, offsets), offsets

    def points(self, frames: Tensor, offsets: Tensor) -> Tensor:
        """What `steady` gives -> every point, [N, POINTS + 1, 2]."""
        return torch.cat([self.detector(self.detector.change(frames))[0], offsets[:, None]], 1)

    def prepare(self, *observations: Tensor) -> Tensor:
        frames, offsets = self.steady(*observations)
        places = self.points(frames, offsets)[:, self.kept].flatten(1)
        if self.moments is None:
            return places
        return torch.cat([places, MOMENT_PIXELS * self.moments(frames)], 1)

    def followed(self, images: Tensor) -> Tensor:
        points = self.points(*self.steady(images))
        points = torch.cat([points[:, :POINTS] + points[:, POINTS:], points[:, POINTS:]], 1)
        sides = points.new_tensor(self.frames.shape[:0:-1])
        return (points[:, self.kept] / sides + 0.5) * points.new_tensor(self.stream.shape[1::-1])
