"""Turn the figures into a plain answer. Only "good" counts as a success."""

from collections.abc import Sequence
from typing import NamedTuple

from latent_ssm.evaluation.results import (
    ChannelScore,
    ErrorCurve,
    Simulation,
    Status,
    Verdict,
    figure,
    percent,
)
from latent_ssm.model.effects import InputEffect

GOOD_BELOW = 0.5  # of the baseline's error
USEFUL_BELOW = 0.8
GOOD_FIT = 75.0  # percent
BEATEN_TIMES, BEATEN_POINTS = 1.5, 5.0  # in RMSE and in fit, by the linear model
LINEAR_WORKS = 30.0  # percent fit
FEWEST_SAMPLES = 20
MOST_NAMED = 4
SUBJECTS = {
    "label": "the labels",
    "sensor": "the sensors",
    "frames": "the decoded frames",
    "lookup": "the recorded observations nearest to each forecast",
    "latent": "the model's own coordinates",
}


class Output(NamedTuple):
    """One quantity that the verdict rests on."""

    curve: ErrorCurve
    ratio: float
    simulated: ChannelScore | None
    limit: float  # of the ratio

    @property
    def fit(self) -> float:
        return (self.simulated and self.simulated.fit_percent) or 0.0

    @property
    def forecasts(self) -> bool:
        return self.ratio <= self.limit or self.fit >= GOOD_FIT

    def fault(self, driven: bool) -> str | None:
        """Why it does not pass. No model can simulate an unstable or chaotic machine for long, so
        a poor fit counts only where the model itself says that its inputs settle the outcome.
        """
        name, score = self.curve.name, self.simulated
        fits = f"{name} fits {figure(self.fit, '%')} in free simulation"
        if score and score.linear_rmse is not None and score.linear_fit_percent is not None:
            linear = score.linear_fit_percent
            clearly = score.rmse > BEATEN_TIMES * score.linear_rmse
            if clearly and linear > max(LINEAR_WORKS, self.fit + BEATEN_POINTS):
                return (
                    f"{fits}, and a linear model fits {figure(linear, '%')}. Train for longer, or "
                    'set field = "linear".'
                )
        if not self.forecasts:
            also = f", and it fits {figure(self.fit, '%')} in free simulation" * bool(score)
            return f"Forecasts of {name} have {percent(self.ratio)} of the baseline's error{also}."
        if score and score.fit_percent is not None and score.forgets and driven:
            return None if self.fit >= GOOD_FIT else f"{fits}, where {GOOD_FIT:g}% is needed."
        return None


def evidence(curves: Sequence[ErrorCurve], simulation: Simulation | None) -> list[Output]:
    """The most direct that there is, leaving out what never moves."""
    scores = iter(simulation.channels if simulation else [])
    paired = [(c, next(scores, None) if c.kind == "sensor" else None) for c in curves]
    # Where labels tell of the machine, its frames may well hold things that are no part of it.
    limits = {"frames": 1.0} if any(c.kind == "label" for c in curves) else {}
    for kinds in (("label", "sensor", "frames"), ("lookup",), ("latent",)):
        if found := [(curve, score) for curve, score in paired if curve.kind in kinds]:
            return [
                Output(
                    c,
                    min(c.ratio, c.steadied_ratio or c.ratio),
                    score,
                    limits.get(c.kind, GOOD_BELOW),
                )
                for c, score in found
                if c.ratio is not None
            ]
    return []


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
    return ", ".join(names[:MOST_NAMED]) + more


def failure(headline: str, *reasons: str) -> Verdict:
    return Verdict("failed", False, headline, list(reasons), [], {})


def judge(
    curves: Sequence[ErrorCurve],
    seconds: float,
    simulation: Simulation | None = None,
    inputs: Sequence[InputEffect] = (),
    brief: bool = False,
) -> Verdict:
    """`seconds` is how far the forecasts go. `brief` data holds only a few of them."""
    outputs = evidence(curves, simulation)
    if not outputs:
        return failure("Nothing moves in this data, so it cannot test the model.")
    judged = [(output.curve.name, output.fault(bool(inputs))) for output in outputs]
    faults = [(name, fault) for name, fault in judged if fault]
    failing, unsure = [name for name, _ in faults], [e for e in inputs if not e.reliable]
    doubts = [effect.sentence for effect in unsure[:MOST_NAMED]]
    doubts += [fault for _, fault in faults[:MOST_NAMED]]
    if outputs[0].curve.kind == "latent":
        doubts.append(
            "No observation or label could be compared, and coordinates can be easy to predict "
            "while they miss the machine. Train with the decoder, or evaluate on more data."
        )
    if simulation and simulation.diverged:
        doubts.append("The free simulation diverges, as only that of an unstable machine should.")

    if scant := simulation is not None and simulation.samples < FEWEST_SAMPLES:
        doubts.append("So few samples were scored that luck may decide. Evaluate on more data.")

    sound = not (unsure or scant) and outputs[0].curve.kind != "latent"
    uses = {f"Forecasts of up to {figure(seconds)} s": sound and all(x.forecasts for x in outputs)}
    if scored := [x for x in outputs if x.simulated and x.simulated.fit_percent is not None]:
        uses["Long simulations"] = not doubts and all(x.fit >= GOOD_FIT for x in scored)
    if inputs:
        uses["Control"] = not doubts and any(effect.status == "learned" for effect in inputs)

    status: Status = "partial"
    if all(x.ratio > USEFUL_BELOW and not x.forecasts for x in outputs):
        headline = "There is too little data to tell whether the model works."
        advice = "So short a stretch stays near its own mean. Evaluate on a fresh recording."
        if not brief:
            status, headline = (
                "failed",
                "The model does not clearly beat holding still or the mean.",
            )
            advice = "Train for longer, or record more data, with more varied motion and inputs."
        doubts += [advice] * (not unsure)
    elif unsure:
        headline = f"The effect of {_listed([e.name for e in unsure])} cannot be relied on."
    elif failing:
        headline = f"The model falls short on {_listed(failing)}."
    elif doubts:
        headline = "The model beats holding still, but only in part."
    else:
        status, headline = "good", "The model forecasts far better than holding still."
    reasons = doubts + _figures(outputs, scored, seconds)
    return Verdict(status, status == "good", headline, reasons, failing, uses)


def _figures(outputs: list[Output], simulated: list[Output], seconds: float) -> list[str]:
    sentences = []
    shaken = any(output.ratio != output.curve.ratio for output in outputs)
    steadied = ", on thumbnails with the camera's shake taken out" * shaken
    for kind, subject in SUBJECTS.items():
        if ratios := [output.ratio for output in outputs if output.curve.kind == kind]:
            sentences.append(
                f"On {subject}, forecasts up to {figure(seconds)} s ahead have "
                f"{'at most ' * (len(ratios) > 1)}{percent(max(ratios))} of the error of holding "
                f"still or of giving the mean, whichever is better{steadied * (kind == 'frames')}."
            )
    if simulated:
        worst = min(simulated, key=lambda output: output.fit)
        which = f"lowest fit, that of {worst.curve.name}," if len(simulated) > 1 else "fit"
        sentences.append(f"In free simulation the {which} is {figure(worst.fit, '%')}.")
    return sentences
