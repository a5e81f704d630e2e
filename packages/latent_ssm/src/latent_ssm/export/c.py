"""Write a model, and a controller for it, as C99 that needs only libm and allocates nothing."""

import json
import re
from typing import Any, NamedTuple

import jinja2
import torch

from latent_ssm.control.lqr import LQR
from latent_ssm.errors import ConfigError, LatentSSMError, import_extra
from latent_ssm.export import feedback, graphs
from latent_ssm.export.graphs import Graph
from latent_ssm.files import Purpose, StrPath, write_files
from latent_ssm.model.api import LatentSSM

_INTEGERS = {torch.uint8: "unsigned char", torch.int64: "int"}


class Array(NamedTuple):
    name: str
    type: str
    shape: tuple[int, ...]
    size: int


class Routine(NamedTuple):
    inputs: list[Array]
    outputs: list[Array]


def _routine(graph: Graph) -> Routine:
    inputs, outputs = (
        [
            Array(key, _INTEGERS.get(x.dtype, "double"), tuple(x.shape[1:]), x[0].numel())
            for key, x in tensors.items()
        ]
        for tensors in (graph.example, graph.function(graph.example))
    )
    return Routine(inputs, outputs)


def _work_sizes(code: str) -> dict[str, int]:
    """CasADi's code states what it needs, which is less than its functions' `sz_w` and the like."""
    return {
        kind: max(max(1, int(size)) for size in re.findall(rf"\*sz_{kind} = (\d+);", code))
        for kind in ("arg", "res", "iw", "w")
    }


def _quoted(text: str) -> str:
    """JSON in ASCII, which can neither open nor close a comment."""
    return json.dumps(text).replace("*", r"\u002a").replace("??", r"?\u003f")


def _render(template: str, **values: Any) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["quoted"] = _quoted
    return environment.get_template(template).render(**values).encode()


@torch.no_grad()
def export_c(
    model: LatentSSM,
    folder: StrPath,
    *,
    controller: LQR | None = None,
    dt: float | None = None,
    name: str = "model",
) -> dict[str, float]:
    """Write `name`.h and `name`.c, after checking their functions against torch.

    They are for `dt` seconds between observations, by default the controller's or the data's.
    Returns the largest difference found for each function.
    """
    casadi = import_extra("casadi", "casadi")
    from latent_ssm.export.tracing import trace

    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name) or name == "casadi":
        raise ConfigError(f"name is {name!r}; expected a C name in lower case, such as oven_2.")
    model = graphs.exportable(model, folder, (f"{name}.h", f"{name}.c"))
    if controller is not None:
        feedback.require_suitable(controller, model, dt)
    dt = graphs.sample_time(model, controller.dt if controller else dt)
    if refusal := graphs.encoder_refusal(model, dt):
        raise LatentSSMError(f"This model cannot be written as C. {refusal}")
    wanted = {
        "encode": graphs.encoder(model, dt),
        "step": graphs.step(model, dt),
        "output": graphs.output(model),
    }
    if controller is not None:
        wanted |= {"embed": feedback.embedding(controller.model)}
        wanted |= {"feedback": feedback.feedback(controller)}
    options = {"casadi_int": "int", "verbose": False, "with_export": False, "avoid_stack": True}
    generator, differences = casadi.CodeGenerator(name, options | {"prefix": f"{name}_graph"}), {}
    for key, graph in wanted.items():
        function, differences[f"{name}_{key}"] = trace(f"{name}_graph_{key}", graph)
        generator.add(function)
    code, routines = generator.dump(), {key: _routine(graph) for key, graph in wanted.items()}
    work = _work_sizes(code)
    work["given"] = max(sum(x.size for x in routine.inputs) for routine in routines.values())
    values = graphs.manifest(model) | {"dt": dt, "history": graphs.history_at(model, dt)}
    values |= {"name": name, "routines": routines, "work": work, "code": code}
    values |= {"model": model, "controller": controller}
    files = {f"{name}.{end}": _render(f"model.{end}.j2", **values) for end in "hc"}
    write_files(folder, files, Purpose.EXPORT)
    return differences
