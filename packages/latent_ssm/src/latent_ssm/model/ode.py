"""The half of a model that needs no observations: states, their steps, and their outputs."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn

from latent_ssm.errors import DataError
from latent_ssm.model.calibration import Standardise
from latent_ssm.model.fields.base import Field
from latent_ssm.model.layouts.base import Layout
from latent_ssm.model.solvers import FIXED_STEP, Flow, integrate
from latent_ssm.model.spec import Spec, Timing

EVEN = 1e-5  # steps that differ by this share are taken as equal
UNEVEN_STEPS = 128  # whose exponentials are held at once
MAX_SUBSTEPS = 100_000


class Ode(nn.Module):
    """Actions are vectors [..., m] in the user's units, one-hot if they are discrete."""

    spec: Spec
    timing: Timing
    layout: Layout
    field: Field
    actions: Standardise
    bounds: Tensor  # [2, D]: where a sensor saturates, or else where a runaway forecast is held

    @property
    def device(self) -> torch.device:
        return self.bounds.device

    def substeps_for(self, seconds: float) -> int:
        """Solver steps for an interval, so that none is much longer than those of training."""
        stride_dt = self.timing.stride_dt
        if self.spec.solver == "discrete" and abs(seconds / stride_dt - 1) > 0.01:
            raise DataError(f"The discrete predictor takes steps of {stride_dt:g} s only.")
        count = max(1, math.ceil(seconds / stride_dt * self.spec.substeps - 0.25))
        if count > MAX_SUBSTEPS:
            raise DataError(
                f"A step of {seconds:g} s is too long for a model trained on steps of "
                f"{self.timing.dt:g} s. Times are in seconds, counted from the state."
            )
        return count

    def drive(self, actions: Tensor) -> Tensor:
        return self.field.drive(self.actions(actions))

    @property
    def fixed_solver(self) -> str:
        """The model's solver, or in place of an adaptive one, RK4."""
        solver = self.spec.solver
        return solver if solver in (*FIXED_STEP, "exponential", "discrete") else "rk4"

    def _flow(self, dt: Tensor, substeps: int | None, solver: str | None) -> Flow:
        count, solver = substeps or self.spec.substeps, solver or self.spec.solver
        if self.spec.solver == "discrete":
            return lambda states, drive: self.field.bind(drive)(states) + self.layout.centre

        def flow(states: Tensor, drive: Tensor) -> Tensor:
            span = dt / self.field.time_unit
            if solver == "exponential":
                (part,) = self.field.flows(span[None] / count if span.ndim else span / count)
                return self._repeated(part, count, True, states, drive)
            moved = integrate(self.field.bind(drive), states.contiguous(), span, solver, count)
            return moved.clamp(self.bounds[0, :, None], self.bounds[1, :, None])

        return flow

    def _repeated(
        self, flow: Flow, count: int, bounded: bool, states: Tensor, drive: Tensor
    ) -> Tensor:
        for _ in range(count):
            states = flow(states, drive)
        return states.clamp(*self.bounds[..., None]) if bounded else states

    def flows(
        self, dts: Tensor, substeps: Sequence[int | None], solver: str | None
    ) -> Iterator[Flow]:
        """`_flow` for each of `dts` [B, H]. Exponentials are taken together, or only once."""
        if (solver or self.spec.solver) != "exponential":
            yield from (self._flow(*each, solver) for each in zip(dts.T, substeps, strict=True))
            return
        counts = [count or self.spec.substeps for count in substeps]
        spans = dts.T / (self.field.time_unit * dts.new_tensor(counts)[:, None])
        flows: Iterable[Flow]
        if exporting := torch.compiler.is_compiling():  # a graph has no branches
            flows = self.field.flows(spans)
        elif spans.numel() and torch.allclose(spans, spans[0, 0], rtol=EVEN, atol=0):
            flows = self.field.flows(spans[0, 0]) * len(counts)
        else:
            flows = chain.from_iterable(map(self.field.flows, spans.split(UNEVEN_STEPS)))
        bounded = exporting or bool(self.bounds.isfinite().any())
        for flow, count in zip(flows, counts, strict=True):
            yield partial(self._repeated, flow, count, bounded)

    def advance(
        self,
        state: Tensor,
        drive: Tensor,
        dt: Tensor,
        substeps: int | None = None,
        solver: str | None = None,
    ) -> Tensor:
        """`step`, for an action that `drive` has encoded already."""
        return self._flow(dt, substeps, solver)(state.T, drive).T

    def step(
        self, state: Tensor, action: Tensor, dt: Tensor, substeps: int | None = None
    ) -> Tensor:
        """The state [B, D] after holding `action` [B, m] for `dt` [B] seconds."""
        return self.advance(state, self.drive(action), dt, substeps)

    def unroll(
        self,
        state: Tensor,
        actions: Tensor,
        dts: Tensor,
        substeps: int | Sequence[int] | None = None,
        solver: str | None = None,
    ) -> Tensor:
        """The states [B, H, D] after each of the actions [B, H, m], held for `dts` [B, H]."""
        counts = substeps if isinstance(substeps, Sequence) else [substeps] * dts.shape[1]
        states, drives = [state.T], self.drive(actions).unbind(1)
        for flow, drive in zip(self.flows(dts, counts, solver), drives, strict=True):
            states.append(flow(states[-1], drive))
        return torch.stack(states[1:]).permute(2, 0, 1).contiguous()

    def derivative(self, state: Tensor, action: Tensor) -> Tensor:
        """ds/dt [B, D], per second."""
        free = self.bounds[0] < self.bounds[1]  # a constant sensor is pinned
        return free * self.field.bind(self.drive(action))(state.T).T / self.field.time_unit

    def output(self, states: Tensor, actions: Tensor | None = None) -> Tensor:
        """The coordinates [..., Q] of states [..., D], under the actions applied from them on.

        Only a layout with feedthrough reads the actions. Without them it gives its best guess.
        """
        reads = actions is not None and self.layout.feedthrough
        return self.layout.output(states, self.actions(actions) if reads else None)

    def output_along(self, states: Tensor, actions: Tensor) -> Tensor:
        """[B, H, Q], for what `unroll` made of `actions` [B, H, m]. The last action is held."""
        if not self.layout.feedthrough:
            return self.output(states)
        return self.output(states, torch.cat([actions[:, 1:], actions[:, -1:]], 1))
