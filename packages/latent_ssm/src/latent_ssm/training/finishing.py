"""After the last stage: refuse a collapsed model, and keep what its users need from the data."""

import torch
from torch import Tensor

from latent_ssm.config import Stage
from latent_ssm.errors import TrainingError
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.readout import Readout
from latent_ssm.training.feed import Feed
from latent_ssm.training.objective import Objective

KEPT_STATES = 4096
KEPT_WINDOWS = 64
SENSOR_MARGIN = 1e4  # in ranges of the data: it only keeps forecasts finite
COLLAPSED = 1e-3  # spread of the coordinates; a healthy model's is 0.1 or more


def _frozen(horizon: int) -> Stage:
    return Stage(
        name="finish", trains=("dynamics",), share=1, horizon=horizon, batch_size=2, learning_rate=1
    )


@torch.no_grad()
def finish(objective: Objective, training: Feed, validation: Feed, readout_steps: int) -> None:
    model, knots = objective.model, objective.model.architecture.knots
    validation.start(_frozen(60))
    validation.refresh(0)
    held = validation.spread(KEPT_WINDOWS)
    training.start(_frozen(1))
    training.refresh(0)
    batch = training.spread(20_000)
    assert batch.codes is not None
    assert held.codes is not None
    states = objective.states(batch, batch.codes, slice(0, 1))[:, 0].cpu()
    _refuse_collapse(states, batch.codes)
    model.bounds.copy_(_bounds(model, states).clamp(*model.sensor_limits()))
    kept = slice(None, None, -(-len(states) // KEPT_STATES))
    model.samples = {
        "states": states[kept].clone(),
        "actions": batch.actions[kept, knots - 1].cpu(),
        "validation_codes": held.codes.cpu(),
        "validation_actions": held.actions.cpu(),
        "validation_dts": held.dts.cpu(),
    }
    if model.description.labels:
        pool = training.pool
        rows = pool.data.rows[pool.rows(batch.starts, knots)[:, -1].cpu().numpy()]
        readout = Readout(model.state_size, [label.period for label in model.description.labels])
        labels = torch.from_numpy(pool.data.labels[rows])
        model.keep_readout(readout.fit(states, labels, readout_steps))


def _bounds(model: LatentSSM, states: Tensor) -> Tensor:
    """[2, D]. A picture shows nothing beyond the coordinates seen, but a sensor may well."""
    low, high = states.amin(0), states.amax(0)
    margin = torch.full_like(low, SENSOR_MARGIN)
    for stream in model.learned_streams:
        where = torch.tensor(model.coordinates_of(stream))
        margin[where] = 0.25
        if model.observer is not None:
            margin[where + model.architecture.coordinates] = 0.5  # their velocities
    room = margin * (high - low).clamp(min=model.encoder.spread)
    return torch.stack([low - room, high + room])


def _refuse_collapse(states: Tensor, codes: Tensor) -> None:
    spread = float(codes.flatten(0, 1).std(0, correction=0).max())
    if not (states.isfinite().all() and spread > COLLAPSED):
        raise TrainingError(
            f"The model collapsed: it gives nearly the same state (spread {spread:.1g}) for every "
            "observation. Give the whitening or variance loss a weight, and check any encoder of "
            "your own."
        )
