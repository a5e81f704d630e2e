"""An unfinished training: the whole model as it stands, and what the loop needs to go on."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import torch

from latent_ssm.config import Config, Settings
from latent_ssm.data.splits import TrainedParts
from latent_ssm.errors import RunError
from latent_ssm.files import atomic
from latent_ssm.model import storage
from latent_ssm.model.storage import StoredModel, Tensors, under_prefix, with_prefix
from latent_ssm.training.schedule import Position


class SearchJob(Settings):
    config: Config
    data_files: tuple[str, ...]
    trained_parts: TrainedParts


@dataclass
class SearchCheckpoint:
    """The rounds of training keypoints, which come before there is a model to checkpoint.

    `tensors` has each round's under its number.
    """

    job: SearchJob
    tensors: Tensors = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        return sum(float(x) for name, x in self.tensors.items() if name.endswith(".seconds"))

    def write(self, folder: Path) -> None:
        with atomic(folder / storage.SEARCH) as scratch:
            scratch.write_bytes(storage.pack(self.tensors, {"job": self.job.model_dump_json()}))


def read_search(folder: Path) -> SearchCheckpoint | None:
    if not (path := folder / storage.SEARCH).is_file():
        return None
    tensors, metadata = storage.read_tensors(path)
    if "job" not in metadata:
        raise RunError(f"{path} belongs to no run. Move it, or choose another folder.")
    return SearchCheckpoint(SearchJob.model_validate_json(metadata["job"]), tensors)


@dataclass(frozen=True)
class Checkpoint:
    model: StoredModel
    loop: Tensors
    position: Position | None  # None where only the weights can be carried on

    def write(self, folder: Path) -> None:
        anchors = {name: torch.from_numpy(x) for name, x in self.model.record.anchors.items()}
        groups = {"model": self.model.tensors, "loop": self.loop, "anchors": anchors}
        tensors = {k: v for name, g in groups.items() for k, v in with_prefix(name, g).items()}
        metadata = {
            "record": self.model.record.as_json(folder),
            "metrics": json.dumps(self.model.metrics),
            "position": self.position.model_dump_json() if self.position else "",
        }
        with atomic(folder / storage.CHECKPOINT) as scratch:
            scratch.write_bytes(storage.pack(tensors, metadata))


def read_checkpoint(folder: Path) -> Checkpoint | None:
    if not (path := folder / storage.CHECKPOINT).is_file():
        return None
    tensors, metadata = storage.read_tensors(path)
    record, position = (
        metadata.get("record", ""),
        Position.model_validate_json(metadata.get("position", "{}")),
    )
    if "metrics" not in metadata:  # format 1, whose best weights are trained further
        weights, metrics = under_prefix("best.model", tensors), {"steps": position.step}
        return Checkpoint(storage.parse(record, weights, metrics, path), {}, None)
    model = storage.parse(
        record, under_prefix("model", tensors), json.loads(metadata["metrics"]), path
    )
    anchors = {name: x.numpy() for name, x in under_prefix("anchors", tensors).items()}
    model.record = model.record.model_copy(update={"anchors": anchors})
    return Checkpoint(model, under_prefix("loop", tensors), position)


def record_to_resume(folder: Path) -> storage.RunRecord | SearchJob | None:
    """That of a checkpoint in `folder`, or else of the finished run, if there is either."""
    if checkpoint := read_checkpoint(folder):
        return checkpoint.model.record
    if search := read_search(folder):
        return search.job
    return storage.read_model(folder).record if storage.has_model(folder) else None
