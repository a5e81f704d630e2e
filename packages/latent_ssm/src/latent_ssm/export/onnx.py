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


class _Module(nn.Module):
    def __init__(self, model: LatentSSM, graph: Graph) -> None:
        super().__init__()
        self.model, self.readout, self.graph = model, model.readout, graph

    def forward(self, *given: Tensor) -> tuple[Tensor, ...]:
        named = dict(zip(self.graph.example, given, strict=True))
        return tuple(self.graph.function(named).values())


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


def _convert(model: LatentSSM, graph: Graph, outputs: list[str]) -> bytes:
    batch = torch.export.Dim("batch")
    try:
        program = torch.onnx.export(
            _Module(model, graph).eval(),
            tuple(values[:TRACED_BATCH].clone() for values in graph.example.values()),
            input_names=list(graph.example),
            output_names=outputs,
            opset_version=OPSET,
            dynamic_shapes=(tuple({0: batch} for _ in graph.example),),
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise LatentSSMError(f"This model cannot be written as ONNX: {cause}") from error
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # where it came from, which may name this machine's folders
    _narrow_arctangents(proto.graph)
    return bytes(proto.SerializeToString())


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
    files, differences, inputs, outputs = {}, {}, {}, {}
    for name, make in GRAPHS.items():
        graph = make(model)
        expected = graph.function(graph.example)
        files[name] = _convert(model, graph, list(expected))
        session = runtime.InferenceSession(files[name], providers=["CPUExecutionProvider"])
        if any(isinstance(given.shape[0], int) for given in session.get_inputs()):
            raise LatentSSMError(
                f"{name} would take one batch size only. In a module of your own, use "
                "x.shape[0] in place of len(x), and do not branch on it."
            )
        found = session.run(None, {key: x.numpy() for key, x in graph.example.items()})
        differences[name] = graphs.check(name, dict(zip(expected, found, strict=True)), expected)
        inputs[name], outputs[name] = _signature(graph.example), _signature(expected)
    about = {"opset": OPSET, "inputs": inputs, "outputs": outputs} | _sensors(model)
    manifest = json.dumps(graphs.manifest(model) | about, indent=1).encode()
    write_files(folder, {MANIFEST: manifest, **files}, Purpose.EXPORT)
    return differences
