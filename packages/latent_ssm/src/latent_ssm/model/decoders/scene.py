"""Put decoded frames into an episode's own scene, of which the state holds nothing."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, grid_sample, max_pool2d, softshrink

from latent_ssm.model.decoders.base import Decoder
from latent_ssm.model.encoders.base import Encoder

MOVED = 0.1  # a change in a decoded pixel, from 0 to 1, which shows that a part came or went
# As shares of the picture's size: how far a point drags its surroundings, and a marked motion.
REACH, MARKED = 0.08, 0.03
INERTIA = 0.1  # of the background, against a point's own weight


def _blurred(frames: Tensor, share: float) -> Tensor:
    """The mean over a square that reaches this share of the picture's size each way."""
    reach = max(1, round(share * frames.shape[2:].numel() ** 0.5))
    for sides in ((reach, 0), (0, reach)):
        kernel = (2 * sides[0] + 1, 2 * sides[1] + 1)
        frames = avg_pool2d(frames, kernel, 1, sides, count_include_pad=False)
    return frames


def dragged(frames: Tensor, points: Tensor, moves: Tensor) -> tuple[Tensor, Tensor]:
    """`frames` [N, C, h, w] once `points` [N, K, 2] have made `moves`, and how far each pixel came.

    All lengths are shares of the picture's size, the square root of its area.
    """
    height, width = frames.shape[2:]
    size, ends = (height * width) ** 0.5, points + moves
    axes = [(torch.arange(n, device=frames.device) + 0.5) / size for n in (width, height)]
    across, down = (
        (-0.5 * ((ends[..., i, None] - axis) / REACH) ** 2).clamp(min=-15).exp()
        for i, axis in enumerate(axes)
    )
    flow = torch.einsum("nky,nkx,nkc->nyxc", down, across, moves)
    flow = flow / (INERTIA + down.mT @ across)[..., None]
    sources = torch.stack(torch.meshgrid(*axes, indexing="xy"), -1) - flow
    grid = 2 * size * sources / frames.new_tensor([width, height]) - 1
    return grid_sample(frames, grid, "bilinear", "border", False), flow.norm(dim=3)[:, None]


def followed_in(images: Tensor, encoder: Encoder) -> Tensor:
    """[N, K, 2] in shares of the picture's size. K is 0 if the encoder has no points."""
    points = encoder.followed(images)
    if points is None:
        return torch.zeros(len(images), 0, 2, device=images.device)
    return points / images.shape[1:3].numel() ** 0.5


class Scene(NamedTuple):
    """A few frames of each episode, oldest first, and the machine in the last of them."""

    decoded: Tensor  # [B, n, C, h, w]
    left_out: Tensor  # of the decoded frames: the background, and whatever else the state ignores
    codes: Tensor  # [B, q]
    points: Tensor  # [B, K, 2]

    @classmethod
    def of(cls, images: Tensor, encoder: Encoder, decoder: Decoder) -> Self:
        """`images` is [B, n, *shape], as recorded. Its first, middle and last are used."""
        count = images.shape[1]
        images = images[:, sorted({0, count // 2, count - 1})]
        rows = images.flatten(0, 1)
        decoded = decoder(codes := encoder(encoder.prepare(rows)))
        left_out = softshrink(decoder.target(rows) - decoded, encoder.pixel_noise)
        decoded, left_out, codes = (
            x.unflatten(0, images.shape[:2]) for x in (decoded, left_out, codes)
        )
        return cls(decoded, left_out, codes[:, -1], followed_in(images[:, -1], encoder))

    def around(self, frames: Tensor, episodes: Tensor) -> Tensor:
        """Add to decoded `frames` [N, C, h, w] the scene of each one's episode [N].

        A pixel takes it from the newest frame in which the machine looked the same there.
        """
        scene = torch.zeros_like(frames)
        for decoded, left_out in zip(self.decoded.unbind(1), self.left_out.unbind(1), strict=True):
            change = max_pool2d((frames - decoded[episodes]).abs().amax(1, keepdim=True), 3, 1, 1)
            scene = scene.lerp(left_out[episodes], (-((change / MOVED) ** 2)).exp())
        return frames + scene

    def layers(
        self, frames: Tensor, codes: Tensor, episodes: Tensor, motion: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`around`, ways in which it might be improved [L, N, C, h, w], and where [G, N, 1, h, w].

        `frames` were decoded from `codes`. `motion` [q, 2 K] gives the points' moves.
        Where nothing has moved, every one of the G gates is shut.
        """
        placed, before = self.around(frames, episodes), self.decoded[episodes, -1]
        last, points = before + self.left_out[episodes, -1], self.points[episodes]
        moves = ((codes - self.codes[episodes]) @ motion).view_as(points)
        moved, flow = dragged(last, points, moves)
        pictures = [frames, before, last, moved, _blurred(moved, MARKED), _blurred(moved, REACH)]
        first = self.decoded[episodes, 0] + self.left_out[episodes, 0]
        change = _blurred((frames - before).abs().mean(1, keepdim=True), MARKED) / MOVED
        # What was moving in the history is unlikely to stay, whether or not the state holds it.
        stirring = _blurred((last - first).abs().mean(1, keepdim=True), REACH) / MOVED
        overall = moves.norm(dim=2).sum(1) / max(1, points.shape[1])
        sizes = [2 * change, flow / MARKED, 4 * stirring * overall.view(-1, 1, 1, 1) / MARKED]
        gates = 1 - (-torch.stack(sizes)).exp()
        return placed, torch.stack(pictures) - placed, gates

    def show(
        self, frames: Tensor, codes: Tensor, episodes: Tensor, motion: Tensor, weights: Tensor
    ) -> Tensor:
        """The `layers`, blended by `weights` [L, G]."""
        placed, layers, gates = self.layers(frames, codes, episodes, motion)
        return placed + (torch.tensordot(weights, gates, 1) * layers).sum(0)
