"""Free simulation of sensors: one history, then the recorded inputs alone, to the end."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from latent_ssm.data.trajectories import Trajectories
from latent_ssm.evaluation import windows
from latent_ssm.evaluation.curves import centre, difference
from latent_ssm.evaluation.linear import Arx, Series, fit_arx
from latent_ssm.evaluation.results import ChannelScore, Simulation, Trace
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.calibration import Columns

MOST_STRETCHES = 128
MOST_STEPS = 30_000  # of one stretch
MOST_SAMPLES = 200_000
MOST_VALUES = 1 << 22
DIVERGED_FIT = -900.0  # percent: an error of ten standard deviations
Periods = list[float | None]


class _Log:
    """The sensors and inputs of a bounded number of stretches, at the model's lags."""

    def __init__(self, model: LatentSSM, data: Trajectories) -> None:
        streams = [model.description.streams[i] for i in model.decodable("vector")]
        self.names = [name for stream in streams for name in stream.column_names]
        self.periods = [p for stream in streams for p in stream.column_periods]
        usable = np.flatnonzero(windows.room(model, data) > 0)
        data = data[usable[:: max(1, -(-len(usable) // MOST_STRETCHES))]]
        share = min(MOST_SAMPLES, MOST_VALUES // len(self.names)) // max(1, len(data))
        length = model.timing.lags + min(MOST_STEPS, share)
        self.rows = [
            np.arange(start, min(stop, start + length * stride), stride)
            for (start, stop), stride in zip(data.spans, windows.strides(model, data), strict=True)
        ]
        self.measured = [
            np.hstack([data.stream_at(s, rows[None])[0] for s in streams]).astype(float)
            for rows in self.rows
        ]
        self.actions = [windows.read_steps(data, rows[None])[0][0] for rows in self.rows]

    def series(self, model: LatentSSM, scaling: Columns) -> list[Series]:
        return [
            Series(
                scaling(torch.from_numpy(measured)).double().numpy(),
                model.actions(actions.to(model.device)).cpu().double().numpy(),
            )
            for measured, actions in zip(self.measured, self.actions, strict=True)
        ]


def simulate(
    model: LatentSSM, data: Trajectories, trained: Trajectories | None
) -> Simulation | None:
    """Score `data`. The baseline is fitted on `trained`, the model's own data, if given."""
    indices, lags = model.decodable("vector"), model.timing.lags
    if not indices:
        return None
    log = _Log(model, data)
    states = _run_model(model, data, log)
    measured = [values[lags:] for values in log.measured]
    simulated = [
        np.hstack([model.restore(model.output(path), i).cpu().numpy() for i in indices])
        for path in states
    ]
    linear, baseline = _baseline(model, log, trained)

    true, ours = np.vstack(measured), np.vstack(simulated)
    # About each stretch's own mean, or the offsets between stretches would earn the fit.
    swings = [_differences(v, _centres(v, log.periods), log.periods) for v in measured]
    spreads = np.sqrt(np.square(np.vstack(swings)).mean(0)) * (np.ptp(true, axis=0) > 0)
    scores: list[Any] = [
        [(None, None)] * len(spreads)
        if guess is None
        else map(score, _differences(true, guess, log.periods).T, spreads)
        for guess in (ours, None if linear is None else np.vstack(linear))
    ]
    channels = [ChannelScore(name, *a, *b) for name, a, b in zip(log.names, *scores, strict=True)]
    diverged = any(np.isinf(c.rmse) or (c.fit_percent or 0) < DIVERGED_FIT for c in channels)
    shown = int(np.argmax([np.square(swing / (spreads + 1e-30)).sum() for swing in swings]))
    trace = Trace(
        data.time[log.rows[shown][lags:]],
        measured[shown],
        simulated[shown],
        _differences(measured[shown], simulated[shown], log.periods),
        None if linear is None else linear[shown],
    )
    return Simulation(channels, len(measured), len(true), diverged, baseline, trace)


def _run_model(model: LatentSSM, data: Trajectories, log: _Log) -> list[Tensor]:
    """The states [T, D] at each stretch's lags after the first history.

    Every recorded input is followed, as by `predict`, unless that would take too many steps.
    """
    lags = model.timing.lags
    first = windows.encode(model, data, np.stack([rows[:lags] for rows in log.rows]))
    scored = followed = [rows[lags - 1 :] for rows in log.rows]
    if model.spec.solver != "discrete" and max(map(np.ptp, scored)) <= MOST_STEPS:
        followed = [np.arange(rows[0], rows[-1] + 1) for rows in scored]
    steps = [windows.read_steps(data, rows[None]) for rows in followed]
    actions = pad_sequence([actions[0] for actions, _ in steps], True)
    dts = pad_sequence([dts[0] for _, dts in steps], True, float(steps[0][1][0, 0]))
    paths = windows.roll(model, first.states[:, 0], actions, dts)
    return [
        path[np.searchsorted(rows, wanted[1:]) - 1]
        for path, rows, wanted in zip(paths, followed, scored, strict=True)
    ]


def _centres(values: np.ndarray, periods: Periods) -> np.ndarray:
    return np.array(list(map(centre, values.T, periods)))


def _differences(a: np.ndarray, b: np.ndarray, periods: Periods) -> np.ndarray:
    """[T, n], from `a` [T, n] and `b` [T, n] or [n]."""
    return np.stack(list(map(difference, a.T, b.T, periods)), 1)


def score(errors: np.ndarray, spread: float) -> tuple[float, float | None]:
    """The RMSE, and the fit 100 (1 - RMSE / spread), as MATLAB's `compare` has it."""
    rmse = float(np.nan_to_num(np.sqrt(np.square(errors).mean()), nan=np.inf, posinf=np.inf))
    return rmse, float(100 * (1 - rmse / spread)) if spread else None


def _baseline(
    model: LatentSSM, log: _Log, trained: Trajectories | None
) -> tuple[list[np.ndarray] | None, str]:
    """The linear model's simulation of each stretch, and a sentence on how it was made."""
    lags = model.timing.lags
    source = log if trained is None else _Log(model, trained)
    source = source if source.rows else log
    scaling = Columns(log.periods).double()
    scaling.fit(torch.from_numpy(np.vstack(source.measured)))
    scored = log.series(model, scaling)

    def run(arx: Arx) -> list[np.ndarray]:
        inputs = pad_sequence([torch.from_numpy(part.inputs) for part in scored], True).numpy()
        outputs = arx.simulate(np.stack([part.outputs[:lags] for part in scored]), inputs)
        values = scaling.inverse(torch.from_numpy(outputs)).numpy()
        return [v[: len(part.outputs) - lags] for v, part in zip(values, scored, strict=True)]

    if source is not log:
        if arx := fit_arx(source.series(model, scaling), lags):
            return run(arx), (
                f"The linear baseline is an ARX model of order {arx.order}, fitted on the data "
                "that the run trained on."
            )
    else:
        cuts = [(len(y) + lags) // 2 for y, _ in scored]
        halves = [(y, u, cut) for (y, u), cut in zip(scored, cuts, strict=True)]
        early = fit_arx([Series(y[:cut], u[: cut - 1]) for y, u, cut in halves], lags)
        late = fit_arx([Series(y[cut:], u[cut:]) for y, u, cut in halves], lags)
        if early and late:
            parts = zip(run(late), run(early), cuts, strict=True)
            return [np.vstack([a[: cut - lags], b[cut - lags :]]) for a, b, cut in parts], (
                "The run's training data is not at hand, so the linear baseline is two ARX models: "
                "each is fitted on one half of every stretch, and scored on the other half."
            )
    return None, "There is no linear baseline: the samples are too few for so many sensors."
