"""The user's own module, from whole frames or standardised readings to features."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Self

import torch
from torch import Tensor, nn

from latent_ssm.config import Config
from latent_ssm.data.description import MAX_IMAGE_SIDE, Stream
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.errors import ConfigError
from latent_ssm.model.calibration import Columns
from latent_ssm.model.encoders.base import Anchors, Survey, register_encoder
from latent_ssm.model.encoders.features import FeatureEncoder
from latent_ssm.model.encoders.sensors import fitted_columns
from latent_ssm.model.images import Frames
from latent_ssm.model.reading import map_rows, pick_rows, random_rows

MEMORY_VALUES = 64 << 20  # features that are remembered for one module
_MEMORIES: dict[nn.Module, dict[bytes, Tensor]] = {}


@contextmanager
def remembering(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Within this, each frozen one of `modules` runs once for each observation."""
    fresh = {module for module in modules if module not in _MEMORIES}
    _MEMORIES.update({module: {} for module in fresh})
    try:
        yield
    finally:
        for module in fresh:
            del _MEMORIES[module]


def _is_frozen(module: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())


@register_encoder("custom")
class CustomEncoder(FeatureEncoder):
    def __init__(self, stream: Stream, *, coordinates: int, size: int, module: nn.Module) -> None:
        super().__init__(stream, coordinates=coordinates, size=size)
        image = stream.kind == "image"
        self.fixed = Frames(stream, MAX_IMAGE_SIDE**2) if image else Columns.of(stream)
        self.module, self.frozen = module, _is_frozen(module)
        self.heavy = not self.frozen
        if image and not self.frozen:
            self.cache_dtype = torch.half  # still finer than 8 bits

    def train(self, mode: bool = True) -> Self:
        """What the user froze stays in eval mode, or its BatchNorm would go on learning."""
        super().train(mode)
        for part in self.module.modules():
            if self.frozen or (any(True for _ in part.parameters()) and _is_frozen(part)):
                part.eval()
        return self

    def features(self, observations: Tensor) -> Tensor:
        return self.module(self.fixed(observations)).flatten(1).float()

    def prepare(self, *observations: Tensor) -> Tensor:
        (values,) = observations
        if not self.frozen:
            return self.fixed(values)
        if (memory := _MEMORIES.get(self.module)) is None:
            return self.features(values)
        keys = [hashlib.sha1(row.tobytes()).digest() for row in values.cpu().numpy()]
        new = {key: row for row, key in enumerate(keys) if key not in memory}
        found = dict(zip(new, self.features(values[[*new.values()]]).cpu())) if new else {}  # noqa: B905
        features = torch.stack([found[key] if key in found else memory[key] for key in keys])
        if len(memory) * features.shape[1] < MEMORY_VALUES:
            memory |= found
        return features.to(values.device)

    def forward(self, prepared: Tensor) -> Tensor:
        return super().forward(prepared if self.frozen else self.module(prepared).flatten(1))

    @classmethod
    def survey(cls, sample: Trajectories, config: Config, **modules: nn.Module) -> Survey:
        (stream,) = sample.description.streams
        encoder = cls(stream, coordinates=1, size=1, **modules).cpu().eval()
        if stream.kind == "vector":
            encoder.fixed = fitted_columns(sample)[0]
        try:
            pick_rows(sample, sample.rows[:2], encoder.features)
        except (RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
            shape = pick_rows(sample, sample.rows[:1], encoder.fixed).shape[1:]
            raise ConfigError(
                f"Your encoder must take floats of shape (N, {', '.join(map(str, shape))}) to a "
                f"tensor (N, features), but it failed: {error}"
            ) from error
        read = encoder.prepare if encoder.frozen else encoder.features
        (features,) = map_rows(sample, lambda observations: [read(*observations)])
        found = encoder.start_from_any(features, sample, config, encoder.frozen)
        # The module is the user's object, and brings its own weights.
        found.calibration = {k: v for k, v in found.calibration.items() if k[:7] != "module."}
        if found.anchors is not None and not encoder.frozen:
            _, guess, residuals, trusted = found.anchors
            rows = random_rows(len(guess), math.prod(stream.shape))
            prepared = pick_rows(sample, sample.rows[rows], encoder.fixed)
            found.anchors = Anchors(prepared, guess[rows], residuals[rows], trusted)
        return found
