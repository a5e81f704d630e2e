"""The losses that a stage can list. Each is a function of one batch's `Pass` through the model."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from latent_ssm.model.api import LatentSSM
from latent_ssm.model.encoders.base import Anchors
from latent_ssm.model.gaps import variance_of_known
from latent_ssm.training import criteria
from latent_ssm.training.parallel import joined
from latent_ssm.training.pool import Batch

ANCHOR_SLACK = 0.3  # of a coordinate's spread
CONTRACTIVE_ROWS = 8  # its double backward pass is dear, so it sees part of the batch


class Pass:
    """What the model makes of a batch. Each part is computed when a loss first asks for it.

    Parts named `own_` hold this process's rows, and the others those of every process.
    """

    def __init__(
        self,
        model: LatentSSM,
        batch: Batch,
        substeps: int,
        anchors: Mapping[int, Anchors],
        heads: nn.ModuleDict,
    ) -> None:
        self.model, self.batch, self.substeps = model, batch, substeps
        self.anchors, self.heads = anchors, heads
        self.gaps = bool(model.timing.silence)  # whether codes may be NaN
        self.now = model.timing.lags - 1  # the last observation of the history
        self.unit = model.layout.spread  # so that the weights mean the same for every encoder

    @cached_property
    def own_codes(self) -> Tensor:
        """[B, L - span + 1, Q]"""
        batch = self.batch
        return self.model.embed_prepared(batch.prepared) if batch.codes is None else batch.codes

    @cached_property
    def codes(self) -> Tensor:
        return joined(self.own_codes)

    @cached_property
    def spread(self) -> Tensor:
        """[Q]. Errors are in these units, so that shrinking the coordinates gains nothing."""
        rows = self.codes.flatten(0, 1)
        return ((variance_of_known(rows) if self.gaps else rows.var(0)) + 1e-6).sqrt()

    def own_states(self, times: slice) -> Tensor:
        """The encoded states [B, T, D] at some of the H + 1 times from the history's end on."""
        return self.model.observe_along(self.own_codes, self.batch.actions, self.batch.dts, times)

    @cached_property
    def own_encoded(self) -> Tensor:
        return self.own_states(slice(None))

    @cached_property
    def encoded(self) -> Tensor:
        """[B, H + 1, D]"""
        return joined(self.own_encoded)

    @cached_property
    def own_predicted(self) -> Tensor:
        """[B, H, D], from the history and the actions alone."""
        actions, dts = self.batch.actions[:, self.now :], self.batch.dts[:, self.now :]
        return self.model.unroll(self.own_states(slice(0, 1))[:, 0], actions, dts, self.substeps)

    @cached_property
    def predicted(self) -> Tensor:
        return joined(self.own_predicted)

    @cached_property
    def own_predicted_codes(self) -> Tensor:
        """[B, H, Q]"""
        return self.model.output_along(self.own_predicted, self.batch.actions[:, self.now :])

    @cached_property
    def anchored(self) -> dict[int, tuple[Tensor, Anchors]]:
        """For each encoder, some of its anchors and the coordinates that it now gives them."""
        found = {}
        for number, (*sample, trusted) in self.anchors.items():
            prepared, guess, residuals = (x[self.batch.starts % len(x)] for x in sample)
            codes = self.model.encoders[number](prepared)
            found[number] = codes, Anchors(prepared, guess, residuals, trusted)
        return found

    @cached_property
    def own_reconstruction(self) -> tuple[Tensor, Tensor]:
        """Every learned stream at the last observation, decoded and observed: [B, values]."""
        model, codes = self.model, self.own_codes[:, -1]
        decoded = [
            model.decoder_of(i)(codes[:, model.coordinates_of(i)]) for i in model.learned_streams
        ]
        first, second = ([x.flatten(1) for x in parts] for parts in (decoded, self.batch.targets))
        return torch.cat(first, 1), torch.cat(second, 1)


Need = Literal["forecasts", "encoder", "anchors", "decoder"]  # what a stage must have for a loss
Function = Callable[[Pass], Tensor]


class Loss(NamedTuple):
    function: Function
    needs: Need


LOSSES: dict[str, Loss] = {}


def loss(needs: Need) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        LOSSES[function.__name__] = Loss(function, needs)
        return function

    return register


@loss("forecasts")
def forecast(seen: Pass) -> Tensor:
    predicted = joined(seen.own_predicted_codes)
    true = seen.codes[:, -predicted.shape[1] :]
    if seen.gaps:
        return criteria.log_error_of_known(predicted, true, seen.spread)
    return criteria.log_error(predicted / seen.spread, true / seen.spread)


@loss("forecasts")
def consistency(seen: Pass) -> Tensor:
    encoded = joined(seen.own_states(slice(-1, None)))
    return criteria.log_error(seen.predicted[:, -1:], encoded) - seen.spread.log().mean()


@loss("forecasts")
def variance(seen: Pass) -> Tensor:
    return criteria.variance(seen.encoded[:, 1:] / seen.unit, enough=1.0)


@loss("forecasts")
def invariance(seen: Pass) -> Tensor:
    return criteria.invariance(seen.predicted / seen.unit, seen.encoded[:, 1:] / seen.unit)


@loss("forecasts")
def covariance(seen: Pass) -> Tensor:
    return criteria.covariance(seen.encoded[:, 1:] / seen.unit)


@loss("forecasts")
def lipschitz(seen: Pass) -> Tensor:
    states, model = seen.own_encoded[:, :-1], seen.model
    if states.shape[1] < 2:  # it compares one step with the next
        return 0 * states.sum()
    held = (states, seen.batch.actions[:, seen.now :], seen.batch.dts[:, seen.now :])
    state, action, dt = (values.flatten(0, 1) for values in held)
    stepped = joined(model.step(state, action, dt, seen.substeps).view_as(states))
    constant = model.config.lipschitz_constant
    return criteria.lipschitz(stepped / seen.unit, seen.encoded[:, :-1] / seen.unit, constant)


@loss("encoder")
def whitening(seen: Pass) -> Tensor:
    pairs = zip(seen.model.each_encoder, seen.model.code_slices, strict=True)
    parts = [seen.codes[..., place] for encoder, place in pairs if encoder.learned]
    return torch.stack([criteria.whitening(part) for part in parts]).mean()


@loss("encoder")
def contractive(seen: Pass) -> Tensor:
    part = (slice(CONTRACTIVE_ROWS), slice(seen.model.span))
    shown = [values[part].detach().requires_grad_() for values in seen.batch.prepared]
    codes = seen.model.embed_prepared(shown)[:, 0]
    return joined(criteria.contractive(codes / seen.unit, shown)).mean()


def _mean_square(misses: list[Tensor]) -> Tensor:
    return joined(torch.cat(misses, 1)).square().mean()


@loss("anchors")
def imitation(seen: Pass) -> Tensor:
    return _mean_square([codes - start.guess for codes, start in seen.anchored.values()])


@loss("anchors")
def anchor(seen: Pass) -> Tensor:
    """Steep beyond the slack, or the encoder may tear a loop open where few cross it."""
    misses = [(codes - start.guess) * start.trusted for codes, start in seen.anchored.values()]
    return _mean_square([miss * (1 + (miss / ANCHOR_SLACK).square()).sqrt() for miss in misses])


@loss("anchors")
def retention(seen: Pass) -> Tensor:
    """A head must recover what was first found. That keeps every moving part in the coordinates."""
    pairs = seen.anchored.items()
    return _mean_square(
        [seen.heads[str(n)](codes) - start.residuals for n, (codes, start) in pairs]
    )


@loss("decoder")
def mse(seen: Pass) -> Tensor:
    return criteria.reconstruction_mse(*map(joined, seen.own_reconstruction))


@loss("decoder")
def cosine(seen: Pass) -> Tensor:
    decoded, observed = map(joined, seen.own_reconstruction)
    return criteria.reconstruction_cosine(decoded, observed)
