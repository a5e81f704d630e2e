"""Whether the state has the right size, and whether the inputs' effect was learned."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from latent_ssm.evaluation import windows
from latent_ssm.evaluation.curves import vector_curve
from latent_ssm.evaluation.results import ErrorCurve, InputCheck, StateCheck, figure, percent
from latent_ssm.model.api import LatentSSM

COLLAPSED_SPREAD = 1e-3
SHARE_IN_USE = 0.005
SPARE_ABOVE = 0.99  # of a coordinate's variance, explained by the others
MISSING_ABOVE = 0.3  # of the residuals or the observations, which the state should have explained
NOTABLE_ERROR = 0.1  # of the baseline's; smaller residuals are not worth a larger state
SHUFFLED_ABOVE = 1.2
FEEDBACK_ABOVE = 0.9
FOLDS, FEWEST_ROWS, MOST_ROWS, WAVES = 4, 48, 2000, 64


def _standardised(values: np.ndarray) -> np.ndarray:
    centred = values.astype(np.float64) - values.mean(0)
    return centred / np.maximum(centred.std(0), 1e-9)


def _curved(values: np.ndarray) -> np.ndarray:
    """The columns with random cosines of them, so that a linear fit can bend."""
    values, generator = _standardised(values), np.random.default_rng(0)
    directions = generator.normal(size=(values.shape[1], WAVES)) / np.sqrt(values.shape[1])
    return np.hstack([values, np.cos(values @ directions + generator.uniform(0, 7, WAVES))])


def explained(features: np.ndarray, targets: np.ndarray) -> float | None:
    """The share of the variance of `targets` [N, n] that ridge regression predicts.

    Folds are contiguous, since neighbouring windows overlap.
    """
    variance = targets.var(0).sum()
    if len(targets) < FEWEST_ROWS or not 0 < variance < np.inf or not np.isfinite(features).all():
        return None
    penalties = np.array([1e-6, 1e-4, 1e-2, 1.0]) * len(targets)
    missed = np.zeros(len(penalties))
    for fold in np.array_split(np.arange(len(targets)), FOLDS):
        x, y = np.delete(features, fold, 0), np.delete(targets, fold, 0)
        left, sizes, right = np.linalg.svd(x - x.mean(0), full_matrices=False)
        projected, weights = (features[fold] - x.mean(0)) @ right.T, left.T @ (y - y.mean(0))
        for i, penalty in enumerate(penalties):
            guess = (projected * (sizes / (sizes**2 + penalty))) @ weights + y.mean(0)
            missed[i] += np.square(guess - targets[fold]).sum()
    return max(0.0, float(1 - missed.min() / len(targets) / variance))


def _thinned(values: Tensor) -> np.ndarray:
    rows = values.flatten(0, 1).numpy()
    return rows[:: -(-len(rows) // MOST_ROWS)]


def spare_coordinates(codes: np.ndarray, candidates: list[int]) -> list[int]:
    """Those of the `candidates` that the rest of `codes` [N, Q] determine, last first.

    An angle that goes round keeps its two: neither a cosine nor a sine determines the other.
    """
    kept = list(range(codes.shape[1]))
    for index in sorted(candidates, reverse=True):
        others = [i for i in kept if i != index]
        if others and (explained(_curved(codes[:, others]), codes[:, [index]]) or 0) > SPARE_ABOVE:
            kept = others
    return [index for index in range(codes.shape[1]) if index not in kept]


def _residual_from_history(sample: windows.Sample, forecast: Tensor) -> float | None:
    """How much more of an early residual the history predicts than the state and inputs do."""
    step = min(4, forecast.shape[1])
    true = sample.codes[:, step]
    residuals = (forecast[:, step - 1, : true.shape[1]] - true).numpy()
    known = _curved(
        torch.cat([sample.states[:, 0], sample.actions[:, :step].flatten(1)], 1).numpy()
    )
    before = explained(known, residuals)
    after = explained(np.hstack([known, _standardised(sample.past.numpy())]), residuals)
    return None if before is None or after is None else max(0.0, after - before)


def check_state(
    model: LatentSSM,
    sample: windows.Sample,
    path: Tensor,
    latent: ErrorCurve,
    unexplained: float | None,
) -> StateCheck:
    plan, codes = model.spec, _thinned(sample.codes)
    states = np.nan_to_num(_thinned(sample.states), posinf=0, neginf=0).astype(np.float64)
    variances = np.linalg.eigvalsh(np.atleast_2d(np.cov(states.T)))[::-1].clip(0)
    shares = variances / max(variances.sum(), 1e-30)
    learned = {
        i
        for stream in model.learned_streams
        for i in range(plan.coordinates)[model.coordinates_of(stream)]
    }
    collapsed = bool(learned) and not codes[:, sorted(learned)].std(0).max() > COLLAPSED_SPREAD
    spare = [] if collapsed else spare_coordinates(codes, sorted(learned))
    history = _residual_from_history(sample, path[:, 1:])

    small = []
    if (found := cast(int, plan.findings.get("coordinates_found", 0))) > len(learned):
        small.append(
            f"The data showed {found} coordinates, and the model has {plan.coordinates}. "
            f"Set coordinates = {found}."
        )
    if (unexplained or 0) > MISSING_ABOVE:
        small.append(
            f"Observations with equal coordinates still differ by {percent(unexplained)} of their "
            "variance. If what differs is part of the machine, raise coordinates."
        )
    if (history or 0) > MISSING_ABOVE and (latent.ratio or 0) > NOTABLE_ERROR:
        small.append(
            f"The history predicts {percent(history)} of the forecast residuals beyond what the "
            "state does. Train for longer, or raise hidden_states."
        )
    large = (
        f"Of the {len(learned)} learned coordinates, the other coordinates determine {len(spare)}, "
        "so fewer may do as well. An angle that goes all the way round rightly takes two, and is "
        "not counted."
    )
    judgement: Any = "too small" if small or collapsed else "too large" if spare else "fits"
    findings = small + [large] * bool(spare)
    if collapsed:
        findings = ["The coordinates are the same for every observation: the model has collapsed."]
    return StateCheck(
        size=model.state_size,
        dimensions_in_use=0 if collapsed else int((shares > SHARE_IN_USE).sum()),
        variance_shares=shares,
        collapsed=collapsed,
        spare_coordinates=spare,
        residual_from_history=history,
        unexplained_by_state=unexplained,
        judgement=judgement,
        findings=findings or ["Nothing suggests that the state is too small or too large."],
        paths=sample.states.numpy(),
        forecast_paths=path.numpy(),
    )


def check_inputs(model: LatentSSM, sample: windows.Sample, latent: ErrorCurve) -> InputCheck:
    # The window half the sample away overlaps least. A few windows overlap anyway, so time runs
    # backwards too.
    others = sample.actions.roll(len(sample.actions) // 2, 0).flip(1)
    size = sample.codes.shape[-1]
    forecast = windows.roll(model, sample.states[:, 0], others, sample.dts)[..., :size]
    shuffled = vector_curve("", "latent", sample.codes.numpy(), forecast.numpy()).model
    ratio = float(shuffled.sum() / latent.model.sum())
    # Hidden states are left out: they remember the last input, which is no sign of feedback.
    visible = model.without_input_lags(sample.states[:, :-1])
    applied = _thinned(sample.actions)
    varied = applied[:, np.ptp(applied, axis=0) > 0]
    feedback = explained(_curved(_thinned(visible)), _standardised(varied))
    learned = bool(varied.size) and ratio > SHUFFLED_ABOVE
    if not varied.size:
        effect = "The inputs are constant in this data, so their effect cannot be checked."
    elif learned:
        effect = (
            f"The inputs' effect was learned: the error is {figure(ratio)} times as large with "
            "another window's inputs."
        )
    else:
        effect = (
            "The inputs' effect was not learned, or is small: another window's inputs give about "
            "the same error. Record with stronger, more varied inputs."
        )
    findings = [effect]
    if feedback is not None and feedback > FEEDBACK_ABOVE:
        findings.append(
            f"{percent(feedback)} of the inputs' variance follows from the state, as under "
            "feedback or when they change slowly. Their effect is then hard to tell from the "
            "machine's own motion: add random excitation before using the model for control."
        )
    elif feedback is not None:
        findings.append(
            f"{percent(feedback)} of the inputs' variance follows from the state, which leaves "
            "enough free to tell their effect from the machine's own motion."
        )
    return InputCheck(latent.model, shuffled, ratio, feedback, learned, findings)
