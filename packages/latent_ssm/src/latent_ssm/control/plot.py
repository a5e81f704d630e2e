"""Draw a closed loop: outputs, inputs and their limits against time."""

import numpy as np
from matplotlib import style
from matplotlib.figure import Figure

from latent_ssm.control.closed_loop import Outcome
from latent_ssm.control.controller import Controller
from latent_ssm.files import Purpose, StrPath, replacing

MOST_PANELS = 6  # of outputs, and of inputs
STYLE = {
    "text.parse_math": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e9ecf0",
}
GOAL = {"color": "#20262e", "linestyle": "--", "linewidth": 1, "label": "goal"}
LIMIT = {"color": "#c0392b", "linestyle": ":", "label": "limit"}


def plot_loop(path: StrPath, controller: Controller, outcome: Outcome) -> None:
    """The outputs with a goal or a limit come first. With none, the distance to the goal does."""
    limits, actions = controller.limits, outcome.actions.reshape(len(outcome.actions), -1)
    times = controller.dt * np.arange(len(outcome.distances))
    series, output_limits = dict(outcome.outputs), controller.output_limits.given.values()
    names = [*outcome.targets, *(name for each in output_limits for name in each), *series]
    if not outcome.targets:
        names.insert(0, "distance to the goal")
        series[names[0]] = outcome.distances
    names = list(dict.fromkeys(names))[:MOST_PANELS]
    inputs = controller.model.description.actions.column_names[:MOST_PANELS]
    rows = len(names) + len(inputs)
    with style.context(["default", STYLE]):
        figure = Figure((8, 0.7 + 1.6 * rows), layout="constrained")
        panels = figure.subplots(rows, sharex=True)
        for panel, name in zip(panels, names, strict=False):
            panel.plot(times, series[name], color="#1f6fb2", label="output")
            if name in outcome.targets:
                panel.plot(times, outcome.targets[name], **GOAL)
            for limit in (each[name] for each in output_limits if name in each):
                panel.axhline(limit, **LIMIT)
            panel.set_ylabel(name)
        for index, (panel, name) in enumerate(zip(panels[len(names) :], inputs, strict=True)):
            commanded = limits.commanded[index]
            kind = ("#d9701a", "command") if commanded else ("#8a94a0", "disturbance")
            panel.stairs(
                actions[:, index], times, baseline=None, color=kind[0], label=kind[1], lw=1.5
            )
            for ends in (limits.low, limits.high) if commanded and not limits.discrete else ():
                panel.axhline(ends[index], **LIMIT)
            panel.set_ylabel(name)
        panels[-1].set_xlabel("seconds")
        entries = [zip(*panel.get_legend_handles_labels(), strict=True) for panel in panels]
        legend = {label: handle for each in entries for handle, label in each}
        figure.legend(legend.values(), legend, loc="outside upper center", ncols=5, frameon=False)
        with replacing(path, Purpose.CONTROL) as scratch:
            figure.savefig(scratch, dpi=110)
