"""What a stage trains, the weighted sum of its losses, and the error that validates it."""

import torch
from torch import Tensor, nn

from latent_ssm.config import Stage
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.encoders.base import Anchors
from latent_ssm.model.gaps import last_readings, mean_of_known
from latent_ssm.model.layers import Corrected
from latent_ssm.training.losses import LOSSES, Pass
from latent_ssm.training.pool import Batch

NOISY_PIXELS = 0.06  # noise at which the contractive loss has a weight of one


class Objective(nn.Module):
    def __init__(self, model: LatentSSM) -> None:
        super().__init__()
        self.model, arrays = model, model.spec.anchors
        self.anchors: dict[int, Anchors] = {}
        self.heads = nn.ModuleDict()  # of the retention loss
        for number in range(len(model.encoders)):
            if f"{number}.guess" in arrays:
                own = (torch.from_numpy(arrays[f"{number}.{name}"]) for name in Anchors._fields)
                start = self.anchors[number] = Anchors(*(x.to(model.device) for x in own))
                head = Corrected(start.guess.shape[1], 32, start.residuals.shape[1])
                head.linear.data.copy_(start.residuals.T @ start.guess / len(start.guess))
                self.heads[str(number)] = head.to(model.device)

    def parameters_of(self, stage: Stage) -> list[nn.Parameter]:
        model = self.model
        parts: dict[str, list[nn.Module]] = {
            "encoder": [model.encoders, self.heads],
            "dynamics": [model.layout, model.field],
            "decoder": [model.decoders],
        }
        modules = [module for part in stage.trains for module in parts[part]]
        return [p for module in modules for p in module.parameters() if p.requires_grad]

    def weights_of(self, stage: Stage) -> dict[str, float]:
        """The losses that are on in `stage` and can change something there."""
        encodes = "encoder" in stage.trains and bool(self.model.learned_streams)
        has = {
            "forecasts": stage.horizon > 0,
            "encoder": encodes,
            "anchors": encodes and bool(self.anchors),
            "decoder": "decoder" in stage.trains,
        }
        # The contractive loss steadies the encoder of a noisy camera, and blurs a clean one.
        noise = max(encoder.pixel_noise for encoder in self.model.each_encoder)
        usual = {"contractive": min(1.0, noise / NOISY_PIXELS) ** 2 * (noise > NOISY_PIXELS / 4)}
        given = usual | self.model.config.losses if stage.losses is None else stage.losses
        return {
            name: weight for name, weight in given.items() if weight and has[LOSSES[name].needs]
        }

    def through(self, batch: Batch, substeps: int | None = None) -> Pass:
        most = self.model.spec.substeps
        return Pass(self.model, batch, min(substeps or most, most), self.anchors, self.heads)

    def forward(self, batch: Batch, stage: Stage) -> tuple[Tensor, dict[str, Tensor]]:
        """The weighted sum, and each term."""
        seen, weights = self.through(batch, stage.substeps), self.weights_of(stage)
        terms = {name: LOSSES[name].function(seen) for name in weights}
        return torch.stack([weights[name] * term for name, term in terms.items()]).sum(), terms

    @torch.no_grad()
    def start_decoders(self, batch: Batch) -> None:
        model, codes = self.model, self.through(batch).own_codes[:, -1]
        for index, targets in zip(model.learned_streams, batch.targets, strict=True):
            model.decoder_of(index).start(codes[:, model.coordinates_of(index)], targets)

    @torch.no_grad()
    def score(self, batch: Batch) -> float:
        """The validation error: of the decoder, or of forecasts as a share of holding still's."""
        seen = self.through(batch)
        if batch.targets:
            return float(nn.functional.mse_loss(*seen.own_reconstruction))
        codes, predicted = seen.own_codes, seen.own_predicted_codes
        horizon = predicted.shape[1]
        future, held = codes[:, -horizon:], last_readings(codes[:, :-horizon])
        sizes = ((x - future).abs().log1p() for x in (predicted, held))
        wrong, still = (mean_of_known(size, ~future.isnan(), (0, 1)) for size in sizes)
        return float(((wrong + 1e-6) / (still + 1e-6)).log().mean().exp())
