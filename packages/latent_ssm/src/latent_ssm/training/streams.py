"""Fit the fixed part of each stream's encoder, and find the stream's coordinates."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from latent_ssm.data.description import Stream
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.errors import ConfigError, DataError
from latent_ssm.identification import backgrounds
from latent_ssm.identification.coordinates import Coordinates, find_coordinates
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.encoders import ENCODER_PIXELS, ImageFeatures, StreamEncoder
from latent_ssm.model.images import Frames
from latent_ssm.model.layers import Columns, ridge
from latent_ssm.model.spec import StreamEncoding
from latent_ssm.training.pool import Knots, map_rows

FIT_VALUES = 12 << 20  # pixels that a basis is fitted on, and that anchors may hold
MAX_TRAINED_SENSORS = 256
FAR_FROM_ZERO = 1000  # standard deviations, as with map coordinates
MOST_NOISE = 0.1  # a larger change in a pixel is never ignored


class Anchors(NamedTuple):
    """A fixed sample of one learned stream, with what `find_coordinates` made of it."""

    prepared: Tensor  # [A, ...]
    guess: Tensor  # [A, q]
    news: Tensor  # [A, q]
    bold: Tensor  # []


class Reading(NamedTuple):
    """One stream of the surveyed rows."""

    fixed: nn.Module  # fitted `Columns` or `ImageFeatures`
    features: Tensor  # [N, K]
    coordinates: Coordinates


def _pick(
    data: Trajectories, stream: Stream, rows: np.ndarray, convert: Callable[[Tensor], Tensor]
) -> Tensor:
    """`convert` on single rows of one stream."""
    chunks = np.array_split(
        rows[:, None], min(len(rows), 1 + len(rows) * data.row_bytes // (1 << 22))
    )
    return torch.cat([convert(torch.from_numpy(data.stream_at(stream, c)[:, 0])) for c in chunks])


def _spread_over(count: int, values_each: int, most: int = 4000) -> np.ndarray:
    return np.sort(torch.randperm(count)[: max(16, min(most, FIT_VALUES // values_each))].numpy())


def read_images(sample: Trajectories, index: int, count: int | None) -> Reading:
    stream, rows = sample.description.streams[index], sample.rows
    frames = Frames(stream, ENCODER_PIXELS)
    values = int(np.prod(frames.shape))
    episodes = sample.spans[_spread_over(len(sample), 15 * values, most=100)]
    clips = np.linspace(episodes[:, 0], episodes[:, 1] - 1, 15, axis=1).astype(int)
    shown = _pick(sample, stream, clips.ravel(), frames).unflatten(0, clips.shape)
    with torch.enable_grad():
        mask = backgrounds.learn_mask(shown) if backgrounds.backgrounds_differ(shown) else None
    noise = min(MOST_NOISE, backgrounds.pixel_noise(shown)) if mask is None else 0.0
    fixed = ImageFeatures(stream, int(np.clip(len(rows) // 16, 8, 128)), mask is not None, noise)
    fixed.mask, fixed.background = mask, shown.flatten(0, 1).median(0).values
    fixed.moments.fit(
        _pick(sample, stream, rows[_spread_over(len(rows), values)], fixed.foreground)
    )
    (features,) = map_rows(sample, lambda observations: [fixed(observations[index])])
    if not features.std(0).max() > 1e-3 or fixed.moments.projection.abs().max() > 1e6:
        raise DataError(f"Nothing moves in stream {stream.name!r}: all its frames are the same.")
    triples = Knots(sample, 1.0, 1).starts(3)
    found = find_coordinates(features * fixed.moments.strength, triples, count)
    return Reading(fixed, features, found)


def read_sensors(sample: Trajectories, index: int) -> Reading:
    stream = sample.description.streams[index]
    if stream.channels > MAX_TRAINED_SENSORS:
        raise DataError(
            f"Stream {stream.name!r} has {stream.channels} sensors, and a model takes at most "
            f"{MAX_TRAINED_SENSORS}. Import fewer with --outputs."
        )
    (readings,) = map_rows(sample, lambda observations: [observations[index]])
    fixed = Columns(stream.column_periods).double()
    fixed.fit(readings)
    codes = fixed(readings)
    return Reading(fixed, codes, Coordinates(codes, codes, torch.tensor(True), fixed.size))


def as_modelled(stream: Stream, reading: Reading) -> Stream:
    """Sensors are float32, unless one is so far from zero that its changes would be lost."""
    if not isinstance(reading.fixed, Columns):
        return stream
    scaling = reading.fixed.standardise
    far = (scaling.mean.abs() > FAR_FROM_ZERO * scaling.scale).any()
    return stream.model_copy(update={"dtype": "float64" if far else "float32"})


def encoding_of(stream: Stream, reading: Reading, custom: nn.Module | None) -> StreamEncoding:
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


def fit_stream(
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
    guess, news, bold, _ = reading.coordinates
    if encoder.custom is None and encoder.head is not None:
        weights = ridge(reading.features.double(), guess.double(), 1e-4 * len(rows))
        encoder.head.linear.copy_(weights.T)
        return Anchors(reading.features, guess, news, bold)
    chosen = _spread_over(len(rows), int(np.prod(stream.shape)))
    return Anchors(_pick(sample, stream, rows[chosen], preparer), guess[chosen], news[chosen], bold)
