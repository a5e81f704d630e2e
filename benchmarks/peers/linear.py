"""A linear ARX model of one sensor, fitted by least squares."""

import numpy as np

from latent_ssm import Trajectories
from latent_ssm.data.angles import wrap
from latent_ssm.data.splits import split

ORDERS = (1, 2, 3, 4, 6, 8, 12, 16, 20)


class Arx:
    """The next reading from the last `history` readings and inputs, and a constant."""

    def __init__(self, data: Trajectories, order: int) -> None:
        self.history = order
        (self.period,) = data.description.streams[0].column_periods
        windows = data.windows(data.window_starts(order + 1), order + 1)
        readings = self._continuous(*windows.observations.values())
        terms = self._terms(readings[:, :-1], windows.actions)
        self.weights = np.linalg.lstsq(terms, readings[:, -1], rcond=None)[0]

    def _continuous(self, observations: np.ndarray) -> np.ndarray:
        """[B, L, 1] to [B, L]. An angle is unwrapped around the last reading of the history."""
        readings = observations[..., 0].astype(float)
        if self.period is None:
            return readings
        unwrapped = np.unwrap(readings, period=self.period)
        return unwrapped + (readings - unwrapped)[:, self.history - 1, None]

    @staticmethod
    def _terms(readings: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        return np.column_stack([readings, inputs.reshape(len(inputs), -1), np.ones(len(inputs))])

    def predict(
        self, observations: np.ndarray, actions: np.ndarray, future_actions: np.ndarray
    ) -> np.ndarray:
        n, steps = self.history, future_actions.shape[1]
        readings = np.pad(self._continuous(observations), [(0, 0), (0, steps)])
        inputs = np.concatenate([actions, future_actions], axis=1)
        for k in range(steps):
            terms = self._terms(readings[:, k : k + n], inputs[:, k : k + n])
            readings[:, k + n] = terms @ self.weights
        return readings[:, n:, None]


def fit_arx(data: Trajectories, horizon: int = 25) -> Arx:
    """Choose the order by its forecasts on a held-out fifth, then fit on all of the data."""
    longest = max(ORDERS)
    training, validation = split(data, 0.2, longest + horizon)
    windows = validation.windows(validation.window_starts(longest + horizon), longest + horizon)
    (readings,), inputs = windows.observations.values(), windows.actions

    def error(order: int) -> float:
        model, first = Arx(training, order), longest - order
        past = readings[:, first:longest], inputs[:, first : longest - 1]
        miss = model.predict(*past, inputs[:, longest - 1 :]) - readings[:, longest:]
        return float(np.mean(np.square(wrap(miss, model.period) if model.period else miss)))

    return Arx(data, min(ORDERS, key=error))
