"""What kind of quantity each sensor is: an angle, one that saturates, or one far from zero."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from latent_ssm.config import Config, Stops
from latent_ssm.data.angles import jumps_at_the_wrap
from latent_ssm.data.arrays import spans_of
from latent_ssm.data.description import Description, Stream
from latent_ssm.data.missing import interpolated
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.errors import ConfigError, DataError
from latent_ssm.identification.stops import find_stop
from latent_ssm.model.layers import no_limits
from latent_ssm.model.reading import action_vectors, map_rows, stream_alone
from latent_ssm.model.spec import Guess

MAX_TRAINED_SENSORS = 256
FAR_FROM_ZERO = 1000  # standard deviations, at which float32 leaves four digits of the motion
Dtype = Literal["float32", "float64"]


class Channels(NamedTuple):
    description: Description  # with the periods and the types that the model takes
    stops: dict[int, Tensor]  # [2, n] for each stream of sensors
    input_dtype: Dtype
    guesses: list[Guess]


def examine(sample: Trajectories, actions: Tensor, config: Config) -> Channels:
    """`actions` [N, m] are all those of the training data."""
    streams = list(sample.description.streams)
    names = [name for s in streams if s.kind == "vector" for name in s.column_names]
    for setting in ("angles", "stops"):
        if unknown := [name for name in getattr(config, setting) if name not in names]:
            raise ConfigError(
                f"{setting} names {unknown[0]!r}, but the sensors are {', '.join(names) or 'none'}."
            )
    stops, guesses = {}, list[Guess]()
    for index, stream in enumerate(streams):
        if stream.kind != "vector":
            continue
        if stream.channels > MAX_TRAINED_SENSORS:
            raise DataError(
                f"Stream {stream.name!r} has {stream.channels} sensors, and a model takes at most "
                f"{MAX_TRAINED_SENSORS}. Import fewer with --outputs."
            )
        readings = map_rows(stream_alone(sample, index), list)[0].double().numpy()
        periods = _periods(stream, readings, spans_of(sample.lengths), config, guesses)
        readings = interpolated(readings)
        dtype = _dtype(stream.column_names, readings, config, guesses)
        update = {"periods": periods if any(periods) else (), "dtype": dtype}
        streams[index] = stream.model_copy(update=update)
        stops[index] = _stops(streams[index], readings, sample, config, guesses)
    inputs = sample.description.actions
    dtype = "float32"
    if not inputs.discrete:
        dtype = _dtype(inputs.column_names, actions.numpy(), config, guesses)
    description = sample.description.model_copy(update={"streams": tuple(streams)})
    return Channels(description, stops, dtype, guesses)


def _periods(
    stream: Stream, readings: np.ndarray, spans: np.ndarray, config: Config, guesses: list[Guess]
) -> tuple[float | None, ...]:
    periods = []
    columns = zip(stream.column_names, stream.column_periods, readings.T, strict=True)
    for name, period, values in columns:
        if name in config.angles or not period:
            periods.append(config.angles.get(name) or None)
            continue
        wraps = not jumps_at_the_wrap(values, spans, period)
        choice = f"{name} wraps at {period:g}" if wraps else f"{name} does not wrap"
        how = "moves as smoothly as elsewhere" if wraps else "jumps"
        reason = f"It keeps within one turn, and {how} where it goes from one end to the other."
        guesses.append(Guess(setting="angles", choice=choice, reason=reason))
        periods.append(period if wraps else None)
    return tuple(periods)


def _dtype(names: Iterable[str], values: np.ndarray, config: Config, guesses: list[Guess]) -> Dtype:
    spread = np.where(np.ptp(values, axis=0) > 0, values.std(0), 1.0)
    far = np.abs(values.mean(0)) > FAR_FROM_ZERO * spread
    if config.precision or not far.any():
        return config.precision or "float32"
    named = ", ".join(name for name, is_far in zip(names, far, strict=True) if is_far)
    reason = f"Far from zero, float32 would lose the changes of {named}."
    guesses.append(Guess(setting="precision", choice="float64", reason=reason))
    return "float64"


def _stops(
    stream: Stream, readings: np.ndarray, sample: Trajectories, config: Config, guesses: list[Guess]
) -> Tensor:
    stops = no_limits(stream.channels).double()
    actions, spans = action_vectors(sample, sample.rows).numpy(), spans_of(sample.lengths)
    for column, name in enumerate(stream.column_names):
        values, given = readings[:, column], config.stops.get(name)
        if stream.column_periods[column]:
            continue
        if given is None and not np.ptp(values):
            given = Stops(low=values[0], high=values[0])
            reason = "It never changes in the data."
            guesses.append(Guess(setting="stops", choice=f"{name} is constant", reason=reason))
        for end, sign in enumerate((-1, 1)):
            if given is not None:
                stop = (given.low, given.high)[end]
                stops[end, column] = sign * torch.inf if stop is None else stop
            elif found := find_stop(sign * values, readings, actions, spans):
                stop = sign * (sign * values).max()
                stops[end, column] = stop if found.stops else sign * torch.inf
                choice = f"{name} {'stops' if found.stops else 'does not stop'} at {stop:.6g}"
                guesses.append(Guess(setting="stops", choice=choice, reason=found.reason))
    return stops
