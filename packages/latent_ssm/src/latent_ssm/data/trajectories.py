"""`Trajectories`: episodes of observations and actions, in memory or on disk."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import NamedTuple, Self, overload

import numpy as np
from pydantic import ValidationError

from latent_ssm.data import arrays, hdf5
from latent_ssm.data.angles import detect_period
from latent_ssm.data.arrays import Values
from latent_ssm.data.description import Actions, Description, Label, Stream
from latent_ssm.errors import DataError, summarise
from latent_ssm.files import Purpose, StrPath

IN_MEMORY_BYTES = 1 << 29  # larger observations stay on disk
BLOCK_BYTES = 1 << 25


class Episode(NamedTuple):
    observations: Values  # [T + 1, ...], or a dict of such arrays
    actions: np.ndarray  # [T, m], or [T] indices
    times: np.ndarray  # [T + 1] seconds
    labels: dict[str, np.ndarray]  # each [T + 1]


class Windows(NamedTuple):
    """A batch of stretches of L observations."""

    observations: dict[str, np.ndarray]  # each [B, L, ...]
    actions: np.ndarray  # [B, L - 1, m], or [B, L - 1] indices
    times: np.ndarray  # [B, L]


@dataclass(frozen=True, eq=False, repr=False)
class Trajectories:
    """Flat arrays with one row for each observation, and the rows that each episode spans.

    Build one with `load` or `from_arrays`. Slices and selections share the arrays.
    """

    description: Description
    spans: np.ndarray  # [E, 2]: first row, and one past the last
    streams: Mapping[str, np.ndarray | hdf5.DiskRows]  # each [N, ...]
    actions: np.ndarray  # [N, m] or [N]; row k acts from observation k to k + 1
    time: np.ndarray  # [N] seconds
    labels: np.ndarray  # [N, L]
    rewards: np.ndarray | None = None  # [N]
    endings: Mapping[str, np.ndarray] = field(default_factory=dict)  # name -> last rows so flagged
    files: tuple[Path, ...] = ()  # that it was loaded from

    @classmethod
    def from_arrays(
        cls,
        observations: Values,
        actions: Values = None,
        dt: float | None = None,
        *,
        times: Values = None,
        labels: Mapping[str, Values] | None = None,
        columns: Sequence[str] | Mapping[str, Sequence[str]] = (),
        input_columns: Sequence[str] = (),
    ) -> Self:
        """Build from [episodes, T + 1, ...] observations and [episodes, T, m] actions.

        Each may be a list of episodes, and `observations` a dict of named streams. Give `dt` or
        `times`, in seconds. `labels` maps names to [episodes, T + 1] values. `columns` names the
        sensors (by stream, if there are several) and `input_columns` the inputs.
        """
        try:
            streams, rows, lengths = arrays.join_observations(observations)
            inputs, action_rows = arrays.join_actions(actions, lengths)
            spans = arrays.spans_of(lengths)
            for index, stream in enumerate(streams):
                if stream.kind == "vector":
                    given = (
                        columns.get(stream.name, ()) if isinstance(columns, Mapping) else columns
                    )
                    periods = [detect_period(column, spans) for column in rows[stream.name].T]
                    update = {"columns": given, "periods": periods if any(periods) else ()}
                    streams[index] = Stream.model_validate(stream.model_dump() | update)
            truth = {
                name: arrays.join_columns(f"labels[{name!r}]", values, lengths)
                for name, values in (labels or {}).items()
            }
            first = observations[0] if isinstance(observations, list | tuple) else observations
            description = Description(
                streams=tuple(streams),
                named=isinstance(first, Mapping),
                actions=Actions(kind=inputs.kind, size=inputs.size, columns=tuple(input_columns)),
                labels=tuple(
                    Label(name=k, period=detect_period(v, spans)) for k, v in truth.items()
                ),
            )
        except ValidationError as error:
            raise DataError(f"These arrays cannot be used: {summarise(error)}.") from None
        time = arrays.join_times(dt, times, lengths)
        label_rows = np.array(list(truth.values())).reshape(len(truth), len(time)).T
        return cls(description, spans, rows, action_rows, time, label_rows).checked("the arrays")

    @classmethod
    def load(cls, paths: StrPath | Sequence[StrPath], *, in_memory: bool | None = None) -> Self:
        """Open one dataset file, or several as one. Large observations stay on disk."""
        files = [paths] if isinstance(paths, str | PathLike) else list(paths)
        if not files:
            raise DataError("No dataset file was given.")
        parts = [cls._open(path) for path in files]
        first, description = parts[0], parts[0].description
        for path, part in zip(files[1:], parts[1:], strict=True):
            if (joined := description.joined(part.description)) is None:
                raise DataError(f"{path} and {files[0]} differ in their streams, inputs or labels.")
            description = joined
        firsts = np.cumsum([0, *(len(part.time) for part in parts)])
        disk = {
            stream.name: hdf5.DiskRows([(path, f"observations/{index}") for path in files])
            for index, stream in enumerate(description.streams)
        }
        if in_memory is None:
            in_memory = first.row_bytes * firsts[-1] <= IN_MEMORY_BYTES
        rewards = [part.rewards for part in parts if part.rewards is not None]
        return cls(
            description,
            np.concatenate([part.spans + row for part, row in zip(parts, firsts, strict=False)]),
            {name: rows.read_all() for name, rows in disk.items()} if in_memory else disk,
            np.concatenate([part.actions for part in parts]),
            np.concatenate([part.time for part in parts]),
            np.concatenate([part.labels for part in parts]),
            np.concatenate(rewards) if len(rewards) == len(parts) else None,
            {
                name: np.concatenate([p.endings[name] + firsts[i] for i, p in enumerate(parts)])
                for name in hdf5.EPISODE_ARRAYS
                if all(name in part.endings for part in parts)
            },
            tuple(Path(path).resolve() for path in files),
        )

    @classmethod
    def _open(cls, path: StrPath) -> Self:
        description, index = hdf5.read_index(path)
        offsets, time = index["episode_offsets"], index["time"]
        bounded = offsets.ndim == 1 and len(offsets) > 1 and offsets[0] == 0
        if not bounded or offsets[-1] != len(time) or (np.diff(offsets) < 1).any():
            raise DataError(f"{path}: episode_offsets must rise from 0 to {len(time)}, its rows.")
        flags = {name: index[name] for name in hdf5.EPISODE_ARRAYS if name in index}
        if any(flag.shape != offsets[1:].shape for flag in flags.values()):
            raise DataError(f"{path}: terminated and truncated need one flag for each episode.")
        return cls(
            description,
            arrays.spans_of(np.diff(offsets)),
            {
                stream.name: hdf5.DiskRows([(path, f"observations/{number}")])
                for number, stream in enumerate(description.streams)
            },
            index["actions"],
            time,
            index.get("labels", np.zeros((len(time), 0))),
            index.get("rewards"),
            {name: offsets[1:][flag.astype(bool)] - 1 for name, flag in flags.items()},
        ).checked(str(path))

    def checked(self, where: str) -> Self:
        """Itself, once the arrays are known to agree with each other and with the description."""
        rows, inputs = len(self.time), self.description.actions
        due: dict[str, tuple[np.ndarray | hdf5.DiskRows, tuple[int, ...]]] = {
            f"stream {s.name!r}": (self.streams[s.name], s.shape) for s in self.description.streams
        }
        due["actions"] = (self.actions, () if inputs.discrete else (inputs.size,))
        due["labels"] = (self.labels, (len(self.description.labels),))
        if self.rewards is not None:
            due["rewards"] = (self.rewards, ())
        for name, (values, shape) in due.items():
            if values.shape != (rows, *shape):
                raise DataError(
                    f"In {where}, {name} has shape {values.shape}; expected {(rows, *shape)}."
                )
        for name in ("time", "actions", "labels"):
            arrays.check_finite(f"In {where}, {name}", getattr(self, name))
        if inputs.discrete and not 0 <= self.actions.min() <= self.actions.max() < inputs.size:
            raise DataError(f"In {where}, actions must be indices from 0 to {inputs.size - 1}.")
        for episode, (start, stop) in enumerate(self.spans):
            stalls = np.flatnonzero(np.diff(self.time[start:stop]) <= 0)
            if len(stalls):
                raise DataError(
                    f"In {where}, time does not increase at observation {stalls[0] + 1} of "
                    f"episode {episode}."
                )
        return self

    def save(self, path: StrPath, purpose: Purpose = Purpose.SAVED) -> None:
        """Write a dataset file, over nothing but an earlier save or the file it was loaded from."""
        rows = self.rows
        ends = np.cumsum(self.lengths)
        index = {"episode_offsets": np.concatenate([[0], ends])}
        for name in hdf5.ROW_ARRAYS:
            if getattr(self, name) is not None:
                index[name] = getattr(self, name)[rows]
                if name in ("actions", "rewards"):
                    index[name][ends - 1] = 0
        index |= {name: np.isin(self.spans[:, 1] - 1, last) for name, last in self.endings.items()}
        with hdf5.writing(path, purpose, self.files) as writer:
            for block in self.blocks():
                for number, stream in enumerate(self.description.streams):
                    writer.append(f"observations/{number}", self.streams[stream.name][block])
            writer.finish(self.description, index)

    def __len__(self) -> int:
        return len(self.spans)

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray) -> Self: ...
    def __getitem__(self, index: int | slice | Sequence[int] | np.ndarray) -> Episode | Self:
        """One episode, or the `Trajectories` of several."""
        if not isinstance(index, int | np.integer):
            return self.select(self.spans[index])
        start, stop = self.spans[index]
        names = [label.name for label in self.description.labels]
        return Episode(
            self.description.as_given({k: rows[start:stop] for k, rows in self.streams.items()}),
            self.actions[start : stop - 1],
            self.time[start:stop],
            dict(zip(names, self.labels[start:stop].T, strict=True)),
        )

    def __iter__(self) -> Iterator[Episode]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        shapes = ", ".join(f"{s.name} {s.shape}" for s in self.description.streams)
        return f"Trajectories({len(self)} episodes, {self.steps} steps, {shapes})"

    def select(self, spans: Values) -> Self:
        """The same arrays with other episodes: [E, 2] rows, none crossing an episode's end."""
        return replace(self, spans=np.asarray(spans, np.int64).reshape(-1, 2))

    @property
    def lengths(self) -> np.ndarray:
        """Observations in each episode."""
        return self.spans[:, 1] - self.spans[:, 0]

    @property
    def steps(self) -> int:
        return int((self.lengths - 1).sum())

    @property
    def rows(self) -> np.ndarray:
        """The row of every observation, in order."""
        return self.window_starts(1)

    @property
    def row_bytes(self) -> int:
        return sum(int(np.prod(r.shape[1:])) * r.dtype.itemsize for r in self.streams.values())

    @property
    def intervals(self) -> np.ndarray:
        """Seconds that each step lasts."""
        rows = self.window_starts(2)
        return self.time[rows + 1] - self.time[rows]

    @property
    def dt(self) -> float:
        """The usual seconds between observations."""
        return float(f"{np.median(self.intervals):.9g}")

    def blocks(self) -> Iterator[slice]:
        """Every episode's rows, in slices small enough to hold in memory."""
        size = max(1, BLOCK_BYTES // self.row_bytes)
        for start, stop in self.spans.tolist():
            yield from (slice(row, min(row + size, stop)) for row in range(start, stop, size))

    def window_starts(self, length: int) -> np.ndarray:
        """Every row from which `length` observations stay within one episode."""
        counts = np.maximum(self.lengths - length + 1, 0)
        return np.repeat(self.spans[:, 0] - (counts.cumsum() - counts), counts) + np.arange(
            counts.sum()
        )

    def windows(self, starts: np.ndarray, length: int) -> Windows:
        """`length` observations from each of the rows `starts`, with their actions and times."""
        rows = starts[:, None] + np.arange(length)  # [B, L]
        return Windows(self.observations_at(rows), self.actions[rows[:, :-1]], self.time[rows])

    def observations_at(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {stream.name: self.stream_at(stream, rows) for stream in self.description.streams}

    def stream_at(self, stream: Stream, rows: np.ndarray) -> np.ndarray:
        """Observations [B, L, *shape] at `rows` [B, L]."""
        values = self.streams[stream.name]
        if isinstance(values, np.ndarray):
            found = values[rows]
        elif np.diff(rows, 2).any() or (np.diff(rows) < 1).any():  # no slice reads these
            found = np.stack([values[row : row + 1] for row in rows.ravel().tolist()])
        else:
            runs = (slice(r[0], r[-1] + 1, r[1] - r[0] if len(r) > 1 else 1) for r in rows.tolist())
            found = np.stack([values[run] for run in runs])
        return found.reshape(*rows.shape, *stream.shape)
