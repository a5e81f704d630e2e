"""The linear baseline: `Config(field="linear")`, fitted briefly on the run's own data."""

from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad

from latent_ssm.config import Config
from latent_ssm.data.arrays import spans_of
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.errors import LatentSSMError
from latent_ssm.evaluation import windows
from latent_ssm.evaluation.held_out import training_data
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.excerpt import MOST_SIGNALS, read_excerpt, take_excerpt
from latent_ssm.training.feed import longest_window
from latent_ssm.training.loop import INTERRUPTED
from latent_ssm.training.run import train

STEPS = 100
MOST_HISTORY = 128


class Baseline(NamedTuple):
    model: LatentSSM | None
    sentence: str  # what it is and what it was fitted on, or why there is none


def own_excerpt(model: LatentSSM, seen: Trajectories) -> Trajectories | None:
    """Some of the sensors' training data. A run of format 1 has only what is still at hand."""
    if (kept := read_excerpt(model, model.samples)) is not None:
        return kept
    trained = training_data(model) or seen or _stored_windows(model)
    return read_excerpt(model, take_excerpt(model, trained))


def _stored_windows(model: LatentSSM) -> Trajectories:
    """The held-out windows among a run's samples, with their sensors as decoded."""
    codes, actions, dts = (model.samples[f"validation_{x}"] for x in ("codes", "actions", "dts"))
    count, length = codes.shape[:2]
    steps = (pad(x[:, model.span - 1 :], (0, 0, 0, 1)) for x in (actions, dts[..., None]))
    applied, seconds = (x.flatten(0, 1).numpy() for x in steps)
    streams = {
        model.description.streams[i].name: model.restore(codes, i).flatten(0, 1).cpu().numpy()
        for i in model.decodable("vector")
    }
    inputs = applied.argmax(1) if model.description.actions.discrete else applied
    time = np.append(0, seconds[:-1, 0].cumsum(dtype=float))
    spans = spans_of(np.full(count, length))
    return Trajectories(model.description, spans, streams, inputs, time, np.zeros((len(time), 0)))


def linear_baseline(model: LatentSSM, excerpt: Trajectories | None, history: int) -> Baseline:
    """It may read as many observations, `history`, as the model does before a forecast."""
    if model.spec.field.kind == "linear":
        return Baseline(model, "The model is linear, and so is its own baseline.")
    if excerpt is None:
        return Baseline(None, f"There is no linear baseline for over {MOST_SIGNALS} signals.")
    names, periods = windows.sensor_columns(model)
    config = Config(
        field="linear",
        steps=STEPS,
        device="cpu",
        stride=1,
        history=max(2, min(history, MOST_HISTORY, longest_window(excerpt) // 3)),
        angles={name: period or 0 for name, period in zip(names, periods, strict=True)},
    )
    try:
        with torch.enable_grad():
            linear = train(excerpt, config, progress=False)
    except LatentSSMError:
        return Baseline(
            None, "There is no linear baseline: none could be fitted to so little data."
        )
    if linear.metrics["stopped_early"] == INTERRUPTED:
        raise KeyboardInterrupt
    return Baseline(
        linear,
        f"The baseline is a linear model of order {linear.state_size}, fitted on the run's data.",
    )
