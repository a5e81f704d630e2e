"""LeWM from stable-worldmodel, shrunk for a CPU: its predictor and loss behind a small CNN."""

import importlib.metadata
import json
import runpy
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from benchmarks.peers.common import Peer, inference
from latent_ssm.data.description import Description


def _source(file: str) -> SimpleNamespace:
    """Run one file of the package. Importing it would need its simulators and their libraries."""
    package = importlib.metadata.distribution("stable-worldmodel")
    return SimpleNamespace(**runpy.run_path(str(package.locate_file(f"stable_worldmodel/{file}"))))


MODULES, LOSSES = _source("wm/lewm/module.py"), _source("wm/loss.py")


class LeWM(Peer):
    """Its state is what its predictor needs: three embeddings, then the two actions between."""

    history = 3
    window = 4

    def __init__(self, description: Description, settings: dict[str, Any]) -> None:
        super().__init__(description, settings)
        self.size = size = settings["embedding"]
        height, width, channels = self.stream.shape
        convolutions = nn.Sequential(
            nn.Conv2d(channels, 16, 4, 4), nn.SiLU(), nn.Conv2d(16, 32, 4, 2), nn.SiLU()
        )
        features = convolutions(torch.zeros(1, channels, height, width)).numel()
        norm = nn.BatchNorm1d if settings["batch_norm"] else None
        projector = MODULES.MLP(features, 128, size, norm_fn=norm, act_fn=nn.SiLU)
        self.encoder = nn.Sequential(convolutions, nn.Flatten(), projector)
        self.action_encoder = MODULES.Embedder(self.inputs, emb_dim=size)
        self.predictor = MODULES.Predictor(
            num_frames=self.history,
            depth=2,
            heads=4,
            dim_head=16,
            mlp_dim=128,
            input_dim=size,
            hidden_dim=64,
        )
        # Its default of 1,024 projections suits a wide embedding, and would fill most of a step.
        self.sigreg = LOSSES.SIGReg(num_proj=64)

    def _embed(self, frames: Tensor) -> Tensor:
        flat = self.scaled_frames(frames.flatten(0, -4))
        return self.encoder(flat).unflatten(0, frames.shape[:-3])

    def loss(self, observations: Tensor, actions: Tensor) -> Tensor:
        embeddings = self._embed(observations)  # [B, 4, E]
        pushes = self.action_encoder(self.scaled_actions(actions))
        error = self.predictor(embeddings[:, :-1], pushes) - embeddings[:, 1:]
        spread = self.sigreg(embeddings.transpose(0, 1))
        return error.square().mean() + self.settings["sigreg"] * spread

    @inference
    def embed(self, frames: Tensor) -> Tensor:
        """Frames [B, ..., H, W, C] to embeddings [B, ..., E], such as a goal's."""
        return self._embed(frames)

    def newest(self, states: Any) -> Any:
        """The embedding [..., E] of the present frame in states [..., D]."""
        return states[..., (self.history - 1) * self.size : self.history * self.size]

    @inference
    def encode(self, observations: Tensor, actions: Tensor) -> Tensor:
        parts = self._embed(observations), self.scaled_actions(actions)
        return torch.cat([part.flatten(1) for part in parts], 1)

    @inference
    def rollout(self, state: Tensor, future_actions: Tensor) -> Tensor:
        cut = self.history * self.size
        embeddings = state[:, :cut].unflatten(1, (self.history, -1))
        actions = state[:, cut:].unflatten(1, (self.history - 1, -1))
        states = []
        for action in self.scaled_actions(future_actions).split(1, 1):
            actions = torch.cat([actions, action], 1)
            following = self.predictor(embeddings, self.action_encoder(actions))[:, -1:]
            embeddings, actions = torch.cat([embeddings[:, 1:], following], 1), actions[:, 1:]
            states.append(torch.cat([embeddings.flatten(1), actions.flatten(1)], 1))
        return torch.stack(states, 1)

    def save(self, path: Path) -> None:
        """Write one safetensors file."""
        about = {"data": self.description.model_dump_json(), "settings": json.dumps(self.settings)}
        safetensors.torch.save_file(self.state_dict(), path, about)

    @classmethod
    def load(cls, path: Path) -> Self:
        with safetensors.safe_open(path, "pt") as file:
            about = file.metadata()
        model = cls(Description.model_validate_json(about["data"]), json.loads(about["settings"]))
        model.load_state_dict(safetensors.torch.load_file(path))
        return model.eval()
