"""Check what a caller passes to a model, and turn it into the tensors that `Network` takes."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from latent_ssm.data.arrays import Values, as_numbers, check_finite, check_pixels
from latent_ssm.data.description import Actions, Description, Stream
from latent_ssm.errors import DataError

Shape = tuple[int | str, ...]  # a name stands for any length above zero


def holds_tensors(values: Values) -> bool:
    first = next(iter(values.values()), None) if isinstance(values, Mapping) else values
    return isinstance(first, Tensor)


def check_shape(name: str, found: tuple[int, ...], expected: Shape) -> None:
    if len(found) != len(expected) or any(
        size < 1 if isinstance(due, str) else size != due
        for size, due in zip(found, expected, strict=True)
    ):
        raise DataError(
            f"{name} has shape {tuple(found)}; expected ({', '.join(map(str, expected))})."
        )


def as_tensor(
    name: str, values: Values, shape: Shape | None = None, sensors: bool = False
) -> Tensor:
    """Finite numbers of the given shape. A tensor keeps its device and its gradient."""
    array = as_numbers(name, values)
    if shape is not None:
        check_shape(name, array.shape, shape)
    check_finite(name, array, sensors)
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(array))


def observation_tensors(
    description: Description, observations: Values, leading: Shape, name: str = "observations"
) -> list[Tensor]:
    """One tensor [*leading, ...] for each stream."""
    names = [stream.name for stream in description.streams]
    if not isinstance(observations, Mapping) and len(names) == 1:
        observations = {names[0]: observations}
    if not isinstance(observations, Mapping) or set(names) - set(observations):
        raise DataError(f"{name} must be a dict with the streams {names}.")
    tensors = []
    for stream in description.streams:
        where = f"{name}[{stream.name!r}]" if description.named else name
        values = as_tensor(where, observations[stream.name], sensors=stream.kind == "vector")
        if stream.kind == "image":
            if not stream.value_range:
                check_pixels(where, as_numbers(where, values))
            if stream.channels == 1 and values.shape[len(leading) :] in (
                stream.shape[:2],
                (*stream.shape[:2], 1),
            ):
                values = values.reshape(*values.shape[: len(leading)], *stream.shape)
        check_shape(where, values.shape, (*leading, *stream.shape))
        leading = tuple(values.shape[: len(leading)])
        tensors.append(typed_for(stream, values))
    return tensors


def lacks_readings(description: Description, histories: list[Tensor], allowed: bool) -> bool:
    """Whether any is missing from `histories` [B, n, ...], in which each sensor must have one."""
    lacks = False
    for stream, values in zip(description.streams, histories, strict=True):
        if stream.kind == "vector" and (missing := values.isnan()).any():
            lacks, unread = True, missing.all(1) if allowed else missing.any(1)
            for row, column in unread.nonzero()[:1].tolist():
                where = f"the last {values.shape[1]} observations of history {row}"
                raise DataError(
                    f"{stream.column_names[column]!r} is NaN in all of {where}; a state needs a "
                    "reading of each sensor. A StateEstimator bridges longer gaps."
                    if allowed
                    else f"{stream.column_names[column]!r} is NaN in {where}, and this model's "
                    "encoder needs every reading."
                )
    return lacks


def typed_for(stream: Stream, values: Tensor) -> Tensor:
    """Frames stay bytes or become float32. Sensors take the stream's own type."""
    if stream.kind == "image":
        return values if values.dtype == torch.uint8 else values.float()
    return values.to(getattr(torch, stream.dtype))


def action_tensor(
    inputs: Actions, actions: Values, leading: Shape, name: str = "actions"
) -> Tensor:
    """Vectors [*leading, m], one-hot if the actions are discrete. float64 keeps its digits."""
    if actions is None:
        if inputs.size:
            raise DataError(f"{name} is None, but this model was trained with inputs.")
        if any(isinstance(size, str) for size in leading):
            raise DataError(f"{name} is None, so say how far to go: give steps or times.")
        return torch.zeros(*(int(size) for size in leading), 0)
    values = as_tensor(name, actions)
    if not inputs.discrete:
        check_shape(name, values.shape, (*leading, inputs.size))
        return values if values.dtype == torch.float64 else values.float()
    if values.ndim == len(leading) + 1 and values.shape[-1] == 1:
        values = values[..., 0]
    check_shape(name, values.shape, leading)
    indices = values.long()
    if ((indices != values) | (indices < 0) | (indices >= inputs.size)).any():
        raise DataError(f"{name} must hold whole numbers from 0 to {inputs.size - 1}.")
    return torch.nn.functional.one_hot(indices, inputs.size).float()


def stamps(name: str, times: Values, batch: int, count: int | str) -> np.ndarray:
    """Seconds [B, count] in float64, from stamps for each row or one list for all."""
    array = as_numbers(name, times).astype(np.float64)
    check_shape(name, array.shape, (count,) if array.ndim == 1 else (batch, count))
    check_finite(name, array)
    return np.broadcast_to(array, (batch, array.shape[-1]))


def durations(name: str, times: np.ndarray, from_zero: bool = False) -> Tensor:
    """The steps between stamps [B, n]. With `from_zero` the first runs from 0, and may be empty."""
    steps = np.diff(times, prepend=0.0) if from_zero else np.diff(times)
    if (steps < 0).any() or (steps[:, from_zero:] == 0).any():
        start = " from the time of the state" if from_zero else ""
        raise DataError(f"{name} must increase{start}.")
    return torch.from_numpy(steps.astype(np.float32))


def from_now(times: Values, future_times: Values, batch: int) -> Values:
    """`future_times` as seconds after the last of `times`, if both are given."""
    if times is None or future_times is None:
        return future_times
    now = stamps("times", times, batch, "n")[:, -1:]
    return stamps("future_times", future_times, batch, "H") - now


def future_steps(
    inputs: Actions,
    future_actions: Values,
    batch: int,
    usual_dt: float,
    dt: float | None,
    times: Values,
    steps: int | None,
) -> tuple[Tensor, Tensor]:
    """The actions [B, H, m] of a rollout, and the seconds [B, H] for which each is held."""
    if dt is not None and (times is not None or not 0 < dt < np.inf):
        raise DataError(f"dt is {dt}; expected a positive number of seconds, or times alone.")
    if steps is not None and steps < 1:
        raise DataError(f"steps is {steps}; expected 1 or more.")
    if times is not None:
        times = stamps("times", times, batch, steps or "H")
        steps = times.shape[1]
    vectors = action_tensor(inputs, future_actions, (batch, steps or "H"), "future_actions")
    dts = torch.full(vectors.shape[:2], dt or usual_dt)
    if times is not None:
        dts = durations("times", times, from_zero=True)
    return vectors, dts
