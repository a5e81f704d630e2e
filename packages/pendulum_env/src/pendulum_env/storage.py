"""Stream episodes into an HDF5 dataset of format version 2."""

import glob
import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any
from uuid import uuid4

import h5py
import numpy as np

_FORMAT = "latent-ssm-dataset"
_PURPOSE = "recorded dataset"
_BLOCK_BYTES = 2**22
_SPOOL_BYTES = 2**20
_IMAGE_CHUNK_ROWS = 16
_CHUNK_ROWS = 4096
_LABELS = [{"name": "theta", "period": math.tau}, {"name": "theta_dot"}]


class Episode:
    """The rows of one running episode. A long one spills to disk, in `folder`."""

    def __init__(self, row_type: np.dtype[np.void], folder: Path) -> None:
        self._row_type = row_type
        self._spool = SpooledTemporaryFile(_SPOOL_BYTES, dir=str(folder))  # noqa: SIM115
        self.rows = 0

    def add(self, observation: Any, labels: Any, action: Any = 0, reward: Any = 0) -> None:
        """Add an observation, with the action taken from it and that action's reward."""
        self._spool.write(np.array((observation, labels, action, reward), self._row_type).tobytes())
        self.rows += 1

    def drain(self) -> Iterator[np.ndarray]:
        """Yield the rows in blocks, leaving the episode empty."""
        size = self._row_type.itemsize
        self._spool.seek(0)
        while block := self._spool.read(max(1, _BLOCK_BYTES // size) * size):
            yield np.frombuffer(block, self._row_type)
        self._spool.seek(0)
        self._spool.truncate()
        self.rows = 0

    def close(self) -> None:
        """Free the memory or the file."""
        self._spool.close()


class DatasetWriter:
    """Appends whole episodes to an open, empty file."""

    def __init__(self, file: h5py.File, stream: dict[str, Any], dtype: Any, dt: float) -> None:
        self._file, self._stream, self._dt = file, stream, dt
        self.row_type = np.dtype(
            [
                ("observations/0", dtype, tuple(stream["shape"])),
                ("labels", np.float64, (len(_LABELS),)),
                ("actions", np.float32, (1,)),
                ("rewards", np.float32),
            ]
        )
        self._columns = {
            name: self._create(name, self.row_type[name]) for name in self.row_type.names or ()
        }
        self._time = self._create("time", np.dtype(np.float64))
        self._offsets = [0]
        self._endings: list[tuple[bool, bool]] = []

    def write(self, episode: Episode, *, terminated: bool, truncated: bool) -> None:
        """Move a finished episode's rows into the file."""
        first = start = self._offsets[-1]
        for block in episode.drain():
            stop = start + len(block)
            for name, column in self._columns.items():
                column.resize(stop, axis=0)
                column[start:] = block[name]
            self._time.resize(stop, axis=0)
            self._time[start:] = np.arange(start - first, stop - first) * self._dt
            start = stop
        self._offsets.append(start)
        self._endings.append((terminated, truncated))

    def finish(self, source: dict[str, Any]) -> None:
        """Write the index and the format tag. Without them, no reader accepts the file."""
        self._file["episode_offsets"] = np.array(self._offsets, np.int64)
        self._file["terminated"], self._file["truncated"] = np.array(self._endings, bool).T
        description = {
            "streams": [self._stream],
            "named": False,
            "actions": {"kind": "continuous", "size": 1, "columns": ["torque"]},
            "labels": _LABELS,
            "source": source,
        }
        self._file.attrs.update(
            description=json.dumps(description), format_version=2, format=_FORMAT, purpose=_PURPOSE
        )

    def _create(self, name: str, row: np.dtype[Any]) -> h5py.Dataset:
        return self._file.create_dataset(
            name,
            shape=(0, *row.shape),
            maxshape=(None, *row.shape),
            dtype=row.base,
            chunks=(_IMAGE_CHUNK_ROWS if row.ndim > 1 else _CHUNK_ROWS, *row.shape),
            compression=1 if row.ndim > 1 else None,  # gzip, at its quickest
        )


def _is_replaceable(path: Path) -> bool:
    """Whether the file is not write-protected, and is empty or an earlier recording."""
    if not (path.is_file() and path.stat().st_mode & 0o222):
        return False
    with suppress(OSError, KeyError, ValueError), h5py.File(path) as file:
        if str(file.attrs["format"]) != _FORMAT:
            return False
        if file.attrs["format_version"] == 1:  # which stored no purpose
            return bool(json.loads(file.attrs["description"])["source"])
        return str(file.attrs["purpose"]) == _PURPOSE
    return not path.stat().st_size


@contextmanager
def replacing(path: Path) -> Iterator[h5py.File]:
    """Open a new HDF5 file that takes the place of `path` only if the block succeeds."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder; expected a file name, such as {path / 'data.h5'}.")
    if path.exists() and not _is_replaceable(path):
        raise ValueError(
            f"{path} exists, and is read-only or not a recorded dataset. "
            "Choose another name, or move or delete that file."
        )
    path = path.resolve()  # a link keeps pointing at the recording
    path.parent.mkdir(parents=True, exist_ok=True)
    for leftover in path.parent.glob(f".{glob.escape(path.name)}.{'?' * 8}.partial"):
        leftover.unlink(missing_ok=True)  # of a writer that was killed
    partial = path.with_name(f".{path.name}.{uuid4().hex[:8]}.partial")
    try:
        with partial.open("x+b") as raw:
            # On a full disk, HDF5's own driver and its chunk cache crash instead of raising.
            with h5py.File(raw, "w", rdcc_nbytes=0) as file:
                yield file
            raw.flush()
            os.fsync(raw.fileno())
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
