"""`evaluate`: from a model and data to an `Evaluation`."""

import numpy as np
import torch
from torch import Tensor

from latent_ssm.data import splits
from latent_ssm.data.matching import match
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.errors import DataError
from latent_ssm.evaluation import curves, diagnosis, lookup, windows
from latent_ssm.evaluation.held_out import divide
from latent_ssm.evaluation.results import ErrorCurve, Evaluation, Scope
from latent_ssm.evaluation.simulation import simulate
from latent_ssm.evaluation.verdict import judge
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.readout import Readout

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
    seen, held, trained = divide(model, data)
    notes = [
        "Scored only on the part of the data that training left out. That includes the validation "
        "part, which may have chosen the model, so expect fresh data to score a little worse."
        if len(seen)
        else "None of these episodes is one that the run trained on."
    ]
    if not windows.horizon_for(model, held):
        raise DataError(
            f"Nothing to score: the longest stretch that the run did not train on has "
            f"{held.lengths.max(initial=0)} observations, and a forecast needs "
            f"{model.history + model.timing.stride}. Give fresh or longer recordings."
        )
    readout, labelled, held = _readout(model, seen, held, notes)
    horizon = windows.horizon_for(model, held)
    if horizon < windows.HORIZON:
        notes.append(f"The stretches are short, so forecasts stop after {horizon} step(s).")
    sample = windows.encode(model, held, windows.sample_rows(model, held, horizon))
    stride = int(np.median(sample.rows[:, 1] - sample.rows[:, 0]))
    if stride > 1:
        notes.append(f"One step spans {stride} observations.")
    forecast = windows.roll(model, sample.states[:, 0], sample.actions, sample.dts)
    path = torch.cat([sample.states[:, :1], forecast], 1)
    forecast_codes = model.output_along(forecast, sample.actions)

    found = _label_curves(readout, labelled, held, sample.rows, forecast)
    found += curves.sensor_curves(model, held, sample.rows, forecast)
    frames, examples = curves.frame_curves(model, held, sample.rows, path)
    found += frames
    if frames and any(encoder.masks_background for encoder in model.each_encoder):
        notes.append("The state leaves out the background, which adds to the pixel error.")
    unexplained = None
    if model.learned_streams:
        album = lookup.make_album(model, held, sample)
        unexplained = lookup.unexplained_share(model, held, album)
        if not model.can_decode:
            known = _sample(model, seen)
            reference = album if known is None else lookup.make_album(model, seen, known)
            found += filter(None, [lookup.lookup_curve(album, reference, forecast_codes)])
    latent = curves.vector_curve(
        "coordinates", "latent", sample.codes.numpy(), forecast_codes.numpy()
    )
    found.append(latent)

    state = diagnosis.check_state(model, sample, path, latent, unexplained)
    simulation = simulate(model, held, trained)
    bound = RUNAWAY * max(1.0, float(sample.states.abs().max()))
    diverged_share = float((~(path.abs() < bound)).flatten(1).any(1).float().mean())
    low, high = model.bounds.to(path.device)
    # A saturated sensor's coordinate rightly rests at its bound.
    outside = ((path <= low) | (path >= high)) & model.sensor_limits().isinf().all(0)
    held_share = float(outside.flatten(1).any(1).float().mean())
    diverged_share = max(diverged_share, held_share * (held_share > MOST_HELD))
    seconds = np.median(held.time[sample.rows[:, 1:]] - held.time[sample.rows[:, :1]], axis=0)
    verdict = judge(
        found,
        float(seconds[-1]),
        trained=bool(model.metrics.get("steps")),
        collapsed=state.collapsed,
        diverged_share=diverged_share,
        simulation=simulation,
        brief=held.steps < FEWEST_FORECASTS * stride * (model.timing.lags + horizon),
    )
    if stopped := model.metrics.get("stopped_early"):
        verdict.reasons.append(f"Training ended early because {stopped}.")
    return Evaluation(
        verdict,
        Scope("validation" if len(seen) else "fresh", len(held), len(path), horizon, stride, notes),
        seconds,
        found,
        diverged_share,
        simulation,
        state,
        diagnosis.check_inputs(model, sample, latent) if model.description.actions.size else None,
        dict(model.metrics),
        examples,
    )


def _sample(model: LatentSSM, data: Trajectories) -> windows.Sample | None:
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
    readout: Readout | None,
    labelled: dict[int, tuple[int, float | None]],
    data: Trajectories,
    rows: np.ndarray,
    forecast: Tensor,
) -> list[ErrorCurve]:
    if readout is None:
        return []
    true, predicted, labels = data.labels[rows], readout(forecast).numpy(), data.description.labels
    return [
        curves.column_curve(labels[i].name, "label", true[..., i], predicted[..., output], period)
        for i, (output, period) in labelled.items()
    ]
