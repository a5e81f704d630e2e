"""The model as pure tensor functions. `LatentSSM` adds checks and NumPy around it."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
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
from latent_ssm.model.ode import Ode
from latent_ssm.model.spec import Spec
from latent_ssm.model.strides import merge_steps, strides_for

DECODE_ROWS = 64
Keywords = Mapping[str, Mapping[str, nn.Module]]  # the user's modules, by part and by keyword


class Sensor(NamedTuple):
    """reading = coordinate * scale + mean."""

    name: str
    scale: float
    mean: float


class Network(Ode):
    """Observations are lists with one tensor for each stream. Encoders give Q coordinates, the
    layout makes a state of D numbers from their history, and the field moves it.
    """

    action_low: Tensor
    action_high: Tensor
    code_range: Tensor  # [2, Q], in the training data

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

    def without_input_lags(self, states: Tensor) -> Tensor:
        """The numbers of states [..., D] that belong to the machine itself."""
        return states[..., [i for i in range(self.layout.size) if i not in self.layout.input_lags]]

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
