"""Measure the errors of a fitted model's forecasts, for the bands of `predict_bands`."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latent_ssm.data.angles import wrap
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.bands import HORIZONS, LEVELS
from latent_ssm.model.strides import Strides
from latent_ssm.training.pool import Pool

WINDOWS = 2048
MOST_STRIDES, MOST_STEPS = 128, 1024  # of a forecast
MOST_VALUES = 1 << 23
BEYOND_CHANCE = 1.5  # standard errors
RUN_AWAY = 1e30
FEWEST_ERRORS = 50


class Errors(NamedTuple):
    sizes: dict[str, np.ndarray]  # each [W, HORIZONS, n]: by stream, and "labels"
    steps: np.ndarray  # [HORIZONS] of the forecasts
    seconds: np.ndarray  # [HORIZONS]
    independent: np.ndarray  # [HORIZONS]: forecasts of that length that do not overlap


def calibrate_bands(model: LatentSSM, training: Pool, validation: Pool) -> None:
    """The many training windows give the errors' shape, and the held-out ones their size."""
    trained = _errors(model, training)
    assert trained is not None
    held = _errors(model, validation, trained.steps)
    model.samples["bands.seconds"] = torch.from_numpy(np.maximum.accumulate(trained.seconds))
    for name, sizes in trained.sizes.items():
        table = np.quantile(sizes, LEVELS, axis=0) * np.sign(LEVELS)[:, None, None]
        if held is not None:
            table *= _optimism(sizes, held.sizes[name], held.independent)
        widths = torch.from_numpy(np.maximum.accumulate(table, 1)).float()
        if name == "labels" and model.readout is not None:
            model.readout.bands.copy_(widths)
        else:
            model.samples[f"bands.{name}"] = widths


def _optimism(trained: np.ndarray, held: np.ndarray, independent: np.ndarray) -> np.ndarray:
    """[HORIZONS, n]: how many times larger held-out errors are, less what chance explains."""
    excess = np.log((held.mean(0) + 1e-30) / (trained.mean(0) + 1e-30)).clip(1e-9)
    scatter = trained.std(0) / (trained.mean(0) + 1e-30)
    chance = BEYOND_CHANCE * scatter / np.sqrt(independent[:, None] + 1e-9)
    return np.asarray(np.exp(np.maximum.accumulate((excess - chance**2 / excess).clip(0))))


def _errors(model: LatentSSM, pool: Pool, steps: np.ndarray | None = None) -> Errors | None:
    """Of forecasts that follow every recorded input, as those of `predict` do."""
    timing, data, stride = model.timing, pool.data, pool.strides.cpu()
    discrete = model.spec.solver == "discrete"
    fine = Strides(data, timing.stride_dt, timing.stride if discrete else 1)
    nows = torch.arange(len(stride)) + (timing.lags - 1) * stride
    ahead = fine.steps_left - (timing.lags - 1) * (stride // fine.strides)
    if not (ahead > 0).any():
        return None
    longest = min(max(1, int(ahead[ahead > 0].median())), MOST_STEPS)
    if steps is None:
        longest = min(longest, MOST_STRIDES * (1 if discrete else timing.stride))
        steps = np.geomspace(1, longest, HORIZONS).round().astype(int)
    longest = min(longest, int(steps[-1]))
    count = longest + int(model.layout.feedthrough and ahead.max() > longest)  # the next input
    starts = (ahead >= count).nonzero()[:, 0]
    sensors = (model.description.streams[index].channels for index in model.decodable("vector"))
    width = max(model.state_size, model.spec.coordinates, *sensors)
    most = min(WINDOWS, max(64, MOST_VALUES // ((count + timing.lags) * width)))
    drawn = np.random.default_rng(0).permutation(len(starts))[:most]
    independent = np.minimum(len(drawn), len(starts) / steps + len(data)) * (steps <= longest)
    starts = starts[np.sort(drawn)]

    history = pool.batch(starts.to(pool.device), timing.lags)
    assert history.codes is not None
    rows, picks = fine.rows(nows[starts], count + 1), torch.from_numpy(steps.clip(max=longest))
    actions, dts = fine.actions[rows[:, :-1]].to(model.action_low), fine.dts[rows[:, :-1]]
    states = model.unroll(
        model.observe(history.codes, history.actions, history.dts),
        actions,
        dts.to(pool.device),
        [model.substeps_for(seconds) for seconds in dts.amax(0).tolist()],
    )
    codes = model.output_along(states, actions)[:, picks - 1]
    sizes = _sizes(model, pool, rows[:, picks], states[:, picks - 1], codes)
    return Errors(sizes, steps, dts.cumsum(1).mean(0)[picks - 1].double().numpy(), independent)


def _of_readings(misses: np.ndarray, known: np.ndarray) -> np.ndarray:
    """`misses` [W, HORIZONS, n], with those that are `known` drawn again in place of the rest.

    Where a horizon has few of a sensor's readings, the nearest horizons lend theirs.
    """
    drawn, rng = misses.copy(), np.random.default_rng(0)
    for horizon, column in np.argwhere(~known.all(0)):
        nearest = np.argsort(np.abs(np.arange(misses.shape[1]) - horizon - 0.1))
        enough = np.searchsorted(known[:, nearest, column].sum(0).cumsum(), FEWEST_ERRORS)
        lenders = nearest[: enough + 1]
        found = misses[:, lenders, column][known[:, lenders, column]]
        drawn[:, horizon, column] = np.resize(rng.permutation(found), len(misses))
    return drawn


def _sizes(
    model: LatentSSM, pool: Pool, rows: Tensor, states: Tensor, codes: Tensor
) -> dict[str, np.ndarray]:
    """A camera's errors are those of its coordinates."""
    data, at = pool.data, pool.data.rows[rows.numpy()]
    misses: dict[str, tuple[np.ndarray, list[float | None]]] = {}
    for index in model.decodable("vector"):
        stream = model.description.streams[index]
        true = np.concatenate([data.streams[stream.name][block] for block in data.blocks()])
        miss = model.restore(codes, index).cpu().numpy() - true[rows.numpy()]
        misses[str(index)] = (
            _of_readings(miss, ~np.isnan(true[rows.numpy()])),
            list(stream.column_periods),
        )
    for index in model.decodable("image"):
        assert pool.codes is not None
        encoded = pool.codes[rows - (model.span - 1) * pool.strides.cpu()[rows]]
        misses[str(index)] = (codes - encoded)[..., model.coordinates_of(index)].cpu().numpy(), []
    if model.readout is not None and data.description.labels:
        miss = model.readout(states.cpu()).numpy() - data.labels[at]
        misses["labels"] = miss, list(model.readout.periods)
    sizes = {}
    for name, (miss, periods) in misses.items():
        sizes[name] = np.abs(np.nan_to_num(miss.astype(float), nan=RUN_AWAY)).clip(max=RUN_AWAY)
        for column, period in zip(sizes[name].T, periods, strict=False):
            column[:] = np.abs(wrap(column, period)) if period else column
    return sizes
