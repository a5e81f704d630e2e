"""Write a model as CasADi functions, for do-mpc, acados or an optimiser of the user's own."""

import json
import math
import tempfile
from pathlib import Path

import torch

from latent_ssm.errors import import_extra
from latent_ssm.export import graphs
from latent_ssm.export.graphs import MANIFEST
from latent_ssm.files import Purpose, StrPath, purpose_of, write_files
from latent_ssm.model.api import LatentSSM

FILES = ("ode.casadi", "step.casadi", "output.casadi", "encoder.casadi")


@torch.no_grad()
def export_casadi(
    model: LatentSSM, folder: StrPath, *, dt: float | None = None
) -> dict[str, float]:
    """Write the ODE, the step, the outputs and the encoder, after checking them against torch.

    The step and the encoder are for `dt` seconds between observations, by default the data's.
    Returns the largest difference found for each file.
    """
    casadi = import_extra("casadi", "casadi")
    from latent_ssm.export.tracing import trace

    model = graphs.exportable(model, folder, (MANIFEST, *FILES))
    dt = graphs.sample_time(model, dt)
    wanted = {} if model.spec.solver == "discrete" else {"ode": graphs.ode(model)}
    wanted |= {"step": graphs.step(model, dt), "output": graphs.output(model)}
    if graphs.encoder_refusal(model, dt) is None:
        wanted["encoder"] = graphs.encoder(model, dt)
    files, differences = {}, {}
    for name, graph in wanted.items():
        file = f"{name}.casadi"
        function, differences[file] = trace(name, graph)
        with tempfile.TemporaryDirectory() as scratch:
            function.save(str(Path(scratch) / file))
            files[file] = (Path(scratch) / file).read_bytes()
    low, high = ([x if math.isfinite(x) else None for x in row] for row in model.bounds.tolist())
    about = {"dt": dt, "history": graphs.history_at(model, dt), "casadi": casadi.__version__}
    about |= {"state_low": low, "state_high": high}
    manifest = json.dumps(graphs.manifest(model) | about, indent=1).encode()
    write_files(folder, {MANIFEST: manifest, **files}, Purpose.EXPORT)
    for path in (Path(folder) / file for file in FILES if file not in files):
        if purpose_of(path) == Purpose.EXPORT:
            path.unlink()  # another model's
    return differences
