"""Look at the training data once, and build the untrained model that suits it."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from latent_ssm.config import Config
from latent_ssm.data.arrays import spans_of
from latent_ssm.data.splits import TrainedParts
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.errors import ConfigError, DataError
from latent_ssm.identification import timescales
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.layers import Standardise
from latent_ssm.model.spec import Architecture
from latent_ssm.model.storage import RunRecord
from latent_ssm.training.pool import Knots, action_vectors, sample_stretches
from latent_ssm.training.schedule import SCARCE_STEPS
from latent_ssm.training.streams import (
    Anchors,
    as_modelled,
    encoding_of,
    fit_stream,
    read_images,
    read_sensors,
)

SURVEY_FRAMES = 20_000
SURVEY_READINGS = 200_000
LEAST_KNOTS = 4


def _plan_time(
    config: Config, codes: np.ndarray, sample: Trajectories, room: int
) -> tuple[float, int, int, float]:
    """Seconds between knots, the largest stride, the knots of a history, and the motion in one.

    `room` is how many observations a window may take.
    """
    spans, time, dt = spans_of(sample.lengths), sample.time[sample.rows], sample.dt
    rate, longest, noisy = timescales.pace(codes, time, spans, dt)
    usual = config.stride or int(np.clip(longest / dt, 1, max(1, room // 24)))
    finest = min(np.diff(time[start:stop]).mean() for start, stop in spans)
    stride = usual if config.stride or usual == 1 else max(usual, round(usual * dt / finest))
    motion = rate * usual * dt
    # Sensors are cheap to read and often noisy, so their history is longer.
    cameras = any(stream.kind == "image" for stream in sample.description.streams)
    wanted = (
        np.clip(0.7 / motion, 8 if noisy else LEAST_KNOTS, 10)
        if cameras
        else np.clip(2 / motion, 8, 16)
    )
    knots = config.history or max(LEAST_KNOTS, min(round(wanted), room // usual // 3))
    if knots * usual >= room:
        raise ConfigError(
            f"A history of {knots} at a stride of {usual} needs stretches of {knots * usual + 1} "
            f"observations, and this data's have {room}. Lower history or stride."
        )
    return usual * dt, stride, knots, motion


def _hidden_states(codes: Tensor, knots: Knots, actions: Standardise, cameras: bool) -> int:
    """Two lags on each input, for delays and for states that no sensor shows."""
    inputs = len(actions.mean)
    lags = inputs * (2 if inputs <= 4 else 1)
    if not cameras:
        return max(2, lags)
    starts = knots.starts(5)
    rows = knots.rows(starts[torch.randperm(len(starts))[:4000]], 5)
    if not inputs or len(rows) < 2:
        return 0
    pushes = actions(knots.actions[rows[:, :-1]]).double().numpy()
    return lags if timescales.inputs_act_late(codes[rows].double().numpy(), pushes) else 0


@torch.no_grad()
def survey(
    training: Trajectories,
    room: int,
    config: Config,
    encoders: Mapping[str, nn.Module],
    trained_parts: TrainedParts,
) -> tuple[LatentSSM, dict[int, Anchors]]:
    """A model on the CPU with its fixed parts fitted, and the anchors of its learned streams."""
    description, paper = training.description, config.encoder == "paper"
    if paper and encoders:
        raise ConfigError("Your own encoder replaces the default one, not the paper's.")
    streams = description.streams
    cameras = any(stream.kind == "image" for stream in streams)
    most = SURVEY_FRAMES if cameras else SURVEY_READINGS
    sample = sample_stretches(training, most, most // 8, [config.seed])
    readings = [
        read_images(sample, index, None if paper else config.coordinates)
        if stream.kind == "image"
        else read_sensors(sample, index)
        for index, stream in enumerate(streams)
    ]
    codes = torch.cat([reading.coordinates.guess for reading in readings], 1)
    knot_dt, stride, history, motion = _plan_time(config, codes.numpy(), sample, room)
    knots = Knots(sample, knot_dt, stride)
    pairs = knots.rows(knots.starts(2), 2)
    dts = knots.dts[pairs[:, 0]]
    rates = torch.from_numpy(timescales.velocity_scales(codes.numpy(), pairs.numpy(), dts.numpy()))
    if not rates.max() * knot_dt > 1e-6:
        raise DataError("Nothing moves: within each episode, every observation is the same.")
    vectors = action_vectors(training, training.window_starts(2))
    actions = Standardise(description.actions.size)
    actions.fit(vectors)
    hidden = 0 if paper else config.hidden_states
    plans = [
        encoding_of(s, r, encoders.get(s.name)) for s, r in zip(streams, readings, strict=True)
    ]
    scarce = training.steps < SCARCE_STEPS
    architecture = Architecture(
        encoder=config.encoder,
        field=config.field,
        streams=() if paper else tuple(plans),
        coordinates=(config.coordinates or 6) if paper else codes.shape[1],
        hidden_states=_hidden_states(codes, knots, actions, cameras) if hidden is None else hidden,
        knots=history,
        stride=stride,
        dt=sample.dt,
        knot_dt=knot_dt,
        uneven=bool(dts.std(correction=0) > 0.01 * knot_dt),
        width=config.width or (64 if scarce else min(128, 32 + 8 * codes.shape[1])),
        plain=scarce or not cameras,
        solver=config.solver,
        substeps=config.substeps or (2 if motion > 0.12 else 1),
        decoder=config.decoder,
    )
    record = RunRecord(
        config=config,
        description=description.model_copy(
            update={"streams": tuple(map(as_modelled, streams, readings))}
        ),
        architecture=architecture,
        trained_parts=trained_parts,
    )
    model = LatentSSM(record, encoders)
    model.metrics["coordinates_found"] = sum(reading.coordinates.found for reading in readings)
    model.actions.load_state_dict(actions.state_dict())
    model.action_low.copy_(vectors.amin(0))
    model.action_high.copy_(vectors.amax(0))
    model.field.start_from(rates, knot_dt)
    if model.observer is not None:
        model.observer.rates.copy_(rates)
    anchors = {i: fit_stream(model, i, reading, sample) for i, reading in enumerate(readings)}
    # A smooth field cannot learn a hard stop from a few visits, so it is built in.
    model.bounds.copy_(model.sensor_limits())
    return model, {index: anchor for index, anchor in anchors.items() if anchor is not None}
