"""The one answer, for each input, to whether the data shows its effect and the model has it."""

from typing import get_args

import numpy as np
import torch
from torch import Tensor

from latent_ssm.model.api import LatentSSM
from latent_ssm.model.effects import Fault, InputEffect, Status
from latent_ssm.training.excitation import Log, find_faults
from latent_ssm.training.pool import Pool

LEAST_RATIO = 1.1  # by which forecasts must get worse when they are given wrong values
LEAST_EFFECT = 0.005  # of a coordinate's spread
NOTABLE_ERROR = 0.1  # likewise
FOLLOWS = 0.4  # the correlation of errors with an input whose effect was missed
STANDARD_ERRORS = 4.0
MOST_STEPS = 400


def input_effects(model: LatentSSM) -> tuple[InputEffect, ...]:
    """One for each input of a trained model. A run that stores none is judged on its samples."""
    if model.spec.input_effects is None and model.samples:
        states, actions = model.samples["states"], model.samples["actions"]
        readings, lengths = model.without_input_lags(states), np.array([len(states)])
        inputs = actions.argmax(1, keepdim=True) if model.description.actions.discrete else actions
        _judge(model, Log(readings.double().numpy(), inputs.double().numpy(), lengths))
    return model.spec.input_effects or ()


def judge_inputs(model: LatentSSM, training: Pool) -> None:
    """Store the answer in a model that was just fitted, and whose samples are new."""
    assert training.codes is not None
    data, lag = training.data, (model.span - 1) * model.timing.stride
    readings = training.codes.roll(lag, 0).cpu().double().numpy()  # each at its last observation
    inputs = data.actions[data.rows].reshape(len(readings), data.description.actions.width)
    _judge(model, Log(readings, inputs.astype(float), data.lengths))


def _judge(model: LatentSSM, log: Log) -> None:
    """What the data of an earlier training showed still counts after fine-tuning."""
    shown = {e.name for e in model.spec.input_effects or () if e.status not in get_args(Fault)}
    faults, effects = find_faults(log, model.layout.feedthrough), []
    for index, name in enumerate(model.description.actions.column_names):
        status, ratio = _on_held_out(model, index)
        fault = None if name in shown else faults[index]
        effects.append(InputEffect(name=name, status=fault or status, error_ratio=round(ratio, 3)))
    model.revise(input_effects=tuple(effects))


@torch.no_grad()
def _on_held_out(model: LatentSSM, index: int) -> tuple[Status, float]:
    """Forecast as recorded, and again with this input's values from the training data."""
    samples, lags = model.samples, model.timing.lags
    codes, actions, dts = (
        samples[f"validation_{name}"].to(model.device) for name in ("codes", "actions", "dts")
    )
    first, ahead = slice(lags - 1), slice(lags - 1, lags - 1 + MOST_STEPS)
    states = model.observe(codes[:, : model.code_lags], actions[:, first], dts[:, first])
    recorded, true = actions[:, ahead], codes[:, model.code_lags :][:, :MOST_STEPS]
    columns = slice(None) if model.description.actions.discrete else slice(index, index + 1)
    firsts = np.random.default_rng(0).integers(len(samples["actions"]), size=(len(states), 1))
    drawn = torch.from_numpy(firsts + np.arange(true.shape[1])) % len(samples["actions"])
    altered = recorded.clone()
    altered[..., columns] = samples["actions"][:, columns][drawn].to(altered)
    both = torch.cat([recorded, altered])
    paths = model.unroll(states.repeat(2, 1), both, dts[:, ahead].repeat(2, 1))
    spread = model.output(samples["states"].to(model.device)).std(0).clamp(min=1e-3)
    misses = (model.output_along(paths, both).unflatten(0, (2, -1)) - true) / spread
    misses = misses.nan_to_num(3).clamp(-3, 3).cpu()  # [2, W, H, Q]

    # On an unstable machine only the early steps tell, and on a slow one only the late.
    steps = torch.arange(1, misses.shape[2] + 1)[:, None]
    right, wrong = (misses.abs().mean(1).cumsum(1) / steps)[:, min(3, len(steps) - 1) :]
    ratio = float((wrong / (right + LEAST_EFFECT)).max())
    if ratio > LEAST_RATIO:
        return "learned", ratio
    distinct = len(torch.cat([true, recorded.float()], 2).flatten(0, 1).unique(dim=0))
    applied = (recorded.cpu() - samples["actions"].mean(0))[..., columns]
    missed = _errors_follow(misses[0], applied, distinct)
    return "not learned" if missed else "no effect", ratio


def _errors_follow(misses: Tensor, applied: Tensor, distinct: int) -> bool:
    """Whether notable errors [W, H, Q] go with inputs [W, H, k], smoothed at any time scale."""
    ages = (steps := torch.arange(misses.shape[1]))[:, None] - steps
    kernels = torch.stack([(-ages / span).exp().tril() for span in (0.1, 2, 8, 32, 128)])
    smoothed = torch.einsum("sij,wjk->wisk", kernels, applied.float()).flatten(2)
    notable = misses[..., misses.std((0, 1), correction=0) > NOTABLE_ERROR]
    if not notable.numel() or misses.shape[1] < 3:
        return False
    changes = notable.diff(dim=1), smoothed.diff(dim=1)  # in which a drift hides nothing
    return _correlated(notable, smoothed, distinct) or _correlated(*changes, distinct)


def _correlated(a: Tensor, b: Tensor, distinct: int) -> bool:
    """Beyond chance, in windows that hold `distinct` rows. Slow signals count for fewer."""
    a, b = ((x - x.mean((0, 1))) / (x.std((0, 1)) + 1e-20) for x in (a, b))
    correlations = torch.einsum("whq,whk->qk", a, b).abs() / a[..., 0].numel()
    slow = torch.outer(*(1 - x.diff(dim=1).square().mean((0, 1)) / 2 for x in (a, b))).clamp(0, 1)
    certainty = correlations * (distinct * (1 - slow) / (1 + slow)).sqrt()
    return bool(((correlations > FOLLOWS) & (certainty > STANDARD_ERRORS)).any())
