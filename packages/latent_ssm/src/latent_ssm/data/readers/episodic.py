"""What the formats that store episodes of named arrays have in common."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import h5py
import numpy as np

from latent_ssm.data.arrays import as_numbers
from latent_ssm.data.readers.frames import BLOCK_BYTES, Frames
from latent_ssm.data.readers.options import Options, find_name, listing
from latent_ssm.data.readers.recording import Recording
from latent_ssm.errors import DataError

SMALLEST_FRAME = 8  # pixels a side
Rows: TypeAlias = np.ndarray | h5py.Dataset


def overlaps(lengths: Sequence[int] | np.ndarray, rows: slice) -> Iterator[tuple[int, int, int]]:
    """Each episode that `rows` reaches, counting through them all, and its rows that are kept."""
    ends = np.cumsum([0, *lengths]).tolist()
    start, stop, _ = rows.indices(ends[-1])
    for index, first in enumerate(ends[:-1]):
        low, high = max(start, first), min(stop, ends[index + 1])
        if high > low:
            yield index, low - first, high - first


def channels_last(block: np.ndarray) -> np.ndarray:
    """[N, H, W(, C)], from that, [N, C, H, W], or stacks of S such frames [N, S, ...]."""
    if block.ndim == 5:
        frames = channels_last(block.reshape(-1, *block.shape[2:]))
        stacks = frames.reshape(*block.shape[:2], *frames.shape[1:])  # [N, S, H, W, C]
        return np.moveaxis(stacks, 1, 3).reshape(len(block), *frames.shape[1:3], -1)
    sides = min(block.shape[2:], default=0)
    first = block.ndim == 4 and block.shape[1] < sides and sides >= SMALLEST_FRAME
    return np.moveaxis(block, 1, 3) if first else block


def holds_frames(array: Rows) -> bool:
    """Robots store small matrices, such as rotations, beside their images."""
    if not 3 <= array.ndim <= 5:
        return False
    shape = channels_last(np.empty((1, *array.shape[1:]), np.uint8)).shape
    return array.dtype == np.uint8 or min(shape[1:3]) >= SMALLEST_FRAME


def each_frame(array: Rows, start: int, stop: int) -> Iterator[np.ndarray]:
    """Frames of an array that may be on disk, read a block at a time."""
    size = max(1, BLOCK_BYTES // max(1, int(np.prod(array.shape[1:]))))
    for row in range(start, stop, size):
        yield from channels_last(np.asarray(array[row : min(row + size, stop)]))


@dataclass
class Roles:
    """Which of a dataset's arrays are observed, applied and kept as labels."""

    outputs: list[str]
    inputs: list[str]
    labels: list[str]
    notes: list[str]
    dt: float
    options: Options
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @classmethod
    def choose(
        cls,
        where: str,
        names: Sequence[str],
        outputs: Sequence[str],
        inputs: Sequence[str],
        options: Options,
        dt: float | None = None,
    ) -> "Roles":
        """The user's choices among `names`, or else the format's own `outputs` and `inputs`."""

        def pick(typed: Sequence[str] | None, usual: Sequence[str]) -> list[str]:
            found = [find_name(name, list(names), where) for name in typed or ()]
            return list(usual) if typed is None else found

        labels, inputs = pick(options.labels, ()), pick(options.inputs, inputs)
        outputs = pick(options.outputs, [n for n in outputs if n not in (*labels, *inputs)])
        if not outputs or set(outputs) & {*labels, *inputs}:
            raise DataError(
                f"{where} holds {listing(names)}. Name the observations with --outputs, apart "
                "from those of --inputs and --labels."
            )
        spare = [name for name in names if name not in (*outputs, *inputs, *labels)]
        notes = [f"Observations are {listing(outputs)}; inputs are {listing(inputs) or 'none'}."]
        notes += [f"Arrays not used: {listing(spare)}."] if spare else []
        if options.dt is not None:
            dt = options.seconds(where)
        elif dt is None:
            notes.append("The format stores no time, so a step counts as 1 s. --dt sets it.")
        return cls(outputs, inputs, labels, notes, dt or 1.0, options)

    def episode(
        self,
        where: str,
        arrays: Mapping[str, Rows | Frames],
        start: int,
        stop: int,
        rewards: Rows | None = None,
    ) -> Recording:
        """Rows `start` to `stop`. Action k follows observation k, and the last may be absent."""
        count = stop - start

        def rows(name: str, values: Rows | Frames, padded: bool = False) -> np.ndarray:
            if isinstance(values, Frames):
                raise DataError(f"{where}: {name} holds frames, which can only be --outputs.")
            found = as_numbers(f"{where}: {name}", np.atleast_1d(values[start:stop]))
            if padded and len(found) == count - 1:
                found = np.concatenate([found, np.zeros((1, *found.shape[1:]), found.dtype)])
            if len(found) != count:
                raise DataError(f"{where}: {name} has {len(found)} rows; expected {count}.")
            return found

        def floats(values: np.ndarray) -> np.ndarray:
            dtype = np.float32 if values.dtype == np.float32 else float
            return values.reshape(count, -1).astype(dtype, copy=False)

        streams: dict[str, np.ndarray | Frames] = {}
        for name in self.outputs:
            values = arrays[name]
            if not isinstance(values, Frames):
                if holds_frames(values):
                    frames = each_frame(values, start, stop)
                    values = Frames(frames, self.options, f"{where}: {name}")
                else:
                    values = floats(rows(name, values))
            if len(values) != count:
                raise DataError(f"{where}: {name} has {len(values)} rows; expected {count}.")
            streams[name] = values
        parts = [rows(name, arrays[name], padded=True) for name in self.inputs]
        if len(parts) == 1 and parts[0].ndim == 1 and parts[0].dtype.kind != "f":
            actions = parts[0].astype(np.int64)
        else:
            actions = np.hstack([np.zeros((count, 0), np.float32), *map(floats, parts)])
        labels: dict[str, np.ndarray] = {}
        for name in self.labels:
            columns = floats(rows(name, arrays[name])).T
            names = self.columns.get(name) or [f"{name}_{i}" for i in range(len(columns))]
            labels |= dict(zip([name] if len(columns) == 1 else names, columns, strict=True))
        if rewards is not None:
            rewards = floats(rows("rewards", rewards, padded=True))[:, 0].astype(np.float32)
        input_columns = [column for name in self.inputs for column in self.columns.get(name, ())]
        return Recording(
            where,
            np.arange(count) * self.dt,
            streams,
            actions,
            lambda row: f"row {start + row}",
            labels=labels,
            columns=dict(self.columns),
            input_columns=input_columns if (len(input_columns),) == actions.shape[1:] else (),
            rewards=rewards,
            notes=list(self.notes),
        )
