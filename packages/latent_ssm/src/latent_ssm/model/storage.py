"""Read and write the run folder of docs/run-format.md: JSON and safetensors, never a pickle."""

import json
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from pydantic import ValidationError
from torch import Tensor

from latent_ssm.config import Config, Settings
from latent_ssm.data.description import Description
from latent_ssm.data.splits import TrainedParts
from latent_ssm.errors import RunError, summarise
from latent_ssm.files import StrPath, atomic
from latent_ssm.model.spec import Architecture

FORMAT = "latent-ssm-run"
FORMAT_VERSION = 1
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
READOUT = "readout.safetensors"
METRICS = "metrics.json"
CHECKPOINT = "checkpoint.safetensors"
REPORT = "report.html"
FILES = (CONFIG, WEIGHTS, READOUT, METRICS, CHECKPOINT, REPORT)


class RunRecord(Settings):
    """The contents of config.json."""

    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    config: Config
    description: Description
    architecture: Architecture
    trained_parts: TrainedParts
    data_files: tuple[str, ...] = ()  # where the command line found the data


def parse_record(text: str, where: StrPath) -> RunRecord:
    try:
        fields = json.loads(text)
    except ValueError as error:
        raise RunError(f"{where} is truncated or is not JSON: {error}") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise RunError(f"{where} was not written by latent-ssm.")
    if fields.get("format_version") != FORMAT_VERSION:
        raise RunError(
            f"{where} has run format version {fields.get('format_version')}, and this latent-ssm "
            f"reads version {FORMAT_VERSION}. Upgrade latent-ssm."
        )
    try:
        return RunRecord.model_validate(fields)
    except ValidationError as error:
        raise RunError(f"{where} is damaged: {summarise(error)}") from None


def read_record(folder: StrPath) -> RunRecord:
    path = Path(folder) / CONFIG
    if path.is_file():
        return parse_record(path.read_text(encoding="utf-8", errors="replace"), path)
    if (Path(folder) / CHECKPOINT).is_file():
        raise RunError(f"Training in {folder} did not finish. Run it again with --resume.")
    raise RunError(f"No run at {folder}: it has no {CONFIG}. Make one with `latent-ssm train`.")


def record_to_resume(folder: Path) -> RunRecord | None:
    """That of the checkpoint in `folder`, or else of the finished run, if there is either."""
    if (checkpoint := folder / CHECKPOINT).is_file():
        return parse_record(read_tensors(checkpoint)[1].get("record", ""), checkpoint)
    return read_record(folder) if (folder / CONFIG).is_file() else None


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A file's tensors, copied so that it may be replaced later, and its metadata."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name).clone() for name in names}, file.metadata() or {}
    except (OSError, safetensors.SafetensorError) as error:
        raise RunError(f"{path} is missing, truncated or damaged: {error}") from None


def read_metrics(folder: StrPath) -> dict[str, Any]:
    path = Path(folder) / METRICS
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise RunError(f"{path} is missing, truncated or damaged: {error}") from None


def pack(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    own = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    return safetensors.torch.save(own, metadata)


def write_files(folder: StrPath, files: Mapping[str, bytes]) -> None:
    """Write them all beside their targets before any is renamed, the first named last."""
    with ExitStack() as stack:
        for name, content in files.items():
            stack.enter_context(atomic(Path(folder) / name)).write_bytes(content)


def with_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def under_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    start = f"{prefix}."
    return {name[len(start) :]: t for name, t in tensors.items() if name.startswith(start)}
