"""Options and printing that several commands share."""

import ast
import tomllib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from latent_ssm.evaluation.results import Evaluation

DEFAULT_DATA = Path("data/pendulum.h5")
DEFAULT_RUN = Path("runs/pendulum")
MOST_NOTES = 30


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


def shortened(notes: Sequence[str]) -> list[str]:
    """The first and the last, which concern the whole dataset."""
    if len(notes) <= MOST_NOTES:
        return list(notes)
    return [*notes[: MOST_NOTES - 10], f"... and {len(notes) - MOST_NOTES} more", *notes[-10:]]


def print_notes(notes: Sequence[str]) -> None:
    for note in shortened(notes):
        click.echo(f"Note: {note}", err=True)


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
    for word, wanted in (("Good for", True), ("Not for", False)):
        if uses := [use.lower() for use, good in verdict.good_for.items() if good == wanted]:
            click.echo(f"{word}: {'; '.join(uses)}.")
    for table in filter(None, (error_table(result), simulation_table(result))):
        click.echo()
        print_lines(table)
    findings = result.state.findings + (result.inputs.findings if result.inputs else [])
    findings = shortened([finding for finding in findings if finding not in verdict.reasons])
    click.echo("\n".join(["", *findings, *result.scope.notes, "", f"Report: {report}"]))
