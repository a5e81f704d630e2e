"""Forecast error against horizon, beside holding still and beside always giving the mean."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from latent_ssm.data.angles import wrap
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.evaluation import windows
from latent_ssm.evaluation.results import LEVEL, ErrorCurve, Example, Kind
from latent_ssm.model.api import LatentSSM

RMS, MEAN_ABSOLUTE = "RMS error", "mean absolute error"
MOST_EXAMPLE_CAMERAS = 3
THUMBNAIL_SIDE = 16
MOST_SHAKE = 1.0  # in a thumbnail's pixels


def difference(a: np.ndarray | float, b: np.ndarray, period: float | None) -> np.ndarray:
    """a - b, the short way round for an angle."""
    return np.asarray(wrap(a - b, period) if period else a - b)


def differences(a: np.ndarray, b: np.ndarray, periods: Sequence[float | None]) -> np.ndarray:
    """[T, n], from `a` [T, n] and `b` [T, n] or [n]."""
    return np.stack(list(map(difference, a.T, b.T, periods)), 1)


def mean_where(
    known: np.ndarray, values: np.ndarray, axis: int | tuple[int, ...] | None = 0
) -> np.ndarray:
    """Where nothing is `known`, the mean of all that is stands in."""
    totals, counts = np.where(known, values, 0).sum(axis), known.sum(axis)
    return np.where(counts, totals / np.maximum(counts, 1), totals.sum() / max(counts.sum(), 1))


def centre(values: np.ndarray, period: float | None) -> float:
    values = values[~np.isnan(values)]
    if not len(values):
        return 0.0
    if not period:
        return float(values.mean())
    return float(np.angle(np.exp(2j * np.pi * values / period).mean()) * period / (2 * np.pi))


def shown_unit(period: float | None) -> tuple[float, str]:
    """The factor to the unit in which a label is shown, and that unit."""
    in_degrees = period is not None and np.isclose(period, [2 * np.pi, 360]).any()
    return (360 / period, "°") if period and in_degrees else (1.0, "")


def make_curve(
    name: str,
    kind: Kind,
    metric: str,
    unit: str,
    model: np.ndarray,
    hold_still: np.ndarray,
    constant: float,
) -> ErrorCurve:
    """Far ahead the mean beats holding still, so a model has to beat the better of the two."""
    model = np.where(np.isfinite(model), model, np.inf)
    baseline = np.minimum(hold_still, constant).sum()
    ratio = float(model.sum() / baseline) if baseline > 0 else None
    return ErrorCurve(name, kind, metric, unit, model, hold_still, float(constant), ratio)


def column_curve(
    name: str,
    kind: Kind,
    true: np.ndarray,
    predicted: np.ndarray,
    period: float | None,
    half_widths: np.ndarray | None = None,
) -> ErrorCurve:
    """From one quantity's `true` [B, H + 1] and `predicted` [B, H] values."""
    power = 1 if kind == "label" else 2
    factor, unit = shown_unit(period) if kind == "label" else (1.0, "")
    true = true.astype(np.float64)
    ahead, known = true[:, 1:], ~np.isnan(true[:, 1:])

    def size(guess: np.ndarray | float, axis: int | None = 0) -> np.ndarray:
        sizes = abs(difference(guess, ahead, period))
        return np.asarray(factor * mean_where(known, sizes**power, axis) ** (1 / power))

    errors = size(predicted), size(true[:, :1]), float(size(centre(true, period), None))
    curve = make_curve(name, kind, MEAN_ABSOLUTE if power == 1 else RMS, unit, *errors)
    if half_widths is None:
        return curve
    inside = abs(difference(predicted, ahead, period)) <= half_widths
    return replace(curve, coverage=mean_where(known, inside))


def vector_curve(name: str, kind: Kind, true: np.ndarray, predicted: np.ndarray) -> ErrorCurve:
    """From `true` [B, H + 1, F] and `predicted` [B, H, F], all numbers taken together."""
    ahead, known = true[:, 1:], ~np.isnan(true[:, 1:])
    model, still = (
        np.sqrt(mean_where(known, np.square(guess - ahead), (0, 2)))
        for guess in (predicted, true[:, :1])
    )
    return make_curve(name, kind, RMS, "", model, still, np.sqrt(np.nanvar(true, (0, 1)).mean()))


def seconds_ahead(data: Trajectories, rows: np.ndarray) -> np.ndarray:
    """[B, H], for `rows` [B, H + 1]."""
    return np.asarray(data.time[rows[:, 1:]] - data.time[rows[:, :1]])


def sensor_curves(
    model: LatentSSM, data: Trajectories, sample: windows.Encoded, codes: Tensor
) -> list[ErrorCurve]:
    names, periods = windows.sensor_columns(model)
    if not names:
        return []
    true, predicted = windows.readings(model, data, sample.rows), windows.decoded(model, codes)
    if np.isnan(true[:, 0]).any():
        true[:, :1] = windows.last_seen(model, data, sample.history)
    widths = windows.sensor_widths(model, seconds_ahead(data, sample.rows), LEVEL)
    halves = [None if widths is None else widths[..., i] for i in range(len(names))]
    return [
        column_curve(name, "sensor", true[..., i], predicted[..., i], periods[i], halves[i])
        for i, name in enumerate(names)
    ]


def unit_range(frames: np.ndarray) -> np.ndarray:
    return frames / np.float32(255) if frames.dtype == np.uint8 else frames.astype(np.float32)


def thumbnails(frames: np.ndarray) -> Tensor:
    """[B, L, H, W(, C)] from 0 to 1 -> [B, L, C, side, side]"""
    planes = torch.from_numpy(frames).reshape(-1, *frames.shape[2:4], frames[0, 0, 0, 0].size)
    small = adaptive_avg_pool2d(planes.movedim(-1, 1), THUMBNAIL_SIDE)
    return small.unflatten(0, frames.shape[:2])


def steadied_ratio(true: Tensor, predicted: Tensor) -> float | None:
    """The ratio on thumbnails, where each guess may first slide a little towards the truth."""
    ahead, errors = true[:, 1:], []
    for guess in (predicted, true[:, :1], true.mean((0, 1), keepdim=True)):
        slopes = torch.stack(torch.gradient(guess + ahead, dim=(-2, -1)), -1).flatten(2, -2) / 2
        misses = (ahead - guess).flatten(2)[..., None]  # [B, H, F, 1]
        shifts = torch.linalg.solve_ex(slopes.mT @ slopes + 1e-9 * torch.eye(2), slopes.mT @ misses)
        left = misses - slopes @ shifts.result.clamp(-MOST_SHAKE, MOST_SHAKE)
        errors.append(left.square().mean((0, 2, 3)).sqrt().numpy())
    return make_curve("", "frames", RMS, "", errors[0], errors[1], errors[2].mean()).ratio


def frame_curves(
    model: LatentSSM, data: Trajectories, sample: windows.Encoded, forecast: Tensor
) -> tuple[list[ErrorCurve], list[Example]]:
    """Pixel errors of the `forecast` coordinates [B, H, Q], and forecasts to look at."""
    curves, examples, rows = [], [], sample.rows
    path = torch.cat([model.output(sample.states[:, :1].to(model.device)).cpu(), forecast], 1)

    def drawn(index: int, codes: Tensor, part: slice) -> np.ndarray:
        scene = windows.scene(model, data, index, sample.history[part])
        return model.restore(codes[part], index, scene).cpu().numpy()

    for number, index in enumerate(model.decodable("image")):
        stream = model.description.streams[index]
        missed, moved, total, squares = [], [], np.zeros(()), 0.0
        small_true, small_predicted = [], []
        for chunk in windows.chunks(model, rows):
            true = unit_range(data.stream_at(stream, rows[chunk]))
            predicted = unit_range(drawn(index, forecast, chunk))
            small_true.append(thumbnails(true))
            small_predicted.append(thumbnails(predicted))
            true = true.reshape(*true.shape[:2], -1)
            missed.append(np.square(predicted.reshape(true[:, 1:].shape) - true[:, 1:]).mean(2))
            moved.append(np.square(true[:, :1] - true[:, 1:]).mean(2))
            total = total + true.sum((0, 1), np.float64)
            squares += np.square(true).mean(2, np.float64).sum()
        errors, motion = np.concatenate(missed), np.concatenate(moved)  # [B, H]
        spread = np.sqrt(max(0, squares / rows.size - np.square(total / rows.size).mean()))
        name = stream.name if model.description.named else "frames"
        sizes = np.sqrt(errors.mean(0)), np.sqrt(motion.mean(0)), spread
        steadied = steadied_ratio(torch.cat(small_true), torch.cat(small_predicted))
        curves.append(replace(make_curve(name, "frames", RMS, "", *sizes), steadied_ratio=steadied))
        if number < MOST_EXAMPLE_CAMERAS:
            examples += [
                Example(
                    name,
                    caption,
                    data.time[rows[window]] - data.time[rows[window, 0]],
                    data.stream_at(stream, rows[window, None])[0],
                    drawn(index, path, slice(window, window + 1))[0],
                )
                for window, caption in _telling_windows(errors.sum(1), motion.sum(1)).items()
            ]
    return curves, examples


def _telling_windows(errors: np.ndarray, motion: np.ndarray) -> dict[int, str]:
    """Chosen by rank, never for their looks, from the half of the windows that moves most."""
    lively = np.argsort(motion)[len(motion) // 2 :]
    ranked = lively[np.argsort(errors[lively])].tolist()
    chosen = {ranked[len(ranked) // 2]: "A typical forecast: half of them are worse."}
    chosen.setdefault(ranked[9 * len(ranked) // 10], "A poor forecast: one in ten is worse.")
    return chosen
