"""The loss of any stage of any preset, in one `forward`."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from latent_ssm.config import Stage
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.decoders import BasisDecoder, PaperDecoder
from latent_ssm.model.layers import Corrected
from latent_ssm.training import losses
from latent_ssm.training.parallel import joined
from latent_ssm.training.pool import Batch
from latent_ssm.training.streams import Anchors

ANCHORED = {"imitation", "retention", "anchor"}
ENCODER_LOSSES = {*ANCHORED, "whitening", "contractive"}
NEED_EVERY_STATE = {"variance", "invariance", "covariance", "lipschitz"}
ANCHOR_SLACK = 0.3  # of a coordinate's spread
NOISY_PIXELS = 0.06  # noise at which the contractive loss has a weight of one
CONTRACTIVE_ROWS = 8  # its double backward pass is dear, so it sees part of the batch


class Objective(nn.Module):
    def __init__(self, model: LatentSSM, anchors: Mapping[int, Anchors]) -> None:
        super().__init__()
        self.model = model
        self.anchors = {i: Anchors(*(t.to(model.device) for t in a)) for i, a in anchors.items()}
        # Each head recovers what the survey found from the learned coordinates. That keeps every
        # moving part in them, and leaves their shape to the forecasts.
        self.heads = nn.ModuleDict()
        for index, (_, guess, news, _) in anchors.items():
            head = Corrected(guess.shape[1], 32, news.shape[1])
            head.linear.data.copy_(news.T @ guess / len(guess))
            self.heads[str(index)] = head.to(model.device)

    def parameters_of(self, stage: Stage) -> list[nn.Parameter]:
        model = self.model
        parts: dict[str, list[nn.Module | None]] = {
            "encoder": [model.encoder, self.heads],
            "dynamics": [model.observer, model.field],
            "decoder": [model.decoders],
        }
        modules = [module for part in stage.trains for module in parts[part] if module is not None]
        return [p for module in modules for p in module.parameters() if p.requires_grad]

    def weights_of(self, stage: Stage) -> dict[str, float]:
        """The losses that are on in `stage` and can change something there."""
        idle = set()
        if "encoder" not in stage.trains or not self.model.learned_streams:
            idle |= ENCODER_LOSSES
        if not self.anchors:
            idle |= ANCHORED
        # The contractive loss steadies the encoder of a noisy camera, and blurs a clean one.
        noise = max((stream.pixel_noise for stream in self.model.architecture.streams), default=0)
        usual = {"contractive": min(1.0, noise / NOISY_PIXELS) ** 2 * (noise > NOISY_PIXELS / 4)}
        given = usual | self.model.config.losses if stage.losses is None else stage.losses
        return {name: weight for name, weight in given.items() if weight and name not in idle}

    def forecast(self, batch: Batch, substeps: int | None = None) -> tuple[Tensor, Tensor]:
        """A batch's coordinates [B, L', Q], and the states [B, H, D] predicted from its history."""
        codes = self.model.encoder(batch.prepared) if batch.codes is None else batch.codes
        now = self.model.architecture.knots - 1
        start = self.states(batch, codes, slice(0, 1))[:, 0]
        return codes, self.model.unroll(start, batch.actions[:, now:], batch.dts[:, now:], substeps)

    def states(self, batch: Batch, codes: Tensor, times: slice) -> Tensor:
        """The encoded states [B, T, D] at some of the H + 1 times from the history's end on."""
        model, knots = self.model, self.model.architecture.knots
        sizes = (knots - model.encoder.span + 1, knots - 1, knots - 1)
        windows = [
            values.unfold(1, size, 1)[:, times].movedim(-1, 2).flatten(0, 1)
            for values, size in zip((codes, batch.actions, batch.dts), sizes, strict=True)
        ]
        return model.observe(*windows).unflatten(0, (len(codes), -1))

    def forward(self, batch: Batch, stage: Stage) -> tuple[Tensor, dict[str, Tensor]]:
        """The weighted sum, and each term."""
        weights = self.weights_of(stage)
        terms = self._anchored(batch) if weights.keys() & ANCHORED else {}
        if stage.horizon:
            terms |= self._latent(batch, stage, set(weights))
        if "decoder" in stage.trains:
            terms |= self.reconstruction(batch)
        terms = {name: term for name, term in terms.items() if name in weights}
        return torch.stack([weights[name] * term for name, term in terms.items()]).sum(), terms

    def _latent(self, batch: Batch, stage: Stage, wanted: set[str]) -> dict[str, Tensor]:
        model, terms = self.model, {}
        unit = model.encoder.spread  # so that the weights mean the same for either encoder
        substeps = min(stage.substeps or model.architecture.substeps, model.architecture.substeps)
        own_codes, predicted = self.forecast(batch, substeps)
        codes, predicted = joined(own_codes), joined(predicted)
        horizon, size = predicted.shape[1], codes.shape[-1]
        # In units of the coordinates' own spread, so that shrinking them gains nothing.
        spread = (codes.flatten(0, 1).var(0) + 1e-6).sqrt()
        terms["forecast"] = losses.log_error(
            predicted[..., :size] / spread, codes[:, -horizon:] / spread
        )
        times = slice(0 if wanted & NEED_EVERY_STATE else horizon, None)
        own_states = self.states(batch, own_codes, times)
        states = joined(own_states)
        if "consistency" in wanted:
            terms["consistency"] = (
                losses.log_error(predicted[:, -1:], states[:, -1:]) - spread.log().mean()
            )
        if "whitening" in wanted:
            parts = [codes[..., model.coordinates_of(index)] for index in model.learned_streams]
            terms["whitening"] = torch.stack([losses.whitening(part) for part in parts]).mean()
        if wanted & NEED_EVERY_STATE:
            terms["variance"] = losses.variance(states[:, 1:] / unit, enough=1.0)
            terms["invariance"] = losses.invariance(predicted / unit, states[:, 1:] / unit)
            terms["covariance"] = losses.covariance(states[:, 1:] / unit)
        if "lipschitz" in wanted and horizon > 1:
            held = (own_states[:, :-1], batch.actions[:, -horizon:], batch.dts[:, -horizon:])
            state, action, dt = (values.flatten(0, 1) for values in held)
            stepped = joined(model.step(state, action, dt, substeps).unflatten(0, (-1, horizon)))
            constant = model.config.lipschitz_constant
            terms["lipschitz"] = losses.lipschitz(stepped / unit, states[:, :-1] / unit, constant)
        if "contractive" in wanted:
            part = (slice(CONTRACTIVE_ROWS), slice(model.encoder.span))
            shown = [values[part].detach().requires_grad_() for values in batch.prepared]
            norms = losses.contractive(model.encoder(shown)[:, 0] / unit, shown)
            terms["contractive"] = joined(norms).mean()
        return terms

    def _anchored(self, batch: Batch) -> dict[str, Tensor]:
        misses: dict[str, list[Tensor]] = {name: [] for name in sorted(ANCHORED)}
        for index, (prepared, guess, news, bold) in self.anchors.items():
            rows = batch.starts % len(prepared)
            codes = self.model.encoder.get_submodule(f"streams.{index}")(prepared[rows])
            misses["imitation"].append(codes - guess[rows])
            miss = (codes - guess[rows]) * bold
            # Steep beyond the slack, or the encoder may tear a loop open where few cross it.
            misses["anchor"].append(miss * (1 + (miss / ANCHOR_SLACK).square()).sqrt())
            misses["retention"].append(self.heads[str(index)](codes) - news[rows])
        return {name: joined(torch.cat(miss, 1)).square().mean() for name, miss in misses.items()}

    @torch.no_grad()
    def start_decoders(self, batch: Batch) -> None:
        """Fit what the image decoders take from a sample of frames in closed form."""
        assert batch.codes is not None, "the decoder trains behind a frozen encoder"
        for index, frames in zip(self.model.learned_streams, batch.targets, strict=True):
            decoder = self.model.decoders[str(index)]
            if isinstance(decoder, BasisDecoder | PaperDecoder):
                decoder.fit(batch.codes[:, -1, self.model.coordinates_of(index)], frames)

    def decoded(self, batch: Batch) -> Tensor:
        """Every learned stream at the last knot, from its encoded coordinates: [B, values]."""
        assert batch.codes is not None, "the decoder trains behind a frozen encoder"
        parts = [self.model.reconstruct(batch.codes[:, -1], i) for i in self.model.learned_streams]
        return torch.cat([part.flatten(1) for part in parts], 1)

    def reconstruction(self, batch: Batch) -> dict[str, Tensor]:
        decoded = joined(self.decoded(batch))
        observed = joined(torch.cat([target.flatten(1) for target in batch.targets], 1))
        return {
            "mse": losses.reconstruction_mse(decoded, observed),
            "cosine": losses.reconstruction_cosine(decoded, observed),
        }

    @torch.no_grad()
    def score(self, batch: Batch) -> float:
        """The validation error: of the decoder, or of forecasts as a share of holding still's."""
        if batch.targets:
            return float(self.reconstruction(batch)["mse"]) / sum(
                t[0].numel() for t in batch.targets
            )
        codes, predicted = self.forecast(batch)
        horizon, size = predicted.shape[1], codes.shape[-1]
        future, held = codes[:, -horizon:], codes[:, -horizon - 1 : -horizon]
        wrong, still = (
            (x - future).abs().log1p().mean((0, 1)) for x in (predicted[..., :size], held)
        )
        return float(((wrong + 1e-6) / (still + 1e-6)).log().mean().exp())
