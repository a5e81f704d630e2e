"""`latent-ssm export`."""

from pathlib import Path
from typing import Any

import click

from latent_ssm.cli.control import controller_keywords, controller_options

FORMATS = ("onnx", "c", "casadi")


@click.command("export")
@click.argument("run", type=Path)
@click.option("--format", "kind", type=click.Choice(FORMATS), default="onnx", show_default=True)
@click.option(
    "-o", "--output", type=Path, metavar="DIR", help="Folder to write.  [default: RUN/FORMAT]"
)
@click.option(
    "--dt", type=float, help="Seconds in a step, for c and casadi.  [default: as in the data]"
)
@click.option("--name", help="Of the C files, and the prefix of their names.  [default: model]")
@click.option("--lqr", is_flag=True, help="Add a controller to the C. The options below imply it.")
@controller_options
def export_command(run: Path, kind: str, output: Path | None, **options: Any) -> None:
    """Write a model as ONNX, C or CasADi, to run without torch.

    \b
    latent-ssm export runs/oven --format casadi
    latent-ssm export runs/oven --format c --goal temp=55 --action-high heat=80
    """
    import latent_ssm

    given = {key: value for key, value in options.items() if value is not None}
    keywords: dict[str, Any] = {key: given.pop(key) for key in ("dt", "name") if key in given}
    regulated = given.pop("lqr") or any(value != {} for value in given.values())
    if kind != "c" and (regulated or "name" in keywords):
        raise click.UsageError("A controller and --name are for C alone. Add --format c.")
    if kind == "onnx" and keywords:
        raise click.UsageError("--format onnx takes no --dt: its graphs have that as an input.")
    model, folder = latent_ssm.load(run), output or run / kind
    if regulated:
        design = controller_keywords(model, **given)
        keywords["controller"] = latent_ssm.LQR(model, **design, dt=keywords.get("dt"))
    differences = getattr(latent_ssm, f"export_{kind}")(model, folder, **keywords)
    if kind == "c":
        stem, worst = folder / keywords.get("name", "model"), max(differences.values())
        click.echo(f"Wrote {stem}.c, within {worst:.1e} of torch")
        extra = "and its controller" if regulated else "but no controller; --goal adds one"
        click.echo(f"Wrote {stem}.h, which declares the model {extra}")
        return
    for name, difference in differences.items():
        click.echo(f"Wrote {folder / name}, within {difference:.1e} of torch")
    click.echo(f"Wrote {folder / 'model.json'}, which describes them")
