"""Turn the figures into a plain answer. Only "good" counts as a success."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from latent_ssm.evaluation.results import ErrorCurve, Simulation, Verdict, figure, percent

GOOD_BELOW = 0.5  # of the baseline's error
USEFUL_BELOW = 0.8
WORSE_ABOVE = 1.05  # of holding still; the margin is for a channel of pure noise
LINEAR_WORKS = 30.0  # percent fit
MOST_NAMED = 4
SUBJECTS = {
    "label": "the labels",
    "sensor": "the sensors",
    "frames": "the decoded frames",
    "lookup": "the recorded observations nearest to each forecast",
    "latent": "the model's own coordinates",
}


def evidence(curves: Sequence[ErrorCurve]) -> list[ErrorCurve]:
    """The curves that the verdict rests on: the most direct that there are."""
    for kinds in (("label", "sensor", "frames"), ("lookup",), ("latent",)):
        if found := [curve for curve in curves if curve.kind in kinds]:
            return [curve for curve in found if curve.ratio is not None]
    return []


def judge(
    curves: Sequence[ErrorCurve],
    seconds: float,
    *,
    trained: bool,
    collapsed: bool,
    diverged_share: float,
    simulation: Simulation | None,
    brief: bool = False,
) -> Verdict:
    """`seconds` is how far the forecasts go. `brief` data holds only a few of them."""

    def verdict(status: Any, headline: str, *reasons: str) -> Verdict:
        return Verdict(status, status == "good", headline, list(reasons))

    used = evidence(curves)
    if not trained:
        return verdict("failed", "The model is untrained.", "Its run records no training step.")
    if diverged_share:
        return verdict(
            "failed",
            "The model's forecasts diverge.",
            f"{percent(diverged_share)} of them run away within {figure(seconds)} s. Train for "
            "longer, on data that covers these states and inputs.",
        )
    if not used:
        return verdict("failed", "Nothing moves in this data, so it cannot test the model.")
    if collapsed:
        return verdict(
            "failed", "The model has collapsed.", "It gives the same state for every observation."
        )

    ratios = {
        kind: float(np.mean(values))
        for kind in SUBJECTS
        if (values := [c.ratio for c in used if c.kind == kind and c.ratio is not None])
    }
    reasons = [
        f"On {SUBJECTS[kind]}, forecasts up to {figure(seconds)} s ahead have {percent(ratio)} of "
        "the error of holding still or of giving the mean, whichever is better."
        for kind, ratio in ratios.items()
    ]
    worse = [c.name for c in used if c.model.sum() > WORSE_ABOVE * c.hold_still.sum()]
    doubts = []
    if worse:
        more = f" and {len(worse) - MOST_NAMED} more" if len(worse) > MOST_NAMED else ""
        doubts.append(f"Holding still does better for {', '.join(worse[:MOST_NAMED])}{more}.")
    if "latent" in ratios:
        doubts.append(
            "No observation or label could be compared, and coordinates can be easy to predict "
            "while they miss the machine. Train with the decoder, or evaluate on more data."
        )
    if simulation is not None:
        sentence, doubtful = _on_simulation(simulation)
        (doubts if doubtful else reasons).append(sentence)
    if min(ratios.values()) > USEFUL_BELOW:
        if brief:
            advice = "So short a stretch stays near its own mean. Evaluate on a fresh recording."
            headline = "There is too little data to tell whether the model works."
            return verdict("partial", headline, *reasons, *doubts, advice)
        advice = "Train for longer, or record more data, with more varied motion and inputs."
        headline = "The model does not clearly beat holding still or giving the mean."
        return verdict("failed", headline, *reasons, *doubts, advice)
    if doubts or max(ratios.values()) > GOOD_BELOW:
        headline = "The model beats holding still, but only in part."
        return verdict("partial", headline, *reasons, *doubts)
    return verdict("good", "The model forecasts far better than holding still.", *reasons)


def _on_simulation(simulation: Simulation) -> tuple[str, bool]:
    """A sentence, and whether it casts doubt on the model.

    No model can simulate a chaotic machine for long, so a poor fit counts against this one only
    where a linear model shows that better can be done.
    """
    if simulation.diverged:
        return "The free simulation diverges, as only that of an unstable machine should.", True
    fit, linear = (
        float(np.mean(known)) if (known := [f for f in fits if f is not None]) else None
        for fits in zip(
            *((c.fit_percent, c.linear_fit_percent) for c in simulation.channels), strict=True
        )
    )
    if fit is None:
        return "The sensors are constant, so the free simulation shows nothing.", False
    text = f"In free simulation the sensors' mean fit is {figure(fit, '%')}"
    if linear is not None:
        text += f", and a linear model's is {figure(linear, '%')}"
    if fit <= 0:
        return f"{text}: trust this model for short forecasts only.", (linear or 0) > LINEAR_WORKS
    return text + (": the linear model serves as well." if (linear or 0) >= fit else "."), False
