"""The errors of simulations as a function of the weights, and a sketch of their Jacobian.

The Gauss-Newton matrix JᵀJ needs far fewer rows than there are errors. Each row here is a random
±1 combination of one window's errors, found by one adjoint pass. Every step's derivatives are
taken in one batch, so only a product of small matrices runs step by step.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.func import functional_call, vjp, vmap

from latent_ssm.model.gaps import bridged
from latent_ssm.model.layers import Caller
from latent_ssm.model.layouts.plain import PlainLayout
from latent_ssm.model.network import Network
from latent_ssm.training.pool import Batch

DRIFT = 0.1  # steps: a window whose stamps keep this close to an even grid is stepped evenly
PROBES = 12  # rows for each window, where there are windows enough
CHUNK_STEPS = 30_000  # of rows times steps at once, to stay in the processor's cache
SMOOTHNESS = 0.5  # beside the errors at a slow sensor's readings
USUAL_BEND = 0.25  # of its change between readings: a lag strays so far when its input steps
Result = TypeVar("Result")
Cell = Callable[..., Tensor]  # states [..., D] and more -> the next states, and then any outputs


def _evened(dts: Tensor) -> Tensor:
    """[B, T], all the same if they nearly are, since one exponential then serves every step."""
    step = dts.mean()
    return step.expand_as(dts) if ((dts - step).cumsum(1).abs() < DRIFT * step).all() else dts


def _shared(dts: Tensor) -> Tensor | None:
    return dts[0, 0] if (dts == dts[0, 0]).all() else None


class Simulation:
    """Forecasts over windows of frozen codes, each from the history at its start.

    `weights` [P] always stand for `parameters`, flattened in turn.
    """

    def __init__(self, model: Network, parameters: Sequence[nn.Parameter], batch: Batch) -> None:
        assert batch.codes is not None
        self.model, self._caller, self.lags = model, Caller(model), model.timing.lags
        names = {parameter: name for name, parameter in self._caller.named_parameters()}
        self.shapes = {names[parameter]: parameter.shape for parameter in parameters}
        self.codes, self.actions, self.dts = batch.codes, batch.actions, batch.dts
        self.dts = torch.cat([_evened(part) for part in batch.dts.tensor_split([self.lags], 1)], 1)
        # With feedthrough, the last reading lacks its input.
        unscored = int(model.layout.feedthrough and self.dts.shape[1] > self.lags)
        self.horizon = self.dts.shape[1] + 1 - self.lags - unscored
        self.targets = self.codes[:, model.code_lags :][:, : self.horizon]
        self.stops = model.code_stops().to(model.device)
        self.known, self.block = ~self.targets.isnan(), 1
        self.counts: Tensor | None = None  # [B, H, Q]: how much each error counts, if not all alike
        if not self.known.all():
            # Leads are taken in blocks that hold about a reading for each window.
            share = float(1 - self.codes[:, : model.code_lags].isnan().float().mean((0, 1)).max())
            self.block = round(1 / max(share, 1 / self.horizon))
            self.counts = self.known * self._in_blocks(self.known.float()).clamp(min=1e-9).rsqrt()
            lines = bridged(self.codes) if self.block > 1 else self.codes.nan_to_num()
            self.targets = lines[:, model.code_lags :][:, : self.horizon]

    @torch.no_grad()
    def prefer_smooth(self) -> None:
        """Count, a little, where a slow sensor's forecast is far from the line between readings.

        Where the inputs change in step with those readings, nothing else settles what it does in
        between. The weight is relative, so a sensor that clearly does stray may go on doing so.
        """
        if self.counts is None or self.block == 1:
            return
        counts, between = self.counts, ~self.known & (self.known.flip(1).cumsum(1).flip(1) > 0)
        between &= self.codes.isnan()[:, : self.model.code_lags].float().mean((0, 1)) >= 0.5
        self.counts = counts + between
        squares = self.run()[1].square()
        read, strayed = ((squares * part).sum((0, 1)) for part in (self.known, between))
        # The line's slope, times the rows between readings, is the change from one to the next.
        rows = between.sum((0, 1)) / self.known.sum((0, 1)) + 1
        changes = (self.targets.diff(dim=1) * between[:, 1:] * rows).square().sum((0, 1))
        excess = (1 - USUAL_BEND**2 * changes / strayed).clamp(min=0)
        weights = (SMOOTHNESS * excess * read / strayed).sqrt().nan_to_num(0, 0).clamp(max=1)
        self.counts = counts + between * weights

    def _in_blocks(self, values: Tensor) -> Tensor:
        """[H, Q]: the mean of `values` [B, H, Q] over the windows, and over each block of leads."""
        if self.block == 1:
            return values.mean(0)
        blocks = values.mean(0).tensor_split(self.horizon // self.block)
        return torch.cat([block.mean(0).expand_as(block) for block in blocks])

    def mean_squares(self, errors: Tensor) -> Tensor:
        """[H, Q], of the readings that there are."""
        return self._in_blocks(errors.square())

    def _call(self, weights: Tensor, function: Callable[..., Result], *arguments: Tensor) -> Result:
        parts = weights.split([shape.numel() for shape in self.shapes.values()])
        named = {
            name: x.view(shape) for (name, shape), x in zip(self.shapes.items(), parts, strict=True)
        }
        return functional_call(self._caller, named, (function, *arguments))  # type: ignore[no-any-return]

    def run(self, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The states [B, H, D] and their errors [B, H, Q], by default with the model's weights."""
        if weights is not None:
            return self._call(weights, self.run)
        model, known = self.model, self.lags - 1
        actions, dts = self.actions[:, known:], self.dts[:, known:]
        start = model.observe(
            self.codes[:, : model.code_lags], self.actions[:, :known], self.dts[:, :known]
        )
        states = model.unroll(start, actions[:, :1], dts[:, :1])
        if dts.shape[1] > 1:  # these steps may be longer
            states = torch.cat([states, model.unroll(states[:, 0], actions[:, 1:], dts[:, 1:])], 1)
        errors = model.output_along(states, actions)[:, : self.horizon] - self.targets
        if self.stops.isfinite().any():  # a saturated sensor only says that the truth is beyond
            errors = torch.where(self.targets <= self.stops[0] + 1e-5, errors.relu(), errors)
            errors = torch.where(self.targets >= self.stops[1] - 1e-5, -(-errors).relu(), errors)
        if self.counts is not None:
            errors = torch.where(self.counts > 0, errors * self.counts, 0)
        return states[:, : self.horizon], errors

    def _step(self, shared: Tensor | None, states: Tensor, actions: Tensor, dts: Tensor) -> Tensor:
        model, dt = self.model, dts.flatten() if shared is None else shared
        drives = model.drive(actions.flatten(0, -2))
        moved = model.advance(states.flatten(0, -2), drives, dt, solver=model.fixed_solver)
        return moved.reshape(states.shape)

    def _rows(
        self, weights: Tensor, function: Cell, arguments: Sequence[Tensor], seeds: Tensor
    ) -> Tensor:
        """[B, K, P]: for each window, the gradients of `function` times its `seeds` [B, K, ...]."""

        def of_window(own_seeds: Tensor, *own: Tensor) -> Tensor:
            pull = vjp(lambda values: self._call(values, function, *own), weights)[1]
            return vmap(pull)(own_seeds)[0]  # type: ignore[no-any-return]

        chunk = max(1, CHUNK_STEPS // seeds[0, ..., 0].numel())
        return vmap(of_window, chunk_size=chunk)(seeds, *arguments)  # type: ignore[no-any-return]

    def _back_through(
        self,
        weights: Tensor,
        cell: Cell,
        arguments: Sequence[Tensor],
        adjoint: Tensor,
        probes: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Rows [B, K, P] from T steps, and the `adjoint` [B, K, D] of the state before them.

        `arguments` are [B, T, ...], and `probes` [B, K, T, Q] weigh the cell's outputs.
        """
        states, *rest = arguments
        results, pull = vjp(lambda x: self._call(weights, cell, x, *rest), states)[:2]
        axes = torch.eye(results.shape[-1], device=states.device)
        chunk = max(1, CHUNK_STEPS // states[..., 0].numel())
        slopes = vmap(lambda axis: pull(axis.expand_as(results))[0], chunk_size=chunk)(axes)
        seeds = nn.functional.pad(probes.permute(2, 0, 1, 3), (states.shape[-1], 0)).contiguous()
        steps = zip(seeds.unbind(), slopes.permute(2, 1, 0, 3).contiguous().unbind(), strict=True)
        for seed, slope in reversed(list(steps)):
            seed[..., : states.shape[-1]] = adjoint
            adjoint = torch.bmm(seed, slope)
        return self._rows(weights, cell, arguments, seeds.permute(1, 2, 0, 3)), adjoint

    def _through_history(self, weights: Tensor, adjoint: Tensor) -> Tensor:
        """Rows [B, K, P] from the observer and the first step, for the `adjoint` after that."""
        model, layout, count = self.model, self.model.layout, len(adjoint)
        codes = self.codes[:count, : model.code_lags]
        actions, dts = self.actions[:count, : self.lags], self.dts[:count, : self.lags]
        step = partial(self._step, _shared(dts))
        if not isinstance(layout, PlainLayout):

            def first(codes: Tensor, actions: Tensor, dts: Tensor) -> Tensor:
                start = model.observe(codes[None], actions[None, :-1], dts[None, :-1])
                return step(start, actions[-1:], dts[-1:])[0]

            return self._rows(weights, first, (codes, actions, dts), adjoint)

        known = ~codes.isnan()
        # The part of the gains that no weight changes, if readings are missing.
        untuned = layout.gains(known if model.timing.silence else None)
        untuned, codes = untuned - layout.gains() * known[:, :, None], bridged(codes)

        def cell(states: Tensor, *given: Tensor) -> Tensor:
            codes, known, untuned, shown, actions, dts = given
            gains = untuned + layout.gains() * known[..., None, :]
            return step(layout.correct(states, codes, shown, gains), actions, dts)

        # A filter is a recursion too, and is far quicker to differentiate as one.
        past = model.actions(actions[:, :-1])

        def priors() -> list[Tensor]:
            gains = untuned + layout.gains() * known[:, :, None]
            return layout.filtered(codes, past, model.stepper(past, dts[:, :-1]), gains)[:-1]

        states = torch.stack(self._call(weights, priors), 1)
        shown = torch.cat([past, past[:, -1:]], 1)
        arguments = states, codes, known, untuned, shown, actions, dts
        no_probes = adjoint.new_empty(*adjoint.shape[:2], self.lags, 0)
        return self._back_through(weights, cell, arguments, adjoint, no_probes)[0]

    @torch.no_grad()
    def jacobian(
        self, weights: Tensor, states: Tensor, scales: Tensor, rows: int, generator: torch.Generator
    ) -> Tensor:
        """About `rows` rows S, where SᵀS estimates the mean of JᵀJ over the windows.

        J is the Jacobian of one window's errors times `scales` [H, Q], and `states` is from `run`.
        With rows enough for every error, the estimate is exact.
        """
        count, errors = len(states), scales.numel()
        if rows >= count * errors:
            probes = torch.eye(errors).view(-1, *scales.shape).expand(count, -1, -1, -1)
        else:
            count = min(count, max(32, rows // max(PROBES, states.shape[-1])))
            signs = torch.randint(2, (count, -(-rows // count), *scales.shape), generator=generator)
            probes = (2 * signs - 1) / signs.shape[1] ** 0.5
        probes = probes.to(scales) * scales / count**0.5
        probes = probes if self.counts is None else probes * self.counts[:count, None]
        following = (
            torch.cat([x[:count, self.lags :], x[:count, -1:]], 1) for x in (self.actions, self.dts)
        )
        actions, dts = (x[:, : self.horizon] for x in following)
        step = partial(self._step, _shared(dts))

        def cell(states: Tensor, actions: Tensor, dts: Tensor) -> Tensor:
            return torch.cat([step(states, actions, dts), self.model.output(states, actions)], -1)

        adjoint = states.new_zeros(*probes.shape[:2], states.shape[-1])
        later, adjoint = self._back_through(
            weights, cell, (states[:count], actions, dts), adjoint, probes
        )
        return (later + self._through_history(weights, adjoint)).flatten(0, 1)
