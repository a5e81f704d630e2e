"""What every format exports: functions from named tensors to named tensors, and their check."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latent_ssm.errors import ConfigError, LatentSSMError, OutputError
from latent_ssm.files import Json, Purpose, StrPath, check_replaceable
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.strides import strides_for

MANIFEST = "model.json"
TOLERANCE = 1e-4
ENCODED_TOLERANCE = 1e-3  # a state rests on differences of readings, which magnify round-off
ADAPTIVE_SUBSTEPS = 8  # a graph holds fixed steps only, so these stand in for an adaptive solver
CHECKED_BATCH = 8
MOST_OBSERVED = 500_000  # numbers in a history, for C and CasADi
IN_USERS_UNITS = ("sensors", "labels", "action")
Named = dict[str, Tensor]


class Graph(NamedTuple):
    """Tensors have a batch as their first axis."""

    function: Callable[[Named], Named]
    example: Named  # of the usual size


def exportable(model: LatentSSM, folder: StrPath, names: Iterable[str]) -> LatentSSM:
    """A copy on the CPU, once it is known that the files may be written."""
    if not getattr(model, "samples", None):
        raise LatentSSMError("Expected a trained model, from latent_ssm.load or latent_ssm.train.")
    if Path(folder).exists() and not Path(folder).is_dir():
        raise OutputError(f"{folder} is a file; expected a folder for the exported files.")
    for name in names:
        check_replaceable(Path(folder) / name, Purpose.EXPORT)
    return copy.deepcopy(model).cpu().eval()


def sample_time(model: LatentSSM, dt: float | None) -> float:
    if dt is not None and not (isinstance(dt, Real) and 0 < dt < math.inf):
        raise ConfigError(f"dt is {dt!r}; expected a positive number of seconds.")
    return model.dt if dt is None else float(dt)


def encoder_refusal(model: LatentSSM, dt: float) -> str | None:
    """Why the encoder has no form in C or CasADi, if so."""
    streams = model.description.streams
    for part in model.spec.encoders:
        for stream in (streams[i] for i in part.streams):
            if stream.kind == "image" and part.kind != "moments":
                return (
                    f"Stream {stream.name!r} has the encoder {part.kind!r}; expected sensors, or "
                    "a camera with the encoder 'moments'. Train with that, or export to ONNX."
                )
    count = history_at(model, dt) * sum(math.prod(stream.shape) for stream in streams)
    if count > MOST_OBSERVED:
        return (
            f"A history holds {count:,} numbers; expected at most {MOST_OBSERVED:,}. Import the "
            "frames at a smaller size and train again, or export to ONNX."
        )
    return None


def observation_names(model: LatentSSM, stem: str = "observations") -> list[str]:
    description = model.description
    return [f"{stem}_{i}" for i in range(len(description.streams))] if description.named else [stem]


def sensor_names(model: LatentSSM) -> list[str]:
    streams = model.description.streams
    return [name for i in model.decodable("vector") for name in streams[i].column_names]


def _drawn(model: LatentSSM, *shape: int) -> tuple[Tensor, Tensor]:
    """States [*shape, D] of the training data, and its actions as users give them."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.randint(len(model.samples["states"]), shape, generator=generator)
    actions = model.samples["actions"][rows]
    discrete = model.description.actions.discrete
    return model.samples["states"][rows], actions.argmax(-1) if discrete else actions


def _vectors(model: LatentSSM, given: Tensor | None, like: Tensor) -> Tensor:
    """Actions as the network takes them. `like` has their leading axes."""
    actions = model.description.actions
    if given is None:
        return like.new_zeros(*like.shape, 0)
    return (given[..., None] == torch.arange(actions.size)).float() if actions.discrete else given


def example_observations(model: LatentSSM, count: int) -> list[Tensor]:
    """For each stream, `count` observations [B, count, ...] that differ a little."""
    distinct, generator = min(count, model.timing.lags), torch.Generator().manual_seed(0)
    states = _drawn(model, CHECKED_BATCH, distinct)[0]
    codes, found = model.output(states[:, :1].lerp(states, 0.05)), []
    for index, stream in enumerate(model.description.streams):
        shape = (CHECKED_BATCH, distinct, *stream.shape)
        if str(index) in model.decoders:
            values = model.restore(codes, index)
        elif stream.dtype == "uint8":
            values = torch.randint(256, shape, generator=generator)
        else:
            values = stream.black + stream.span * torch.rand(shape, generator=generator)
        values = values.to(getattr(torch, stream.dtype))
        found.append(values[:, torch.arange(count) * distinct // count])
    return found


def history_at(model: LatentSSM, dt: float) -> int:
    """Observations that fix a state, if they come `dt` seconds apart."""
    timing = model.timing
    return (timing.lags - 1) * int(
        strides_for(torch.tensor(dt), timing.stride_dt, timing.stride)
    ) + 1


def encoder(model: LatentSSM, dt: float | None = None) -> Graph:
    """With `dt`, the seconds between observations are no input but that constant."""
    names, count = observation_names(model), history_at(model, dt) if dt else model.history
    example = dict(zip(names, example_observations(model, count), strict=True))
    if model.description.actions.size:
        example["actions"] = _drawn(model, CHECKED_BATCH, count - 1)[1]
    if dt is None:
        example["dts"] = torch.full((CHECKED_BATCH, count - 1), model.dt)

    def function(given: Named) -> Named:
        streams = [given[name] for name in names]
        dts = given["dts"] if dt is None else torch.full((len(streams[0]), count - 1), dt)
        actions = _vectors(model, given.get("actions"), dts)
        thinned, merged, spans = model.thin(streams, actions, dts)
        if dt is not None:  # `thin` sums the seconds beside the actions, which vary
            spans = model.thin([], torch.zeros_like(actions), dts)[2]
        return {"state": model.observe(model.embed(thinned), merged, spans)}

    return Graph(function, example)


def _at_a_state(model: LatentSSM, function: Callable[[Tensor, Tensor, Named], Named]) -> Graph:
    states, actions = _drawn(model, CHECKED_BATCH)
    example = {"state": states} | ({"action": actions} if model.description.actions.size else {})

    def named(given: Named) -> Named:
        state = given["state"]
        return function(state, _vectors(model, given.get("action"), state[:, 0]), given)

    return Graph(named, example)


def step(model: LatentSSM, dt: float | None = None) -> Graph:
    """With `dt`, its length is no input but that constant."""
    solver, substeps = model.fixed_solver, model.substeps_for(dt) if dt else None
    if solver != model.spec.solver:
        strides = math.ceil(dt / model.timing.stride_dt - 0.01) if dt else 1
        substeps = ADAPTIVE_SUBSTEPS * max(1, strides)

    def function(state: Tensor, action: Tensor, given: Named) -> Named:
        seconds = given["dt"] if dt is None else torch.full((len(state),), dt)
        return {"next_state": model.advance(state, model.drive(action), seconds, substeps, solver)}

    graph = _at_a_state(model, function)
    if dt is None:
        graph.example["dt"] = torch.full((CHECKED_BATCH,), model.dt)
    return graph


def ode(model: LatentSSM) -> Graph:
    return _at_a_state(model, lambda state, action, _: {"rate": model.derivative(state, action)})


def output(model: LatentSSM) -> Graph:
    def function(state: Tensor, action: Tensor, _: Named) -> Named:
        codes, readings = model.output(state, action), []
        for index in model.decodable("vector"):
            decoder = model.decoder_of(index)
            readings.append(decoder.restore(decoder(codes[:, model.coordinates_of(index)])))
        found = {"coordinates": codes} | ({"sensors": torch.cat(readings, 1)} if readings else {})
        return found | ({"labels": model.readout(state)} if model.readout else {})

    return _at_a_state(model, function)


def check(name: str, found: Mapping[str, np.ndarray], expected: Named) -> float:
    """The largest difference from torch. In the user's units, it is a share of a column's range."""
    worst = 0.0
    for key, tensor in expected.items():
        values = tensor.numpy()
        misses = np.abs(found[key].reshape(values.shape) - values)
        allowed = ENCODED_TOLERANCE if key == "state" else TOLERANCE
        allowed *= max(key != "rate", np.abs(values).max())
        if key in IN_USERS_UNITS:
            round_off = 10 * np.spacing(np.abs(values).max(0))
            misses, allowed = misses / (np.ptp(values, 0) + round_off / TOLERANCE), TOLERANCE
        if not misses.max() <= allowed:
            raise LatentSSMError(
                f"In {name}, {key} differs from torch by {misses.max():.2g}; expected at most "
                f"{allowed:.2g}. Nothing was written."
            )
        worst = max(worst, float(misses.max()))
    return worst


def manifest(model: LatentSSM) -> Json:
    """What model.json says in every format."""
    actions = model.description.actions
    return {
        "history": model.history,
        "state_size": model.state_size,
        "dt": model.dt,
        "longest_dt": model.timing.stride_dt,
        "action_low": model.action_low.tolist(),
        "action_high": model.action_high.tolist(),
        "action_names": actions.column_names,
        "sensor_names": sensor_names(model),
        "label_names": [label.name for label in model.description.labels if model.readout],
        "feedthrough": model.layout.feedthrough,
        "description": model.description.model_dump(mode="json"),
    }
