"""Line data up with a model's streams and columns, or say why it does not fit."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from latent_ssm.data import hdf5
from latent_ssm.data.description import Actions, Description, Stream
from latent_ssm.data.readers.options import find_name, fold, listing, same_name
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.errors import DataError


def match(due: Description, data: Trajectories, where: str = "The data") -> Trajectories:
    """`data` under the model's stream names, with its columns in the model's order."""
    if not isinstance(data, Trajectories):
        raise DataError(f"data is a {type(data).__name__}; expected Trajectories.load(...).")
    found = data.description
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
