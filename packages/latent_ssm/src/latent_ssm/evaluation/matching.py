"""Line data up with a model's streams and columns, or say why it does not fit."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from latent_ssm.data import hdf5
from latent_ssm.data.description import Actions, Stream
from latent_ssm.data.readers import Imported, read_with_notes, sources, video
from latent_ssm.data.readers.options import (
    NeedsOptionsError,
    NoColumnError,
    find_name,
    fold,
    listing,
    same_name,
)
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.errors import DataError
from latent_ssm.files import StrPath
from latent_ssm.model.api import LatentSSM

ANSWERED = ("encoding", "sheet", "decimal", "kind", "tolerance")  # from the run, when a reader asks


def match(model: LatentSSM, data: Trajectories, where: str = "The data") -> Trajectories:
    """`data` under the model's stream names, with its columns in the model's order."""
    if not isinstance(data, Trajectories):
        raise DataError(f"data is a {type(data).__name__}; expected Trajectories.load(...).")
    due, found = model.description, data.description
    offered = {stream.name: stream for stream in found.streams}
    if len(due.streams) == len(offered) == 1:
        offered = {due.streams[0].name: found.streams[0]}
    streams, rows = [], {}
    for wanted in due.streams:
        if wanted.name not in offered:
            raise DataError(
                f"{where} has the streams {listing(offered)}; the run needs "
                f"{listing(s.name for s in due.streams)}. Import it as the run's data was."
            )
        given = offered[wanted.name]
        values = data.streams[given.name]
        order = _order(given.columns, wanted.columns, "sensors", where)
        if order is not None:
            values = (values.read_all() if isinstance(values, hdf5.DiskRows) else values)[:, order]
        elif _stream_text(given) != _stream_text(wanted):
            raise DataError(
                f"{where} has {_stream_text(given)}; the run was trained on "
                f"{_stream_text(wanted)}. Import it as the run's data was, or train on it."
            )
        streams.append(wanted.model_copy(update={"shape": values.shape[1:]}))
        rows[wanted.name] = values
    actions = _match_actions(due.actions, data, where)
    description = due.model_copy(update={"streams": tuple(streams), "labels": found.labels})
    return replace(data, description=description, streams=rows, actions=actions)


def _order(found: Sequence[str], due: Sequence[str], role: str, where: str) -> list[int] | None:
    """Where each of the model's columns is, or None if position alone says so."""
    if not found or not due or list(map(fold, found)) == list(map(fold, due)):
        return None
    if not all(any(same_name(name, other) for other in found) for name in due):
        raise DataError(
            f"{where} has the {role} {listing(found)}; the run was trained on {listing(due)}. "
            "Give the columns the same names, or train on this data."
        )
    return [found.index(find_name(name, list(found), where)) for name in due]


def _stream_text(stream: Stream) -> str:
    if stream.kind == "vector":
        return f"{stream.channels} sensor(s)"
    return f"{stream.shape[1]}x{stream.shape[0]} frames with {stream.channels} channel(s)"


def _match_actions(due: Actions, data: Trajectories, where: str) -> np.ndarray:
    found = data.description.actions
    shift = found.first - due.first
    if due.discrete and found.discrete and 0 <= shift <= due.size - found.size:
        return data.actions + shift
    if not due.discrete and not found.discrete:
        if (order := _order(found.columns, due.columns, "inputs", where)) is not None:
            return data.actions[:, order]
        if due.size == found.size:
            return data.actions
    has, needs = (
        f"one input with {a.size} choices" if a.discrete else f"{a.size} input(s)"
        for a in (found, due)
    )
    raise DataError(
        f"{where} has {has}; the run was trained with {needs}. Import it with the same --inputs "
        "(and --log, for a video), or train on it."
    )


def read_for(model: LatentSSM, files: Sequence[StrPath], **options: Any) -> Imported:
    """Datasets, or raw recordings read with the model's own column names, crop and size.

    The keywords are those of `latent-ssm import`, and take precedence. The options that the
    run's data was read with settle only what a file leaves open.
    """
    typed = {name: value for name, value in options.items() if value not in (None, ())}
    paths = [path for file in files for path in sources.expand(Path(file))]
    raw = not all(map(hdf5.is_dataset, paths))
    chosen = (_own_options(model, paths, typed) if raw else {}) | typed
    notes: list[str] = []
    while True:
        try:
            data, read_notes = read_with_notes(files, **chosen)
            data = _by_position(model, data, typed) if raw else data
            return Imported(match(model, data, str(files[0])), notes + read_notes)
        except NoColumnError as error:  # a recording need not have the run's labels
            if "labels" in typed or error.name not in chosen.get("labels", ()):
                raise
            chosen["labels"] = tuple(name for name in chosen["labels"] if name != error.name)
        except NeedsOptionsError as error:
            asked = error.flags.partition(" ")[0].removeprefix("--")
            answer = model.description.reading.options.get(asked)
            if asked in ANSWERED and asked not in typed and answer not in (None, chosen.get(asked)):
                chosen[asked] = answer
                notes.append(f"Read with --{asked} {answer}, as the run's data was.")
                continue
            if "--dt" not in error.flags or "dt" in chosen or model.architecture.uneven:
                raise
            chosen["dt"] = model.dt
            notes.append(
                f"{files[0]} has no time stamps, so the run's step of {model.dt:g} s is used. "
                "If that is wrong, give --dt or --time."
            )


def _by_position(model: LatentSSM, data: Trajectories, typed: dict[str, Any]) -> Trajectories:
    """Drop the names of typed columns if none is the run's, so that their order matches them."""
    own, found = model.description, data.description
    known = [name for stream in own.streams for name in stream.columns + own.actions.columns]

    def unnamed(part: Any, role: str) -> Any:
        other = role in typed and not any(same_name(a, b) for a in known for b in part.columns)
        return part.model_copy(update={"columns": ()}) if other else part

    streams = tuple(unnamed(stream, "outputs") for stream in found.streams)
    changes = {"streams": streams, "actions": unnamed(found.actions, "inputs")}
    return replace(data, description=found.model_copy(update=changes))


def _own_options(model: LatentSSM, paths: list[Path], typed: dict[str, Any]) -> dict[str, Any]:
    description, reading = model.description, model.description.reading
    options: dict[str, Any] = {
        "earlier": reading.model_copy(update={"steps": reading.steps or (model.dt,)}),
        "cuts": reading.options.get("cuts"),
    }
    cameras = [stream for stream in description.streams if stream.kind == "image"]
    sensors = [stream for stream in description.streams if stream.kind == "vector"]
    if "log" in typed or any(map(sources.is_table, paths)):
        if description.actions.columns or not description.actions.size:
            options["inputs"] = description.actions.columns
        columns = [name for stream in sensors for name in stream.columns]
        options["outputs"] = (*reading.cameras, *columns) or None
        options["labels"] = tuple(label.name for label in description.labels)
    if cameras:
        height, width = cameras[0].shape[:2]
        filmed = any(path.is_dir() or path.suffix.lower() in video.VIDEO_SUFFIXES for path in paths)
        if filmed or cameras[0].source_shape:
            grey = cameras[0].channels == 1
            options |= {"crop": cameras[0].crop, "resize": (width, height), "grey": grey}
    if all(path.suffix.lower() in sources.NUMPY_SUFFIXES for path in paths):
        options["kind"] = "images" if cameras else "sensors"
    return options
