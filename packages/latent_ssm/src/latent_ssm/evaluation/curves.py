"""Forecast error against horizon, beside holding still and beside always giving the mean."""

from typing import Any

import numpy as np
from torch import Tensor

from latent_ssm.data.angles import wrap
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.evaluation import windows
from latent_ssm.evaluation.results import ErrorCurve, Example
from latent_ssm.model.api import LatentSSM

RMS, MEAN_ABSOLUTE = "RMS error", "mean absolute error"
MOST_EXAMPLE_CAMERAS = 3


def difference(a: Any, b: Any, period: float | None) -> np.ndarray:
    """a - b, the short way round for an angle."""
    return wrap(a - b, period) if period else np.asarray(a - b)


def centre(values: np.ndarray, period: float | None) -> float:
    if not period:
        return float(values.mean())
    return float(np.angle(np.exp(2j * np.pi * values / period).mean()) * period / (2 * np.pi))


def shown_unit(period: float | None) -> tuple[float, str]:
    """The factor to the unit in which a label is shown, and that unit."""
    in_degrees = period is not None and np.isclose(period, [2 * np.pi, 360]).any()
    return (360 / period, "°") if period and in_degrees else (1.0, "")


def make_curve(
    name: str, kind: Any, metric: str, unit: str, model: Any, hold_still: Any, constant: float
) -> ErrorCurve:
    """Far ahead the mean beats holding still, so a model has to beat the better of the two."""
    model = np.where(np.isfinite(model), model, np.inf)
    baseline = np.minimum(hold_still, constant).sum()
    ratio = float(model.sum() / baseline) if baseline > 0 else None
    return ErrorCurve(name, kind, metric, unit, model, hold_still, float(constant), ratio)


def column_curve(
    name: str, kind: str, true: np.ndarray, predicted: np.ndarray, period: float | None
) -> ErrorCurve:
    """From one quantity's `true` [B, H + 1] and `predicted` [B, H] values."""
    power = 1 if kind == "label" else 2
    factor, unit = shown_unit(period) if kind == "label" else (1.0, "")
    true = true.astype(np.float64)
    ahead = true[:, 1:]

    def size(guess: Any, axis: int | None) -> Any:
        return factor * np.mean(abs(difference(guess, ahead, period)) ** power, axis) ** (1 / power)

    errors = size(predicted, 0), size(true[:, :1], 0), size(centre(true, period), None)
    return make_curve(name, kind, MEAN_ABSOLUTE if power == 1 else RMS, unit, *errors)


def vector_curve(name: str, kind: str, true: np.ndarray, predicted: np.ndarray) -> ErrorCurve:
    """From `true` [B, H + 1, F] and `predicted` [B, H, F], all numbers taken together."""
    ahead = true[:, 1:]
    model, still = (np.sqrt(np.square(g - ahead).mean((0, 2))) for g in (predicted, true[:, :1]))
    return make_curve(name, kind, RMS, "", model, still, np.sqrt(true.var((0, 1)).mean()))


def sensor_curves(
    model: LatentSSM, data: Trajectories, rows: np.ndarray, forecast: Tensor
) -> list[ErrorCurve]:
    curves = []
    for index in model.decodable("vector"):
        stream = model.description.streams[index]
        true = data.stream_at(stream, rows)
        predicted = model.restore(model.output(forecast), index).cpu().numpy()
        columns = zip(stream.column_names, stream.column_periods, strict=True)
        curves += [
            column_curve(name, "sensor", true[..., i], predicted[..., i], period)
            for i, (name, period) in enumerate(columns)
        ]
    return curves


def unit_range(frames: np.ndarray) -> np.ndarray:
    return frames / np.float32(255) if frames.dtype == np.uint8 else frames.astype(np.float32)


def frame_curves(
    model: LatentSSM, data: Trajectories, rows: np.ndarray, path: Tensor
) -> tuple[list[ErrorCurve], list[Example]]:
    """Pixel errors, and forecasts to look at. `path` [B, H + 1, D] includes the first state."""
    curves, examples = [], []
    for number, index in enumerate(model.decodable("image")):
        stream = model.description.streams[index]
        missed, moved, total, squares = [], [], np.zeros(()), 0.0
        for chunk in windows.chunks(model, rows):
            true = unit_range(data.stream_at(stream, rows[chunk]))
            true = true.reshape(*true.shape[:2], -1)
            predicted = unit_range(
                model.restore(model.output(path[chunk, 1:]), index).cpu().numpy()
            )
            missed.append(np.square(predicted.reshape(true[:, 1:].shape) - true[:, 1:]).mean(2))
            moved.append(np.square(true[:, :1] - true[:, 1:]).mean(2))
            total = total + true.sum((0, 1), np.float64)
            squares += np.square(true).mean(2, np.float64).sum()
        errors, motion = np.concatenate(missed), np.concatenate(moved)  # [B, H]
        spread = np.sqrt(max(0, squares / rows.size - np.square(total / rows.size).mean()))
        name = stream.name if model.description.named else "frames"
        sizes = np.sqrt(errors.mean(0)), np.sqrt(motion.mean(0)), spread
        curves.append(make_curve(name, "frames", RMS, "", *sizes))
        if number < MOST_EXAMPLE_CAMERAS:
            examples += [
                Example(
                    name,
                    caption,
                    data.time[rows[window]] - data.time[rows[window, 0]],
                    data.stream_at(stream, rows[window, None])[0],
                    model.restore(model.output(path[window]), index).cpu().numpy(),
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
