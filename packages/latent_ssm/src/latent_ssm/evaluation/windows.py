"""Choose a bounded sample of windows, and run a model over them.

A window is read at the model's stride: every observation, or every few of a log that was sampled
far faster than its dynamics. "Step" here means one stride.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from latent_ssm.data.trajectories import Trajectories
from latent_ssm.model import arguments
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.strides import merge_steps, strides_for

HORIZON = 20
WINDOWS = (16, 512)  # the fewest and the most in a sample
SAMPLE_VALUES = 1 << 25  # of observations, which sets the count between those bounds
CHUNK_VALUES = 1 << 22


def strides(model: LatentSSM, data: Trajectories) -> np.ndarray:
    """Observations in one step, for each stretch [E]."""
    starts, stops = data.spans.T
    seconds = (data.time[stops - 1] - data.time[starts]) / np.maximum(data.lengths - 1, 1)
    timing = model.timing
    return strides_for(torch.from_numpy(seconds), timing.stride_dt, timing.stride).numpy()


def room(model: LatentSSM, data: Trajectories) -> np.ndarray:
    """Steps that each stretch [E] leaves to forecast after one history."""
    return (data.lengths - 1) // strides(model, data) - (model.timing.lags - 1)


def horizon_for(model: LatentSSM, data: Trajectories) -> int:
    """The usual horizon, or less if most of the data would then offer no choice of windows."""
    rooms = np.sort(room(model, data).clip(0))
    if not rooms.any():
        return 0
    typical = rooms[np.searchsorted(rooms.cumsum(), rooms.sum() / 2)]
    return int(np.clip(3 * typical // 4, 1, HORIZON))


def sample_rows(model: LatentSSM, data: Trajectories, horizon: int) -> np.ndarray:
    """The rows [B, lags + horizon] of windows spread over the data, in its order."""
    length, stride = model.timing.lags + horizon, strides(model, data)
    counts = (data.lengths - (length - 1) * stride).clip(0)
    total = int(counts.sum())
    wanted = min(total, int(np.clip(SAMPLE_VALUES // (length * _values(model)), *WINDOWS)))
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


def read_steps(data: Trajectories, rows: np.ndarray) -> tuple[Tensor, Tensor]:
    """The mean action [B, L - 1, m] and the seconds [B, L - 1] of each step between `rows`."""
    merged = []
    for run in rows:
        count = int(run[-1] - run[0])
        given = data.actions[None, run[0] : run[-1]]
        actions = arguments.action_tensor(data.description.actions, given, (1, count)).double()
        dts = torch.from_numpy(np.diff(data.time[None, run[0] : run[-1] + 1]))
        lags = torch.from_numpy(run[None] - run[0])
        merged.append(merge_steps(actions, dts, lags[:, :-1], lags[:, 1:]))
    actions, dts = map(torch.cat, zip(*merged, strict=True))
    return actions, dts.float()


def roll(model: LatentSSM, state: Tensor, actions: Tensor, dts: Tensor) -> Tensor:
    """The states [B, H, D] of an open-loop forecast, on the CPU."""
    counts = [model.substeps_for(seconds) for seconds in dts.amax(0).tolist()]
    state, actions, dts = state.to(model.device), actions.to(model.action_low), dts.to(model.device)
    return model.unroll(state, actions, dts, counts).cpu()


@dataclass(frozen=True)
class Sample:
    """B windows. Index 0 of the H + 1 is the last observation of the history."""

    rows: np.ndarray  # [B, H + 1]
    states: Tensor  # [B, H + 1, D], each encoded from its own history
    codes: Tensor  # [B, H + 1, Q]
    past: Tensor  # [B, F], the coordinates and actions of the first history
    actions: Tensor  # [B, H, m]
    dts: Tensor  # [B, H]


def encode(model: LatentSSM, data: Trajectories, rows: np.ndarray) -> Sample:
    """Encode the windows at `rows` [B, lags + H]."""
    lags, description = model.timing.lags, model.description
    parts = []
    for chunk in chunks(model, rows):
        given = data.observations_at(rows[chunk])
        streams = arguments.observation_tensors(description, given, ("B", "n"))
        parts.append(model.embed([values.to(model.device) for values in streams]))
    codes = torch.cat(parts)
    actions, dts = read_steps(data, rows)
    actions, dts = actions.to(model.action_low), dts.to(model.device)
    count, needed = rows.shape[1] - lags + 1, model.code_lags
    past = [codes[:, :needed].flatten(1), actions[:, : lags - 1].flatten(1)]
    return Sample(
        rows[:, lags - 1 :],
        model.observe_along(codes, actions, dts).cpu(),
        codes[:, -count:].cpu(),
        torch.cat(past, 1).cpu(),
        actions[:, lags - 1 :].cpu(),
        dts[:, lags - 1 :].cpu(),
    )
