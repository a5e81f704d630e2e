"""The report's charts. Names from the user's files go in the captions around them, as text."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import TightLayoutEngine
from matplotlib.ticker import MaxNLocator

from latent_ssm.evaluation.results import LEVEL, ErrorCurve, InputCheck, StateCheck, Trace
from latent_ssm.files import Json, Purpose, StrPath, replacing

MODEL, TRUE, BASELINE, FAINT = "#1f6fb2", "#20262e", "#d9701a", "#8a94a0"
BAND = "#d6e8f8"
SIZE, TALL = (4.4, 2.9), (4.4, 3.5)
PATHS_SHOWN = 20
STYLE = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "latent-ssm",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": FAINT,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.limits": (-3, 8),
    "axes.formatter.useoffset": False,  # an offset would be printed over the legend
    "grid.color": "#e9ecf0",
    "legend.frameon": False,
    "legend.fontsize": 9,
    "legend.columnspacing": 0.8,
    "legend.handlelength": 1.2,
    "legend.handletextpad": 0.4,
    "savefig.dpi": 200,
}


@contextmanager
def drawing() -> Iterator[None]:
    """Charts are made inside this, whatever the user's own matplotlib settings are."""
    with style.context(["default", STYLE]), np.errstate(all="ignore"):
        yield


def data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _laid_out(figure: Figure) -> Figure:
    """In one pass. A figure that keeps its layout engine is measured three times when saved."""
    TightLayoutEngine(pad=0.4).execute(figure)
    return figure


def embedded(figure: Figure) -> str:
    buffer = io.BytesIO()
    _laid_out(figure).savefig(
        buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type"))
    )
    return data_uri(buffer.getvalue(), "svg+xml")


def new_chart(xlabel: str, ylabel: str, size: tuple[float, float] = SIZE) -> tuple[Figure, Axes]:
    figure = Figure(size)
    return figure, figure.add_subplot(xlabel=xlabel, ylabel=ylabel)


def add_legend(axes: Axes, columns: int = 3) -> None:
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, borderaxespad=0.1)


def _logarithmic(axes: Axes) -> None:
    """Use a log scale where the lines span enough for it to have ticks of its own."""
    values = np.concatenate([np.asarray(line.get_ydata(), float) for line in axes.lines])
    values = values[np.isfinite(values) & (values > 0)]
    if len(values) and values.max() > 30 * values.min():
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.tick_params(which="minor", left=False, labelleft=False)
    else:
        axes.set_ylim(bottom=0)


def error_curve(seconds: np.ndarray, curve: ErrorCurve) -> Figure:
    unit = f" ({curve.unit})" if curve.unit else ""
    figure, axes = new_chart("seconds ahead", curve.metric + unit)
    axes.plot(seconds, curve.model, ".-", color=MODEL, label="model")
    axes.plot(seconds, curve.hold_still, ".-", color=BASELINE, label="hold still")
    axes.plot(seconds, np.full(len(seconds), curve.constant), ":", color=FAINT, label="the mean")
    _logarithmic(axes)
    add_legend(axes)
    return figure


def shuffled_inputs(seconds: np.ndarray, check: InputCheck) -> Figure:
    figure, axes = new_chart("seconds ahead", "RMS error of coordinates")
    axes.plot(seconds, check.error, ".-", color=MODEL, label="recorded inputs")
    axes.plot(seconds, check.shuffled_error, ".-", color=BASELINE, label="shuffled inputs")
    _logarithmic(axes)
    add_legend(axes)
    return figure


def simulation(trace: Trace, channel: int, part: slice) -> Figure:
    figure = Figure(TALL)
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(3, 1.2))
    time, read = trace.time[part], ~np.isnan(trace.measured[part, channel])
    measured, dots = trace.measured[part, channel][read], {"ls": "", "marker": ".", "ms": 3}
    style = dots if read.mean() < 0.5 else {}  # a line would show readings that were never taken
    if trace.half_widths is not None:
        mean, half = trace.simulated[part, channel], trace.half_widths[part, channel]
        shade = {"color": BAND, "lw": 0, "rasterized": len(time) > 1000}
        top.fill_between(time, mean - half, mean + half, label=f"{LEVEL:.0%} band", **shade)
        bottom.fill_between(time, -half, half, **shade)
    if trace.linear is not None:
        top.plot(time, trace.linear[part, channel], color=BASELINE, lw=0.7, label="linear")
    top.plot(time[read], measured, color=TRUE, lw=1.6, label="measured", **style)
    top.plot(time, trace.simulated[part, channel], color="#3d9be9", lw=0.9, label="model")
    if read.any() and (
        reach := np.ptp(measured)
    ):  # a simulation that runs away must not flatten the rest
        low, high = top.get_ylim()
        top.set_ylim(max(low, measured.min() - reach), min(high, measured.max() + reach))
    bottom.plot(time[read], trace.residuals[part, channel][read], color=MODEL, lw=0.7, **style)
    bottom.set(xlabel="time (s)", ylabel="residual")
    top.margins(x=0)
    bottom.margins(x=0)
    bottom.locator_params("x", nbins=5)
    add_legend(top, 4)
    return figure


def correlations(values: np.ndarray, bound: float, first_lag: int) -> Figure:
    figure, axes = new_chart("lag (steps)", "correlation")
    lags = first_lag + np.arange(len(values))
    axes.axhspan(-bound, bound, color=BAND, lw=0)
    colours = [BASELINE if abs(value) > bound else MODEL for value in values]
    axes.vlines(lags, 0, values, colours, lw=3)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def orders(candidates: list[Json]) -> Figure:
    figure, axes = new_chart("states", "held-out error")
    tried = sorted((c for c in candidates if c["error"]), key=lambda c: (c["kind"], c["order"]))
    for kind, group in groupby(tried, lambda candidate: candidate["kind"]):
        axes.plot(
            *zip(*((c["order"], c["error"]) for c in group), strict=True), "o-", ms=4, label=kind
        )
    for best in (candidate for candidate in tried if candidate["chosen"]):
        axes.plot(best["order"], best["error"], "o", ms=12, mfc="none", color=TRUE, label="chosen")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if axes.lines:
        _logarithmic(axes)
        add_legend(axes, 2)
    return figure


def phase_portrait(state: StateCheck, across: int, up: int) -> Figure:
    figure, axes = new_chart(f"state {across}", f"state {up}")
    shown = slice(None, None, -(-len(state.paths) // PATHS_SHOWN))
    for paths, colour, width, label in (
        (state.paths, "#c3cad3", 2.4, "encoded"),
        (state.forecast_paths, MODEL, 0.7, "forecast"),
    ):
        # A NaN between the paths lifts the pen.
        joined = np.pad(paths[shown], ((0, 0), (0, 1), (0, 0)), constant_values=np.nan)
        x, y = joined[..., across].ravel(), joined[..., up].ravel()
        axes.plot(x, y, color=colour, lw=width, label=label)
        axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())
    add_legend(axes)
    return figure


def dimensions(state: StateCheck) -> Figure:
    figure, axes = new_chart("principal direction of the state", "share of variance (%)")
    numbers = np.arange(1, state.size + 1)
    colours = [MODEL if number <= state.dimensions_in_use else FAINT for number in numbers]
    axes.bar(numbers, 100 * state.variance_shares, color=colours)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def contraction(rates: np.ndarray) -> Figure:
    figure, axes = new_chart("contraction rate (1/s)", "states")
    axes.hist(rates[np.isfinite(rates)], bins=30, color=MODEL)
    axes.axvline(0, color=TRUE, lw=1)
    return figure


def validation(points: list[Json]) -> Figure:
    figure, axes = new_chart("training step", "validation error")
    for stage, group in groupby(points, lambda point: point["stage"]):
        pairs = [(p["step"], p["validation"]) for p in group if p["validation"] is not None]
        if pairs:
            axes.plot(*zip(*pairs, strict=True), ".-", ms=3, label=f" {stage[:24]}")
    if axes.lines:
        _logarithmic(axes)
        add_legend(axes, 2)
    return figure


def losses(points: list[Json]) -> Figure:
    figure, axes = new_chart("training step", "loss term")
    for name in dict.fromkeys(name for point in points for name in point["losses"]):
        values = [point["losses"].get(name, np.nan) for point in points]
        axes.plot([point["step"] for point in points], values, ".-", ms=2, lw=1, label=name)
    if axes.lines:
        if np.ptp(axes.get_ylim()) > 10:  # a narrower symlog axis has no ticks
            axes.set_yscale("symlog")
            axes.yaxis.set_major_formatter("{x:g}")
        add_legend(axes)
    return figure


def save_learning_curve(points: list[Json], path: StrPath) -> None:
    with drawing(), replacing(path, Purpose.PREVIEW) as scratch:
        _laid_out(validation(points)).savefig(scratch, format="png", dpi=150)
