"""The one answer, for each input, to whether the data shows its effect and the model has it."""

from collections.abc import Iterator
from itertools import chain
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from latent_ssm.data.missing import interpolated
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
MOST_VALUES = 1 << 22  # in one batch of forecasts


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
    codes = training.codes.roll(lag, 0)  # each at its last observation
    readings = interpolated(codes.cpu().double().numpy())
    inputs = data.actions[data.rows].reshape(len(readings), data.description.actions.width)
    _judge(model, Log(readings, inputs.astype(float), data.lengths))


def _judge(model: LatentSSM, log: Log) -> None:
    """What the data of an earlier training showed still counts after fine-tuning."""
    shown = {e.name for e in model.spec.input_effects or () if e.status not in get_args(Fault)}
    faults, effects = find_faults(log, model.layout.feedthrough), []
    names = model.description.actions.column_names
    for name, fault, (status, ratio) in zip(names, faults, _on_held_out(model), strict=False):
        found = status if fault is None or name in shown else fault
        effects.append(InputEffect(name=name, status=found, error_ratio=round(ratio, 3)))
    model.revise(input_effects=tuple(effects))


@torch.no_grad()
def _on_held_out(model: LatentSSM) -> Iterator[tuple[Status, float]]:
    """Forecast as recorded, and again with each input's values taken from the training data."""
    samples, lags, inputs = model.samples, model.timing.lags, model.description.actions
    codes, actions, dts = (
        samples[f"validation_{name}"].to(model.device) for name in ("codes", "actions", "dts")
    )
    first, ahead = slice(lags - 1), slice(lags - 1, lags - 1 + MOST_STEPS)
    states = model.observe(codes[:, : model.code_lags], actions[:, first], dts[:, first])
    recorded, true = actions[:, ahead], codes[:, model.code_lags :][:, :MOST_STEPS]
    firsts = np.random.default_rng(0).integers(len(samples["actions"]), size=(len(states), 1))
    drawn = torch.from_numpy(firsts + np.arange(true.shape[1])) % len(samples["actions"])
    others = samples["actions"][drawn].to(recorded)
    spread = model.output(samples["states"].to(model.device)).std(0).clamp(min=1e-3)

    known, true = ~true.isnan(), true.nan_to_num()

    def misses(masks: Tensor) -> Tensor:
        """[n, W, H, Q], with the columns of each of `masks` [n, m] altered."""
        given = torch.where(masks.to(model.device)[:, None, None], others, recorded).flatten(0, 1)
        count = len(masks)
        paths = model.unroll(states.repeat(count, 1), given, dts[:, ahead].repeat(count, 1))
        errors = (model.output_along(paths, given).unflatten(0, (count, -1)) - true) / spread
        return (errors.nan_to_num(3).clamp(-3, 3) * known).cpu()

    def so_far(errors: Tensor) -> Tensor:
        """On an unstable machine only the early steps tell, and on a slow one only the late."""
        counts = known.sum(0).cumsum(0).clamp(min=1).cpu()
        return (errors.abs().sum(0).cumsum(0) / counts)[min(3, len(counts) - 1) :]

    masks = (torch.ones(1, inputs.size) if inputs.discrete else torch.eye(inputs.size)).bool()
    (right,), applied = misses(~masks.new_ones(1, inputs.size)), recorded.cpu()
    distinct = len(torch.cat([true, recorded.float()], 2).flatten(0, 1).unique(dim=0))
    values = true[..., 0].numel() * max(model.state_size, true.shape[2], inputs.size)
    wrong = chain.from_iterable(map(misses, masks.split(1 + MOST_VALUES // values)))
    for mask, errors in zip(masks, wrong, strict=True):
        ratio = float((so_far(errors) / (so_far(right) + LEAST_EFFECT)).max())
        if ratio > LEAST_RATIO:
            yield "learned", ratio
        else:
            centred = (applied - samples["actions"].mean(0))[..., mask]
            yield "not learned" if _errors_follow(right, centred, distinct) else "no effect", ratio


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
