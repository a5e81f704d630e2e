"""Read recordings as a run's own data was read."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from latent_ssm.data import hdf5
from latent_ssm.data.matching import match
from latent_ssm.data.readers import Imported, read_with_notes, sources, video
from latent_ssm.data.readers.options import (
    NeedsOptionsError,
    NoColumnError,
    same_name,
)
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.files import StrPath
from latent_ssm.model.api import LatentSSM

ANSWERED = ("encoding", "sheet", "decimal", "kind", "tolerance")  # from the run, when a reader asks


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
            return Imported(match(model.description, data, str(files[0])), notes + read_notes)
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
            if "--dt" not in error.flags or "dt" in chosen or model.timing.uneven:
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
