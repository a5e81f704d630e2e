"""Write a model as ONNX files, which run without torch."""

import gc
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import config as fx_config

from latent_ssm.errors import LatentSSMError, import_extra
from latent_ssm.export import graphs
from latent_ssm.export.graphs import MANIFEST, Graph, Named
from latent_ssm.files import Json, Purpose, StrPath, write_files
from latent_ssm.model.api import LatentSSM

GRAPHS = {"encoder.onnx": graphs.encoder, "step.onnx": graphs.step, "output.onnx": graphs.output}
OPSET = 20
TRACED_BATCH = 2


class _SideBySide(nn.Module):
    """All graphs in one, since each run of the exporter takes most of a second to start."""

    def __init__(self, model: LatentSSM, wanted: dict[str, Graph]) -> None:
        super().__init__()
        self.model, self.readout, self.wanted = model, model.readout, wanted

    def forward(self, *given: Tensor) -> list[Tensor]:
        left, results = iter(given), list[Tensor]()
        for function, example in self.wanted.values():
            results += function({key: next(left) for key in example}).values()
        return results


def _sensors(model: LatentSSM) -> Json:
    """`sensors`, if each that does not wrap is `state[index] * scale + mean`. Else nothing."""
    states = torch.randn(2, model.state_size, generator=torch.Generator().manual_seed(0))
    codes, found = model.output(states, model.samples["actions"][[0, -1]]), {}
    for coordinate, sensor in model.sensors().items():
        same = (states == codes[:, coordinate, None]).all(0).nonzero()
        if not len(same):
            return {}
        found[sensor.name] = {"index": int(same[0]), "scale": sensor.scale, "mean": sensor.mean}
    return {"sensors": found}


@contextmanager
def _exporting() -> Iterator[None]:
    """Hush the exporter's warnings of its internals, and spare it stack traces and collections."""
    previous, collecting = logging.root.manager.disable, gc.isenabled()
    traces, fx_config.do_not_emit_stack_traces = fx_config.do_not_emit_stack_traces, True
    logging.disable(logging.WARNING)
    gc.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous)
        fx_config.do_not_emit_stack_traces = traces
        if collecting:
            gc.enable()


def _narrow_arctangents(graph: Any) -> None:
    """ONNX Runtime's Atan takes float32 alone, and labels are float64."""
    from onnx import TensorProto
    from onnx.helper import make_node

    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Atan":
            (slope,), (angle,) = node.input, node.output
            node.input[0], node.output[0] = given, found = f"{angle}_of", f"{angle}_float32"
            graph.node.insert(index + 1, make_node("CastLike", [found, slope], [angle]))
            graph.node.insert(index, make_node("Cast", [slope], [given], to=TensorProto.FLOAT))


def _convert(model: LatentSSM, wanted: dict[str, Graph], outputs: dict[str, Named]) -> Any:
    """One ONNX model, whose inputs and outputs are named as in "step.onnx/state"."""
    examples: Named = {}
    shapes = []
    for number, (name, graph) in enumerate(wanted.items()):
        examples |= {f"{name}/{k}": x[:TRACED_BATCH].clone() for k, x in graph.example.items()}
        shapes += [{0: torch.export.Dim(f"batch{number}")}] * len(graph.example)
    try:
        program = torch.onnx.export(
            _SideBySide(model, wanted).eval(),
            tuple(examples.values()),
            input_names=list(examples),
            output_names=[f"{name}/{key}" for name in wanted for key in outputs[name]],
            opset_version=OPSET,
            dynamic_shapes=(tuple(shapes),),
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise LatentSSMError(f"This model cannot be written as ONNX: {cause}") from error
    assert program is not None
    return program.model_proto


def _extract(whole: Any, name: str) -> bytes:
    from onnx.utils import Extractor

    prefix, ends = f"{name}/", (whole.graph.input, whole.graph.output)
    own = ([x.name for x in values if x.name.startswith(prefix)] for values in ends)
    part = Extractor(whole).extract_model(*own)
    del part.graph.value_info[:]
    for value in (*part.graph.input, *part.graph.output):
        value.name, batch = value.name.removeprefix(prefix), value.type.tensor_type.shape.dim[0]
        if not batch.dim_param:
            raise LatentSSMError(
                f"{name} would take one batch size only. In a module of your own, use "
                "x.shape[0] in place of len(x), and do not branch on it."
            )
        batch.dim_param = "batch"
    for node in part.graph.node:
        del node.metadata_props[:]  # where it came from, which may name this machine's folders
        for names in (node.input, node.output):
            names[:] = [text.removeprefix(prefix) for text in names]
    _narrow_arctangents(part.graph)
    return bytes(part.SerializeToString())


def _signature(tensors: Named) -> Json:
    return {
        key: {"shape": ["batch", *values.shape[1:]], "dtype": str(values.numpy().dtype)}
        for key, values in tensors.items()
    }


@torch.no_grad()
@_exporting()
def export_onnx(model: LatentSSM, folder: StrPath) -> dict[str, float]:
    """Write encoder.onnx, step.onnx, output.onnx and model.json, after checking against torch.

    Returns the largest difference found for each graph.
    """
    import_extra("onnxscript", "onnx")
    runtime = import_extra("onnxruntime", "onnx")
    model = graphs.exportable(model, folder, (MANIFEST, *GRAPHS))
    wanted = {name: make(model) for name, make in GRAPHS.items()}
    expected = {name: graph.function(graph.example) for name, graph in wanted.items()}
    whole, files, differences = _convert(model, wanted, expected), {}, {}
    for name, graph in wanted.items():
        files[name] = _extract(whole, name)
        session = runtime.InferenceSession(files[name], providers=["CPUExecutionProvider"])
        found = session.run(None, {key: x.numpy() for key, x in graph.example.items()})
        named = dict(zip(expected[name], found, strict=True))
        differences[name] = graphs.check(name, named, expected[name])
    about = _sensors(model) | {
        "opset": OPSET,
        "inputs": {name: _signature(graph.example) for name, graph in wanted.items()},
        "outputs": {name: _signature(results) for name, results in expected.items()},
    }
    manifest = json.dumps(graphs.manifest(model) | about, indent=1).encode()
    write_files(folder, {MANIFEST: manifest, **files}, Purpose.EXPORT)
    return differences
