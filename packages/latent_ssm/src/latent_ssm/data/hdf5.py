"""Read and write the dataset format of docs/dataset-format.md."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from pydantic import ValidationError

from latent_ssm.data.arrays import check_finite
from latent_ssm.data.description import Description
from latent_ssm.errors import DataError, summarise
from latent_ssm.files import StrPath, replacing

FORMAT = "latent-ssm-dataset"
FORMAT_VERSION = 1
CHUNK_BYTES = 1 << 16  # a training window then decompresses little that it does not use
MAX_OPEN_FILES = 64
ROW_ARRAYS = ("time", "actions", "labels", "rewards")
EPISODE_ARRAYS = ("terminated", "truncated")


@contextmanager
def reading(path: StrPath) -> Iterator[None]:
    """Turn whatever a damaged file makes h5py raise into an error that names the file."""
    try:
        yield
    except (OSError, KeyError, RuntimeError) as error:
        raise DataError(f"{path} is truncated or damaged: {error}") from error


def is_dataset(path: StrPath) -> bool:
    """Whether `path` is in this format, as opposed to someone else's."""
    if not (Path(path).is_file() and h5py.is_hdf5(path)):
        return False
    with reading(path), h5py.File(path) as file:
        return str(file.attrs.get("format")) == FORMAT


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


class DiskRows:
    """Arrays in one or more HDF5 files, joined end to end and read by slices of rows."""

    def __init__(self, parts: Sequence[tuple[StrPath, str]]) -> None:
        self.parts = [(Path(path).resolve(), key, _identity(Path(path))) for path, key in parts]
        self._handles: dict[tuple[int, int], h5py.Dataset] = {}
        shapes = [self._array(part).shape for part in range(len(parts))]
        self.offsets = np.cumsum([0, *(shape[0] for shape in shapes)])
        self.shape: tuple[int, ...] = (int(self.offsets[-1]), *shapes[0][1:])
        self.dtype: np.dtype = self._array(0).dtype

    def _array(self, part: int) -> h5py.Dataset:
        handle = (os.getpid(), part)  # a forked worker must not share its parent's
        if handle not in self._handles:
            path, key, identity = self.parts[part]
            if _identity(path) != identity:
                raise DataError(f"{path} has changed since it was loaded. Load it again.")
            if len(self._handles) >= MAX_OPEN_FILES:
                self._handles.popitem()
            with reading(path):
                self._handles[handle] = h5py.File(path, rdcc_nbytes=1 << 20)[key]
        return self._handles[handle]

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_handles": {}}

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> np.ndarray:
        """Rows of one file: no episode spans two."""
        start, stop, step = rows.indices(len(self))
        part = int(np.searchsorted(self.offsets, start, side="right")) - 1
        first = int(self.offsets[part])
        with reading(self.parts[part][0]):
            return np.asarray(self._array(part)[start - first : stop - first : step])

    def read_all(self) -> np.ndarray:
        rows = np.empty(self.shape, self.dtype)
        for part, (path, key, _) in enumerate(self.parts):
            stretch = rows[self.offsets[part] : self.offsets[part + 1]]
            with reading(path):
                self._array(part).read_direct(stretch)
            check_finite(f"In {path}, {key}", stretch)
        return rows


def read_index(path: StrPath) -> tuple[Description, dict[str, np.ndarray]]:
    """The description and every array but the observations."""
    if not Path(path).is_file():
        raise DataError(
            f"No dataset at {path}. "
            "Make one with `latent-ssm generate-data` or `latent-ssm import`."
        )
    if not is_dataset(path):
        raise DataError(f"{path} is not a latent-ssm dataset. Convert it with `latent-ssm import`.")
    with reading(path), h5py.File(path) as file:
        version = file.attrs["format_version"]
        if version != FORMAT_VERSION:
            raise DataError(
                f"{path} has dataset format version {version}, and this latent-ssm reads version "
                f"{FORMAT_VERSION}. Upgrade latent-ssm."
            )
        try:
            description = Description.model_validate_json(file.attrs["description"])
        except ValidationError as error:
            raise DataError(f"{path} has a bad description: {summarise(error)}") from None
        keys = ["episode_offsets", "time", "actions"]
        keys += [key for key in ("labels", "rewards", *EPISODE_ARRAYS) if key in file]
        streams = tuple(
            stream.model_copy(update={"dtype": file[f"observations/{index}"].dtype.name})
            for index, stream in enumerate(description.streams)
        )
        return description.model_copy(update={"streams": streams}), {k: file[k][()] for k in keys}


class Writer:
    """Appends rows to an open file. Get one from `writing`."""

    def __init__(self, file: h5py.File) -> None:
        self.file = file

    def append(self, key: str, rows: np.ndarray) -> None:
        if key not in self.file:
            chunk = max(1, CHUNK_BYTES // max(1, rows[:1].nbytes))
            options: dict[str, Any] = {
                "maxshape": (None, *(size or None for size in rows.shape[1:])),
                "chunks": (chunk, *(size or 1 for size in rows.shape[1:])),
                "compression": "lzf" if rows.ndim > 2 else None,  # sensor noise does not compress
                "fletcher32": True,
            }
            self.file.create_dataset(key, (0, *rows.shape[1:]), rows.dtype, **options)
        array = self.file[key]
        array.resize(len(array) + len(rows), axis=0)
        if rows.size:
            array[-len(rows) :] = rows

    def finish(self, description: Description, arrays: Mapping[str, np.ndarray]) -> None:
        """Write all but the observations. The format's name goes last: it marks a whole file."""
        for key, values in arrays.items():
            self.file[key] = values
        self.file.attrs["description"] = description.model_dump_json()
        self.file.attrs["format_version"] = FORMAT_VERSION
        self.file.flush()
        self.file.attrs["format"] = FORMAT


@contextmanager
def writing(path: StrPath) -> Iterator[Writer]:
    """A writer whose file replaces `path` only if the block succeeds."""
    # On a full disk, HDF5's own driver and its chunk cache crash instead of raising an OSError.
    with (
        replacing(path) as scratch,
        scratch.open("w+b") as raw,
        h5py.File(raw, "w", rdcc_nbytes=0) as file,
    ):
        yield Writer(file)
