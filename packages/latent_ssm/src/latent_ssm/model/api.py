"""`LatentSSM`: the model as users call it."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self, get_args

import numpy as np
import torch
from torch import Tensor

from latent_ssm.config import Config, Solver
from latent_ssm.errors import ConfigError, DataError, ExtrapolationWarning, LatentSSMError
from latent_ssm.files import Json, StrPath
from latent_ssm.model import arguments, bands, storage
from latent_ssm.model.arguments import Values
from latent_ssm.model.devices import full_precision
from latent_ssm.model.extrapolation import beyond_data
from latent_ssm.model.jacobians import with_jacobians
from latent_ssm.model.layouts.physical import PhysicalLayout
from latent_ssm.model.network import Keywords, Network
from latent_ssm.model.readout import Readout
from latent_ssm.model.spec import Spec
from latent_ssm.model.strides import strides_for


class LatentSSM(Network):
    """A continuous-time state-space model, ds/dt = f(s, u), with its encoder and decoder.

    Methods take NumPy arrays or tensors in the user's units, and answer in the same kind.
    """

    spec: storage.RunRecord

    def __init__(self, spec: Spec, own: Keywords) -> None:
        super().__init__(storage.RunRecord(**dict(spec)), own)
        self.metrics: Json = {}
        # What control and estimation need from the data, on the CPU; see docs/run-format.md.
        self._readout: list[Readout] = []  # a list, so that labels stay out of the state dict
        # The user's modules stay as the user set them.
        weights = (name for name, parameter in self.named_parameters() if parameter.requires_grad)
        self._trainable = [name for name in weights if ".module." not in name]

    def revise(self, **fields: object) -> None:
        """Change fields of the spec on which no module depends."""
        self.spec = self.spec.model_copy(update=fields)
        self.description, self.timing = self.spec.description, self.spec.timing

    @property
    def config(self) -> Config:
        return self.spec.config

    @property
    def history(self) -> int:
        """Observations needed to fix a state."""
        return self.timing.history

    @property
    def dt(self) -> float:
        """The usual seconds between the observations that it was trained on."""
        return self.timing.dt

    @property
    def state_size(self) -> int:
        return self.layout.size

    @property
    def readout(self) -> Readout | None:
        return self._readout[0] if self._readout else None

    def keep_readout(self, readout: Readout) -> None:
        self._readout = [readout]

    def for_use(self) -> Self:
        """In eval mode, with no gradients for its weights."""
        return self.learning(False).eval()

    def learning(self, on: bool = True) -> Self:
        for name in self._trainable:
            self.get_parameter(name).requires_grad_(on)
        return self

    def encode(self, observations: Values, actions: Values = None, times: Values = None) -> Values:
        """The state [B, D] at the last of the observations [B, n, ...], with n = `history`.

        `actions` [B, n - 1, m] act between them. Of a longer history, the end is used. A missing
        reading of a sensor is NaN.
        """
        streams = arguments.observation_tensors(self.description, observations, ("B", "n"))
        (batch, count), timing = streams[0].shape[:2], self.timing
        dts = torch.full((batch, count - 1), self.dt)
        if times is not None:
            dts = arguments.durations("times", arguments.stamps("times", times, batch, count))
        # `history` is for the fastest recording in the data. A slower one needs fewer rows.
        usual = dts[:, 1 - self.history :].mean(1).nan_to_num(self.dt)
        due = (timing.lags - 1) * int(strides_for(usual, timing.stride_dt, timing.stride).max()) + 1
        if count < due:
            raise DataError(f"observations has {count} steps of history; this model needs {due}.")
        vectors = arguments.action_tensor(self.description.actions, actions, (batch, count - 1))
        streams = [values[:, -self.history :].to(self.device) for values in streams]
        gaps = arguments.lacks_readings(self.description, streams, self.longest_silence > 0)
        with self._serving(observations):
            state = self.infer(
                streams,
                self._held(vectors[:, 1 - self.history :]),
                dts[:, 1 - self.history :].to(self.device),
                gaps,
            )
        return _like(observations, state)

    def rollout(
        self,
        state: Values,
        future_actions: Values = None,
        dt: float | None = None,
        times: Values = None,
        *,
        steps: int | None = None,
        solver: str | None = None,
    ) -> Values:
        """The states [B, H, D] after each of `future_actions` [B, H, m], from `state` [B, D].

        Each action is held for `dt` seconds or, given `times` ([H] or [B, H], in seconds after
        the state), until its time. With no inputs, give `steps` or `times`.
        """
        return _like(state, self._roll(state, future_actions, dt, times, steps, solver)[0])

    def _roll(
        self,
        state: Values,
        future_actions: Values,
        dt: float | None,
        times: Values,
        steps: int | None,
        solver: str | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The states [B, H, D], their coordinates [B, H, Q], and the seconds [B, H] to each."""
        start = arguments.as_tensor("state", state, ("B", self.state_size)).float()
        vectors, dts = arguments.future_steps(
            self.description.actions, future_actions, len(start), self.dt, dt, times, steps
        )
        if solver is not None and (solver == "discrete" or solver not in get_args(Solver)):
            raise ConfigError(
                f"Unknown solver {solver!r}; expected one of {get_args(Solver)[:-1]}."
            )
        counts = [self.substeps_for(seconds) for seconds in dts.amax(0).tolist()]
        with self._serving(state):
            start, vectors, dts = start.to(self.device), self._held(vectors), dts.to(self.device)
            states = self.unroll(start, vectors, dts, counts, solver)
            codes = self.output_along(states, vectors)
        if note := beyond_data(self, codes, vectors):
            warnings.warn(note, ExtrapolationWarning, stacklevel=3)
        return states, codes, dts.cumsum(1)

    def decode(self, states: Values, actions: Values = None, *, scene: Values = None) -> Values:
        """Observations [..., *shape] from states [..., D], in the form of the training data.

        `actions` [..., m], applied from each state on, matter only where an input reaches an
        output at once. Frames for states [B, ..., D] show the `scene` of observations [B, n, ...],
        or else the mean of those in training.
        """
        values, vectors = self._states(states).to(self.device), None
        if actions is not None:
            leading = tuple(values.shape[:-1])
            vectors = arguments.action_tensor(self.description.actions, actions, leading)
        with self._serving(states):
            codes = self.output(values, None if vectors is None else self._held(vectors))
            return self._observations(codes, scene, like=states)

    def _observations(self, codes: Tensor, scene: Values, like: Values) -> Values:
        if not self.can_decode:
            raise LatentSSMError("This model has no decoder. Train it with decoder=True.")
        streams = self.description.streams
        scenes: Sequence[Tensor | None] = [None] * len(streams)
        if scene is not None:
            batch = len(codes) if codes.ndim > 1 else 1
            scenes = arguments.observation_tensors(self.description, scene, (batch, "n"))
        decoded = {
            stream.name: _like(like, self.restore(codes, i, scenes[i]))
            for i, stream in enumerate(streams)
        }
        return self.description.as_given(decoded)

    def predict(
        self,
        observations: Values,
        actions: Values = None,
        future_actions: Values = None,
        *,
        steps: int | None = None,
        dt: float | None = None,
        times: Values = None,
        future_times: Values = None,
    ) -> Values:
        """`encode`, `rollout` and `decode` in turn: observations [B, H, ...], in the same scene.

        `future_times` is on the clock of `times`, or else counts from the last observation.
        """
        state = self.encode(observations, actions, times)
        ahead = arguments.from_now(times, future_times, len(state))
        _, codes, _ = self._roll(state, future_actions, dt, ahead, steps)
        with self._serving(state):
            return self._observations(codes, observations, like=state)

    def followed(self, observations: Values) -> dict[str, Values]:
        """The points [B, n, K, 2] that each camera with keypoints follows, as (x, y) in pixels."""
        streams = arguments.observation_tensors(self.description, observations, ("B", "n"))
        found = {}
        for encoder, part in zip(self.each_encoder, self.spec.encoders, strict=True):
            images, name = streams[part.streams[0]], self.description.streams[part.streams[0]].name
            with self._serving(observations):
                points = encoder.followed(images.flatten(0, 1).to(self.device))
            if points is not None:
                found[name] = _like(observations, points.unflatten(0, images.shape[:2]))
        return found

    def predict_bands(
        self,
        observations: Values,
        actions: Values = None,
        future_actions: Values = None,
        level: float = 0.9,
        *,
        steps: int | None = None,
        dt: float | None = None,
        times: Values = None,
        future_times: Values = None,
    ) -> bands.Band:
        """`predict`, with bands that should hold the share `level` of what will be recorded."""
        if "bands.seconds" not in self.samples:
            raise LatentSSMError(
                "This model has no error bands: it is untrained, or its run is of format 1. Train "
                "it again, or adapt it with `latent-ssm train DATA --from RUN`."
            )
        state = self.encode(observations, actions, times)
        ahead = arguments.from_now(times, future_times, len(state))
        states, codes, seconds = self._roll(state, future_actions, dt, ahead, steps)
        widths, labels = self.band_widths(seconds.cpu().numpy(), level), {}
        with self._serving(state):
            for i, (name, mean) in enumerate(
                self.read_labels(states).items() if self.readout else ()
            ):
                ends = bands.around(mean, widths["labels"][..., i])
                labels[name] = bands.Band(*(_like(state, end) for end in ends))
            if labels and not self.can_decode:
                return bands.Band(None, None, None, labels)
            streams = bands.of_streams(
                self, codes, widths, lambda q: self._observations(q, observations, like=q)
            )
        mean, low, high = (
            self.description.as_given(
                {name: _like(state, ends[k]) for name, ends in streams.items()}
            )
            for k in range(3)
        )
        return bands.Band(mean, low, high, labels)

    def band_widths(self, seconds: np.ndarray, level: float) -> dict[str, np.ndarray]:
        """Half widths [..., n] at `seconds` [...] ahead, by stream's number and for "labels"."""
        tables = storage.under_prefix("bands", self.samples)
        if (horizons := tables.pop("seconds", None)) is None:
            return {}
        tables |= {"labels": self.readout.bands} if self.readout else {}
        return {
            name: bands.half_widths(table.numpy(), horizons.numpy(), seconds, level)
            for name, table in tables.items()
        }

    def read_labels(self, states: Values) -> dict[str, Values]:
        """The labelled quantities [...] of states [..., D], by name and in their own units."""
        if self.readout is None:
            raise LatentSSMError("This model's data had no labels, so it has no readout.")
        with self._serving(states):
            values = self.readout(self._states(states).cpu())
        labels = self.description.labels
        return {label.name: _like(states, values[..., i]) for i, label in enumerate(labels)}

    def read_physics(self, states: Values) -> Values:
        """States [..., D] as the user's own equations have them, in their units."""
        if not isinstance(self.layout, PhysicalLayout):
            raise LatentSSMError("This model was not trained with physics=..., so it has no units.")
        return _like(
            states, self.layout.equations.states.inverse(self._states(states).to(self.device))
        )

    def linearize(self, state: Values, action: Values = None) -> tuple[Values, Values]:
        """A = ∂f/∂s [D, D] and B = ∂f/∂u [D, m], per second. Batches give batches."""
        if self.spec.solver == "discrete":
            raise LatentSSMError("The discrete predictor has no continuous-time field.")
        states = self._states(state)
        leading = tuple(states.shape[:-1])
        actions = arguments.action_tensor(self.description.actions, action, leading, "action")
        count = states[..., 0].numel()
        rows = (
            t.reshape(count, t.shape[-1]) for t in (states.to(self.device), self._held(actions))
        )
        _, *jacobians = with_jacobians(self.derivative, *rows, wanted=2)
        a, b = (_like(state, j.reshape(*leading, *j.shape[1:])) for j in jacobians)
        return a, b

    def stored(self) -> storage.StoredModel:
        tensors = storage.with_prefix("samples", self.samples) | self.state_dict()
        if self.readout is not None:
            tensors |= self.readout.state_dict(prefix="readout.")
        return storage.StoredModel(self.spec, tensors, self.metrics)

    def save(self, path: StrPath) -> None:
        """Write a run folder. It may replace an earlier run, which stays whole if this fails."""
        with storage.claimed(Path(path)):
            storage.write_model(Path(path), self.stored())

    def _held(self, actions: Tensor) -> Tensor:
        """On the model's device, and in float64 only if its inputs need that."""
        return actions.to(self.action_low)

    def _states(self, states: Values) -> Tensor:
        values = arguments.as_tensor("states", states)
        arguments.check_shape("states", values.shape, (*values.shape[:-1], self.state_size))
        return values.float()

    @staticmethod
    @contextmanager
    def _serving(given: Values) -> Iterator[None]:
        gradients = torch.is_grad_enabled() and arguments.holds_tensors(given)
        with torch.set_grad_enabled(gradients), full_precision():
            yield


def _like(given: Values, result: Tensor) -> Values:
    return result if arguments.holds_tensors(given) else result.detach().cpu().numpy()
