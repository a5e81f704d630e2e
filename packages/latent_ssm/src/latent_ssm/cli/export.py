"""`latent-ssm export`."""

from pathlib import Path
from typing import Any

import click

OPTIONS = {"onnx": (), "casadi": ("dt",), "c": ("dt", "name")}


@click.command("export")
@click.argument("run", type=Path)
@click.option("--format", "kind", type=click.Choice(OPTIONS), default="onnx", show_default=True)
@click.option(
    "-o", "--output", type=Path, metavar="DIR", help="Folder to write.  [default: RUN/FORMAT]"
)
@click.option(
    "--dt", type=float, help="Seconds in a step, for c and casadi.  [default: as in the data]"
)
@click.option("--name", help="Of the C files, and the prefix of their names.  [default: model]")
def export_command(run: Path, kind: str, output: Path | None, **options: Any) -> None:
    """Write a model as ONNX, C or CasADi, to run without torch."""
    import latent_ssm

    given = {key: value for key, value in options.items() if value is not None}
    if unused := [key for key in given if key not in OPTIONS[kind]]:
        raise click.UsageError(f"--format {kind} takes no --{unused[0]}. Use --format c.")
    folder = output or run / kind
    differences = getattr(latent_ssm, f"export_{kind}")(latent_ssm.load(run), folder, **given)
    for name, difference in differences.items():
        click.echo(
            f"Wrote {name if kind == 'c' else folder / name}, within {difference:.1e} of torch"
        )
    stem = folder / given.get("name", "model")
    last = f"{stem}.c, and {stem}.h, which declares" if kind == "c" else f"{stem}.json, which lists"
    click.echo(f"Wrote {last} their inputs")
