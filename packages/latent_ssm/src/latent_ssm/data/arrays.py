"""Check the user's arrays and join their episodes into flat rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from latent_ssm.data.description import MAX_INPUTS, UNNAMED, Actions, Stream
from latent_ssm.errors import DataError

Values = Any  # what users pass: an array, a tensor, nested lists, or a dict of those
MAX_SIGNED_CHOICES = 16


def as_numbers(name: str, values: Values) -> np.ndarray:
    """`values` as a NumPy array of real numbers, from an array, a tensor or nested lists."""
    try:
        array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
    except ValueError as error:
        raise DataError(f"{name} is not a rectangular array: {error}") from None
    if array.dtype.kind not in "biuf":
        raise DataError(f"{name} holds {array.dtype} values; expected numbers.")
    return array


def check_finite(name: str, values: np.ndarray, sensors: bool = False) -> None:
    """Among the readings of `sensors`, NaN marks a missing one."""
    if values.dtype.kind != "f":
        return
    if (wrong := np.isinf(values) if sensors else ~np.isfinite(values)).any():
        index = np.argwhere(wrong)[0].tolist()
        raise DataError(
            f"{name} holds infinity at index {index}. Give a missing reading as NaN."
            if sensors
            else f"{name} holds NaN or infinity at index {index}. Remove those rows, or split the "
            "episode there."
        )


def is_unit_range(low: float, high: float) -> bool:
    """From 0 to 1, give or take the overshoot of a resize."""
    return low >= -0.25 and high <= 1.25


def check_pixels(name: str, values: np.ndarray) -> None:
    """Images are uint8, or floats from 0 to 1."""
    if values.dtype == np.uint8 or not values.size:
        return
    if values.dtype.kind != "f" or not is_unit_range(values.min(), values.max()):
        raise DataError(
            f"{name} holds {values.dtype} images from {values.min():g} to {values.max():g}; "
            "expected uint8, or floats from 0 to 1."
        )


def spans_of(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """[E, 2]: the first row, and one past the last, of episodes laid end to end."""
    ends = np.cumsum(lengths, dtype=np.int64)
    return np.stack([ends - np.asarray(lengths, np.int64), ends], axis=1)


def episodes_of(
    name: str, values: Values, steps: Sequence[int] | None = None, observed: bool = False
) -> list[np.ndarray]:
    """One finite array for each episode, alike but for length. `steps` gives the lengths due."""
    if not isinstance(values, list | tuple):
        values = np.atleast_1d(as_numbers(name, values))
    episodes = [as_numbers(f"{name}[{i}]", episode) for i, episode in enumerate(values)]
    if not episodes or any(episode.ndim == 0 for episode in episodes):
        raise DataError(
            f"{name} has no episodes; expected [episodes, time, ...] or a list of episodes. "
            "Wrap a single recording in a list."
        )
    if steps is not None and len(episodes) != len(steps):
        raise DataError(f"{name} has {len(episodes)} episodes, but observations has {len(steps)}.")
    for index, episode in enumerate(episodes):
        if episode.shape[1:] != episodes[0].shape[1:]:
            raise DataError(
                f"{name}[{index}] has shape {episode.shape}, but {name}[0] has shape "
                f"{episodes[0].shape}. Episodes may differ in length only."
            )
        if steps is not None and len(episode) != steps[index]:
            raise DataError(
                f"{name}[{index}] has length {len(episode)}; expected {steps[index]}. An episode "
                "has T + 1 observations, times and labels, and T actions."
            )
        check_finite(f"{name}[{index}]", episode, sensors=observed and episode.ndim == 2)
    return episodes


def join_observations(
    observations: Values,
) -> tuple[list[Stream], dict[str, np.ndarray], list[int]]:
    """The streams' descriptions, their flat rows, and the rows in each episode."""
    if isinstance(observations, list | tuple) and observations:
        first = observations[0]
        if isinstance(first, Mapping):
            if any(not isinstance(e, Mapping) or set(e) != set(first) for e in observations):
                raise DataError(f"Every episode must have the same streams: {list(first)}.")
            observations = {name: [episode[name] for episode in observations] for name in first}
    named = isinstance(observations, Mapping)
    streams, rows, lengths = [], {}, None
    for name, values in (observations if named else {UNNAMED: observations}).items():
        where = f"observations[{name!r}]" if named else "observations"
        episodes = episodes_of(where, values, lengths, observed=True)
        lengths = [len(episode) for episode in episodes]
        shape, dtypes = episodes[0].shape[1:], {episode.dtype for episode in episodes}
        if not 1 <= len(shape) <= 3 or (len(shape) == 1 and np.dtype("uint8") in dtypes):
            raise DataError(
                f"{where} has episodes of shape {episodes[0].shape} ({episodes[0].dtype}); "
                "expected [episodes, T + 1, n] floats for sensors, or [episodes, T + 1, H, W] or "
                "[episodes, T + 1, H, W, C] for images. Wrap a single recording in a list."
            )
        is_image = len(shape) > 1
        if is_image and np.dtype("uint8") in dtypes and len(dtypes) > 1:
            raise DataError(f"{where} mixes uint8 and float images; give all in one form.")
        dtype = "float64" if not is_image and dtypes != {np.dtype("float32")} else "float32"
        fields = {"name": name, "kind": "image" if is_image else "vector", "shape": shape}
        dtype = "uint8" if np.dtype("uint8") in dtypes else dtype
        streams.append(Stream.model_validate({**fields, "dtype": dtype}))
        for index, episode in enumerate(episodes if is_image else []):
            check_pixels(f"{where}[{index}]", episode)
        rows[name] = np.concatenate(episodes, dtype=dtype)
    if lengths is None:
        raise DataError("observations is an empty dict; expected at least one stream.")
    if min(lengths) < 2:
        raise DataError(
            f"Episode {np.argmin(lengths)} is too short: it has {min(lengths)} observations, and "
            "one step needs 2."
        )
    return streams, rows, lengths


def join_actions(actions: Values, lengths: Sequence[int]) -> tuple[Actions, np.ndarray]:
    """The inputs' description, and one row for each observation: an episode's last is padding."""
    if actions is None:
        return Actions(), np.zeros((sum(lengths), 0), np.float32)
    episodes = episodes_of("actions", actions, [length - 1 for length in lengths])
    if episodes[0].ndim > 2:
        raise DataError(
            f"actions has episodes of shape {episodes[0].shape}; expected [T, m] floats or "
            "[T] indices."
        )
    rows = np.concatenate([part for e in episodes for part in (e, np.zeros_like(e[:1]))])
    if rows.ndim == 1 and rows.dtype.kind != "f":
        if rows.min() < 0:
            raise DataError(
                f"actions holds the index {rows.min()}; indices start at 0. "
                "Give continuous inputs as floats."
            )
        return Actions(kind="discrete", size=int(rows.max()) + 1), rows.astype(np.int64)
    rows = rows[:, None] if rows.ndim == 1 else rows
    return Actions(size=rows.shape[1]), rows if rows.dtype == np.float32 else rows.astype(float)


def number_choices(
    actions: np.ndarray, spans: np.ndarray, declared: range | None
) -> tuple[Actions, np.ndarray]:
    """A source's whole-numbered actions [N] as indices from 0, or as [N, 1] floats.

    Unless the source `declared` its choices, a wide range is a quantity, such as a duty cycle.
    """
    applied = np.delete(actions, spans[:, 1] - 1)
    low, high = int(applied.min()), int(applied.max())
    choices = declared or range(min(low, 0), high + 1)
    if not declared and len(choices) > (MAX_SIGNED_CHOICES if low < 0 else MAX_INPUTS):
        return Actions(size=1), actions[:, None].astype(float)
    if low not in choices or high not in choices:
        raise DataError(
            f"The actions run from {low} to {high}, but their space is {choices[0]} to "
            f"{choices[-1]}."
        )
    indices = actions - choices.start
    indices[spans[:, 1] - 1] = 0
    return Actions(kind="discrete", size=len(choices), first=choices.start), indices


def join_times(dt: float | None, times: Values, lengths: Sequence[int]) -> np.ndarray:
    if (dt is None) == (times is None):
        raise DataError("Give either dt, the seconds between observations, or times.")
    if dt is not None:
        if not 0 < dt < np.inf:
            raise DataError(f"dt is {dt}; expected a positive number of seconds.")
        return np.concatenate([np.arange(length) * float(dt) for length in lengths])
    return join_columns("times", times, lengths)


def join_columns(name: str, values: Values, lengths: Sequence[int]) -> np.ndarray:
    """One float64 for each observation."""
    episodes = episodes_of(name, values, lengths)
    if episodes[0].ndim != 1:
        raise DataError(f"{name} has episodes of shape {episodes[0].shape}; expected [T + 1].")
    return np.concatenate(episodes, dtype=np.float64)
