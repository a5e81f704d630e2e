"""The model as pure tensor functions. `LatentSSM` adds checks and NumPy around it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from latent_ssm.data.description import Description
from latent_ssm.model.decoders import BasisDecoder, PaperDecoder
from latent_ssm.model.encoders import CoordinateEncoder, Observer, PaperEncoder, StreamEncoder
from latent_ssm.model.fields import PaperField, StructuredField
from latent_ssm.model.layers import Columns, Standardise, mlp, no_limits
from latent_ssm.model.solvers import integrate
from latent_ssm.model.spec import Architecture
from latent_ssm.model.thinning import merge_steps, strides_for

DECODE_ROWS = 256


class Network(nn.Module):
    """Observations are lists with one tensor for each stream, and actions are vectors [..., m]
    in the user's units, one-hot if they are discrete.
    """

    action_low: Tensor
    action_high: Tensor
    bounds: Tensor  # [2, D]: where a sensor saturates, or else where a runaway forecast is held

    def __init__(
        self,
        description: Description,
        architecture: Architecture,
        encoders: Mapping[str, nn.Module],
    ) -> None:
        super().__init__()
        self.description, self.architecture = description, architecture
        plan, inputs = architecture, description.actions.size
        self.encoder: CoordinateEncoder | PaperEncoder
        self.observer: Observer | None = None
        if plan.encoder == "paper":
            self.encoder = PaperEncoder(description.streams, plan.knots, plan.coordinates)
        else:
            pairs = zip(description.streams, plan.streams, strict=True)
            self.encoder = CoordinateEncoder(
                [StreamEncoder(stream, how, encoders.get(stream.name)) for stream, how in pairs]
            )
            self.observer = Observer(plan, inputs)
        self.field: StructuredField | PaperField = (
            PaperField(
                plan.state_size, inputs, plan.width, self.encoder.centre, self.encoder.spread
            )
            if plan.field == "paper"
            else StructuredField(
                plan.coordinates, plan.hidden_states, inputs, plan.width, plan.plain
            )
        )
        self.actions = Standardise(inputs)
        self.register_buffer("action_low", torch.zeros(inputs))
        self.register_buffer("action_high", torch.zeros(inputs))
        self.register_buffer("bounds", no_limits(plan.state_size))
        self.decoders = nn.ModuleDict(
            {str(i): self._decoder(i) for i in self.learned_streams if plan.decoder}
        )

    def _decoder(self, index: int) -> nn.Module:
        stream, plan = self.description.streams[index], self.architecture
        preparer, size = self.encoder.preparers[index], len(self.coordinates_of(index))
        if isinstance(preparer, Columns):
            return mlp(size, 64, 64, preparer.size)
        return (PaperDecoder if plan.encoder == "paper" else BasisDecoder)(stream, size)

    @property
    def learned_streams(self) -> list[int]:
        """The streams whose coordinates are learned, and which so need a decoder."""
        plans = self.architecture.streams
        count = len(self.description.streams)
        return [index for index in range(count) if not plans or plans[index].kind != "sensors"]

    @property
    def can_decode(self) -> bool:
        return len(self.decoders) == len(self.learned_streams)

    def decodable(self, kind: str) -> list[int]:
        """The "image" or "vector" streams that can be given back."""
        return [
            index
            for index, stream in enumerate(self.description.streams)
            if stream.kind == kind and (self.can_decode or index not in self.learned_streams)
        ]

    def coordinates_of(self, stream: int) -> range:
        """Where one stream's coordinates lie in the state."""
        sizes = [plan.coordinates for plan in self.architecture.streams]
        if not sizes:
            return range(self.architecture.coordinates)
        return range(sum(sizes[:stream]), sum(sizes[: stream + 1]))

    def sensor_limits(self) -> Tensor:
        """[2, D], on the CPU: where the coordinates of sensors saturate, or else infinity."""
        limits = no_limits(self.architecture.state_size)
        for index, preparer in enumerate(self.encoder.preparers):
            if isinstance(preparer, Columns) and index not in self.learned_streams:
                limits[:, self.coordinates_of(index)] = preparer.code_limits().cpu()
        return limits

    def prepare(self, observations: Sequence[Tensor]) -> list[Tensor]:
        """The fixed part of encoding, on observations [N, ...]."""
        return [
            fixed(rows) for fixed, rows in zip(self.encoder.preparers, observations, strict=True)
        ]

    def embed(self, observations: Sequence[Tensor]) -> Tensor:
        """Observations [B, L, ...] to coordinates [B, L - encoder.span + 1, Q]."""
        prepared = self.prepare([values.flatten(0, 1) for values in observations])
        codes: Tensor = self.encoder([p.unflatten(0, observations[0].shape[:2]) for p in prepared])
        return codes

    def observe(self, codes: Tensor, actions: Tensor, dts: Tensor) -> Tensor:
        """The state [B, D] from the coordinates of the knots, and the steps between them."""
        if self.observer is None:
            return codes[:, -1]
        state: Tensor = self.observer(codes, self.actions(actions), dts)
        return state

    def thin(
        self, streams: Sequence[Tensor], actions: Tensor, dts: Tensor
    ) -> tuple[Sequence[Tensor], Tensor, Tensor]:
        """A whole history, [B, n, ...], [B, n - 1, m] and seconds [B, n - 1], at its knots."""
        plan = self.architecture
        if plan.stride == 1:
            return streams, actions, dts
        stride = strides_for(dts.mean(1, keepdim=True), plan.knot_dt, plan.stride)
        back = torch.arange(plan.knots - 1, -1, -1, device=dts.device)
        knots = dts.shape[1] - stride * back  # [B, knots]
        batch = torch.arange(dts.shape[0], device=dts.device)[:, None]
        steps = merge_steps(actions, dts, knots[:, :-1], knots[:, 1:])
        return [values[batch, knots] for values in streams], *steps

    def infer(self, observations: Sequence[Tensor], actions: Tensor, dts: Tensor) -> Tensor:
        """The state [B, D] from a whole history."""
        observations, actions, dts = self.thin(observations, actions, dts)
        return self.observe(self.embed(observations), actions, dts)

    def drive(self, actions: Tensor) -> Tensor:
        return self.field.drive(self.actions(actions))

    def advance(
        self,
        state: Tensor,
        drive: Tensor,
        dt: Tensor,
        substeps: int | None = None,
        solver: str | None = None,
    ) -> Tensor:
        """`step`, for an action that `drive` has encoded already."""
        field, plan = self.field.bind(drive), self.architecture
        if plan.solver == "discrete":
            return field(state.T).T + self.encoder.centre
        method = (solver or plan.solver, substeps or plan.substeps)
        moved = integrate(field, state.T.contiguous(), dt / self.field.time_unit, *method).T
        return moved.clamp(self.bounds[0], self.bounds[1])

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
        states = []
        for drive, dt, count in zip(self.drive(actions).unbind(1), dts.T, counts, strict=True):
            state = self.advance(state, drive, dt, count, solver)
            states.append(state)
        return torch.stack(states, 1)

    def derivative(self, state: Tensor, action: Tensor) -> Tensor:
        """ds/dt [B, D], per second."""
        free = self.bounds[0] < self.bounds[1]  # a constant sensor is pinned
        return free * self.field.bind(self.drive(action))(state.T).T / self.field.time_unit

    def reconstruct(self, states: Tensor, stream: int) -> Tensor:
        """States or coordinates [N, ...] to one stream, still in the decoder's size and units."""
        where = self.coordinates_of(stream)
        codes = states[:, where.start : where.stop]
        return self.decoders[str(stream)](codes) if stream in self.learned_streams else codes

    def restore(self, states: Tensor, stream: int) -> Tensor:
        """States [..., D] to one stream [..., *shape] as it was recorded. NaN passes through."""
        converter: Any = self.converter(stream)
        parts = states.reshape(-1, states.shape[-1]).to(self.bounds.device).split(DECODE_ROWS)
        rows = torch.cat([converter.inverse(self.reconstruct(part, stream)) for part in parts])
        return rows.reshape(*states.shape[:-1], *self.description.streams[stream].shape)

    def converter(self, stream: int) -> nn.Module:
        """Takes a stream to the decoder's size and units. Its `inverse` takes it back."""
        if self.description.streams[stream].kind == "vector":
            return self.encoder.preparers[stream]
        return self.decoders[str(stream)].get_submodule("frames")
