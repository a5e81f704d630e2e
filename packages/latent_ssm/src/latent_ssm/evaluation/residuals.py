"""Correlate the errors of one-step forecasts with themselves and with the inputs."""

import numpy as np
from scipy import signal

from latent_ssm.data.trajectories import Trajectories
from latent_ssm.evaluation import windows
from latent_ssm.evaluation.curves import differences
from latent_ssm.evaluation.results import Correlations
from latent_ssm.model.api import LatentSSM

LAGS = 25
MOST_STEPS, FEWEST_STEPS = 2000, 16
MOST_SIGNALS = 8
BOUND = 2.576  # standard errors that hold 99%


def correlation(a: np.ndarray, b: np.ndarray, lags: int) -> np.ndarray:
    """[2 lags + 1]: of a[k + lag] with b[k], from -lags to lags."""
    a, b = ((x - x.mean()) / (x.std() or np.inf) for x in (a, b))
    return np.asarray(signal.correlate(a, b)[len(a) - 1 - lags : len(a) + lags] / len(a))


def correlate_residuals(model: LatentSSM, stretch: Trajectories) -> Correlations | None:
    """None if the stretch is too short, has a camera, or the errors are not finite."""
    count = min(MOST_STEPS, int(windows.room(model, stretch)[0]) - 1)
    if count < FEWEST_STEPS or model.description.has_camera:
        return None
    firsts = np.arange(count)[:, None] + np.arange(model.timing.lags + 1)
    rows = stretch.spans[0, 0] + windows.strides(model, stretch)[0] * firsts
    forecasts = windows.Forecasts(model, stretch, windows.encode(model, stretch, rows))
    true = windows.readings(model, stretch, rows[:, -1:])[:, 0]
    guessed, periods = (
        windows.decoded(model, forecasts.codes[:, 0]),
        windows.sensor_columns(model)[1],
    )
    # A missing reading adds nothing to a correlation.
    errors = np.where(np.isnan(true), 0, differences(true, guessed, periods)).T[:MOST_SIGNALS]
    if not np.isfinite(errors).all():
        return None
    inputs = stretch.actions[rows[:, -1]].reshape(count, -1).T[:MOST_SIGNALS].astype(float)
    lags, pairs = min(LAGS, count // 4), (len(errors), len(inputs))
    own, of_inputs = (
        np.reshape([correlation(x, x, lags) for x in each], (-1, 2 * lags + 1))
        for each in (errors, inputs)
    )
    cross = [correlation(error, applied, lags) for error in errors for applied in inputs]
    return Correlations(
        own[:, lags:],
        BOUND / np.sqrt(max(1, (~np.isnan(true)).sum(0).min())),
        np.reshape(cross, (*pairs, 2 * lags + 1)),
        BOUND * np.sqrt((own @ of_inputs.T).clip(0.1) / count),  # Bartlett's formula
    )
