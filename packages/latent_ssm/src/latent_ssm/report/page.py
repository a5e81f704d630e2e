"""Write the report: one HTML file that needs nothing else."""

import io
import tempfile
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import jinja2
import numpy as np
from PIL import Image

from latent_ssm.control.analysis import analyse
from latent_ssm.control.linear import LinearModel
from latent_ssm.data import films
from latent_ssm.evaluation.results import Evaluation, Example, Simulation, figure, percent
from latent_ssm.files import Json, Purpose, StrPath, check_replaceable, replacing
from latent_ssm.model.api import LatentSSM
from latent_ssm.report import charts, followed, responses
from latent_ssm.report.summary import (
    coverage_table,
    error_table,
    physics_table,
    simulation_table,
    summarise_run,
)

STRIP_FRAMES = 7
LARGEST_SIDE = 256
FRAME_RATES = (4.0, 12.0)  # an animation plays in real time only if the eye can follow it
MOST_CHARTS = 8
MOST_PAIRS = 16
MOST_POINTS = 8000
CLOSE_UP = 200


def write_report(
    model: LatentSSM, result: Evaluation, path: StrPath, title: str = "latent-ssm"
) -> Path:
    """Write `result`, which `evaluate` gave for `model`, as a self-contained page."""
    check_replaceable(path, Purpose.REPORT)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("latent_ssm.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": figure, "percent": percent, "chart": charts.embedded}
    with charts.drawing():
        page = environment.get_template("report.html.j2").render(
            title=title,
            result=result,
            charts=charts,
            most_charts=MOST_CHARTS,
            errors=error_table(result),
            simulation_scores=simulation_table(result),
            followed=_followed(model, result.examples),
            examples=[_pictures(example) for example in result.examples],
            simulations=_simulations(result.simulation) if result.simulation else [],
            portraits=model.layout.portraits(),
            dynamics=_dynamics(model, result),
            residuals=_residuals(model, result.simulation),
            coverage=coverage_table(result),
            physics=physics_table(model),
            guesses=model.spec.guesses,
            candidates=model.spec.findings.get("candidates"),
            summary=[
                x for x in summarise_run(model) if x[0] not in ("Data", "Physics", "Caution", "")
            ],
        )
    with replacing(path, Purpose.REPORT) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="replace")
    return Path(path)


def _png(frame: np.ndarray) -> str:
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, "png")
    return charts.data_uri(buffer.getvalue(), "png")


def _pictures(example: Example) -> Json:
    skip = -(-max(example.true.shape[1:3]) // LARGEST_SIDE)
    true, predicted = (
        films.to_rgb(f[:, ::skip, ::skip]) for f in (example.true, example.predicted)
    )
    shown = np.unique(np.linspace(0, len(true) - 1, STRIP_FRAMES).round().astype(int))
    rate = float(np.clip((len(true) - 1) / example.seconds[-1], *FRAME_RATES))
    with tempfile.TemporaryDirectory() as folder:
        film = Path(folder) / "forecast.gif"
        films.write_video(film, films.side_by_side(true, predicted), rate)
        animation = charts.data_uri(film.read_bytes(), "gif")
    return {
        "stream": example.stream,
        "caption": example.caption,
        "animation": animation,
        "seconds": example.seconds[shown].tolist(),
        "rows": {"True": map(_png, true[shown]), "Predicted": map(_png, predicted[shown])},
    }


def _followed(model: LatentSSM, examples: Sequence[Example]) -> list[Json]:
    return [
        {"stream": stream, "frames": [_png(frame) for frame in frames]}
        for stream, frames in followed.pictures(model, examples).items()
    ]


def _simulations(simulation: Simulation) -> list[Json]:
    """For each channel the liveliest stretch and, if that is dense, a close-up of the end."""
    trace, count = simulation.trace, len(simulation.trace.time)
    parts = {"the stretch that moves most": slice(None, None, -(-count // MOST_POINTS))}
    if count > 2 * CLOSE_UP:
        parts[f"the last {CLOSE_UP} steps of it"] = slice(-CLOSE_UP, None)
    return [
        {"name": channel.name, "part": text, "figure": charts.simulation(trace, i, part)}
        for i, channel in enumerate(simulation.channels[:MOST_CHARTS])
        for text, part in parts.items()
    ]


def _residuals(model: LatentSSM, simulation: Simulation | None) -> list[Json]:
    if simulation is None or (found := simulation.correlations) is None:
        return []
    plots, inputs = [], model.description.actions.column_names
    for i, (channel, own) in enumerate(zip(simulation.channels, found.own, strict=False)):
        plots.append((f"{channel.name} with itself", own[1:], found.own_bound, 1))
        for name, values, bound in zip(
            inputs, found.inputs[i], found.input_bounds[i], strict=False
        ):
            plots.append((f"{channel.name} with {name}", values, bound, 1 - len(own)))
    return [
        {"name": name, "figure": charts.correlations(values, bound, first)}
        for name, values, bound, first in plots[:MOST_PAIRS]
    ]


def _responses(model: LatentSSM, point: LinearModel, result: Evaluation) -> list[Json]:
    """A step response and a Bode plot for each pair of output and input."""
    if not point.output_names or not point.B.size:
        return []
    dt, data = model.dt, result.recorded
    longest = dt * max(100 * model.timing.stride, int(data.lengths.max()) if data else 0)
    seconds, changes = responses.step_response(point, dt, longest)
    spectra = responses.estimate_spectra(data) if data else None
    slowest = min(spectra.speeds[0] if spectra else np.inf, 1 / seconds[-1])
    speeds = np.geomspace(slowest, np.pi / dt, 3 * responses.POINTS)
    gains = responses.frequency_response(point, dt, speeds)
    return [
        {
            "name": f"{point.input_names[j]} to {point.output_names[i]}",
            "step": responses.step_chart(seconds, changes[:, i, j]),
            "bode": responses.bode_chart(speeds, gains[:, i, j], spectra, (i, j)),
        }
        for i, j in islice(np.ndindex(point.D.shape), MOST_PAIRS)
    ]


def _dynamics(model: LatentSSM, result: Evaluation) -> Json:
    """The analysis of the field, or why there is none. No model goes without its report for it."""
    if model.spec.solver == "discrete":
        return {"problem": "the discrete predictor has no continuous-time field"}
    try:
        analysis, pairs, poles = analyse(model), [], None
        for point in analysis.equilibria[:1]:
            named = model.readout is not None or model.decodable("vector")
            system = point.in_units() if named else point
            pairs = _responses(model, system, result)
            poles = responses.pole_zero_chart(system, model.dt)
    except (ValueError, LookupError, RuntimeError, ArithmeticError) as error:
        return {"problem": f"{type(error).__name__}: {error}"}
    rates = analysis.contraction_rates
    return {
        "problem": None,
        "pairs": pairs,
        "poles": poles,
        "rates": rates if model.spec.field.kind != "linear" else None,  # which has but one
        "contracting": float(np.mean(rates > 0)),
        "median_rate": float(np.median(rates)),
        "equilibria": [
            {"place": _place(model, point), "action": point.action, "modes": point.modes}
            for point in analysis.equilibria
        ],
    }


def _place(model: LatentSSM, point: LinearModel) -> str:
    """An equilibrium in the user's own terms where there are any."""
    values = {f"state {i}": value for i, value in enumerate(point.state)}
    if model.readout is not None or model.decodable("vector"):
        values = dict(zip(point.in_units().output_names, point.in_units().output, strict=True))
    named = list(values.items())[:MOST_CHARTS]
    return ", ".join(
        f"{name} = {value:.8g}" if abs(value) >= 1e6 else f"{name} = {figure(float(value))}"
        for name, value in named
    )
