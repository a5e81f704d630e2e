"""Options and printing that several commands share."""

import ast
import tomllib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from latent_ssm.cli.importing import import_command

if TYPE_CHECKING:
    from latent_ssm.data.trajectories import Trajectories
    from latent_ssm.evaluation.results import Evaluation
    from latent_ssm.model import LatentSSM

DEFAULT_DATA = Path("data/pendulum.h5")
DEFAULT_RUN = Path("runs/pendulum")
MOST_NOTES = 30
# The run settles the other options of `import`: the crop, the size and the colour.
READING_OPTIONS = (
    *("inputs", "outputs", "labels", "time", "time_format", "dt", "rows"),
    *("kind", "sheet", "decimal", "encoding", "log", "offset"),
)


def parse_env_args(
    ctx: click.Context, param: click.Parameter, pairs: Sequence[str]
) -> dict[str, Any]:
    """K=V pairs. Each value is a TOML or Python literal, or else text."""
    arguments = {}
    for pair in pairs:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not key or not equals:
            raise click.BadParameter(f"found {pair!r}; expected NAME=VALUE, such as damping=0.1.")
        arguments[key] = _literal(text)
    return arguments


def _literal(text: str) -> Any:
    with suppress(ValueError, SyntaxError, TypeError):
        return ast.literal_eval(text)
    with suppress(ValueError):
        if isinstance(value := tomllib.loads(f"v = {text}")["v"], bool | float | list | dict):
            return value
    return text


def with_reading_options(command: click.Command) -> click.Command:
    """Let a command read raw recordings with the options of `import`."""
    command.params += [param for param in import_command.params if param.name in READING_OPTIONS]
    return command


def read_data(model: "LatentSSM", files: Sequence[Path], options: dict[str, Any]) -> "Trajectories":
    from latent_ssm.evaluation.matching import read_for

    roles = {role: ",".join(options[role]) or None for role in ("inputs", "outputs", "labels")}
    data, notes = read_for(model, files, **options | roles)
    print_notes(notes)
    return data


def print_notes(notes: Sequence[str]) -> None:
    for note in notes[:MOST_NOTES]:
        click.echo(f"Note: {note}", err=True)
    if len(notes) > MOST_NOTES:
        click.echo(f"... and {len(notes) - MOST_NOTES} more notes", err=True)


def print_lines(lines: Iterable[Sequence[str]]) -> None:
    """Rows of cells, in aligned columns."""
    rows = list(lines)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def print_evaluation(result: "Evaluation", report: Path) -> None:
    from latent_ssm.report.summary import error_table, simulation_table

    verdict = result.verdict
    colour = {"good": "green", "partial": "yellow", "failed": "red"}[verdict.status]
    click.secho(f"{verdict.status.capitalize()}: {verdict.headline}", fg=colour, bold=True)
    click.echo("\n".join(verdict.reasons))
    for table in filter(None, (error_table(result), simulation_table(result))):
        click.echo()
        print_lines(table)
    findings = result.state.findings + (result.inputs.findings if result.inputs else [])
    click.echo("\n".join(["", *findings, *result.scope.notes, "", f"Report: {report}"]))
