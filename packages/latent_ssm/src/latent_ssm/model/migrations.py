"""Map runs of earlier format versions onto today's parts."""

import re

import torch
from torch import Tensor

from latent_ssm.data.description import Description
from latent_ssm.files import Json
from latent_ssm.model.calibration import Columns
from latent_ssm.model.encoders.paper import PaperEncoder
from latent_ssm.model.layers import no_limits

RENAMED = {
    r"encoder\.streams\.(\d+)\.custom\.": r"encoders.\1.module.",
    r"encoder\.streams\.(\d+)\.(?:prepare\.)?": r"encoders.\1.",
    r"encoder\.": "encoders.0.",
    r"observer\.": "layout.",
    r"(decoders\.\d+)\.guess": r"\1.regression",
    r"(decoders\.\d+)\.(?=\d)": r"\1.network.",
}


def from_format_1(
    fields: Json, weights: dict[str, Tensor], metrics: Json
) -> tuple[Json, dict[str, Tensor]]:
    """The record and the tensors in format 2."""
    old, description = fields["architecture"], Description.model_validate(fields["description"])
    paper, tensors = old["encoder"] == "paper", dict(weights)
    decoders: list[Json | None] = []
    for index, stream in enumerate(description.streams):
        kind = "paper" if paper else old["streams"][index]["kind"]
        decoder: Json = {"kind": "paper" if paper else "basis"}
        decodes = old["decoder"] or kind == "sensors"
        if stream.kind == "vector":
            decoder = {"kind": "sensors", "settings": {"learned": kind != "sensors"}}
            source = f"encoder.fixed.{index}" if paper else f"encoder.streams.{index}.prepare"
            owner = {"paper": f"0.fixed.{index}", "custom": f"{index}.fixed"}
            columns = Columns.of(stream)
            stops = no_limits(stream.channels).to(columns.centre)
            stops[:, columns.plain] = tensors.pop(f"{source}.limits")
            restoring = {"stops": stops}
            for name in columns.state_dict():
                values = restoring[f"columns.{name}"] = tensors.pop(f"{source}.{name}")
                tensors[f"encoders.{owner.get(kind, f'{index}.columns')}.{name}"] = values
            tensors |= {f"decoders.{index}.{k}": v for k, v in restoring.items() if decodes}
        if kind in ("moments", "custom"):
            tensors[f"encoders.{index}.offset"] = torch.zeros(old["streams"][index]["features"])
            tensors[f"encoders.{index}.scale"] = torch.ones(())
        decoders.append(decoder if decodes else None)

    del tensors["field.time_unit"]
    tensors.pop("readout.labels.limits", None)  # a readout is no longer held at them
    if paper:
        every = {"streams": list(range(len(decoders))), "coordinates": old["coordinates"]}
        encoders = [{"kind": "paper", "settings": {"span": old["knots"]}} | every]
        scaling = {"centre": PaperEncoder.centre, "spread": PaperEncoder.spread}
        layout: Json = {"kind": "direct", "settings": scaling}
    else:
        encoders = [_encoder(index, plan) for index, plan in enumerate(old["streams"])]
        sizes = {"hidden": old["hidden_states"], "width": old["width"], "gated": not old["plain"]}
        rates = tensors.pop("observer.rates").tolist()
        layout = {"kind": "kinematic", "settings": sizes | {"rates": rates}}
    tensors["code_range"] = no_limits(old["coordinates"])
    if "samples.states" in tensors:
        codes = tensors["samples.states"][:, : old["coordinates"]]
        tensors["code_range"] = torch.stack(codes.aminmax(dim=0))
    field = "paper" if old["field"] == "paper" else "mlp" if old["plain"] else "gated"
    record = {key: value for key, value in fields.items() if key != "architecture"} | {
        "format_version": 2,
        "timing": {key: old[key] for key in ("dt", "stride", "uneven")}
        | {"stride_dt": old["knot_dt"], "lags": old["knots"]},
        "encoders": encoders,
        "layout": layout,
        "field": {"kind": field, "settings": {"width": old["width"]}},
        "decoders": decoders,
        "solver": old["solver"],
        "substeps": old["substeps"],
        "stages": fields["config"]["stages"],
        "findings": {"coordinates_found": metrics.get("coordinates_found", 0)},
    }
    return record, {_renamed(name): values for name, values in tensors.items()}


def _encoder(index: int, plan: Json) -> Json:
    settings = {"size": plan["features"]} if plan["kind"] != "sensors" else {}
    if plan["kind"] == "moments":
        settings |= {key: plan[key] for key in ("masks_background", "pixel_noise")}
    sizes = {"streams": [index], "coordinates": plan["coordinates"]}
    return {"kind": plan["kind"], "settings": settings} | sizes


def _renamed(name: str) -> str:
    for pattern, replacement in RENAMED.items():
        if re.match(pattern, name):
            return re.sub(pattern, replacement, name, count=1)
    return name
