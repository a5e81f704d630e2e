"""Read and write the dataset format of docs/dataset-format.md."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
from pydantic import ValidationError

from latent_ssm.data.arrays import check_finite
from latent_ssm.data.description import Description
from latent_ssm.errors import DataError, summarise
from latent_ssm.files import (
    DATASET_FORMAT,
    Purpose,
    StrPath,
    atomic,
    check_replaceable,
    purpose_of,
    refusal,
)

FORMAT_VERSION = 2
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
        return str(file.attrs.get("format")) == DATASET_FORMAT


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

    def __getstate__(self) -> dict[str, object]:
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
            check_finite(f"In {path}, {key}", stretch, sensors=stretch.ndim == 2)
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
        if version not in range(1, FORMAT_VERSION + 1):
            raise DataError(
                f"{path} has dataset format version {version}, and this latent-ssm reads up to "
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
            options: dict[str, object] = {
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
        self.file.attrs["format"] = DATASET_FORMAT


@contextmanager
def writing(path: StrPath, purpose: Purpose, sources: Sequence[StrPath] = ()) -> Iterator[Writer]:
    """A writer whose file replaces `path` only if the block succeeds, and nothing is lost.

    `sources` are the files that the data comes from. A saved dataset may replace its own.
    """
    target = Path(path)
    ours = is_dataset(target)
    own_source = [s for s in sources if target.exists() and Path(s).exists() and target.samefile(s)]
    in_place = ours and bool(own_source) and purpose == Purpose.SAVED
    # Format 1 stored no purpose. Such a file gives way only to one that holds all its data.
    unmarked = ours and not own_source and purpose_of(target) is None
    if not (in_place or unmarked):
        check_replaceable(path, purpose, own_source)
    if purpose == Purpose.IMPORTED and ours:
        _check_sources_remain(target, [Path(source).absolute() for source in sources])
    with atomic(path) as scratch:
        # On a full disk, HDF5's own driver and its chunk cache crash instead of raising an OSError.
        with scratch.open("w+b") as raw, h5py.File(raw, "w", rdcc_nbytes=0) as file:
            file.attrs["purpose"] = purpose.value
            if purpose == Purpose.IMPORTED:
                file.attrs["sources"] = json.dumps([Path(s).absolute().name for s in sources])
            yield Writer(file)
        if unmarked and not _holds_all_of(scratch, target):
            raise refusal(path, "is a dataset with other data, and does not say what wrote it")


def _check_sources_remain(dataset: Path, sources: list[Path]) -> None:
    """Refuse to replace what may be the only copy of a recording."""
    with h5py.File(dataset) as file:
        names = json.loads(file.attrs.get("sources", "[]"))
    folders = {Path.cwd(), dataset.parent, *(source.parent for source in sources)}
    for name in names:
        if not any((folder / name).exists() for folder in folders):
            raise refusal(dataset, f"was imported from {name}, and may be its only copy")


def _holds_all_of(new: Path, old: Path) -> bool:
    """Whether each array of the dataset `old` is also in `new`, to the precision that it had."""

    def differs(key: str, before: h5py.Dataset | h5py.Group) -> bool | None:
        if isinstance(before, h5py.Group) or not before.size:
            return None  # h5py goes on visiting
        if key not in file or file[key].shape != before.shape:
            return True
        parts = before.iter_chunks() if before.chunks else [()]
        after = file[key]
        return any((after[p].astype(before.dtype) != before[p]).any() for p in parts) or None

    with reading(old), h5py.File(new) as file, h5py.File(old) as earlier:
        return not earlier.visititems(differs)
