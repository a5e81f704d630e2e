"""Tell what each source is, and hand it to its reader."""

from collections.abc import Callable, Iterator
from pathlib import Path

import h5py

from latent_ssm.data import hdf5
from latent_ssm.data.readers import bags, labview, matlab, mdf, table_files, ulog, video
from latent_ssm.data.readers.cells import Table
from latent_ssm.data.readers.faults import reading
from latent_ssm.data.readers.file_sets import runs_of
from latent_ssm.data.readers.lerobot import read_lerobot
from latent_ssm.data.readers.logs import attach
from latent_ssm.data.readers.numpy_files import read_numpy
from latent_ssm.data.readers.options import Options, listing
from latent_ssm.data.readers.recording import Recording
from latent_ssm.data.readers.registry import register_reader, table_reader, table_suffixes
from latent_ssm.data.readers.robots import minari_folder, read_hdf5, read_minari
from latent_ssm.data.readers.roles import clocks_of
from latent_ssm.data.readers.tables import read_tables
from latent_ssm.errors import DataError

register_reader(table_files.read_text, ".csv", ".tsv", ".tab", ".txt", ".dat", ".log")
register_reader(table_files.read_workbook, ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
register_reader(table_files.read_parquet, ".parquet", ".pq")
register_reader(matlab.read_matlab, ".mat")
register_reader(labview.read_tdms, ".tdms")
register_reader(labview.read_lvm, ".lvm")
register_reader(mdf.read_mdf, ".mf4", ".mdf")
register_reader(ulog.read_ulog, ".ulg", ".ulog")
register_reader(bags.read_bag, ".bag", ".db3", ".mcap", folder=bags.is_bag_folder)

NUMPY_SUFFIXES = {".npy", ".npz"}
HDF5_SUFFIXES = {".h5", ".hdf5"}
ReadEpisodes = Callable[[Path, Options], Iterator[Recording]]


def _suffixes() -> set[str]:
    return table_suffixes() | video.VIDEO_SUFFIXES | NUMPY_SUFFIXES | HDF5_SUFFIXES


def _is_lerobot(path: Path) -> bool:
    return (path / "meta/info.json").is_file()


def _read_film(path: Path, options: Options) -> Iterator[Recording]:
    if options.signals or options.time:
        raise DataError(f"{path} has no columns. Give the table that has them with --log.")
    yield (video.read_images if path.is_dir() else video.read_video)(path, options)


def _episode_reader(path: Path) -> tuple[str, ReadEpisodes] | None:
    """The format and the reader of a source that holds whole episodes, as opposed to signals."""
    suffix = path.suffix.lower()
    if table_reader(path):
        return None
    if folder := minari_folder(path):
        return "episodes", lambda _, options: read_minari(folder, options)
    if _is_lerobot(path):
        return "lerobot", read_lerobot
    if path.is_dir() or suffix in video.VIDEO_SUFFIXES:
        return "images" if path.is_dir() else "video", _read_film
    if suffix in NUMPY_SUFFIXES:
        return "numpy", read_numpy
    if suffix in HDF5_SUFFIXES or h5py.is_hdf5(path):
        return "episodes", read_hdf5
    return None


def is_table(path: Path) -> bool:
    return _episode_reader(path) is None


def expand(path: Path) -> list[Path]:
    """The recordings at `path`: itself, or those in it if it is a plain folder."""
    if not path.exists():
        raise DataError(f"No file or folder at {path}.")
    if not path.is_dir() or _is_lerobot(path) or minari_folder(path) or table_reader(path):
        return [path]
    images, files = video.files_in(path, video.IMAGE_SUFFIXES), video.files_in(path, _suffixes())
    if len(images) > len(files):  # frames may have their log beside them
        return [path]
    files = [file for file in files if not hdf5.is_dataset(file)] or files  # an earlier import
    folders = [p for p in sorted(path.iterdir(), key=video.natural_key) if p.is_dir()]
    files = files or [file for p in folders if p.name[0] != "." for file in expand(p)]
    if not files:
        raise DataError(f"{path} holds no images, and no {listing(sorted(_suffixes()), 60)} files.")
    return files


def open_tables(path: Path, options: Options) -> list[Table]:
    with reading(path):
        if read := table_reader(path):
            tables = [table for table in read(path, options) if len(table.cells)]
        else:
            tables = _unknown(path, options)
    if not tables:
        raise DataError(f"{path} holds no signals. It may be empty, cut off or damaged.")
    for table in tables:
        table.group = table.group or path.stem
    return tables


def _unknown(path: Path, options: Options) -> list[Table]:
    """Instruments save text tables under suffixes of their own."""
    if path.suffix.lower() in video.IMAGE_SUFFIXES:
        raise DataError(f"{path} is one image. Give the folder that holds the frames.")
    try:
        return table_files.read_text(path, options)
    except DataError as error:
        raise DataError(
            f"{path} is of no known format. Expected a folder of images, a Minari, LeRobot or "
            f"ROS 2 folder, one of {listing(sorted(_suffixes()), 60)}, or a text table. {error}"
        ) from None


def _read_episodes(path: Path, options: Options) -> Iterator[Recording]:
    if hdf5.is_dataset(path):
        raise DataError(f"{path} is a dataset already. Import the other sources on their own.")
    kind, read = _episode_reader(path) or ("video", _read_film)
    earlier = options.earlier.options
    # These never ask for --dt, so it was given because their own clock is wrong or absent.
    replaced = kind in ("video", "episodes", "lerobot") and kind == options.earlier.format
    if replaced and options.dt is None and isinstance(earlier.get("dt"), float):
        options = options.model_copy(update={"dt": earlier["dt"]})
    with reading(path):
        for recording in read(path, options):
            recording.reading = recording.reading.model_copy(update={"format": kind})
            yield recording


def _read_with_log(path: Path, log: Path, options: Options) -> Recording:
    tables = open_tables(log, options)
    stamped = any(clocks_of(tables, options).values())
    changes = {"rows": slice(None), "dt": None if stamped else options.dt}
    logged = read_tables(tables, options.model_copy(update=changes), is_log=True)
    changes = dict.fromkeys(("inputs", "outputs", "labels", "time"))
    if not stamped and path.suffix.lower() in video.VIDEO_SUFFIXES:
        changes["dt"] = None  # it was the log's
    takes = _read_episodes(path, options.model_copy(update=changes))
    take = next(takes, None)
    if take is None or next(takes, None) or take.actions.size:
        raise DataError(f"{path} is not one run of frames, so {log} cannot be its log.")
    take.reading = logged.reading.model_copy(
        update={"format": take.reading.format if stamped else None}
    )
    return attach(take, logged, options.offset)


def recordings(paths: list[Path], options: Options) -> Iterator[Recording]:
    """Every recording in turn. Tables given with videos are their logs, in the same order."""
    tables = [path for path in paths if is_table(path)]
    takes = [path for path in paths if path not in tables]
    logs = [*options.log, *(tables if takes else [])]
    if not logs:
        if options.offset is not None:
            raise DataError("--offset aligns a video with its log, and no --log was given.")
        for path in takes:
            yield from _read_episodes(path, options)
        for run in runs_of((open_tables(path, options) for path in tables), options):
            yield read_tables(run, options)
        return
    if len(logs) != len(takes):
        raise DataError(
            f"Found {len(takes)} videos and {len(logs)} logs ({listing(map(str, logs))}); "
            "expected one log for each video, in the same order."
        )
    for path, log in zip(takes, logs, strict=True):
        yield _read_with_log(path, log, options)
