"""The linear baseline: an ARX model, refined on the error of its own simulation."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.optimize import least_squares

ORDERS = (1, 2, 3, 4, 6, 8, 10, 16, 24, 32)
MOST_REGRESSORS = 300
MOST_REFINED = 64  # parameters; beyond this the least-squares fit stands
SEGMENT, SEGMENTS = 500, 16
RUNAWAY = 1e6  # standard deviations, at which an unstable simulation is held


class Series(NamedTuple):
    outputs: np.ndarray  # [T + 1, n], standardised
    inputs: np.ndarray  # [T, m]


@dataclass(frozen=True)
class Arx:
    """y[k + 1] = weights' (the last `order` outputs, the last `order` inputs, 1)."""

    order: int
    weights: np.ndarray  # [order * (n + m) + 1, n], or a batch [P, ...] of them

    def simulate(self, past: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """Outputs [(P,) B, T, n] after `past` [B, k, n], under `inputs` [B, k - 1 + T, m]."""
        split = self.order * past.shape[-1]
        drives = _lagged(inputs[:, past.shape[1] - self.order :], self.order).swapaxes(0, 1)
        feedback, gain, offset = np.split(self.weights, [split, -1], axis=-2)
        recent = past[:, -self.order :].reshape(len(past), split)
        recent = np.broadcast_to(recent, (*self.weights.shape[:-2], *recent.shape))
        outputs = []
        for drive in drives:
            outputs.append((recent @ feedback + drive @ gain + offset).clip(-RUNAWAY, RUNAWAY))
            recent = np.concatenate([recent[..., past.shape[-1] :], outputs[-1]], -1)
        return np.stack(outputs, -2)


def _lagged(values: np.ndarray, order: int) -> np.ndarray:
    """[..., T, n] -> [..., T - order + 1, order * n], oldest first."""
    view = sliding_window_view(values, order, axis=-2).swapaxes(-1, -2)
    return view.reshape(*view.shape[:-2], order * values.shape[-1])


def _least_squares(series: list[Series], order: int) -> Arx:
    rows = [np.hstack([_lagged(y[:-1], order), _lagged(u, order)]) for y, u in series]
    regressors = np.pad(np.vstack(rows), ((0, 0), (0, 1)), constant_values=1)
    targets = np.vstack([y[order:] for y, _ in series])
    return Arx(order, np.linalg.lstsq(regressors, targets, rcond=1e-7)[0])


def _segments(series: list[Series]) -> Series:
    """Equally long pieces, stacked, on which simulations are compared."""
    length = min(SEGMENT, sorted(len(u) for _, u in series)[len(series) // 2])
    places = [
        (y, u, first)
        for y, u in series
        if len(u) >= length
        for first in np.linspace(0, len(u) - length, -(-len(u) // length)).astype(int)
    ]
    places = places[:: -(-len(places) // SEGMENTS)]
    return Series(
        np.stack([y[first : first + length + 1] for y, _, first in places]),
        np.stack([u[first : first + length] for _, u, first in places]),
    )


def fit_arx(series: list[Series], history: int) -> Arx | None:
    """The model that simulates `series` best from `history` outputs, if there is enough."""
    series = [part for part in series if len(part.inputs) >= history]
    if not series:
        return None
    width = series[0].outputs.shape[1] + series[0].inputs.shape[1]
    most = min(MOST_REGRESSORS, sum(len(u) - history + 1 for _, u in series) // 4)
    orders = [order for order in ORDERS if order <= history and order * width < most]
    if not orders:
        return None
    outputs, inputs = _segments(series)

    def residuals(model: Arx) -> np.ndarray:
        errors = model.simulate(outputs[:, :history], inputs) - outputs[:, history:]
        return errors.reshape(*errors.shape[:-3], -1)

    def cost(model: Arx) -> float:
        return (
            float(np.square(residuals(model)).mean()) * 1.01**model.order
        )  # ties go to the simple

    def refined(model: Arx) -> Arx:
        shape = model.weights.shape

        def jacobian(point: np.ndarray) -> np.ndarray:
            nudged = point + 1e-7 * np.eye(len(point) + 1, len(point), -1)
            values = residuals(Arx(model.order, nudged.reshape(-1, *shape)))
            return (values[1:] - values[0]).T / 1e-7

        best = least_squares(
            lambda point: residuals(Arx(model.order, point.reshape(shape))),
            model.weights.ravel(),
            jacobian,
            max_nfev=20,
        )
        return Arx(model.order, best.x.reshape(shape))

    # One-step least squares is biased by sensor noise, which simulation error is not.
    models = sorted((_least_squares(series, order) for order in orders), key=cost)
    small = [model for model in models if model.weights.size <= MOST_REFINED]
    return min([models[0], *map(refined, small[:2])], key=cost)
