"""Tell what each source is, and hand it to its reader."""

import csv
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from zipfile import BadZipFile

import av
import h5py
from PIL.Image import DecompressionBombError
from pydantic import ValidationError

from latent_ssm.data import hdf5
from latent_ssm.data.readers import table_files, video
from latent_ssm.data.readers.lerobot import read_lerobot
from latent_ssm.data.readers.logs import attach
from latent_ssm.data.readers.numpy_files import read_numpy
from latent_ssm.data.readers.options import Options, listing
from latent_ssm.data.readers.recording import Recording
from latent_ssm.data.readers.robots import minari_folder, read_hdf5, read_minari
from latent_ssm.data.readers.tables import read_table, time_column
from latent_ssm.errors import DataError, LatentSSMError

NUMPY_SUFFIXES = {".npy", ".npz"}
HDF5_SUFFIXES = {".h5", ".hdf5"}
SUFFIXES = table_files.SUFFIXES | video.VIDEO_SUFFIXES | NUMPY_SUFFIXES | HDF5_SUFFIXES
# What the libraries raise for a file that is not what its name says.
DAMAGE = (OSError, ValueError, LookupError, EOFError, BadZipFile, zlib.error, csv.Error)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (LatentSSMError, ValidationError):
        raise
    except (*DAMAGE, av.FFmpegError, DecompressionBombError) as error:
        raise DataError(f"{path} cannot be read, and may be damaged: {error!s:.200}") from error


def _is_lerobot(path: Path) -> bool:
    return (path / "meta/info.json").is_file()


def _is_table(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in table_files.SUFFIXES


def expand(path: Path) -> list[Path]:
    """The recordings at `path`: itself, or those in it if it is a plain folder."""
    if not path.exists():
        raise DataError(f"No file or folder at {path}.")
    if not path.is_dir() or _is_lerobot(path) or minari_folder(path):
        return [path]
    images, files = video.files_in(path, video.IMAGE_SUFFIXES), video.files_in(path, SUFFIXES)
    if len(images) > len(files):  # frames may have their log beside them
        return [path]
    files = [file for file in files if not hdf5.is_dataset(file)] or files  # an earlier import
    folders = [p for p in sorted(path.iterdir(), key=video.natural_key) if p.is_dir()]
    files = files or [file for p in folders if p.name[0] != "." for file in expand(p)]
    if not files:
        raise DataError(f"{path} holds no images, and no {listing(sorted(SUFFIXES), 40)} files.")
    return files


def _read(path: Path, options: Options) -> Iterator[Recording]:
    kind = "video" if path.suffix.lower() in video.VIDEO_SUFFIXES else None
    kind = "episodes" if path.suffix.lower() in HDF5_SUFFIXES or minari_folder(path) else kind
    earlier = options.earlier.options
    # These never ask for --dt, so it was given because their own clock is wrong or absent.
    if kind and kind == options.earlier.format and options.dt is None and "log" not in earlier:
        options = options.model_copy(update={"dt": earlier.get("dt")})
    for recording in _dispatch(path, options):
        recording.reading = recording.reading.model_copy(update={"format": kind})
        yield recording


def _dispatch(path: Path, options: Options) -> Iterator[Recording]:
    suffix = path.suffix.lower()
    with _reading(path):
        if folder := minari_folder(path):
            yield from read_minari(folder, options)
        elif _is_lerobot(path):
            yield from read_lerobot(path, options)
        elif path.is_dir() or suffix in video.VIDEO_SUFFIXES:
            if options.inputs or options.outputs or options.labels or options.time:
                raise DataError(f"{path} has no columns. Give the table that has them with --log.")
            yield (video.read_images if path.is_dir() else video.read_video)(path, options)
        elif suffix in NUMPY_SUFFIXES:
            yield from read_numpy(path, options)
        elif _is_table(path):
            yield read_table(table_files.open_table(path, options), options)
        elif hdf5.is_dataset(path):
            raise DataError(f"{path} is a dataset already. Import the other sources on their own.")
        elif suffix in HDF5_SUFFIXES or h5py.is_hdf5(path):
            yield from read_hdf5(path, options)
        elif suffix in video.IMAGE_SUFFIXES:
            raise DataError(f"{path} is one image. Give the folder that holds the frames.")
        else:
            raise DataError(
                f"{path} is of no known format. Expected a folder of images, a Minari or LeRobot "
                f"folder, or one of {listing(sorted(SUFFIXES), 40)}."
            )


def _read_with_log(path: Path, log: Path, options: Options) -> Recording:
    with _reading(log):
        table = table_files.open_table(log, options)
        stamped = time_column(table, options) is not None
        changes = {"rows": slice(None), "dt": None if stamped else options.dt}
        logged = read_table(table, options.model_copy(update=changes), is_log=True)
    changes = dict.fromkeys(("inputs", "outputs", "labels", "time"))
    if not stamped and path.suffix.lower() in video.VIDEO_SUFFIXES:
        changes["dt"] = None  # it was the log's
    takes = _read(path, options.model_copy(update=changes))
    take = next(takes, None)
    if take is None or next(takes, None) or take.actions.size:
        raise DataError(f"{path} is not one run of frames, so {log} cannot be its log.")
    take.reading = logged.reading
    return attach(take, logged, options.offset)


def recordings(paths: list[Path], options: Options) -> Iterator[Recording]:
    """Every recording in turn. Tables given with videos are their logs, in the same order."""
    tables = [path for path in paths if _is_table(path)]
    takes = [path for path in paths if path not in tables]
    logs = [*options.log, *(tables if takes else [])]
    if not logs:
        if options.offset is not None:
            raise DataError("--offset aligns a video with its log, and no --log was given.")
        for path in paths:
            yield from _read(path, options)
        return
    if len(logs) != len(takes):
        raise DataError(
            f"Found {len(takes)} videos and {len(logs)} logs ({listing(map(str, logs))}); "
            "expected one log for each video, in the same order."
        )
    for path, log in zip(takes, logs, strict=True):
        yield _read_with_log(path, log, options)
