"""Look at the training data once, and build the untrained model that suits it."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from latent_ssm.architecture import Architecture, StreamEncoding
from latent_ssm.config import Config
from latent_ssm.data.description import Stream
from latent_ssm.data.splits import TrainedParts
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.errors import ConfigError, DataError
from latent_ssm.model import LatentSSM
from latent_ssm.nn.encoders import ENCODER_PIXELS, ImageFeatures, StreamEncoder, columns_of
from latent_ssm.nn.images import Frames
from latent_ssm.nn.layers import Columns, Standardise
from latent_ssm.runs import RunRecord
from latent_ssm.training import backgrounds, timescales
from latent_ssm.training.coordinates import Coordinates, find_coordinates
from latent_ssm.training.pool import Knots, action_vectors, map_rows, sample_stretches

SURVEY_FRAMES = 20_000
SURVEY_READINGS = 200_000
FIT_VALUES = 12 << 20  # pixels that a basis is fitted on, and that anchors may hold
MAX_TRAINED_SENSORS = 256
LEAST_KNOTS = 4
MOST_NOISE = 0.1  # a larger change in a pixel is never ignored
SCARCE_STEPS = 2000  # a shorter recording gets a smaller model


class Anchors(NamedTuple):
    """A fixed sample of one learned stream, with what `find_coordinates` made of it."""

    prepared: Tensor  # [A, ...]
    guess: Tensor  # [A, q]
    news: Tensor  # [A, q]


class Reading(NamedTuple):
    """One stream of the surveyed rows."""

    fixed: nn.Module  # fitted `Columns` or `ImageFeatures`
    features: Tensor  # [N, K]
    coordinates: Coordinates


def pick(data: Trajectories, stream: Stream, rows: np.ndarray, convert: nn.Module) -> Tensor:
    """`convert` on single rows of one stream."""
    values = data.streams[stream.name]
    chunks = np.array_split(rows, 1 + len(rows) * data.row_bytes // (1 << 22))
    raw = (
        torch.from_numpy(np.concatenate([values[r : r + 1] for r in c])) for c in chunks if len(c)
    )
    return torch.cat([convert(x if x.dtype == torch.uint8 else x.float()) for x in raw])


def _spread_over(count: int, values_each: int, most: int = 4000) -> np.ndarray:
    return np.sort(torch.randperm(count)[: max(16, min(most, FIT_VALUES // values_each))].numpy())


def _read_images(sample: Trajectories, index: int, count: int | None) -> Reading:
    stream, rows = sample.description.streams[index], sample.rows
    frames = Frames(stream, ENCODER_PIXELS)
    values = int(np.prod(frames.shape))
    episodes = sample.spans[_spread_over(len(sample), 15 * values, most=100)]
    clips = np.linspace(episodes[:, 0], episodes[:, 1] - 1, 15, axis=1).astype(int)
    shown = pick(sample, stream, clips.ravel(), frames).unflatten(0, clips.shape)
    with torch.enable_grad():
        mask = backgrounds.learn_mask(shown) if backgrounds.backgrounds_differ(shown) else None
    noise = min(MOST_NOISE, backgrounds.pixel_noise(shown)) if mask is None else 0.0
    fixed = ImageFeatures(stream, int(np.clip(len(rows) // 16, 8, 128)), mask is not None, noise)
    fixed.mask, fixed.background = mask, shown.flatten(0, 1).median(0).values
    fixed.moments.fit(pick(sample, stream, rows[_spread_over(len(rows), values)], fixed.foreground))  # type: ignore[arg-type]
    (features,) = map_rows(sample, lambda observations: [fixed(observations[index])])
    if not features.std(0).max() > 1e-3 or fixed.moments.projection.abs().max() > 1e6:
        raise DataError(f"Nothing moves in stream {stream.name!r}: all its frames are the same.")
    triples = Knots(sample, 1.0, 1).starts(3)
    found = find_coordinates(features * fixed.moments.strength, triples, count)
    return Reading(fixed, features, found)


def _read_sensors(sample: Trajectories, index: int) -> Reading:
    stream = sample.description.streams[index]
    if stream.channels > MAX_TRAINED_SENSORS:
        raise DataError(
            f"Stream {stream.name!r} has {stream.channels} sensors, and a model takes at most "
            f"{MAX_TRAINED_SENSORS}. Import fewer with --outputs."
        )
    (readings,) = map_rows(sample, lambda observations: [observations[index]])
    fixed = columns_of(stream)
    fixed.fit(readings)
    codes = fixed(readings)
    return Reading(fixed, codes, Coordinates(codes, codes, fixed.size))


def _encoding(stream: Stream, reading: Reading, custom: nn.Module | None) -> StreamEncoding:
    size = reading.coordinates.guess.shape[1]
    if custom is not None:
        shape = Frames(stream, 1 << 30).shape if stream.kind == "image" else (size,)
        try:
            features = custom.cpu().eval()(torch.zeros(2, *shape))[0].numel()
        except (RuntimeError, TypeError, ValueError) as error:
            raise ConfigError(
                f"Your encoder must take floats of shape (N, {', '.join(map(str, shape))}) to a "
                f"tensor (N, features), but it failed: {error}"
            ) from error
        return StreamEncoding(kind="custom", coordinates=size, features=features)
    if not isinstance(reading.fixed, ImageFeatures):
        return StreamEncoding(kind="sensors", coordinates=size)
    masks, features = reading.fixed.mask is not None, reading.features.shape[1]
    return StreamEncoding(
        kind="moments",
        coordinates=size,
        features=features,
        masks_background=masks,
        pixel_noise=reading.fixed.noise,
    )


def _plan_time(
    config: Config, codes: np.ndarray, sample: Trajectories, room: int
) -> tuple[float, int, int, float]:
    """Seconds between knots, the largest stride, the knots of a history, and the motion in one.

    `room` is how many observations a window may take.
    """
    ends, dt = np.cumsum(sample.lengths), sample.dt
    spans, time = np.stack([ends - sample.lengths, ends], axis=1), sample.time[sample.rows]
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
        _read_images(sample, index, None if paper else config.coordinates)
        if stream.kind == "image"
        else _read_sensors(sample, index)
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
    plans = [_encoding(s, r, encoders.get(s.name)) for s, r in zip(streams, readings, strict=True)]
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
        width=config.width or (16 if scarce else min(128, 32 + 8 * codes.shape[1])),
        solver=config.solver,
        substeps=config.substeps or (2 if motion > 0.12 else 1),
        decoder=config.decoder,
    )
    record = RunRecord(
        config=config,
        description=description,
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
    anchors = {i: _fit_stream(model, i, reading, sample) for i, reading in enumerate(readings)}
    return model, {index: anchor for index, anchor in anchors.items() if anchor is not None}


def _fit_stream(
    model: LatentSSM, index: int, reading: Reading, sample: Trajectories
) -> Anchors | None:
    """Copy what the survey fitted into one stream's encoder."""
    stream, preparer = sample.description.streams[index], model.encoder.preparers[index]
    rows = sample.rows
    if isinstance(preparer, Columns | ImageFeatures):
        preparer.load_state_dict(reading.fixed.state_dict())
    if model.observer is None or index not in model.learned_streams:
        return None
    encoder: StreamEncoder = model.encoder.streams[index]  # type: ignore[assignment, index]
    guess, news, _ = reading.coordinates
    if encoder.custom is None and encoder.head is not None:
        features = reading.features.double()
        gram = features.T @ features + 1e-4 * len(rows) * torch.eye(features.shape[1])
        encoder.head.linear.copy_(torch.linalg.solve(gram, features.T @ guess.double()).T)
        return Anchors(reading.features, guess, news)
    chosen = _spread_over(len(rows), int(np.prod(stream.shape)))
    return Anchors(pick(sample, stream, rows[chosen], preparer), guess[chosen], news[chosen])
