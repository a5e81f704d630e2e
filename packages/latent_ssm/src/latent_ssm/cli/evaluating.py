"""`latent-ssm evaluate`, `predict` and `demo`."""

import json
from pathlib import Path
from typing import Any

import click

from latent_ssm.cli import shared
from latent_ssm.cli.importing import import_command

# The run settles the other options of `import`: the crop, the size and the colour.
READING_OPTIONS = (
    *("inputs", "outputs", "labels", "time", "time_format", "dt", "rows"),
    *("kind", "sheet", "decimal", "encoding", "log", "offset", "tolerance"),
)


def _with_reading_options(command: click.Command) -> click.Command:
    """Let a command read raw recordings with the options of `import`."""
    command.params += [param for param in import_command.params if param.name in READING_OPTIONS]
    return command


@_with_reading_options
@click.command("evaluate")
@click.argument("run", type=Path, default=shared.DEFAULT_RUN)
@click.argument("files", nargs=-1, type=Path, metavar="[DATA]...")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@click.option("-o", "--output", type=Path, metavar="HTML", help="[default: RUN/report.html]")
@click.option("--check", is_flag=True, help="Exit with status 3 unless the verdict is good.")
def evaluate_command(
    run: Path,
    files: tuple[Path, ...],
    as_json: bool,
    output: Path | None,
    check: bool,
    **options: Any,
) -> None:
    """Score a run on data that it did not train on, and write its report.

    RUN defaults to runs/pendulum, and DATA to the run's own, of which the held-out part is scored.
    A raw recording is read with the run's column names, crop and size; the options from --inputs
    on are those of `import`, for where that is not enough.
    """
    from latent_ssm.evaluation.matching import read_for
    from latent_ssm.evaluation.run import evaluate
    from latent_ssm.files import Purpose, check_replaceable
    from latent_ssm.model import storage
    from latent_ssm.model.building import load
    from latent_ssm.report.page import write_report

    if output is not None and output.suffix.lower() not in (".html", ".htm"):
        raise click.BadParameter(f"found {output}; expected an .html name.", param_hint="-o")
    model = load(run)
    report = output or run / storage.REPORT
    check_replaceable(report, Purpose.REPORT)
    files = files or tuple(map(Path, model.spec.data_files))
    if not files:
        raise click.ClickException(
            f"{run} does not say where its data is. Name it: latent-ssm evaluate {run} DATA"
        )
    data, notes = read_for(model, files, **options)
    shared.print_notes(notes)
    result = evaluate(model, data)
    write_report(model, result, report, title=run.resolve().name)
    if as_json:
        click.echo(json.dumps(result.as_dict() | {"report": str(report)}, allow_nan=False))
    else:
        shared.print_evaluation(result, report)
    if check and not result.verdict.passed:
        raise SystemExit(3)


@_with_reading_options
@click.command("predict")
@click.argument("run", type=Path)
@click.argument("file", type=Path, metavar="DATA")
@click.option(
    "-o", "--output", required=True, type=Path, metavar="FILE", help=".csv, .h5, .gif or .mp4."
)
@click.option("--episode", default=0, metavar="E", help="Counting from 0.  [default: 0]")
@click.option(
    "--start",
    type=int,
    metavar="K",
    help="The last observation that the model sees.  [default: the earliest possible]",
)
@click.option("--steps", type=int, metavar="N", help="[default: to the end; 200 with a camera]")
def predict_command(
    run: Path,
    file: Path,
    output: Path,
    episode: int,
    start: int | None,
    steps: int | None,
    **options: Any,
) -> None:
    """Forecast from a short history and the recorded inputs alone.

    A video shows the recording on the left and the forecast on the right. The options from
    --inputs on are those of `import`, for a raw recording that needs them.
    """
    from latent_ssm.evaluation.forecast import check_output, forecast
    from latent_ssm.evaluation.matching import read_for
    from latent_ssm.model.building import load

    model = load(run)
    check_output(output, [file, *options["log"], *model.spec.data_files])
    data, notes = read_for(model, [file], **options)
    shared.print_notes(notes)
    result = forecast(model, data, episode=episode, start=start, steps=steps)
    result.save(output)
    shared.print_notes(result.notes)
    first, last = result.times[[0, -1]]
    click.echo(f"Wrote {output}: {len(result.times):,} steps, from {first:g} s to {last:g} s.")


@click.command("demo")
@click.option(
    "-o", "--output", type=Path, metavar="DIR", help="[default: runs/demo, or the next free name]"
)
@click.option("--minutes", default=2.5, metavar="M", help="Of training.  [default: 2.5]")
def demo_command(output: Path | None, minutes: float) -> None:
    """Record a pendulum, learn it from its frames, and write a report."""
    from latent_ssm.cli.demo import run_demo

    result, report = run_demo(output, minutes, say=lambda text: click.echo(text, err=True))
    shared.print_evaluation(result, report)
