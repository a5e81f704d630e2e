"""Draw the points that an encoder follows on top of real frames."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw

from latent_ssm.data import films
from latent_ssm.evaluation.results import Example
from latent_ssm.model.api import LatentSSM

SIDE = 256
RADIUS = 3
FRAMES = 6


def marked(frames: np.ndarray, points: np.ndarray) -> np.ndarray:
    """`frames` [n, H, W(, C)] as RGB of one size, with a dot at each of `points` [n, K, 2]."""
    scale = SIDE / max(frames.shape[1:3])
    size = (round(scale * frames.shape[2]), round(scale * frames.shape[1]))
    pictures = []
    for frame, places in zip(films.to_rgb(frames), scale * points, strict=True):
        pictures.append(Image.fromarray(frame).resize(size, Image.Resampling.BOX))
        pen = ImageDraw.Draw(pictures[-1])
        for x, y in places.tolist():
            pen.ellipse((x - RADIUS, y - RADIUS, x + RADIUS, y + RADIUS), "#00e64d", "black")
    return np.array(pictures)


@torch.no_grad()
def pictures(model: LatentSSM, examples: Sequence[Example]) -> dict[str, np.ndarray]:
    """For each camera with keypoints, some true frames of its `examples`, marked."""
    found = {}
    for encoder, part in zip(model.each_encoder, model.spec.encoders, strict=True):
        stream = model.description.streams[part.streams[0]]
        name = stream.name if model.description.named else "frames"
        if clips := [example.true for example in examples if example.stream == name]:
            frames = np.concatenate(clips)
            frames = frames[np.linspace(0, len(frames) - 1, FRAMES).astype(int)]
            points = encoder.followed(torch.from_numpy(frames).to(model.device))
            if points is not None:
                found[name] = marked(frames, points.cpu().numpy())
    return found
