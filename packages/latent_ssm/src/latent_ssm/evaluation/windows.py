"""Choose a bounded sample of windows, and forecast them as `predict` does.

A history is read at the model's stride. A forecast follows every recorded input, and is scored
every few observations: "step" here means the span between two of those.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latent_ssm.data.angles import wrap
from latent_ssm.data.description import Stream
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.model import arguments
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.gaps import bridged, last_readings, latest
from latent_ssm.model.reading import action_vectors
from latent_ssm.model.strides import merge_steps, strides_for

HORIZON = 20
WINDOWS = (16, 512)  # the fewest and the most in a sample
SAMPLE_VALUES = 1 << 25  # of observations or states, which sets the count between those bounds
CHUNK_VALUES = 1 << 22
PACES = (1, 2, 3, 5, 8, 12, 20, 32)
MOVED = 0.6  # of a sensor's spread


def strides(model: LatentSSM, data: Trajectories) -> np.ndarray:
    """Observations between two readings of a history, for each stretch [E]."""
    starts, stops = data.spans.T
    seconds = (data.time[stops - 1] - data.time[starts]) / np.maximum(data.lengths - 1, 1)
    timing = model.timing
    return strides_for(torch.from_numpy(seconds), timing.stride_dt, timing.stride).numpy()


def room(model: LatentSSM, data: Trajectories) -> np.ndarray:
    """Strides that each stretch [E] leaves to forecast after one history."""
    return (data.lengths - 1) // strides(model, data) - (model.timing.lags - 1)


def _longest(model: LatentSSM, data: Trajectories) -> int:
    """Strides of a forecast that leave a choice of windows in most of the data."""
    rooms = np.sort(room(model, data).clip(0))
    if not rooms.any():
        return 0
    return max(1, 3 * int(rooms[np.searchsorted(rooms.cumsum(), rooms.sum() / 2)]) // 4)


def horizon_for(model: LatentSSM, data: Trajectories) -> int:
    return min(_longest(model, data), HORIZON)


def pace_for(model: LatentSSM, data: Trajectories) -> int:
    """Strides in a step: enough for some sensor to move, or a forecast would only score noise."""
    paces = [pace for pace in PACES if pace * HORIZON <= _longest(model, data)] or [1]
    if model.description.has_camera:
        return 1
    for pace in paces[:-1]:
        ends = sample_rows(model, data, pace * HORIZON)[:, [model.timing.lags - 1, -1]]
        for stream in model.description.streams:
            columns = np.moveaxis(data.stream_at(stream, ends).astype(float), -1, 0)
            for values, period in zip(columns, stream.column_periods, strict=True):
                moves = wrap(np.diff(values), period) if period else np.diff(values)
                read = np.isfinite(moves[:, 0])
                if (
                    read.any()
                    and np.sqrt(np.square(moves[read]).mean()) > MOVED * values[read].std()
                ):
                    return pace
    return paces[-1]


def sample_rows(
    model: LatentSSM, data: Trajectories, ahead: int, most: int = WINDOWS[1]
) -> np.ndarray:
    """The rows [B, lags + ahead], a stride apart, of windows spread over the data, in its order."""
    length, stride = model.timing.lags + ahead, strides(model, data)
    counts = (data.lengths - (length - 1) * stride).clip(0)
    if model.layout.feedthrough and counts.max() > 1:
        counts = (counts - 1).clip(0)  # the last reading needs its input
    values = length * max(_values(model), 4 * model.state_size * int(stride.max()))
    total = int(counts.sum())
    wanted = min(total, int(np.clip(SAMPLE_VALUES // values, WINDOWS[0], most)))
    # One at random from each equal part, so that the sample cannot lock on to a period.
    edges = np.arange(wanted + 1) * total // max(wanted, 1)
    picks = np.random.default_rng(0).integers(edges[:-1], edges[1:])
    span = np.searchsorted(counts.cumsum(), picks, side="right")
    firsts = data.spans[span, 0] + picks - (counts.cumsum() - counts)[span]
    return firsts[:, None] + stride[span, None] * np.arange(length)


def _values(model: LatentSSM) -> int:
    return sum(int(np.prod(stream.shape)) for stream in model.description.streams)


def chunks(model: LatentSSM, rows: np.ndarray) -> Iterator[slice]:
    """Runs of windows whose observations are small enough to hold at once."""
    size = max(1, CHUNK_VALUES // (rows.shape[1] * _values(model)))
    return (slice(first, first + size) for first in range(0, len(rows), size))


class Steps(NamedTuple):
    actions: Tensor  # [B, T, m], in float64
    dts: Tensor  # [B, T]


def _between(data: Trajectories, starts: np.ndarray, stops: np.ndarray) -> Steps:
    """The mean action and the seconds from each of the rows `starts` up to `stops` [B, T]."""
    first = starts[:, :1]
    rows = np.minimum(first + np.arange((stops - first).max()), stops[:, -1:] - 1)
    dts = torch.from_numpy(data.time[rows + 1] - data.time[rows])
    ends = (torch.from_numpy(each - first) for each in (starts, stops))
    actions, dts = merge_steps(action_vectors(data, rows), dts, *ends)
    return Steps(actions, dts.float())


def recorded_steps(
    model: LatentSSM, data: Trajectories, firsts: np.ndarray, lasts: np.ndarray, stride: int = 1
) -> Steps:
    """Every step from the rows `firsts` to `lasts` [B]. Shorter ones repeat their last.

    Only the discrete predictor, which knows one length of step, takes a `stride` at a time.
    """
    size = stride if model.spec.solver == "discrete" else 1
    starts = firsts[:, None] + np.arange(0, (lasts - firsts).max(), size)
    starts = np.minimum(starts, lasts[:, None] - size)
    return _between(data, starts, starts + size)


class Path(NamedTuple):
    """A forecast, on the CPU."""

    states: Tensor  # [B, T, D]
    codes: Tensor  # [B, T, Q]


def follow(model: LatentSSM, state: Tensor, steps: Steps) -> Path:
    counts = [model.substeps_for(seconds) for seconds in steps.dts.amax(0).tolist()]
    actions = steps.actions.to(model.action_low)
    states = model.unroll(state.to(model.device), actions, steps.dts.to(model.device), counts)
    return Path(states.cpu(), model.output_along(states, actions).cpu())


@dataclass(frozen=True)
class Encoded:
    """B windows. Index 0 of the H + 1 is the last observation of the history."""

    rows: np.ndarray  # [B, H + 1]
    history: np.ndarray  # [B, n], the rows that `predict` would be given
    states: Tensor  # [B, H + 1, D], each encoded from its own history
    codes: Tensor  # [B, H + 1, Q]: the history's last readings, and then NaN where one is missing
    past: Tensor  # [B, F], the coordinates and actions of the first history


def _latest(data: Trajectories, stream: Stream, rows: np.ndarray) -> np.ndarray:
    """[B, L, ...] at evenly spaced `rows`. A slow sensor shows its latest since the row before."""
    values, spacing = data.stream_at(stream, rows), rows[:, 1:2] - rows[:, :1]
    if stream.kind == "image" or spacing.max(initial=1) == 1 or not np.isnan(values).any():
        return values
    offsets = rows - rows[:, :1]
    every = np.minimum(rows[:, :1] + np.arange(offsets.max() + 1), rows[:, -1:])
    found = latest(*map(torch.from_numpy, (data.stream_at(stream, every), spacing[..., None])))
    return np.take_along_axis(found.numpy(), offsets[..., None], 1)


def encode(model: LatentSSM, data: Trajectories, rows: np.ndarray, pace: int = 1) -> Encoded:
    """Encode the windows at `rows` [B, lags + pace * H], at every `pace` of them."""
    lags, description = model.timing.lags, model.description
    parts = []
    for chunk in chunks(model, rows):
        given = {s.name: _latest(data, s, rows[chunk]) for s in data.description.streams}
        streams = arguments.observation_tensors(description, given, ("B", "n"))
        parts.append(model.embed([values.to(model.device) for values in streams]))
    codes = torch.cat(parts)
    actions, dts = _between(data, rows[:, :-1], rows[:, 1:])
    actions, dts = actions.to(model.action_low), dts.to(model.device)
    past = [bridged(codes[:, : model.code_lags]), model.actions(actions[:, : lags - 1])]
    gaps, ahead = bool(codes.isnan().any()), codes[:, model.code_lags - 1 :: pace][:, 1:]
    return Encoded(
        rows[:, lags - 1 :: pace],
        rows[:, lags - 1, None] + np.arange((rows[:, 0] - rows[:, lags - 1]).max(), 1),
        model.observe_along(codes, actions, dts, slice(None, None, pace), gaps).cpu(),
        torch.cat([last_readings(codes[:, : model.code_lags]), ahead], 1).cpu(),
        torch.cat([values.flatten(1) for values in past], 1).cpu(),
    )


class Forecasts:
    """Of the windows of a sample, at its H steps."""

    def __init__(self, model: LatentSSM, data: Trajectories, sample: Encoded) -> None:
        self.model, self.start, rows = model, sample.states[:, 0], sample.rows
        discrete = model.spec.solver == "discrete"
        stride = round(model.timing.stride_dt / data.dt) if discrete else 1
        goes_on = model.layout.feedthrough & ~np.isin(rows[:, -1] + 1, data.spans[:, 1])
        self.steps = recorded_steps(model, data, rows[:, 0], rows[:, -1] + goes_on, stride)
        self.picks = torch.from_numpy((rows[:, 1:] - rows[:, :1]) // max(stride, 1) - 1)
        self.states, self.codes = self.under(self.steps.actions)

    def under(self, actions: Tensor) -> Path:
        path = follow(self.model, self.start, Steps(actions, self.steps.dts))
        return Path(*map(self.at_steps, path))

    def at_steps(self, values: Tensor) -> Tensor:
        """[B, T, n] -> [B, H, n]"""
        return values.take_along_dim(self.picks[..., None], 1)


def scene(model: LatentSSM, data: Trajectories, stream: int, history: np.ndarray) -> Tensor | None:
    """A camera's frames at the rows `history` [B, n], if its forecasts show their scene."""
    if stream not in model.spec.scenes:
        return None
    camera = model.description.streams[stream]
    return arguments.typed_for(camera, torch.from_numpy(data.stream_at(camera, history)))


def readings(model: LatentSSM, data: Trajectories, rows: np.ndarray) -> np.ndarray:
    """[B, L, n]: all the sensors that the model forecasts, as recorded at `rows` [B, L]."""
    streams = (model.description.streams[index] for index in model.decodable("vector"))
    return np.concatenate([data.stream_at(stream, rows) for stream in streams], -1, dtype=float)


def last_seen(model: LatentSSM, data: Trajectories, history: np.ndarray) -> np.ndarray:
    """[B, 1, n]: their last readings within the rows `history` [B, n]."""
    return last_readings(torch.from_numpy(readings(model, data, history))).numpy()


def decoded(model: LatentSSM, codes: Tensor) -> np.ndarray:
    """[..., n]: the same sensors, from coordinates [..., Q]."""
    parts = [model.restore(codes, index).cpu().numpy() for index in model.decodable("vector")]
    return np.concatenate(parts, -1, dtype=float)


def sensor_widths(model: LatentSSM, seconds: np.ndarray, level: float) -> np.ndarray | None:
    """[..., n]: the half widths of their bands, if the run has any."""
    widths, indices = model.band_widths(seconds, level), model.decodable("vector")
    return np.concatenate([widths[str(i)] for i in indices], -1) if widths and indices else None


def sensor_columns(model: LatentSSM) -> tuple[list[str], list[float | None]]:
    """Their names and periods."""
    streams = [model.description.streams[index] for index in model.decodable("vector")]
    names = [name for stream in streams for name in stream.column_names]
    return names, [period for stream in streams for period in stream.column_periods]
