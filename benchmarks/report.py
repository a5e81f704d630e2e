"""Tables and a plot of the results in a folder."""

import json
import statistics
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from benchmarks.jobs import OURS, Result

NAMES = {"lewm": "LeWM", "deepsi": "deepSI", "jax-sysid": "jax-sysid", "linear": "linear ARX"}
RUN = ["method", "threads", "budget"]  # results alike in these differ in their seed alone


def overall_error(result: Result) -> float:
    """The geometric mean of a result's final scores."""
    return statistics.geometric_mean(result["curve"][-1]["scores"].values())


def _label(job: Result) -> str:
    # Whether a decoder is trained follows from the score, so it marks no variant.
    changes = ", ".join(f"{k}={v}" for k, v in job["settings"].items() if k != "decoder")
    if job["method"] == OURS:
        return f"{OURS} ({changes})" if changes else OURS
    return NAMES.get(job["method"], job["method"].replace("-", " "))


def points(folder: Path, system: str) -> tuple[pd.DataFrame, list[str]]:
    """A row for each scored model, and the scores' names. A failed run scores infinity."""
    rows, names = [], {}
    for path in sorted(folder.glob(f"{system}_*.json"), key=lambda path: path.stat().st_mtime):
        result = json.loads(path.read_text())
        job = result["job"]
        about = {"method": _label(job), "budget": job["seconds"], "failed": "failure" in result}
        about |= {key: job[key] for key in ("threads", "seed")}
        about |= {key: result.get(key, np.nan) for key in ("wall_seconds", "peak_mb")}
        for point in result["curve"]:
            rows.append(about | {"seconds": point["seconds"]} | point["scores"])
            names |= point["scores"]
    table = pd.DataFrame(rows)
    if rows:
        table.loc[table.failed, list(names)] = np.inf
        # A seed that was run again, say with a peer's new settings, counts once: the newest.
        table = table.drop_duplicates([*RUN, "seed", "seconds"], keep="last")
    return table, list(names)


def _cell(values: pd.Series) -> str:
    if values.isna().all():
        return ""
    return f"{values.median():.3g}" + (f" ({values.max():.3g})" if len(values) > 1 else "")


def write_tables(folder: Path, units: dict[str, str]) -> str:
    """Write tables.md, with a table for each system that has results, and return its text."""
    lines = ["Each cell is the median over the seeds, with the worst seed in brackets.", ""]
    for system, unit in units.items():
        table, names = points(folder, system)
        if table.empty:
            continue
        header = ["Method", "Budget (s)", "Threads", "Seeds", *names, "Took (s)", "Peak MB"]
        body = []
        final = table[table.seconds == table.budget]
        for (budget, method, threads), runs in final.groupby(["budget", "method", "threads"]):
            setup = [f"{budget:g}", str(threads), str(len(runs))] if budget else [""] * 3
            costs = [
                f"{runs[key].max():.0f}" if budget else "" for key in ("wall_seconds", "peak_mb")
            ]
            body.append([str(method), *setup, *(_cell(runs[name]) for name in names), *costs])
        rows = [header, ["---"] * len(header), *body]
        lines += [f"### {system}: {unit}", "", *(f"| {' | '.join(row)} |" for row in rows), ""]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tables.md").write_text(text := "\n".join(lines), encoding="utf-8")
    return text


def write_plot(folder: Path, system: str, unit: str) -> None:
    """Draw error against training time: the median, in a band from the best seed to the worst."""
    table, names = points(folder, system)
    names = [name for name in names if name.endswith("steps")]
    if not names:
        return
    figure = Figure(figsize=(3 * len(names), 3.8), layout="constrained")
    panels = figure.subplots(1, len(names), sharey=True, squeeze=False)[0]
    several = table.threads[table.budget > 0].nunique() > 1
    for axes, name in zip(panels, names, strict=True):
        for (method, threads), runs in table[table.budget > 0].groupby(["method", "threads"]):
            errors = runs.groupby("seconds")[name]
            label = f"{method}, threads: {threads}" if several else method
            (line,) = axes.plot(errors.median(), "o-", markersize=4, label=label)
            band = errors.min().index, errors.min(), errors.max()
            axes.fill_between(*band, color=line.get_color(), alpha=0.2, linewidth=0)
        references = table[table.budget == 0].groupby("method")[name].median()
        for (method, error), style in zip(references.items(), ["--", ":"], strict=False):
            axes.axhline(error, color="grey", linestyle=style, label=method)
        axes.set(title=name, xscale="log", yscale="log", xlabel="seconds of training")
        ticks = sorted(set(table.seconds) - {0})
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.set_xticks([], minor=True)
        axes.yaxis.set_major_formatter("{x:g}")
    panels[0].set_ylabel(unit)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(folder / f"{system}.png", dpi=120)
