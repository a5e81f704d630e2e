"""Whether a camera needs a long history. Forecasts in training grow with it, and so does a step."""

import numpy as np

from latent_ssm.identification.signals import MOST_TERMS, Signals, residuals

WORTH_A_HISTORY = 0.95  # of the error of a linear forecast, which the longer history may leave
SMOOTH = 0.25  # of its variance, that an input loses by being held over a stride


def shorter_history(signals: Signals, stride: int, lags: int, least: int) -> tuple[int, int]:
    """A stride and a number of lags: those given, unless `least` lags forecast about as well.

    These then span as long a time, if the inputs are smooth enough to be averaged over it.
    """
    rows = signals.rows(2 * lags, stride)
    if lags <= least or len(rows) < MOST_TERMS:
        return stride, lags
    codes, actions = signals.codes[rows], signals.mean_actions(rows[:, :-1], stride)

    def error(read: int, target: int) -> float:
        terms = codes[:, lags - read : lags], actions[:, lags - read : target]
        return float(np.log(residuals(codes[:, target], *terms).std(0) + 1e-9).mean())

    # A far forecast shows the noise of speeds best, unless it is spoilt by nonlinearity.
    gains = [error(lags, target) - error(least, target) for target in (lags, 2 * lags - 1)]
    if min(gains) < np.log(WORTH_A_HISTORY):
        return stride, lags
    merged, variances = (lags - 1) // (least - 1), actions.var((0, 1))
    lost = np.square(actions[:, merged] - actions[:, 0]).mean(0) / 2
    smooth = variances.sum() > 0 and lost.sum() < SMOOTH * variances.sum()
    return stride * merged if smooth else stride, least
