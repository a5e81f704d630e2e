"""`latent-ssm export`."""

from pathlib import Path

import click


@click.command("export")
@click.argument("run", type=Path)
@click.option(
    "-o", "--output", type=Path, metavar="DIR", help="Folder to write.  [default: RUN/onnx]"
)
def export_command(run: Path, output: Path | None) -> None:
    """Write the encoder and one dynamics step as ONNX."""
    from latent_ssm.export.onnx import MANIFEST, export_onnx
    from latent_ssm.model.building import load

    folder = output or run / "onnx"
    for name, difference in export_onnx(load(run), folder).items():
        click.echo(f"Wrote {folder / name}, within {difference:.1e} of torch")
    click.echo(f"Wrote {folder / MANIFEST}, which lists their inputs")
