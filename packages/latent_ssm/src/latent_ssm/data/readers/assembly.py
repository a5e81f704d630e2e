"""Cut recordings into episodes and join them as one dataset."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from latent_ssm.data.angles import detect_period
from latent_ssm.data.arrays import is_unit_range, number_choices, spans_of
from latent_ssm.data.description import UNNAMED, Actions, Description, Label, Stream
from latent_ssm.data.readers.frames import Frames
from latent_ssm.data.readers.options import listing, same_name
from latent_ssm.data.readers.recording import Recording
from latent_ssm.errors import DataError

Sink = Callable[[str, np.ndarray], None]  # takes a key of the dataset format, and its next rows


def assemble(
    recordings: Iterable[Recording], sink: Sink, notes: list[str]
) -> tuple[Description, dict[str, np.ndarray]]:
    """Pass the observations to `sink`. Returns their description and the other arrays."""
    first = None
    parts: dict[str, list[np.ndarray]] = {}
    lengths: list[int] = []
    periods: dict[str, float] = {}
    extremes: dict[str, tuple[float, float]] = {}
    for recording in recordings:
        first = first or recording
        if not _alike(recording, first):
            raise DataError(
                f"{recording.where} has {_layout(recording)}, but {first.where} has "
                f"{_layout(first)}. Choose the same columns and frame size for all, with "
                "--outputs and --resize."
            )
        spans = recording.spans()
        notes += recording.notes
        periods |= recording.periods
        lengths += np.diff(spans).ravel().tolist()
        for key, values in _arrays(recording).items():
            if isinstance(values, Frames):
                low, high = extremes.get(key, (np.inf, -np.inf))
                extremes[key] = min(low, values.low), max(high, values.high)
            for start, stop in spans.tolist():
                if isinstance(values, Frames):
                    for block in values.blocks(start, stop):
                        sink(key, block)
                else:
                    parts.setdefault(key, []).append(values[start:stop])
    if first is None or not lengths:
        raise DataError(
            f"{first.where if first else 'The source'} has no two complete rows in a row, which "
            f"is the least that one step needs. Check --rows and the columns. {' '.join(notes[:3])}"
        )
    arrays = {key: p[0] if len(p) == 1 else np.concatenate(p) for key, p in parts.items()}
    offsets = np.cumsum([0, *lengths])
    if len(arrays.get("rewards", ())) != offsets[-1]:
        arrays.pop("rewards", None)
    for key in arrays.keys() & {"actions", "rewards"}:
        arrays[key] = arrays[key].copy()
        arrays[key][offsets[1:] - 1] = 0
    description = _describe(first, arrays, spans_of(lengths), periods, extremes, notes)
    for key in [key for key in arrays if key.startswith("observations/")]:
        sink(key, arrays.pop(key))
    return description, arrays | {"episode_offsets": offsets}


def _arrays(recording: Recording) -> dict[str, Any]:
    streams = {f"observations/{i}": rows for i, rows in enumerate(recording.streams.values())}
    labels = np.array(list(recording.labels.values()), float)
    return streams | {
        "time": recording.time,
        "actions": recording.actions,
        "labels": labels.reshape(len(labels), len(recording.time)).T,
        **({} if recording.rewards is None else {"rewards": recording.rewards}),
    }


def _alike(a: Recording, b: Recording) -> bool:
    def columns(recording: Recording) -> list[str]:
        sensors = [name for names in recording.columns.values() for name in names]
        return [*sensors, *recording.input_columns, *recording.labels]

    def shapes(recording: Recording) -> list[object]:
        streams = [
            (name, (v.stream.dtype, v.stream.shape) if isinstance(v, Frames) else v.shape[1:])
            for name, v in recording.streams.items()
        ]
        return [
            streams,
            recording.actions.shape[1:],
            len(recording.labels),
            len(columns(recording)),
        ]

    return shapes(a) == shapes(b) and all(map(same_name, columns(a), columns(b)))


def _layout(recording: Recording) -> str:
    """Everything that the recordings of one dataset must share, in words."""
    streams = [
        f"{name} ({values.stream.dtype} {values.stream.shape})"
        if isinstance(values, Frames)
        else f"{name} ({', '.join(recording.columns.get(name, ())) or values.shape[1]})"
        for name, values in recording.streams.items()
    ]
    width = "discrete" if recording.actions.ndim == 1 else recording.actions.shape[1]
    inputs = ", ".join(recording.input_columns) or width
    return f"{', '.join(streams)}, inputs ({inputs}) and labels ({', '.join(recording.labels)})"


def _describe(
    first: Recording,
    arrays: dict[str, np.ndarray],
    spans: np.ndarray,
    known: dict[str, float],
    extremes: dict[str, tuple[float, float]],
    notes: list[str],
) -> Description:
    def period_of(name: str, values: np.ndarray) -> float | None:
        period = known.get(name) or detect_period(values, spans)
        if period:
            notes.append(f"{name} is an angle that wraps every {period:.6g}.")
        return period

    named = len(first.streams) > 1
    streams = []
    for index, (key, values) in enumerate(first.streams.items()):
        name = key if named else UNNAMED
        if isinstance(values, Frames):
            ends = extremes[f"observations/{index}"]
            update = {"name": name, "value_range": None if is_unit_range(*ends) else ends}
            streams.append(values.stream.model_copy(update=update))
            notes += values.notes(key)
            continue
        rows = arrays[f"observations/{index}"]
        fields = {"name": name, "kind": "vector", "shape": rows.shape[1:], "dtype": rows.dtype.name}
        stream = Stream.model_validate(fields | {"columns": first.columns.get(key, ())})
        periods = tuple(map(period_of, stream.column_names, rows.T))
        streams.append(stream.model_copy(update={"periods": periods if any(periods) else ()}))
    actions = arrays["actions"]
    if actions.ndim == 2:
        inputs = Actions(size=actions.shape[1], columns=tuple(first.input_columns))
        still = [n for n, u in zip(inputs.column_names, actions.T, strict=True) if not u.any()]
        if still:
            notes.append(f"Always zero, so that no effect can be learned: {listing(still)}.")
    else:
        inputs, arrays["actions"] = number_choices(actions, spans, first.choices)
        if inputs.first:
            notes.append(f"Choices are numbered from 0, which is the source's {inputs.first}.")
    labels = zip(first.labels, arrays["labels"].T, strict=True)
    return Description(
        streams=tuple(streams),
        named=named,
        actions=inputs,
        reading=first.reading,
        labels=tuple(Label(name=name, period=period_of(name, values)) for name, values in labels),
    )
