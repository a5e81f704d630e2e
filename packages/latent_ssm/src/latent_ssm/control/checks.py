"""What a model, a goal and limits must satisfy before anything is moved."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latent_ssm.control.linear import LinearModel
from latent_ssm.data.arrays import as_numbers
from latent_ssm.errors import ControlError
from latent_ssm.model import arguments
from latent_ssm.model.api import LatentSSM

LEAST_EFFECT = 1.1  # how much worse forecasts must get when they are given the wrong inputs
LEAST_EXCITATION = 0.01  # of the inputs' spread, the part that the state must leave unexplained


def on_cpu(model: LatentSSM) -> LatentSSM:
    """One state at a time is too little work for a GPU."""
    if not isinstance(getattr(model, "samples", None), Mapping) or not model.samples:
        raise ControlError(
            f"Expected a trained model, from latent_ssm.load or latent_ssm.train; found "
            f"{type(model).__name__}, with no samples of its data."
        )
    return model if model.device.type == "cpu" else copy.deepcopy(model).cpu()


def resting_action(model: LatentSSM) -> Tensor:
    """[m]: zero for each input whose range holds it, else its mean. Choices get equal shares."""
    actions = model.description.actions
    if actions.discrete:
        return torch.full((actions.size,), 1 / actions.size)
    holds_zero = (model.action_low <= 0) & (model.action_high >= 0)
    return torch.where(holds_zero, 0.0, model.actions.mean)


def coordinate_spread(model: LatentSSM) -> float:
    """The root mean square distance of the data's coordinates from their mean."""
    return float(model.output(model.samples["states"]).var(0).sum().sqrt())


def positive(name: str, value: Any, whole: bool = False, most: float = np.inf) -> Any:
    kinds = (int, np.integer) if whole else (int, float, np.integer, np.floating)
    if not isinstance(value, kinds) or not (0 < value <= most and np.isfinite(value)):
        limit = f", at most {most:,}" if most < np.inf else ""
        kind = "whole number" if whole else "number"
        raise ControlError(f"{name} is {value!r}; expected a positive {kind}{limit}.")
    return value


@torch.no_grad()
def require_learned_inputs(model: LatentSSM) -> None:
    """Refuse a model that cannot tell what an action will do."""
    if not model.description.actions.size:
        raise ControlError(
            "This model has no inputs, so there is nothing to control. Import the recording "
            "with --inputs, and train again."
        )
    fix = "Record with noise added to the inputs, and train again."
    unlearned = "The effect of the inputs was not learned"
    samples = model.samples
    if (model.action_low == model.action_high).all():
        raise ControlError(f"{unlearned}: they never change in the data. {fix}")
    states = model.without_input_lags(samples["states"]).double().numpy()
    actions = model.actions(samples["actions"]).double().numpy()
    design = np.column_stack([states, np.ones(len(states))])
    free = actions - design @ np.linalg.lstsq(design, actions, rcond=None)[0]
    if free.std(0).max() < LEAST_EXCITATION:
        raise ControlError(f"{unlearned}: in the data they are pure feedback of the state. {fix}")

    codes, applied, dts = validation(model)
    first = model.code_lags
    state = model.observe(codes[:, :first], applied[:, : first - 1], dts[:, : first - 1])
    ahead = slice(first - 1, first - 1 + 2 * model.timing.lags)
    applied, dts, truth = applied[:, ahead], dts[:, ahead], codes[:, 1:][:, ahead]
    drawn = torch.randint(len(actions), dts.shape[:1], generator=torch.Generator().manual_seed(0))
    others = samples["actions"][drawn][:, None].expand_as(applied)
    right, wrong = (
        (model.output_along(model.unroll(state, given, dts), given) - truth).norm(dim=-1).mean()
        for given in (applied, others)
    )
    if wrong < LEAST_EFFECT * right or not right.isfinite():
        raise ControlError(
            f"{unlearned}: held-out forecasts are as good with the wrong inputs (error "
            f"{wrong:.3g}) as with the right ones ({right:.3g}). Train for longer, or record "
            "with larger changes of the inputs."
        )


def validation(model: LatentSSM) -> tuple[Tensor, Tensor, Tensor]:
    """Held-out coordinates [W, L, Q], and the actions [W, L - 1, m] and seconds between them."""
    samples, skipped = model.samples, model.span - 1
    actions, dts = samples["validation_actions"], samples["validation_dts"]
    return samples["validation_codes"], actions[:, skipped:], dts[:, skipped:]


def action_limits(model: LatentSSM, low: Any, high: Any) -> tuple[Tensor, Tensor]:
    """Both [m], in float32 and never outside what was asked. The defaults are those of the data."""
    if model.description.actions.discrete and (low is not None or high is not None):
        raise ControlError(
            "This model's actions are discrete: leave out action_low and action_high."
        )
    size, limits = model.description.actions.size, []
    for name, given, seen in (
        ("action_low", low, model.action_low),
        ("action_high", high, model.action_high),
    ):
        values = as_numbers(name, seen if given is None else given).astype(np.float64)
        if values.shape not in ((), (1,), (size,)) or not (np.abs(values) < 1e30).all():
            raise ControlError(
                f"{name} is {values.tolist()}; expected a finite number, or one for each of the "
                f"{size} inputs."
            )
        limits.append(np.broadcast_to(values, size))
    least, most = limits
    if (least > most).any():
        raise ControlError(
            f"action_low {least.tolist()} is above action_high {most.tolist()}. Swap them; a "
            "limit that is left out is the one seen in training."
        )
    lower, upper = least.astype(np.float32), most.astype(np.float32)
    lower = np.where(lower < least, np.nextafter(lower, np.float32(np.inf)), lower)
    upper = np.where(upper > most, np.nextafter(upper, np.float32(-np.inf)), upper)
    return torch.from_numpy(np.minimum(lower, upper)), torch.from_numpy(upper)


@torch.no_grad()
def goal_coordinates(model: LatentSSM, goal: Any) -> Tensor:
    """[Q]: what the encoder makes of one observation that stands still, or an equilibrium's."""
    if isinstance(goal, LinearModel):
        state = arguments.as_tensor("goal.state", goal.state, (model.state_size,))
        return model.output(state.float())
    streams = arguments.observation_tensors(model.description, goal, (), "goal")
    span = model.span
    return model.embed([values.cpu().expand(1, span, *values.shape) for values in streams])[0, 0]
