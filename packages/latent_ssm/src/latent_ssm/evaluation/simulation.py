"""Free simulation of sensors: one history, then the recorded inputs alone, to the end."""

from collections.abc import Sequence

import numpy as np
import torch

from latent_ssm.data.trajectories import Trajectories
from latent_ssm.evaluation import windows
from latent_ssm.evaluation.baseline import linear_baseline
from latent_ssm.evaluation.curves import centre, differences, mean_where
from latent_ssm.evaluation.residuals import correlate_residuals
from latent_ssm.evaluation.results import LEVEL, ChannelScore, Simulation, Trace
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.excerpt import sensors_alone

MOST_STRETCHES = 128
MOST_STEPS = 30_000  # of one stretch
MOST_SAMPLES = 200_000
MOST_VALUES = 1 << 22
DIVERGED_FIT = -900.0  # percent: an error of ten standard deviations
NUDGE = 0.02  # of the states' spread
FORGOTTEN = 0.25  # of a nudge's first effect
EARLY = 20  # steps


def simulate(
    model: LatentSSM, data: Trajectories, excerpt: Trajectories | None
) -> Simulation | None:
    """Score `data`. The baseline is fitted on the `excerpt` of the model's own."""
    names, periods = windows.sensor_columns(model)
    if not names:
        return None
    usable = np.flatnonzero(windows.room(model, data) > 0)
    data = data[usable[:: -(-len(usable) // MOST_STRETCHES)]]
    strides = windows.strides(model, data)
    nows = data.spans[:, 0] + (model.timing.lags - 1) * strides
    step = int(strides[0]) if model.spec.solver == "discrete" else 1
    most = min(MOST_STEPS, min(MOST_SAMPLES, MOST_VALUES // len(names)) // len(data))
    counts = np.minimum((data.spans[:, 1] - 1 - nows) // step, most)
    scored = [now + step * np.arange(1, count + 1) for now, count in zip(nows, counts, strict=True)]
    measured = [windows.readings(model, data, rows[None])[0] for rows in scored]
    simulated, forgets = _run(model, data, scored, nows)

    linear = None
    baseline = linear_baseline(model, excerpt, int((nows - data.spans[:, 0]).min()) + 1)
    if baseline.model is model:
        linear = simulated
    elif baseline.model is not None:
        linear = _run(baseline.model, sensors_alone(model, data), scored, nows)[0]

    true = np.vstack(measured)
    # About each stretch's own mean, or the offsets between stretches would earn the fit.
    swings = [differences(v, np.array(list(map(centre, v.T, periods))), periods) for v in measured]
    known = ~np.isnan(true)
    varies = np.fmax.reduce(true) > np.fmin.reduce(true)
    spreads = np.sqrt(mean_where(known, np.square(np.vstack(swings)))) * varies

    def scores(guess: list[np.ndarray]) -> list[tuple[float, float | None]]:
        errors = differences(true, np.vstack(guess), periods).T
        return [score(e[read], s) for e, read, s in zip(errors, known.T, spreads, strict=True)]

    ours = scores(simulated)
    theirs: Sequence[tuple[float | None, float | None]]
    theirs = scores(linear) if linear else [(None, None)] * len(names)
    channels = [
        ChannelScore(name, rmse, fit, linear_rmse, linear_fit, bool(faded))
        for name, (rmse, fit), (linear_rmse, linear_fit), faded in zip(
            names, ours, theirs, forgets, strict=True
        )
    ]
    diverged = any(np.isinf(c.rmse) or (c.fit_percent or 0) < DIVERGED_FIT for c in channels)
    shown = int(np.argmax([np.nansum(np.square(swing / (spreads + 1e-30))) for swing in swings]))
    time = data.time[scored[shown]]
    trace = Trace(
        time,
        measured[shown],
        simulated[shown],
        differences(measured[shown], simulated[shown], periods),
        linear[shown] if linear and linear is not simulated else None,
        windows.sensor_widths(model, time - data.time[nows[shown]], LEVEL),
    )
    correlations = correlate_residuals(model, data[[shown]])
    return Simulation(
        channels, len(data), len(true), diverged, baseline.sentence, trace, correlations
    )


def _run(
    model: LatentSSM, data: Trajectories, scored: list[np.ndarray], nows: np.ndarray
) -> tuple[list[np.ndarray], np.ndarray]:
    """Each stretch's readings [T, n] at its `scored` rows, and whether each sensor forgets [n].

    A sensor forgets if a nudge to the first state has faded from it by the end.
    """
    strides, lasts = windows.strides(model, data), np.array([rows[-1] for rows in scored])
    history = nows[:, None] + strides[:, None] * np.arange(1 - model.timing.lags, 1)
    state = windows.encode(model, data, history).states[:, 0]
    signs = torch.from_numpy(np.random.default_rng(0).normal(size=state.shape)).float()
    nudged = state + NUDGE * model.samples["states"].std(0) * signs
    size = int(strides[0]) if model.spec.solver == "discrete" else 1
    steps = windows.recorded_steps(model, data, np.tile(nows, 2), np.tile(lasts, 2), size)
    codes = windows.follow(model, torch.cat([state, nudged]), steps).codes.unflatten(0, (2, -1))
    periods, readings, first, last = windows.sensor_columns(model)[1], [], [], []
    for pair, rows, now in zip(codes.unbind(1), scored, nows, strict=True):
        plain, other = windows.decoded(model, pair[:, (rows - now) // size - 1])
        apart = np.abs(differences(plain, other, periods))
        readings.append(plain)
        first.append(apart[:EARLY].max(0))
        last.append(apart[3 * len(apart) // 4 :].max(0))
    return readings, np.mean(last, 0) <= FORGOTTEN * np.mean(first, 0)


def score(errors: np.ndarray, spread: float) -> tuple[float, float | None]:
    """The RMSE, and the fit 100 (1 - RMSE / spread), as MATLAB's `compare` has it."""
    rmse = np.sqrt(np.square(errors).sum() / max(len(errors), 1))
    rmse = float(np.nan_to_num(rmse, nan=np.inf, posinf=np.inf))
    return rmse, float(100 * (1 - rmse / spread)) if spread else None
