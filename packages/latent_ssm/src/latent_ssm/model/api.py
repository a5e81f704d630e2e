"""`LatentSSM`: the trained model as users call it, and `load`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, get_args

import numpy as np
import torch
from torch import Tensor, nn

from latent_ssm.config import Config, Solver
from latent_ssm.errors import ConfigError, DataError, LatentSSMError, RunError
from latent_ssm.files import StrPath
from latent_ssm.model import arguments, storage
from latent_ssm.model.devices import pick_device
from latent_ssm.model.jacobians import with_jacobians
from latent_ssm.model.network import Network
from latent_ssm.model.readout import Readout
from latent_ssm.model.thinning import strides_for

Encoders = nn.Module | Mapping[str, nn.Module] | None
MAX_SUBSTEPS = 100_000


class LatentSSM(Network):
    """A continuous-time state-space model, ds/dt = f(s, u), with its encoder and decoder.

    Methods take NumPy arrays or tensors in the user's units, and answer in the same kind.
    """

    def __init__(self, record: storage.RunRecord, encoders: Mapping[str, nn.Module]) -> None:
        super().__init__(record.description, record.architecture, encoders)
        self.record = record
        self.metrics: dict[str, Any] = {}
        # What control and estimation need from the data, on the CPU; see docs/run-format.md.
        self.samples: dict[str, Tensor] = {}
        self._readout: list[Readout] = []  # a list, so that labels stay out of the state dict

    @property
    def config(self) -> Config:
        return self.record.config

    @property
    def history(self) -> int:
        """Observations needed to fix a state."""
        return self.architecture.history

    @property
    def dt(self) -> float:
        """The usual seconds between the observations that it was trained on."""
        return self.architecture.dt

    @property
    def state_size(self) -> int:
        return self.architecture.state_size

    @property
    def device(self) -> torch.device:
        return self.action_low.device

    @property
    def readout(self) -> Readout | None:
        return self._readout[0] if self._readout else None

    def keep_readout(self, readout: Readout) -> None:
        self._readout = [readout]

    def for_use(self) -> Self:
        """In eval mode, with no gradients for its weights. The user's own encoder stays theirs."""
        for name, parameter in self.named_parameters():
            if ".custom." not in name:
                parameter.requires_grad_(False)
        return self.eval()

    def encode(self, observations: Any, actions: Any = None, times: Any = None) -> Any:
        """The state [B, D] at the last of the observations [B, n, ...], with n = `history`.

        `actions` [B, n - 1, m] act between them. Of a longer history, the end is used.
        """
        streams = arguments.observation_tensors(self.description, observations, ("B", "n"))
        (batch, count), plan = streams[0].shape[:2], self.architecture
        dts = torch.full((batch, count - 1), self.dt)
        if times is not None:
            dts = arguments.durations("times", arguments.stamps("times", times, batch, count))
        # `history` is for the fastest recording in the data. A slower one needs fewer rows.
        usual = dts[:, 1 - self.history :].mean(1).nan_to_num(self.dt)
        due = (plan.knots - 1) * int(strides_for(usual, plan.knot_dt, plan.stride).max()) + 1
        if count < due:
            raise DataError(f"observations has {count} steps of history; this model needs {due}.")
        vectors = arguments.action_tensor(self.description.actions, actions, (batch, count - 1))
        with self._gradients_for(observations):
            state = self.infer(
                [values[:, -self.history :].to(self.device) for values in streams],
                vectors[:, 1 - self.history :].to(self.device),
                dts[:, 1 - self.history :].to(self.device),
            )
        return _like(observations, state)

    def rollout(
        self,
        state: Any,
        future_actions: Any = None,
        dt: float | None = None,
        times: Any = None,
        *,
        steps: int | None = None,
        solver: str | None = None,
    ) -> Any:
        """The states [B, H, D] after each of `future_actions` [B, H, m], from `state` [B, D].

        Each action is held for `dt` seconds or, given `times` ([H] or [B, H], in seconds after
        the state), until its time. With no inputs, give `steps` or `times`.
        """
        start = arguments.as_tensor("state", state, ("B", self.state_size)).float()
        if dt is not None and (times is not None or not 0 < dt < np.inf):
            raise DataError(f"dt is {dt}; expected a positive number of seconds, or times alone.")
        if steps is not None and steps < 1:
            raise DataError(f"steps is {steps}; expected 1 or more.")
        if times is not None:
            times = arguments.stamps("times", times, len(start), steps or "H")
            steps = times.shape[1]
        vectors = arguments.action_tensor(
            self.description.actions, future_actions, (len(start), steps or "H"), "future_actions"
        )
        dts = torch.full(vectors.shape[:2], dt or self.dt)
        if times is not None:
            dts = arguments.durations("times", times, from_zero=True)
        if solver is not None and (solver == "discrete" or solver not in get_args(Solver)):
            raise ConfigError(
                f"Unknown solver {solver!r}; expected one of {get_args(Solver)[:-1]}."
            )
        counts = [self.substeps_for(seconds) for seconds in dts.amax(0).tolist()]
        with self._gradients_for(state):
            start, vectors, dts = (tensor.to(self.device) for tensor in (start, vectors, dts))
            return _like(state, self.unroll(start, vectors, dts, counts, solver))

    def substeps_for(self, seconds: float) -> int:
        """Solver steps for an interval, so that none is much longer than those of training."""
        plan = self.architecture
        if plan.solver == "discrete" and abs(seconds / plan.knot_dt - 1) > 0.01:
            raise DataError(f"The discrete predictor takes steps of {plan.knot_dt:g} s only.")
        count = max(1, int(np.ceil(seconds / plan.knot_dt * plan.substeps - 0.25)))
        if count > MAX_SUBSTEPS:
            raise DataError(
                f"A step of {seconds:g} s is too long for a model trained on steps of "
                f"{plan.dt:g} s. Times are in seconds, counted from the state."
            )
        return count

    def decode(self, states: Any) -> Any:
        """Observations [..., *shape] from states [..., D], in the form of the training data."""
        if not self.can_decode:
            raise LatentSSMError("This model has no decoder. Train it with decoder=True.")
        values = self._states(states)
        with self._gradients_for(states):
            streams = enumerate(self.description.streams)
            decoded = {stream.name: _like(states, self.restore(values, i)) for i, stream in streams}
        return self.description.as_given(decoded)

    def predict(
        self,
        observations: Any,
        actions: Any = None,
        future_actions: Any = None,
        *,
        steps: int | None = None,
        dt: float | None = None,
        times: Any = None,
        future_times: Any = None,
    ) -> Any:
        """`encode`, `rollout` and `decode` in turn: observations [B, H, ...].

        `future_times` is on the clock of `times`, or else counts from the last observation.
        """
        state = self.encode(observations, actions, times)
        if times is not None and future_times is not None:
            now = arguments.stamps("times", times, len(state), "n")[:, -1:]
            future_times = arguments.stamps("future_times", future_times, len(state), "H") - now
        return self.decode(self.rollout(state, future_actions, dt, future_times, steps=steps))

    def read_labels(self, states: Any) -> dict[str, Any]:
        """The labelled quantities [...] of states [..., D], by name and in their own units."""
        if self.readout is None:
            raise LatentSSMError("This model's data had no labels, so it has no readout.")
        with self._gradients_for(states):
            values = self.readout(self._states(states).cpu())
        labels = self.description.labels
        return {label.name: _like(states, values[..., i]) for i, label in enumerate(labels)}

    def linearize(self, state: Any, action: Any = None) -> tuple[Any, Any]:
        """A = ∂f/∂s [D, D] and B = ∂f/∂u [D, m], per second. Batches give batches."""
        if self.architecture.solver == "discrete":
            raise LatentSSMError("The discrete predictor has no continuous-time field.")
        states = self._states(state)
        leading = tuple(states.shape[:-1])
        actions = arguments.action_tensor(self.description.actions, action, leading, "action")
        count = states[..., 0].numel()
        rows = (t.reshape(count, t.shape[-1]).to(self.device) for t in (states, actions))
        _, *jacobians = with_jacobians(self.derivative, *rows, wanted=2)
        a, b = (_like(state, j.reshape(*leading, *j.shape[1:])) for j in jacobians)
        return a, b

    def save(self, path: StrPath) -> None:
        """Write a run folder. If that fails, what was there stays whole."""
        if (Path(path) / storage.CONFIG).exists():
            storage.read_record(path)  # refuses to replace a file that is not a run's
        tensors = storage.with_prefix("samples", self.samples) | self.state_dict()
        files = {
            storage.CONFIG: self.record.model_dump_json(indent=1).encode(),
            storage.WEIGHTS: storage.pack(tensors),
            storage.METRICS: json.dumps(self.metrics).encode(),
        }
        if self.readout is not None:
            files[storage.READOUT] = storage.pack(self.readout.state_dict())
        storage.write_files(path, files)
        if self.readout is None:
            (Path(path) / storage.READOUT).unlink(missing_ok=True)

    def _states(self, states: Any) -> Tensor:
        values = arguments.as_tensor("states", states)
        arguments.check_shape("states", values.shape, (*values.shape[:-1], self.state_size))
        return values.float()

    @staticmethod
    def _gradients_for(given: Any) -> torch.set_grad_enabled:
        return torch.set_grad_enabled(torch.is_grad_enabled() and arguments.holds_tensors(given))


def _like(given: Any, result: Tensor) -> Any:
    return result if arguments.holds_tensors(given) else result.detach().cpu().numpy()


def encoders_by_stream(encoder: Encoders, names: list[str]) -> dict[str, nn.Module]:
    if isinstance(encoder, nn.Module) and len(names) == 1:
        return {names[0]: encoder}
    if encoder is None or (isinstance(encoder, Mapping) and set(encoder) <= set(names)):
        return dict(encoder or {})
    raise ConfigError(
        f"encoder must be an nn.Module for one stream, or a dict with keys in {names}."
    )


def load(path: StrPath, encoder: Encoders = None, device: str = "cpu") -> LatentSSM:
    """Open a run folder. A model trained with the user's own `encoder` needs one like it."""
    record = storage.read_record(path)
    names = [stream.name for stream in record.description.streams]
    encoders = encoders_by_stream(encoder, names)
    plans = zip(names, record.architecture.streams, strict=False)
    custom = {name for name, plan in plans if plan.kind == "custom"}
    if custom != set(encoders):
        raise RunError(
            f"{path} was trained with your own encoder: call load(path, encoder=...) in Python."
            if custom
            else f"{path} was trained with the built-in encoder: leave out `encoder`."
        )
    tensors, _ = storage.read_tensors(Path(path) / storage.WEIGHTS)
    with torch.random.fork_rng(devices=[]):
        model = LatentSSM(record, encoders)
    model.samples = storage.under_prefix("samples", tensors)
    model.metrics = storage.read_metrics(path)
    try:
        model.load_state_dict({k: v for k, v in tensors.items() if not k.startswith("samples.")})
        if (Path(path) / storage.READOUT).exists():
            readout = Readout(model.state_size, [x.period for x in record.description.labels])
            readout.load_state_dict(storage.read_tensors(Path(path) / storage.READOUT)[0])
            model.keep_readout(readout.requires_grad_(False))
    except RuntimeError as error:
        cause = str(error).splitlines()[-1].strip()
        raise RunError(f"The weights in {path} do not fit its config or encoder: {cause}") from None
    return model.to(pick_device(device)).for_use()
