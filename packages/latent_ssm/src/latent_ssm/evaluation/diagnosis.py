"""Whether the state has the right size, and how much the forecasts owe to the inputs."""

from typing import cast

import numpy as np
import torch
from torch import Tensor

from latent_ssm.evaluation import windows
from latent_ssm.evaluation.curves import vector_curve
from latent_ssm.evaluation.results import ErrorCurve, InputCheck, Judgement, StateCheck, percent
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.gaps import bridged
from latent_ssm.training.inputs import input_effects

COLLAPSED_SPREAD = 1e-3
SHARE_IN_USE = 0.005
SPARE_ABOVE = 0.99  # of a coordinate's variance, explained by the others
MISSING_ABOVE = 0.3  # of the residuals or the observations, which the state should have explained
NOTABLE_ERROR = 0.1  # of the baseline's; smaller residuals are not worth a larger state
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


def residual_from_history(residuals: Tensor, known: Tensor, past: Tensor) -> float | None:
    """How much more of `residuals` [B, Q] the `past` [B, F] predicts than what is `known` does."""
    curved, misses = _curved(known.numpy()), residuals.numpy()
    before = explained(curved, misses)
    after = explained(np.hstack([curved, _standardised(past.numpy())]), misses)
    return None if before is None or after is None else max(0.0, after - before)


def check_state(
    model: LatentSSM,
    sample: windows.Encoded,
    forecasts: windows.Forecasts,
    latent: ErrorCurve,
    unexplained: float | None,
) -> StateCheck:
    plan, codes = model.spec, _thinned(bridged(sample.codes))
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
    early = min(4, forecasts.codes.shape[1])
    applied = forecasts.at_steps(forecasts.steps.actions)[:, :early].flatten(1)
    known = torch.cat([sample.states[:, 0], forecasts.steps.actions[:, 0], applied], 1)
    true = sample.codes[:, early]
    residuals = (forecasts.codes[:, early - 1] - true).masked_fill(true.isnan(), 0)
    history = residual_from_history(
        residuals, known, sample.past[:, :: 1 + sample.past.shape[1] // 128]
    )

    small, larger = [], "hidden_states" if model.layout.velocities else "order"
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
            f"state does. Train for longer, or raise {larger}."
        )
    large = (
        f"Of the {len(learned)} learned coordinates, the other coordinates determine {len(spare)}, "
        "so fewer may do as well. An angle that goes all the way round rightly takes two, and is "
        "not counted."
    )
    judgement: Judgement = "too small" if small or collapsed else "too large" if spare else "fits"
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
        forecast_paths=torch.cat([sample.states[:, :1], forecasts.states], 1).numpy(),
    )


def check_inputs(
    model: LatentSSM, sample: windows.Encoded, forecasts: windows.Forecasts, latent: ErrorCurve
) -> InputCheck:
    """The answer is the run's own. The figures show what the inputs do in this data."""
    # The window half the sample away overlaps least. A few windows overlap anyway, so time runs
    # backwards too.
    actions = forecasts.steps.actions
    codes = forecasts.under(actions.roll(len(actions) // 2, 0).flip(1)).codes
    shuffled = vector_curve("", "latent", sample.codes.numpy(), codes.numpy()).model
    applied = actions[:, 0].numpy()
    states = model.without_input_lags(sample.states[:, 0]).numpy()
    effects = list(input_effects(model))
    return InputCheck(
        error=latent.model,
        shuffled_error=shuffled,
        shuffled_ratio=float(shuffled.sum() / latent.model.sum()),
        predictable_from_state=explained(_curved(states), _standardised(applied)),
        learned=all(e.reliable for e in effects) and any(e.status == "learned" for e in effects),
        findings=[effect.sentence for effect in effects],
        each=effects,
    )
