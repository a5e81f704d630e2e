"""`latent-ssm inspect`."""

import shutil
from pathlib import Path

import click

from latent_ssm.cli.shared import print_lines, print_notes


@click.command("inspect")
@click.argument("path", type=Path)
@click.option(
    "-o",
    "--output",
    type=Path,
    metavar="PNG",
    help="Preview to write.  [default: beside the dataset, or in the run]",
)
def inspect_command(path: Path, output: Path | None) -> None:
    """Summarise a dataset or a run, with a preview picture."""
    from latent_ssm.files import Purpose, check_replaceable

    if output is not None and output.suffix.lower() != ".png":
        raise click.BadParameter(
            f"found {output}; expected a name ending in .png.", param_hint="-o"
        )
    is_run = any((path / name).is_file() for name in ("config.json", "checkpoint.safetensors"))
    if is_run:
        from latent_ssm.model.building import load
        from latent_ssm.report.charts import save_learning_curve
        from latent_ssm.report.summary import guess_text, summarise_run

        picture = output or path / "preview.png"
        check_replaceable(picture, Purpose.PREVIEW)
        model = load(path)
        print_lines(summarise_run(model))
        if model.spec.guesses:
            click.echo("\n" + guess_text(model, min(shutil.get_terminal_size().columns, 100)))
        save_learning_curve(model.metrics.get("curves", []), picture)
    else:
        from latent_ssm.data import hdf5
        from latent_ssm.data.preview import save_preview, summarise
        from latent_ssm.data.readers import read_with_notes
        from latent_ssm.data.trajectories import Trajectories

        beside = path if path.name not in ("", "..") else path.resolve()
        picture = output or beside.with_name(f"{beside.stem}.preview.png")
        check_replaceable(picture, Purpose.PREVIEW)
        if path.is_file() and hdf5.is_dataset(path):
            data = Trajectories.load(path, in_memory=False)
        else:
            data, notes = read_with_notes(path)
            print_notes(notes)
        print_lines(summarise(data))
        save_preview(data, picture)
    click.echo(f"\nPreview: {picture}")
