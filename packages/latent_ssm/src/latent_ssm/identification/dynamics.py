"""Choose the state's layout and the field that moves it."""

from collections.abc import Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latent_ssm.config import Config, Stage
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.identification.timescales import Pace
from latent_ssm.model.calibration import Standardise
from latent_ssm.model.encoders.base import ENCODERS
from latent_ssm.model.fields.base import FIELDS
from latent_ssm.model.spec import EncoderPart, Guess, Part
from latent_ssm.model.strides import Strides

SCARCE_WIDTH, SCARCE_BATCH, SCARCE_EPOCHS = 64, 12, 8
MOST_GATED_INPUTS = 4


class Dynamics(NamedTuple):
    layout: Part
    field: Part
    stages: tuple[Stage, ...]
    guesses: list[Guess]


def choose_dynamics(
    config: Config,
    encoders: Sequence[EncoderPart],
    codes: Tensor,
    sample: Trajectories,
    steps: int,
    pace: Pace,
    actions: Standardise,
) -> Dynamics:
    """`codes` [N, Q] are the first coordinates of `sample`, a part of `steps` steps of data."""
    cameras, size = sample.description.has_camera, codes.shape[1]
    width = min(128, 32 + 8 * size)
    # With fewer numbers in the data than weights in a layer, the data is soon learned by heart.
    scarce = steps * size < width**2
    width = config.width or (SCARCE_WIDTH if scarce else width)
    many = len(actions.mean) > MOST_GATED_INPUTS
    gated = {"gated": True, "mlp": False}.get(config.field, cameras and not (scarce or many))
    field = config.field if config.field != "structured" else "gated" if gated else "mlp"
    FIELDS[field]  # refuses an unknown name before any training
    amount = f"The data has {steps * size:,} numbers, " + (
        "fewer than a layer has weights." if scarce else "more than a layer has weights."
    )
    why = "The gated field grows too large with this many inputs." if many else amount
    guesses = [
        Guess(setting="field", choice=field, reason=why if cameras else "There is no camera."),
        Guess(setting="width", choice=str(width), reason=amount),
    ]
    first = ENCODERS[encoders[0].kind]
    if "span" in encoders[0].settings:
        layout = Part(kind="direct", settings={"centre": first.centre, "spread": first.spread})
    else:
        hidden, reason = _input_lags(codes, pace.strides, actions, cameras)
        guesses.append(Guess(setting="hidden_states", choice=str(hidden), reason=reason))
        hidden = hidden if config.hidden_states is None else config.hidden_states
        settings = {"hidden": hidden, "rates": pace.rates, "width": width, "gated": gated}
        if any(part.kind == "keypoints" for part in encoders):
            settings["inertial"] = False
        layout = Part.model_validate({"kind": "kinematic", "settings": settings})
    learned = any(ENCODERS[part.kind].learned for part in encoders)
    stages = tuple(map(_brief, config.stages)) if scarce and not learned else config.stages
    return Dynamics(layout, Part(kind=field, settings={"width": width}), stages, guesses)


def _brief(stage: Stage) -> Stage:
    """On a short sensor log, small batches and few passes give forecasts that carry over better."""
    if not stage.horizon or stage.epochs is None:
        return stage
    batch_size, epochs = min(stage.batch_size, SCARCE_BATCH), min(stage.epochs, SCARCE_EPOCHS)
    return stage.model_copy(update={"batch_size": batch_size, "epochs": epochs})


def _input_lags(
    codes: Tensor, strides: Strides, actions: Standardise, cameras: bool
) -> tuple[int, str]:
    inputs = len(actions.mean)
    lags = inputs * (2 if inputs <= 4 else 1)
    if not cameras:
        return max(2, lags), "Lags on the inputs stand for delays, and for what no sensor shows."
    starts = strides.starts(5)
    rows = strides.rows(starts[torch.randperm(len(starts))[:4000]], 5)
    if inputs and len(rows) > 1:
        pushes = actions(strides.actions[rows[:, :-1]]).double().numpy()
        if inputs_act_late(codes[rows].double().numpy(), pushes):
            return lags, "Earlier inputs explain accelerations that the present ones do not."
    return 0, "Earlier inputs explain no further acceleration."


def inputs_act_late(codes: np.ndarray, actions: np.ndarray) -> bool:
    """Whether earlier inputs explain accelerations that position, velocity and input do not.

    `codes` is [N, 5, Q] and `actions` [N, 4, m], standardised.
    """
    now, velocity = codes[:, 3], codes[:, 3] - codes[:, 2]
    target = codes[:, 4] - now - velocity
    terms = np.column_stack([np.ones(len(now)), now, velocity / (velocity.std(0) + 1e-9)])
    degree = 3 if terms.shape[1] <= 9 else 1
    products = list(combinations_with_replacement(range(terms.shape[1]), degree))
    pushes = (actions[:, ::-1, :4, None] * terms[:, None, None]).reshape(len(now), 4, -1)
    prompt = np.column_stack([terms[:, products].prod(-1), pushes[:, 0], pushes[:, 1]])
    late = np.column_stack([prompt, pushes[:, 2], pushes[:, 3]])
    if len(late) < 5 * late.shape[1]:
        return False
    without, with_ = ((target - x @ np.linalg.lstsq(x, target)[0]).var(0) for x in (prompt, late))
    return bool(((with_ < 0.8 * without) & (without - with_ > 0.01 * target.var(0))).any())
