"""Read tables, videos, NumPy files and robot datasets. docs/importing.md lists the options."""

import shlex
import warnings
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import ValidationError

from latent_ssm.data import hdf5
from latent_ssm.data.arrays import spans_of
from latent_ssm.data.description import Description
from latent_ssm.data.readers.assembly import Sink, assemble
from latent_ssm.data.readers.catalog import Catalog
from latent_ssm.data.readers.cells import CUT_OFF, Table
from latent_ssm.data.readers.episodic import overlaps
from latent_ssm.data.readers.frames import fit_frame
from latent_ssm.data.readers.options import NeedsOptionsError, Options
from latent_ssm.data.readers.registry import register_reader
from latent_ssm.data.readers.roles import clocks_of
from latent_ssm.data.readers.sources import expand, is_table, open_tables, recordings
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.errors import ConfigError, DataError, summarise
from latent_ssm.files import Purpose, StrPath

__all__ = [
    "Imported",
    "Options",
    "Table",
    "fit_frame",
    "import_recordings",
    "list_signals",
    "read",
    "read_with_notes",
    "register_reader",
]

MAX_READ_BYTES = 4 << 30  # of observations that are converted in memory
Sources = StrPath | Sequence[StrPath]


class Imported(NamedTuple):
    data: Trajectories
    notes: list[str]  # what was understood: gaps, cuts, rows left out, offsets, angles


def read(sources: Sources, **options: Any) -> Trajectories:
    """Recordings or dataset files as one dataset.

    The keywords are the fields of `Options`: `inputs`, `outputs`, `time`, `dt`, `labels`, `rows`,
    `kind`, and the rest of the options of `latent-ssm import`.
    """
    data, notes = read_with_notes(sources, **options)
    for note in notes:
        if note.endswith(CUT_OFF):
            warnings.warn(note, stacklevel=2)
    return data


def list_signals(sources: Sources, **options: Any) -> str:
    """The signals of tables and bags with their rates and ranges, and a command to import them."""
    job = _Job(sources, options)
    paths = [*filter(is_table, job.paths), *job.options.log]
    if not paths:
        raise DataError(f"{job.given[0]} has no signals to choose among. Import it with -o FILE.")
    every = job.options.model_copy(update={"outputs": None})
    tables = [table for path in paths for table in open_tables(path, every)]
    flags = "--inputs COLUMNS" + " --outputs COLUMNS" * (job.options.outputs is None)
    if job.options.dt is None and not any(clocks_of(tables, job.options).values()):
        flags += " --dt SECONDS"
    notes = [f"{table.where}: {note}" for table in tables for note in table.notes]
    command = job.command(f"{job.given[0].stem}.h5", flags)
    return "\n".join([Catalog(tables).overview(job.options), *notes, f"Run:\n  {command}"])


def read_with_notes(sources: Sources, **options: Any) -> Imported:
    """As `read`, with notes on what was understood."""
    job = _Job(sources, options)
    if job.is_converted():
        return Imported(job.load(), [])
    blocks: dict[str, list[np.ndarray]] = {}
    held = 0

    def keep(key: str, rows: np.ndarray) -> None:
        nonlocal held
        held += rows.nbytes
        if held > MAX_READ_BYTES:
            raise NeedsOptionsError(f"{job.given[0]} is too large to convert in memory.")
        blocks.setdefault(key, []).append(rows)

    description, arrays, notes = job.convert(keep, "data.h5")
    data = Trajectories(
        description,
        spans_of(np.diff(arrays["episode_offsets"])),
        {
            stream.name: np.concatenate(blocks.pop(f"observations/{index}"))
            for index, stream in enumerate(description.streams)
        },
        arrays["actions"],
        np.array(arrays["time"]),
        arrays["labels"],
        arrays.get("rewards"),
    )
    return Imported(data, notes)


def import_recordings(sources: Sources, output: StrPath, **options: Any) -> Imported:
    """Convert recordings to the dataset file `output`, holding few frames in memory at a time."""
    job, target = _Job(sources, options), Path(output)
    if job.is_converted():
        job.load(in_memory=False).save(target, Purpose.IMPORTED)
        notes: list[str] = []
    else:
        with hdf5.writing(target, Purpose.IMPORTED, [*job.paths, *job.options.log]) as writer:
            description, arrays, notes = job.convert(writer.append, str(output))
            writer.finish(description, arrays)
    return Imported(Trajectories.load(target, in_memory=False), notes)


class _Job:
    """Sources and options, checked."""

    def __init__(self, sources: Sources, options: dict[str, Any]) -> None:
        self.given = [
            Path(s) for s in ([sources] if isinstance(sources, str | PathLike) else sources)
        ]
        if not self.given:
            raise DataError("No recording was given.")
        typed = {name: value for name, value in options.items() if value is not None}
        try:
            self.options = Options(**typed)
        except ValidationError as error:
            raise ConfigError(f"Bad option: {summarise(error)}.") from None
        self.paths = [path for source in self.given for path in expand(source)]
        for log in self.options.log:
            if not log.is_file():
                raise DataError(f"No log file at {log}.")

    def is_converted(self) -> bool:
        return all(map(hdf5.is_dataset, self.paths))

    def load(self, in_memory: bool | None = None) -> Trajectories:
        if self.options.given().keys() - {"rows"}:
            raise DataError(
                f"{self.paths[0]} is a dataset already, and only --rows applies to it. "
                "To change anything else, import the recordings again."
            )
        data = Trajectories.load(self.paths, in_memory=in_memory)
        if self.options.rows == slice(None):
            return data
        kept = overlaps(data.lengths, self.options.rows)
        spans = [data.spans[i, 0] + [start, stop] for i, start, stop in kept if stop - start > 1]
        if not spans:
            raise DataError(f"{self.paths[0]} has {len(data.time)} rows; --rows selects no step.")
        return data.select(spans)

    def convert(
        self, sink: Sink, output: str
    ) -> tuple[Description, dict[str, np.ndarray], list[str]]:
        notes: list[str] = []
        try:
            description, arrays = assemble(recordings(self.paths, self.options), sink, notes)
        except NeedsOptionsError as error:
            command = self.command(output, error.flags)
            message = f"{error} Run:\n  {command}\n\n{error.details}".rstrip()
            raise NeedsOptionsError(message, error.flags) from None
        except ValidationError as error:
            raise DataError(f"{self.given[0]} cannot be used: {summarise(error)}.") from None
        reading = description.reading.model_copy(update={"options": self.options.given()})
        return (
            description.model_copy(update={"reading": reading}),
            arrays,
            list(dict.fromkeys(notes)),
        )

    def command(self, output: str, flags: str) -> str:
        """The command line for this job, with `flags` added."""
        words = ["latent-ssm", "import", *map(str, self.given), "-o", output]
        for name, value in self.options.given().items():
            flag = f"--{name.replace('_', '-')}"
            if flag in flags.split():
                continue
            if name == "log":
                words += [word for path in self.options.log for word in (flag, str(path))]
            elif isinstance(value, bool):
                words.append(flag if value else f"--no-{name}")
            else:
                words += [
                    flag,
                    ",".join(map(str, value)) if isinstance(value, list) else str(value),
                ]
        return f"{shlex.join(words)} {flags}".strip()
