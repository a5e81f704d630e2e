"""`build`, the only place that makes a model, and `load`, which is `build` and the weights."""

from collections.abc import Mapping

import torch
from torch import nn

from latent_ssm.data.description import Description
from latent_ssm.errors import ConfigError, RunError
from latent_ssm.files import StrPath
from latent_ssm.model import decoders, encoders, fields, layouts, storage  # noqa: F401
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.devices import pick_device, seeded
from latent_ssm.model.readout import Readout
from latent_ssm.model.spec import Spec

Encoders = nn.Module | Mapping[str, nn.Module] | None


def encoders_by_stream(encoder: Encoders, description: Description) -> dict[int, nn.Module]:
    names = [stream.name for stream in description.streams]
    if isinstance(encoder, nn.Module) and len(names) == 1:
        return {0: encoder}
    if encoder is None or (isinstance(encoder, Mapping) and set(encoder) <= set(names)):
        return {names.index(name): module for name, module in (encoder or {}).items()}
    raise ConfigError(
        f"encoder must be an nn.Module for one stream, or a dict with keys in {names}."
    )


def build(spec: Spec, encoder: Encoders = None, physics: nn.Module | None = None) -> LatentSSM:
    """An untrained model on the CPU. It takes the same modules of your own as `identify` did."""
    given = encoders_by_stream(encoder, spec.description)
    custom = {part.streams[0]: n for n, part in enumerate(spec.encoders) if part.kind == "custom"}
    for keyword, needed, right in (
        ("encoder", bool(custom), custom.keys() == given.keys()),
        (
            "physics",
            spec.field.kind == "physics",
            (spec.field.kind == "physics") == (physics is not None),
        ),
    ):
        if not right:
            raise RunError(
                f"This model has your own {keyword}: pass {keyword}=... in Python."
                if needed
                else f"This model has no {keyword} of your own: leave out `{keyword}`."
            )
    own = {f"encoders.{custom[stream]}": {"module": module} for stream, module in given.items()}
    own |= {} if physics is None else {"layout": {"module": physics}}
    with seeded(spec.config.seed):
        model = LatentSSM(spec, own)
    start = {name: torch.from_numpy(values) for name, values in spec.calibration.items()}
    unknown = model.load_state_dict(start, strict=False).unexpected_keys
    assert not unknown, f"the calibration has values for no tensor: {unknown}"
    # A smooth field cannot learn a hard stop from a few visits, so it is built in.
    model.bounds.copy_(model.sensor_limits())
    return model


def restore(
    stored: storage.StoredModel, encoder: Encoders = None, physics: nn.Module | None = None
) -> LatentSSM:
    model, tensors = build(stored.record, encoder, physics), stored.tensors
    model.samples, model.metrics = storage.under_prefix("samples", tensors), stored.metrics
    weights = {k: v for k, v in tensors.items() if not k.startswith(("samples.", "readout."))}
    try:
        model.load_state_dict(weights)
        if labelled := storage.under_prefix("readout", tensors):
            readout = Readout(model.state_size, [x.period for x in model.description.labels])
            readout.load_state_dict({"bands": readout.bands} | labelled)  # format 1 has none
            model.keep_readout(readout.requires_grad_(False))
    except RuntimeError as error:
        cause = " ".join(str(error).split()[6:])[:300]  # after torch's heading
        raise RunError(f"Its weights do not fit its config or your modules: {cause}") from None
    return model


def load(
    path: StrPath, encoder: Encoders = None, device: str = "cpu", physics: nn.Module | None = None
) -> LatentSSM:
    """Open a run folder. One with the user's own `encoder` or `physics` needs a module like it."""
    stored = storage.read_model(path)
    try:
        model = restore(stored, encoder, physics)
    except RunError as error:
        raise RunError(f"Cannot open {path}. {error}") from None
    return model.to(pick_device(device, model.spec.needs_float64)).for_use()
