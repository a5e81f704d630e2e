"""Read and write the run folder of docs/run-format.md: JSON and safetensors, never a pickle."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock
import safetensors
import safetensors.torch
from pydantic import ValidationError
from torch import Tensor

from latent_ssm.data.splits import TrainedParts
from latent_ssm.errors import RunError, summarise
from latent_ssm.files import Json, Purpose, StrPath, atomic, check_writable, purpose_of
from latent_ssm.model import migrations
from latent_ssm.model.effects import InputEffect
from latent_ssm.model.spec import Spec

FORMAT = "latent-ssm-run"
FORMAT_VERSION = 2
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
READOUT = "readout.safetensors"
METRICS = "metrics.json"
UNFINISHED = CHECKPOINT, SEARCH = "checkpoint.safetensors", "keypoints.safetensors"
REPORT = "report.html"
MODEL_FILES = (CONFIG, WEIGHTS, READOUT, METRICS)
LOCK = ".lock"
PENDING = ".pending"  # a whole new model, whose files are being moved over the old ones
DERIVED = (REPORT, "preview.png", "control.*", "onnx/*", "c/*", "casadi/*")
Tensors = dict[str, Tensor]


class RunRecord(Spec):
    """The contents of config.json."""

    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    trained_parts: TrainedParts = {}
    input_effects: tuple[InputEffect, ...] | None = None  # read by training.inputs.input_effects
    data_files: tuple[str, ...] = ()  # stored relative to the run, so that both can move

    def as_json(self, folder: StrPath) -> str:
        files = tuple(_relative(file, Path(folder).resolve()) for file in self.data_files)
        return self.model_copy(update={"data_files": files}).model_dump_json(indent=1)


@dataclass
class StoredModel:
    record: RunRecord
    tensors: Tensors  # the state dict, with "samples.*" and "readout.*"
    metrics: Json


def _relative(file: str, folder: Path) -> str:
    try:
        return Path(os.path.relpath(file, folder)).as_posix()
    except ValueError:  # on another drive
        return Path(file).name


def parse(text: str, tensors: Tensors, metrics: Json, path: Path) -> StoredModel:
    """A stored model of any format version. `text` is the record in the file at `path`."""
    fields = _fields(text, path)
    if fields.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise RunError(
            f"{path} has run format version {fields.get('format_version')}, and this latent-ssm "
            f"reads versions up to {FORMAT_VERSION}. Upgrade latent-ssm."
        )
    try:
        if fields["format_version"] == 1:
            fields, tensors = migrations.from_format_1(fields, tensors, metrics)
        record = RunRecord.model_validate(fields)
    except ValidationError as error:
        raise RunError(f"{path} is damaged: {summarise(error)}") from None
    except (KeyError, TypeError, IndexError) as error:
        raise RunError(f"{path} or its weights are damaged: {error!r}") from None
    files = tuple(str((path.resolve().parent / file).resolve()) for file in record.data_files)
    return StoredModel(record.model_copy(update={"data_files": files}), tensors, metrics)


def _fields(text: str, path: Path) -> Json:
    try:
        fields = json.loads(text)
    except ValueError as error:
        raise RunError(f"{path} is truncated or is not JSON: {error}") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise RunError(f"{path} was not written by latent-ssm.")
    return fields


def _current(folder: Path, name: str) -> Path:
    """A killed writer may have left the newest model's file on its way in."""
    return folder / PENDING / name if (folder / PENDING / name).exists() else folder / name


def has_model(folder: StrPath) -> bool:
    return _current(Path(folder), CONFIG).exists()


def read_model(path: StrPath) -> StoredModel:
    folder = Path(path)
    if not has_model(folder):
        if any((folder / name).is_file() for name in UNFINISHED):
            raise RunError(f"Training in {folder} did not finish. Run it again with --resume.")
        raise RunError(f"No run at {folder}: it has no {CONFIG}. Make one with `latent-ssm train`.")
    text = _current(folder, CONFIG).read_text(encoding="utf-8", errors="replace")
    labelled = _fields(text, folder / CONFIG).get("description", {}).get("labels")
    tensors = read_tensors(_current(folder, WEIGHTS))[0]
    if labelled and (readout := _current(folder, READOUT)).exists():
        tensors |= with_prefix("readout", read_tensors(readout)[0])
    try:
        metrics = dict(json.loads(_current(folder, METRICS).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise RunError(f"{folder / METRICS} is missing, truncated or damaged: {error}") from None
    return parse(text, tensors, metrics, folder / CONFIG)


def read_tensors(path: Path) -> tuple[Tensors, dict[str, str]]:
    """A file's tensors, copied so that it may be replaced later, and its metadata."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name).clone() for name in names}, file.metadata() or {}
    except (OSError, safetensors.SafetensorError) as error:
        raise RunError(f"{path} is missing, truncated or damaged: {error}") from None


def pack(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    own = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    return safetensors.torch.save(own, metadata)


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Be the only writer of `folder`, once it is known that a run there would destroy nothing."""
    if folder.exists() and not folder.is_dir():
        raise RunError(f"{folder} is a file; expected a folder for the run.")
    for name in (*MODEL_FILES, *UNFINISHED):
        check_writable(folder / name)
    if has_model(folder):
        config = _current(folder, CONFIG)
        _fields(config.read_text(encoding="utf-8", errors="replace"), config)
    elif taken := [name for name in MODEL_FILES if (folder / name).exists()]:
        raise RunError(f"{folder / taken[0]} belongs to no run. Choose another folder.")
    if (folder / CHECKPOINT).exists():
        _fields(read_tensors(folder / CHECKPOINT)[1].get("record", "{}"), folder / CHECKPOINT)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder / LOCK).acquire(timeout=0)
    except filelock.Timeout:
        raise RunError(
            f"Another training is using {folder}. Wait for it, or choose another folder with -o."
        ) from None
    with held:
        try:
            _move_in(folder)
            yield
        finally:
            with suppress(OSError):  # on Windows, the release does this
                (folder / LOCK).unlink()


def write_model(folder: Path, model: StoredModel) -> None:
    """Replace a `claimed` folder's model in one step, and remove what was made from the old one."""
    readout = under_prefix("readout", model.tensors)
    files = {
        CONFIG: model.record.as_json(folder).encode(),
        WEIGHTS: pack({k: v for k, v in model.tensors.items() if not k.startswith("readout.")}),
        METRICS: json.dumps(model.metrics).encode(),
    } | ({READOUT: pack(readout)} if readout else {})
    same = (folder / WEIGHTS).exists() and (folder / WEIGHTS).read_bytes() == files[WEIGHTS]
    made = (Purpose.REPORT, Purpose.PREVIEW, Purpose.CONTROL, Purpose.EXPORT)
    derived = (path for pattern in DERIVED for path in folder.glob(pattern) if path.is_file())
    outdated = [] if same else [path for path in derived if purpose_of(path) in made]
    with atomic(folder / PENDING) as pending:
        pending.mkdir()
        for name, content in files.items():
            with atomic(pending / name) as scratch:
                scratch.write_bytes(content)
    for path in outdated + [folder / READOUT] * (not readout):
        path.unlink(missing_ok=True)
        with suppress(OSError):
            path.parent.rmdir()  # an export's folder, if nothing else is in it
    _move_in(folder)


def _move_in(folder: Path) -> None:
    if (pending := folder / PENDING).is_dir():
        for path in pending.iterdir():
            path.replace(folder / path.name)
        pending.rmdir()


def with_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def under_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    start = f"{prefix}."
    return {name[len(start) :]: t for name, t in tensors.items() if name.startswith(start)}
