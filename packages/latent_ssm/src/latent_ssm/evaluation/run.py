"""`evaluate`: from a model and data to an `Evaluation`."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

from latent_ssm.data import splits
from latent_ssm.data.matching import match
from latent_ssm.data.missing import without_silences
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.errors import DataError, LatentSSMError
from latent_ssm.evaluation import curves, diagnosis, lookup, windows
from latent_ssm.evaluation.baseline import own_excerpt
from latent_ssm.evaluation.held_out import divide, with_histories
from latent_ssm.evaluation.results import LEVEL, ErrorCurve, Evaluation, Scope, figure, percent
from latent_ssm.evaluation.simulation import simulate
from latent_ssm.evaluation.verdict import failure, judge
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.extrapolation import beyond_data
from latent_ssm.model.readout import Readout
from latent_ssm.training.inputs import input_effects

READOUT_STEPS = 600
FEWEST_FORECASTS = 2  # end to end, in data that can show a model to have failed
RUNAWAY = 100.0  # times the largest state that the data shows
MOST_HELD = 0.25  # of the forecasts may end at the model's bounds before they count as diverged


@torch.no_grad()
def evaluate(model: LatentSSM, data: Trajectories) -> Evaluation:
    """Score open-loop forecasts on the part of `data` that `model` did not train on."""
    was_training = model.training
    try:
        with np.errstate(all="ignore"):  # a diverged model is a result
            return _evaluate(model.eval(), match(model.description, data))
    finally:
        model.train(was_training)


def _evaluate(model: LatentSSM, data: Trajectories) -> Evaluation:
    if not model.samples:
        raise LatentSSMError("This model is untrained. Pass it to `fit` first.")
    seen, held = divide(model, data)
    seen = without_silences(seen, model.longest_silence)
    notes = [
        "Scored only on the part of the data that training left out. That includes the validation "
        "part, which may have chosen the model, so expect fresh data to score a little worse."
        if len(seen)
        else "None of these episodes is one that the run trained on."
    ]
    longest, held = held.lengths.max(initial=0), with_histories(model, held, data)
    whole, held = held, without_silences(held, model.longest_silence)
    if (unread := whole.lengths.sum() - held.lengths.sum()) > 0:
        longest = held.lengths.max(initial=0)
        notes.append(
            f"{unread:,} observations are left out, where a sensor is not read for over "
            f"{model.longest_silence} in a row."
        )
    if not windows.horizon_for(model, held):
        raise DataError(
            f"Nothing to score: the longest stretch that the run did not train on has {longest} "
            f"observations, and a forecast needs {model.history + model.timing.stride}. Give "
            "fresh or longer recordings." + f" {notes[-1]}" * bool(unread)
        )
    readout, labelled, held = _readout(model, seen, held, notes)
    horizon, pace = windows.horizon_for(model, held), windows.pace_for(model, held)
    if horizon < windows.HORIZON:
        notes.append(f"The stretches are short, so forecasts stop after {horizon} step(s).")
    sample = windows.encode(model, held, windows.sample_rows(model, held, pace * horizon), pace)
    stride = int(np.median(sample.rows[:, 1] - sample.rows[:, 0]))
    if stride > 1:
        notes.append(f"One step spans {stride} observations.")
    forecasts = windows.Forecasts(model, held, sample)
    notes += filter(None, [beyond_data(model, sample.codes, forecasts.steps.actions)])

    found = _label_curves(model, readout, labelled, held, sample.rows, forecasts.states)
    found += curves.sensor_curves(model, held, sample, forecasts.codes)
    frames, examples = curves.frame_curves(model, held, sample, forecasts.codes)
    found += frames
    unexplained = None
    if model.learned_streams:
        table = lookup.make_table(model, held, sample)
        unexplained = lookup.unexplained_share(model, held, table)
        if not model.can_decode:
            known = _sample(model, seen)
            reference = table if known is None else lookup.make_table(model, seen, known)
            found += filter(None, [lookup.lookup_curve(table, reference, forecasts.codes)])
    latent = curves.vector_curve(
        "coordinates", "latent", sample.codes.numpy(), forecasts.codes.numpy()
    )
    found.append(latent)

    state = diagnosis.check_state(model, sample, forecasts, latent, unexplained)
    excerpt = own_excerpt(model, seen) if model.decodable("vector") else None
    simulation = simulate(model, held, excerpt)
    diverged_share = _diverged_share(model, sample.states, forecasts.states)
    seconds = np.median(curves.seconds_ahead(held, sample.rows), axis=0)
    if not model.metrics.get("steps"):
        verdict = failure("The model is untrained.", "Its run records no training step.")
    elif diverged_share:
        verdict = failure(
            "The model's forecasts diverge.",
            f"{percent(diverged_share)} of them run away within {figure(seconds[-1])} s. Train for "
            "longer, on data that covers these states and inputs.",
        )
    elif state.collapsed:
        verdict = failure("The model has collapsed.", "It gives one state for every observation.")
    else:
        brief = held.steps < FEWEST_FORECASTS * (model.history + stride * horizon)
        verdict = judge(found, float(seconds[-1]), simulation, input_effects(model), brief)
    if stopped := model.metrics.get("stopped_early"):
        verdict.reasons.append(f"Training ended early because {stopped}.")
    part: Literal["validation", "fresh"] = "validation" if len(seen) else "fresh"
    driven = model.description.actions.size
    return Evaluation(
        verdict,
        Scope(part, len(held), len(sample.rows), horizon, stride, notes),
        seconds,
        found,
        diverged_share,
        simulation,
        state,
        diagnosis.check_inputs(model, sample, forecasts, latent) if driven else None,
        dict(model.metrics),
        examples,
        excerpt,
    )


def _diverged_share(model: LatentSSM, encoded: Tensor, forecast: Tensor) -> float:
    """Of forecasts [B, H, D] that run away or, if they are many, that meet the model's bounds."""
    bound = RUNAWAY * max(1.0, float(encoded.abs().max()))
    away = float((~(forecast.abs() < bound)).flatten(1).any(1).float().mean())
    low, high = model.bounds.cpu()
    # A saturated sensor's coordinate rightly rests at its bound.
    outside = ((forecast <= low) | (forecast >= high)) & model.sensor_limits().isinf().all(0)
    held = float(outside.flatten(1).any(1).float().mean())
    return max(away, held * (held > MOST_HELD))


def _sample(model: LatentSSM, data: Trajectories) -> windows.Encoded | None:
    horizon = windows.horizon_for(model, data)
    return (
        windows.encode(model, data, windows.sample_rows(model, data, horizon)) if horizon else None
    )


def _readout(
    model: LatentSSM, seen: Trajectories, held: Trajectories, notes: list[str]
) -> tuple[Readout | None, dict[int, tuple[int, float | None]], Trajectories]:
    """A readout; for each label of the data, its output and period; and what is left to score."""
    labels = held.description.labels
    own = {label.name: (i, label.period) for i, label in enumerate(model.description.labels)}
    shared = {
        i: (own[label.name][0], own[label.name][1] or label.period)
        for i, label in enumerate(labels)
        if label.name in own
    }
    if not labels or (shared and model.readout is not None):
        return model.readout, shared, held
    source, where = seen, "the part that the run trained on"
    if not windows.horizon_for(model, seen):
        source, rest = splits.split(held, 0.5, model.history + model.timing.stride)
        if not (windows.horizon_for(model, source) and windows.horizon_for(model, rest)):
            notes.append("The labels are not scored: the data is too short to fit a readout too.")
            return None, {}, held
        held, where = rest, "one half of the data, and only the other half is scored"
    sample = _sample(model, source)
    assert sample is not None
    values = torch.from_numpy(source.labels[sample.rows.ravel()])
    readout = Readout(model.state_size, [label.period for label in labels])
    if sample.states.isfinite().all():
        readout.fit(sample.states.flatten(0, 1), values, READOUT_STEPS)
    notes.append(f"The run has no readout for these labels, so one was fitted on {where}.")
    return readout, {i: (i, label.period) for i, label in enumerate(labels)}, held


def _label_curves(
    model: LatentSSM,
    readout: Readout | None,
    labelled: dict[int, tuple[int, float | None]],
    data: Trajectories,
    rows: np.ndarray,
    forecast: Tensor,
) -> list[ErrorCurve]:
    if readout is None:
        return []
    true, predicted, labels = data.labels[rows], readout(forecast).numpy(), data.description.labels
    widths = model.band_widths(curves.seconds_ahead(data, rows), LEVEL).get("labels")
    found = []
    for i, (output, period) in labelled.items():
        half = widths[..., output] if readout is model.readout and widths is not None else None
        values = true[..., i], predicted[..., output]
        found.append(curves.column_curve(labels[i].name, "label", *values, period, half))
    return found
