"""Encoders that find their coordinates among a row of features, and then refine them."""

import torch
from torch import Tensor, nn

from latent_ssm.config import Config
from latent_ssm.data.description import Stream
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.errors import ConfigError, TrainingError
from latent_ssm.model.encoders.base import Anchors, Encoder, Survey
from latent_ssm.model.encoders.coordinates import FEATURES, Coordinates, find_coordinates
from latent_ssm.model.layers import Corrected, ridge
from latent_ssm.model.reading import map_rows
from latent_ssm.model.spec import Guess
from latent_ssm.model.strides import Strides

HEAD_WIDTH = 64
FEW_FEATURES = 32  # so few, from a fixed function, are measurements and not a description
ROUND_OFF = 1e-5  # of the strongest feature


class FeatureEncoder(Encoder):
    """A subclass needs only `prepare`, from a batch of observations to features [N, size]."""

    offset: Tensor
    scale: Tensor

    def __init__(self, stream: Stream, *, coordinates: int, size: int) -> None:
        super().__init__()
        self.stream = stream
        self.register_buffer("offset", torch.zeros(size))
        self.register_buffer("scale", torch.ones(()))
        self.head = Corrected(size, HEAD_WIDTH, coordinates)

    def forward(self, prepared: Tensor) -> Tensor:
        return self.head((prepared - self.offset) / self.scale)

    @classmethod
    def survey(cls, sample: Trajectories, config: Config, **modules: nn.Module) -> Survey:
        encoder = cls(*sample.description.streams, coordinates=1, size=1).eval()
        (features,) = map_rows(sample, lambda observations: [encoder.prepare(*observations)])
        return encoder.start_from_any(features, sample, config, fixed=True)

    def start_from_any(
        self,
        features: Tensor,
        sample: Trajectories,
        config: Config,
        fixed: bool,
        given: Coordinates | None = None,
    ) -> Survey:
        """For features [N, K] in any units and order. `fixed` ones will never change."""
        self.offset = features.mean(0)
        self.scale = (features - self.offset).square().mean().sqrt()
        if not self.scale > ROUND_OFF * self.offset.abs().max():
            raise TrainingError(
                "The encoder has collapsed: it gives the same features, or NaN, for every "
                f"observation of stream {self.stream.name!r}."
            )
        centred = (features - self.offset) / self.scale
        rank = min(*features.shape, max(FEATURES, config.coordinates or 0))
        scores, strengths, _ = torch.svd_lowrank(centred, rank)
        kept = strengths > ROUND_OFF * strengths[0]
        scores = scores[:, kept] * len(features) ** 0.5
        if not given and fixed and config.coordinates is None and features.shape[1] <= FEW_FEATURES:
            given = Coordinates(scores, scores, torch.tensor(True), scores.shape[1])
        components = scores * strengths[kept] / strengths[0]
        found = self.start_from(centred, components, sample, config, given)
        assert found.anchors is not None
        found.anchors = found.anchors._replace(prepared=features)
        return found

    def start_from(
        self,
        features: Tensor,
        components: Tensor,
        sample: Trajectories,
        config: Config,
        given: Coordinates | None = None,
    ) -> Survey:
        """Fit the head on `features` [N, K] to coordinates found among their `components`.

        Those are [N, k], strongest first, and of spread 1 at most.
        """
        if (config.coordinates or 0) > features.shape[1]:
            raise ConfigError(
                f"coordinates is {config.coordinates}, but the encoder gives only "
                f"{features.shape[1]} features. Ask for fewer."
            )
        triples = Strides(sample, 1.0, 1).starts(3)
        guess, residuals, trusted, found = given or find_coordinates(
            components, triples, config.coordinates
        )
        penalty = (1e-9 if given else 1e-4) * len(features)
        weights = ridge(features.double(), guess.double(), penalty).T.float()
        own = {name: x for name, x in self.state_dict().items() if not name.startswith("head.")}
        reason = (
            "Each of the encoder's few independent features is a coordinate."
            if given
            else "No further pattern both moves smoothly and is independent of these."
        )
        return Survey(
            coordinates=guess.shape[1],
            codes=guess,
            settings={"size": features.shape[1]},
            calibration=own | {"head.linear": weights},
            anchors=Anchors(features, guess, residuals, trusted),
            guesses=[Guess(setting="coordinates", choice=str(guess.shape[1]), reason=reason)],
            coordinates_found=found,
        )
