"""After the last stage: refuse a collapsed model, and keep what its users need from the data."""

import numpy as np
import torch
from torch import Tensor

from latent_ssm.config import Stage
from latent_ssm.data.sketch import sketch
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.errors import TrainingError
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.excerpt import take_excerpt
from latent_ssm.model.gaps import variance_of_known
from latent_ssm.model.reading import action_vectors
from latent_ssm.model.readout import Readout
from latent_ssm.model.roadmap import draw_roadmap
from latent_ssm.training.bands import calibrate_bands
from latent_ssm.training.feed import Feed
from latent_ssm.training.inputs import judge_inputs
from latent_ssm.training.scenes import choose_scenes

KEPT_STATES = 4096
KEPT_WINDOWS = 64
FINE_TUNING_RATE = 0.2  # of a learning rate that starts from nothing
COLLAPSED = 1e-3  # spread of the coordinates; a healthy model's is 0.1 or more


def _frozen(horizon: int) -> Stage:
    return Stage(
        name="finish", trains=("dynamics",), share=1, horizon=horizon, batch_size=2, learning_rate=1
    )


@torch.no_grad()
def finish(model: LatentSSM, training: Feed, validation: Feed, readout_steps: int) -> None:
    """A model that was trained before keeps its reach: the ranges are joined with the new ones."""
    validation.start(_frozen(60))
    validation.refresh(0)
    held = validation.spread(KEPT_WINDOWS)
    training.start(_frozen(1))
    training.refresh(0)
    batch, pool, lags = training.spread(20_000), training.pool, model.timing.lags
    assert batch.codes is not None
    assert held.codes is not None
    assert pool.codes is not None
    states = model.observe_along(batch.codes, batch.actions, batch.dts, slice(0, 1))[:, 0].cpu()
    _refuse_collapse(states, batch.codes)
    if training.data.description.labels:
        rows = pool.data.rows[pool.rows(batch.starts, lags)[:, -1].cpu().numpy()]
        _fit_readout(model, training.data, states, rows, readout_steps)

    roadmap = {}
    if model.description.has_camera:
        before = model.output(states.to(model.device)).cpu()
        moves = (batch.codes[:, -1] - batch.codes[:, -2]).nan_to_num().cpu()  # a sensor may be out
        roadmap = draw_roadmap(states, before, before + moves)
    actions, codes = batch.actions[:, lags - 1].cpu(), pool.codes[pool.starts(model.span)]
    if model.samples:
        states = torch.cat([model.samples["states"], states])
        actions = torch.cat([model.samples["actions"], actions])
        codes = torch.cat([model.code_range, codes])
        applied = action_vectors(training.data, training.data.window_starts(2))
        model.action_low.copy_(applied.amin(0).minimum(model.action_low.cpu()))
        model.action_high.copy_(applied.amax(0).maximum(model.action_high.cpu()))
    model.layout.settle(states.to(model.device), model.actions(actions.to(model.device)))
    ends = codes.nan_to_num(torch.inf).amin(0), codes.nan_to_num(-torch.inf).amax(0)
    model.code_range.copy_(torch.stack(ends))
    model.bounds.copy_(_bounds(model, states).clamp(*model.sensor_limits()))
    kept = slice(None, None, -(-len(states) // KEPT_STATES))
    anchors = [torch.from_numpy(sketch(training.data))]
    anchors += [model.samples["sketch"]] if "sketch" in model.samples else []
    model.samples = take_excerpt(model, training.data) | {
        **roadmap,
        "sketch": torch.cat(anchors),
        "states": states[kept].clone(),
        "actions": actions[kept].clone(),
        "validation_codes": held.codes.cpu(),
        "validation_actions": held.actions.cpu(),
        "validation_dts": held.dts.cpu(),
    }
    choose_scenes(model, validation.pool)
    judge_inputs(model, pool)
    calibrate_bands(model, pool, validation.pool)


def _fit_readout(
    model: LatentSSM, data: Trajectories, states: Tensor, rows: np.ndarray, steps: int
) -> None:
    labels, values = data.description.labels, torch.from_numpy(data.labels[rows])
    names, known = ([label.name for label in each] for each in (labels, model.description.labels))
    if model.readout is not None and names == known:
        model.readout.refine(states, values, steps, FINE_TUNING_RATE)
    else:
        model.revise(description=model.description.model_copy(update={"labels": labels}))
        readout = Readout(model.state_size, [label.period for label in labels])
        model.keep_readout(readout.fit(states, values, steps))


def _bounds(model: LatentSSM, states: Tensor) -> Tensor:
    """[2, D]"""
    learned = torch.zeros(model.spec.coordinates, dtype=torch.bool)
    for stream in model.learned_streams:
        learned[model.coordinates_of(stream)] = True
    low, high = states.aminmax(dim=0)
    margin = model.layout.margins(learned) * (high - low).clamp(min=model.layout.spread)
    return torch.stack([low - margin, high + margin])


def _refuse_collapse(states: Tensor, codes: Tensor) -> None:
    spread = float(variance_of_known(codes.flatten(0, 1)).max().sqrt())
    if not (states.isfinite().all() and spread > COLLAPSED):
        raise TrainingError(
            f"The model collapsed: it gives nearly the same state (spread {spread:.1g}) for every "
            "observation. Give the whitening or variance loss a weight, and check any encoder of "
            "your own."
        )
