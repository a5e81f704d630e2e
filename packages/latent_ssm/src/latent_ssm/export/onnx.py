"""Write a model as two ONNX files, which run without torch."""

import copy
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from latent_ssm.errors import LatentSSMError, import_extra
from latent_ssm.files import Purpose, StrPath, check_replaceable, write_files
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.solvers import FIXED_STEP

ENCODER, STEP, MANIFEST = "encoder.onnx", "step.onnx", "model.json"
TOLERANCE = 1e-4
ADAPTIVE_SUBSTEPS = 8  # a graph holds fixed steps only, so these stand in for an adaptive solver
TRACED_BATCH, CHECKED_BATCH = 2, 3


class _Graph(nn.Module):
    def __init__(self, model: LatentSSM) -> None:
        super().__init__()
        self.model = model

    def vectors(self, given: tuple[Tensor, ...], dts: Tensor) -> Tensor:
        """Actions as the network takes them. `given` is empty if the model has no inputs."""
        actions = self.model.description.actions
        if not given:
            return dts.new_zeros(*dts.shape, 0)
        if actions.discrete:
            return (given[0][..., None] == torch.arange(actions.size)).float()
        return given[0]


class _Encoder(_Graph):
    def forward(self, *given: Tensor) -> Tensor:
        count, dts = len(self.model.description.streams), given[-1]
        return self.model.infer(given[:count], self.vectors(given[count:-1], dts), dts)


class _Step(_Graph):
    def forward(self, *given: Tensor) -> Tensor:
        model, state, dt = self.model, given[0], given[-1]
        drive = model.drive(self.vectors(given[1:-1], dt))
        if model.spec.solver in (*FIXED_STEP, "discrete"):
            return model.advance(state, drive, dt)
        return model.advance(state, drive, dt, ADAPTIVE_SUBSTEPS, "rk4")


def _example_inputs(model: LatentSSM, batch: int) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Inputs of the usual size for the encoder and for the step, by name."""
    description, generator = model.description, torch.Generator().manual_seed(batch)
    rows = torch.randint(len(model.samples["states"]), (batch, model.history), generator=generator)
    states, actions = model.samples["states"][rows[:, 0]], model.samples["actions"][rows]
    encoder = {}
    for index, stream in enumerate(description.streams):
        if model.can_decode:
            decoded = model.decode(states)
            values = decoded[stream.name] if description.named else decoded
        elif stream.kind == "image":
            values = torch.rand(batch, *stream.shape, generator=generator)
            values = (255 * values).byte() if stream.dtype == "uint8" else values
        else:
            noise = torch.randn(batch, *stream.shape, generator=generator)
            values = noise.to(getattr(torch, stream.dtype))
        name = f"observations_{index}" if description.named else "observations"
        encoder[name] = values[:, None].repeat_interleave(model.history, 1)
    step = {"state": states}
    if description.actions.size:
        actions = actions.argmax(-1) if description.actions.discrete else actions
        encoder["actions"], step["action"] = actions[:, 1:].clone(), actions[:, 0].clone()
    encoder["dts"] = torch.full((batch, model.history - 1), model.dt)
    step["dt"] = torch.full((batch,), model.dt)
    return encoder, step


def _sensors(model: LatentSSM) -> dict[str, dict[str, Any]]:
    """For each sensor that does not wrap: reading = state[index] * scale + mean."""
    sensors = model.sensors().items()
    return {x.name: {"index": index, "scale": x.scale, "mean": x.mean} for index, x in sensors}


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of torchvision's operators, and of its own internals."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous)


def _convert(graph: nn.Module, example: dict[str, Tensor], output: str) -> bytes:
    batch = torch.export.Dim("batch")
    try:
        with _quietly():
            program = torch.onnx.export(
                graph.eval(),
                tuple(example.values()),
                input_names=list(example),
                output_names=[output],
                dynamic_shapes=(tuple({0: batch} for _ in example),),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise LatentSSMError(f"This model cannot be written as ONNX: {cause}") from error
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, which name this machine's folders
    return bytes(proto.SerializeToString())


@torch.no_grad()
def export_onnx(model: LatentSSM, folder: StrPath) -> dict[str, float]:
    """Write encoder.onnx, step.onnx and model.json, after checking them against torch.

    Returns the largest difference found for each graph.
    """
    import_extra("onnxscript", "onnx")
    runtime = import_extra("onnxruntime", "onnx")
    if Path(folder).exists() and not Path(folder).is_dir():
        raise LatentSSMError(f"{folder} is a file; expected a folder for the ONNX files.")
    for name in (MANIFEST, ENCODER, STEP):
        check_replaceable(Path(folder) / name, Purpose.EXPORT)
    model = copy.deepcopy(model).cpu().eval()
    files, differences, signatures = {}, {}, {}
    for (name, graph, output), traced, checked in zip(
        ((ENCODER, _Encoder(model), "state"), (STEP, _Step(model), "next_state")),
        _example_inputs(model, TRACED_BATCH),
        _example_inputs(model, CHECKED_BATCH),
        strict=True,
    ):
        files[name] = _convert(graph, traced, output)
        session = runtime.InferenceSession(files[name], providers=["CPUExecutionProvider"])
        if any(isinstance(given.shape[0], int) for given in session.get_inputs()):
            raise LatentSSMError(
                f"{name} would take one batch size only. In an encoder of your own, use "
                "x.shape[0] in place of len(x), and do not branch on it."
            )
        feed = {key: values.numpy() for key, values in checked.items()}
        expected = graph(*checked.values()).numpy()
        differences[name] = float(np.abs(session.run(None, feed)[0] - expected).max())
        if not differences[name] <= TOLERANCE * max(1, np.abs(expected).max()):
            raise LatentSSMError(
                f"{name} differs from torch by {differences[name]:.2g}; expected at most "
                f"{TOLERANCE:g}. Nothing was written."
            )
        signatures[name] = {
            key: {"shape": ["batch", *values.shape[1:]], "dtype": str(values.dtype)}
            for key, values in feed.items()
        }
    manifest = {
        "history": model.history,
        "state_size": model.state_size,
        "dt": model.dt,
        "longest_dt": model.timing.stride_dt,
        "action_low": model.action_low.tolist(),
        "action_high": model.action_high.tolist(),
        "inputs": signatures,
        "sensors": _sensors(model),
        "description": model.description.model_dump(mode="json"),
    }
    write_files(
        folder, {MANIFEST: json.dumps(manifest, indent=1).encode(), **files}, Purpose.EXPORT
    )
    return differences
