"""The model as pure tensor functions. `LatentSSM` adds checks and NumPy around it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from latent_ssm.model.calibration import Standardise
from latent_ssm.model.decoders.base import DECODERS, Decoder
from latent_ssm.model.decoders.scene import Scene
from latent_ssm.model.decoders.sensors import SensorDecoder
from latent_ssm.model.encoders.base import ENCODERS, Encoder
from latent_ssm.model.fields.base import FIELDS
from latent_ssm.model.gaps import latest
from latent_ssm.model.layers import no_limits
from latent_ssm.model.layouts.base import LAYOUTS, Step
from latent_ssm.model.solvers import FIXED_STEP, Flow, integrate
from latent_ssm.model.spec import Spec
from latent_ssm.model.strides import merge_steps, strides_for

DECODE_ROWS = 64
EVEN = 1e-5  # steps that differ by this share are taken as equal
UNEVEN_STEPS = 128  # whose exponentials are held at once
Keywords = Mapping[str, Mapping[str, nn.Module]]  # the user's modules, by part and by keyword


class Sensor(NamedTuple):
    """reading = coordinate * scale + mean."""

    name: str
    scale: float
    mean: float


class Network(nn.Module):
    """Observations are lists with one tensor for each stream, and actions are vectors [..., m]
    in the user's units, one-hot if they are discrete. Encoders give Q coordinates, the layout
    makes a state of D numbers from their history, and the field moves it.
    """

    action_low: Tensor
    action_high: Tensor
    code_range: Tensor  # [2, Q], in the training data
    bounds: Tensor  # [2, D]: where a sensor saturates, or else where a runaway forecast is held

    def __init__(self, spec: Spec, own: Keywords) -> None:
        super().__init__()
        self.spec, self.description, self.timing = spec, spec.description, spec.timing
        self.samples: dict[str, Tensor] = {}
        streams, inputs = spec.description.streams, spec.description.actions.size
        self.encoders = nn.ModuleList(
            ENCODERS[part.kind](
                *(streams[index] for index in part.streams),
                coordinates=part.coordinates,
                **part.settings,
                **own.get(f"encoders.{number}", {}),
            )
            for number, part in enumerate(spec.encoders)
        )
        keywords = spec.layout.settings | dict(own.get("layout", {}))
        self.layout = LAYOUTS[spec.layout.kind](spec, **keywords)  # type: ignore[arg-type]
        self.field = FIELDS[spec.field.kind](self.layout, **spec.field.settings)  # type: ignore[arg-type]
        edges = accumulate((part.coordinates for part in spec.encoders), initial=0)
        self.code_slices = [slice(*ends) for ends in pairwise(edges)]  # for each encoder
        self._encoder_of = {i: n for n, part in enumerate(spec.encoders) for i in part.streams}
        self.decoders = nn.ModuleDict(
            {
                str(i): DECODERS[part.kind](
                    streams[i], spec.encoders[self._encoder_of[i]].coordinates, **part.settings
                )
                for i, part in enumerate(spec.decoders)
                if part is not None
            }
        )
        dtype = getattr(torch, spec.input_dtype)
        self.actions = Standardise(inputs).to(dtype)
        self.register_buffer("action_low", torch.zeros(inputs, dtype=dtype))
        self.register_buffer("action_high", torch.zeros(inputs, dtype=dtype))
        self.register_buffer("code_range", no_limits(spec.coordinates))
        self.register_buffer("bounds", no_limits(self.layout.size))

    @property
    def device(self) -> torch.device:
        return self.bounds.device

    @property
    def each_encoder(self) -> list[Encoder]:
        return [module for module in self.encoders if isinstance(module, Encoder)]

    def encoder_of(self, stream: int) -> Encoder:
        return self.each_encoder[self._encoder_of[stream]]

    def decoder_of(self, stream: int) -> Decoder:
        decoder = self.decoders[str(stream)]
        assert isinstance(decoder, Decoder)
        return decoder

    @property
    def span(self) -> int:
        """Observations behind one set of coordinates."""
        return self.each_encoder[0].span

    @property
    def code_lags(self) -> int:
        """Sets of coordinates that a state is read from."""
        return self.timing.lags - self.span + 1

    @property
    def learned_streams(self) -> list[int]:
        """The streams whose coordinates are learned, and whose decoders so have weights."""
        return [i for i, number in self._encoder_of.items() if self.encoders[number].learned]

    @property
    def longest_silence(self) -> int:
        """The rows in a row that a sensor may lack. A learned encoder needs every reading."""
        streams = self.description.streams
        learned = any(streams[index].kind == "vector" for index in self.learned_streams)
        return 0 if learned else self.timing.history - 1

    @property
    def can_decode(self) -> bool:
        return len(self.decoders) == len(self.description.streams)

    def decodable(self, kind: str) -> list[int]:
        """The "image" or "vector" streams that can be given back."""
        streams = enumerate(self.description.streams)
        return [i for i, stream in streams if stream.kind == kind and str(i) in self.decoders]

    def coordinates_of(self, stream: int) -> slice:
        """Where one stream's coordinates lie among all."""
        return self.code_slices[self._encoder_of[stream]]

    def _direct_sensors(self) -> dict[int, SensorDecoder]:
        """By stream, those whose readings are coordinates as they stand."""
        direct = (i for i in self.decodable("vector") if i not in self.learned_streams)
        return {i: d for i in direct if isinstance(d := self.decoder_of(i), SensorDecoder)}

    def sensors(self) -> dict[int, Sensor]:
        """By their place among the coordinates, the sensors that are one. No angle is."""
        found = {}
        for index, decoder in self._direct_sensors().items():
            names, scaling = (
                self.description.streams[index].column_names,
                decoder.columns.standardise,
            )
            for i, column in enumerate(decoder.columns.plain.tolist()):
                sensor = Sensor(names[column], float(scaling.scale[i]), float(scaling.mean[i]))
                found[self.coordinates_of(index).start + i] = sensor
        return found

    def code_stops(self) -> Tensor:
        """[2, Q], on the CPU: where a coordinate stops since its sensor saturates, or infinity."""
        stops = no_limits(self.spec.coordinates)
        for index, decoder in self._direct_sensors().items():
            stops[:, self.coordinates_of(index)] = decoder.code_stops().cpu()
        return stops

    def sensor_limits(self) -> Tensor:
        """[2, D]: the same for the state."""
        return self.layout.stops(self.code_stops())

    def prepare(self, observations: Sequence[Tensor]) -> list[Tensor]:
        """The fixed part of each encoder, on observations [N, ...]."""
        pairs = zip(self.each_encoder, self.spec.encoders, strict=True)
        return [
            encoder.prepare(*(observations[i] for i in part.streams)) for encoder, part in pairs
        ]

    def embed_prepared(self, prepared: Sequence[Tensor]) -> Tensor:
        """Each [B, L, ...] -> coordinates [B, L - span + 1, Q]."""
        parts = [e.encode(values) for e, values in zip(self.each_encoder, prepared, strict=True)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def embed(self, observations: Sequence[Tensor]) -> Tensor:
        """Observations [B, L, ...] -> coordinates [B, L - span + 1, Q]."""
        prepared = self.prepare([values.flatten(0, 1) for values in observations])
        return self.embed_prepared([p.unflatten(0, observations[0].shape[:2]) for p in prepared])

    def observe(self, codes: Tensor, actions: Tensor, dts: Tensor, gaps: bool = False) -> Tensor:
        """The state [B, D] from `code_lags` coordinates, and the steps that led up to them.

        They may be NaN if the training data lacked readings, or if we are told of `gaps`.
        """
        standard, layout = self.actions(actions), self.layout
        read = layout.state_across_gaps if gaps or self.timing.silence else layout.state
        return read(codes, standard, dts, self.stepper(standard, dts))

    def stepper(self, actions: Tensor, dts: Tensor) -> Step:
        """The steps of a history, whose `actions` [B, n - 1, m] are standardised."""
        flows = list(self.flows(dts, [None] * dts.shape[1], self.fixed_solver))
        return lambda state, k: flows[k](state.T, self.field.drive(actions[:, k])).T

    def observe_along(
        self,
        codes: Tensor,
        actions: Tensor,
        dts: Tensor,
        times: slice = slice(None),
        gaps: bool = False,
    ) -> Tensor:
        """The states [B, T, D] of a longer window, at `times` from its first history's end on.

        For L observations, `codes` is [B, L - span + 1, Q] and the steps are [B, L - 1, ...].
        """
        sizes = (self.code_lags, self.timing.lags - 1, self.timing.lags - 1)
        seen, held, spans = (
            values.unfold(1, size, 1)[:, times].movedim(-1, 2).flatten(0, 1)
            for values, size in zip((codes, actions, dts), sizes, strict=True)
        )
        return self.observe(seen, held, spans, gaps).unflatten(0, (len(codes), -1))

    def thin(
        self, streams: Sequence[Tensor], actions: Tensor, dts: Tensor, gaps: bool = False
    ) -> tuple[Sequence[Tensor], Tensor, Tensor]:
        """A whole history, [B, n, ...], [B, n - 1, m] and seconds [B, n - 1], at its strides."""
        timing = self.timing
        if timing.stride == 1:
            return streams, actions, dts
        stride = strides_for(dts.mean(1, keepdim=True), timing.stride_dt, timing.stride)
        back = torch.arange(timing.lags - 1, -1, -1, device=dts.device)
        rows = dts.shape[1] - stride * back  # [B, lags]
        batch = torch.arange(dts.shape[0], device=dts.device)[:, None]
        steps = merge_steps(actions, dts, rows[:, :-1], rows[:, 1:])
        if gaps or timing.silence:
            streams = [latest(x, stride[..., None]) if x.ndim == 3 else x for x in streams]
        return [values[batch, rows] for values in streams], *steps

    def infer(
        self, observations: Sequence[Tensor], actions: Tensor, dts: Tensor, gaps: bool = False
    ) -> Tensor:
        """The state [B, D] from a whole history."""
        observations, actions, dts = self.thin(observations, actions, dts, gaps)
        return self.observe(self.embed(observations), actions, dts, gaps)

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

    def without_input_lags(self, states: Tensor) -> Tensor:
        """The numbers of states [..., D] that belong to the machine itself."""
        return states[..., [i for i in range(self.layout.size) if i not in self.layout.input_lags]]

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

    def restore(self, codes: Tensor, stream: int, scene: Tensor | None = None) -> Tensor:
        """Coordinates [..., Q] -> one stream [..., *shape] as recorded. NaN passes through.

        Frames for [B, ..., Q] show the `scene` of a camera's observations [B, n, *shape].
        """
        assert codes.shape[-1] == self.spec.coordinates, "a state must pass through `output`"
        decoder, own = self.decoder_of(stream), codes[..., self.coordinates_of(stream)]
        rows = own.reshape(-1, own.shape[-1]).to(self.device)
        parts = rows.split(DECODE_ROWS) if stream in self.learned_streams else [rows]
        decoded = map(decoder, parts)
        if scene is not None and stream in self.spec.scenes:
            episodes = torch.arange(len(rows), device=self.device) * len(scene) // len(rows)
            images = scene[:, -self.timing.history :].to(self.device)
            fitted = {k: self.samples[f"scene.{stream}.{k}"] for k in ("motion", "weights")}
            show = partial(
                Scene.of(images, self.encoder_of(stream), decoder).show,
                **{name: values.to(self.device) for name, values in fitted.items()},
            )
            decoded = map(show, decoded, parts, episodes.split(DECODE_ROWS))
        restored = torch.cat([decoder.restore(part) for part in decoded])
        return restored.reshape(*codes.shape[:-1], *self.description.streams[stream].shape)
