"""The lines and tables that the terminal and the report share."""

import textwrap

from latent_ssm.evaluation.results import LEVEL, ErrorCurve, Evaluation, figure, percent
from latent_ssm.model.api import LatentSSM
from latent_ssm.training.inputs import input_effects

Table = list[list[str]]  # the first row holds the headings
EARLY_STEP = 4
MOST_ROWS = 40
MOST_CAUTIONS = 4


def summarise_run(model: LatentSSM) -> list[tuple[str, str]]:
    """Headings, and what the run has under each."""
    plan, description, metrics = model.spec, model.description, model.metrics
    lines = [
        ("Preset", f"{model.config.preset}, seed {model.config.seed}"),
        ("State", f"{model.state_size} numbers, from {model.history} observations"),
        ("Step", f"{model.dt:g} s, field {plan.field.kind}, solver {plan.solver}"),
    ]
    for stream in description.streams:
        name = f" {stream.name!r}" if description.named else ""
        if stream.kind == "image":
            height, width = stream.shape[:2]
            lines.append((f"Camera{name}", f"{width}x{height}, {stream.channels} channel(s)"))
        else:
            lines.append((f"Sensors{name}", ", ".join(stream.column_names)))
    inputs = description.actions
    names = ", ".join(inputs.column_names) or "none"
    lines.append(("Inputs", f"one of {inputs.size} choices" if inputs.discrete else names))
    if model.readout is not None:
        lines.append(("Readout", ", ".join(label.name for label in description.labels)))
    if model.learned_streams:
        lines.append(("Decoder", "yes" if model.can_decode else "no"))
    lines.append(("Parameters", f"{sum(p.numel() for p in model.parameters()):,}"))
    if "steps" in metrics:
        done = f"{metrics['steps']:,} steps in {metrics['seconds']:g} s on {metrics['device']}"
        stopped = metrics.get("stopped_early")
        lines.append(("Training", done + (f"; ended early because {stopped}" if stopped else "")))
    for i, (name, value, error) in enumerate(physics_table(model)[1:]):
        lines.append(
            ("" if i else "Physics", f"{name} = {value}" + f" ± {error}" * (error != "n/a"))
        )
    doubts = [effect.sentence for effect in input_effects(model) if not effect.reliable]
    lines += [("" if i else "Caution", text) for i, text in enumerate(doubts[:MOST_CAUTIONS])]
    return lines + [("" if i else "Data", file) for i, file in enumerate(model.spec.data_files)]


def physics_table(model: LatentSSM) -> Table:
    """The parameters of the user's own equations, if the model has any."""
    rows = [
        [
            p["name"],
            f"{p['value']:.6g}",
            "n/a" if p["standard_error"] is None else f"{p['standard_error']:.2g}",
        ]
        for p in model.metrics.get("physics", [])
    ]
    return _shortened([["Parameter", "Value", "Standard error"], *rows]) if rows else []


def guess_text(model: LatentSSM, width: int) -> str:
    """Each guess under the setting that overrides it, with its reason below."""
    lines = [
        "Guessed from the data. To override one, set the key on its left in --config or Config."
    ]
    for guess in model.spec.guesses:
        lines += textwrap.wrap(
            f"  {guess.setting}: {guess.choice}", width, subsequent_indent="    "
        )
        lines.append(textwrap.indent(textwrap.fill(guess.reason, width - 6), " " * 6))
    return "\n".join(lines)


def error_table(result: Evaluation) -> Table:
    """Each quantity's error early in the forecast and at its end, beside holding still."""
    steps = sorted({min(EARLY_STEP, result.scope.horizon) - 1, result.scope.horizon - 1})
    headings = ["Error of"]
    for step in steps:
        headings += [f"At {figure(result.seconds[step])} s", "Hold still"]

    def row(curve: ErrorCurve) -> list[str]:
        errors = [figure(e[k], curve.unit) for k in steps for e in (curve.model, curve.hold_still)]
        return [curve.name, *errors, percent(curve.ratio)]

    return _shortened([[*headings, "Of baseline"], *map(row, result.curves)])


def coverage_table(result: Evaluation) -> Table:
    """The share of true values within the band, at the first, middle and last step."""
    steps = sorted({0, (result.scope.horizon - 1) // 2, result.scope.horizon - 1})
    headings = [f"In the {LEVEL:.0%} band", *(f"At {figure(result.seconds[k])} s" for k in steps)]
    rows = [
        [curve.name, *(percent(curve.coverage[k]) for k in steps)]
        for curve in result.curves
        if curve.coverage is not None
    ]
    return _shortened([headings, *rows]) if rows else []


def simulation_table(result: Evaluation) -> Table:
    if result.simulation is None:
        return []
    rows = [
        [
            channel.name,
            figure(channel.rmse),
            figure(channel.fit_percent, "%"),
            figure(channel.linear_rmse),
            figure(channel.linear_fit_percent, "%"),
        ]
        for channel in result.simulation.channels
    ]
    return _shortened([["Simulation of", "RMSE", "Fit", "Linear RMSE", "Linear fit"], *rows])


def _shortened(table: Table) -> Table:
    if len(table) <= MOST_ROWS + 1:
        return table
    more = [f"and {len(table) - MOST_ROWS} more (see --json)", *[""] * (len(table[0]) - 1)]
    return [*table[:MOST_ROWS], more]
