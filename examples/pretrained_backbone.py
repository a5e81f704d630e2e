"""Train on the features of a frozen DINOv2, in place of moments or keypoints.

pip install transformers
python examples/pretrained_backbone.py DATA RUN
"""

import argparse

import torch
from torch import Tensor, nn
from transformers import AutoModel

import latent_ssm

PATCH = 14
LONG_SIDE = 9  # patches; the time grows with its square


class Dino(nn.Module):
    """Frames [N, C, H, W] from 0 to 1 -> the mean and first moments of each patch feature."""

    def __init__(self) -> None:
        super().__init__()
        # With no weight left to train, latent-ssm runs it once for each frame and keeps the result.
        self.backbone = AutoModel.from_pretrained("facebook/dinov2-small").requires_grad_(False)
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.register_buffer("spread", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))

    def forward(self, frames: Tensor) -> Tensor:
        sides = frames.shape[2:]
        rows, columns = (max(2, round(LONG_SIDE * side / max(sides))) for side in sides)
        size = (PATCH * rows, PATCH * columns)
        images = nn.functional.interpolate(frames, size, mode="bilinear", antialias=True)
        patches = self.backbone((images - self.mean) / self.spread).last_hidden_state[:, 1:]
        places = torch.cartesian_prod(torch.linspace(-1, 1, rows), torch.linspace(-1, 1, columns))
        weights = nn.functional.pad(places, (1, 0), value=1).to(patches)
        return weights.T @ patches / len(weights)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("run")
    arguments = parser.parse_args()
    latent_ssm.train(
        latent_ssm.Trajectories.load(arguments.data), encoder=Dino(), out=arguments.run
    )
