"""Linear models of every order from one decomposition, in the form that the modal field takes.

The method is canonical variate analysis on what an ARX model leaves of the future (Jansson's
SSARX), which stays unbiased where the inputs come from feedback.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import linalg

from latent_ssm.identification.signals import RIDGE, Signals, flat
from latent_ssm.model.fields.modal import LEAST_DAMPING
from latent_ssm.model.gains import NoisyLinear
from latent_ssm.model.spec import Arrays

FASTEST = 3.0  # decay in a stride: a faster mode cannot be told from it
ROUND_OFF = 1e-6  # a variance that a filter in float32 can still tell from none


@dataclass(frozen=True)
class Linear:
    """x' = a x + b (1, u) and y = c x + d (1, u), with time in samples."""

    a: np.ndarray
    b: np.ndarray
    c: np.ndarray
    d: np.ndarray
    spread: np.ndarray  # the covariance of (x, u)
    noise: np.ndarray  # that of what disturbs x in a sample
    integrators: list[int]  # the outputs that the last states belong to
    least_decay: float | None  # of a real pole, in a sample; None allows growth

    @property
    def size(self) -> int:
        return len(self.a)


def _held(a: np.ndarray, times: int = 1) -> list[np.ndarray]:
    """exp(a), and that integrated over one sample `times` times."""
    size = len(a)
    chain = np.eye((times + 1) * size, k=size)
    chain[:size, :size] = a
    return np.split(linalg.expm(chain)[:size], times + 1, 1)


def _logarithm(block: np.ndarray, least_decay: float | None) -> np.ndarray:
    poles, vectors = np.linalg.eig(block)
    decay = -np.log(np.abs(poles) + 1e-30)
    if least_decay is not None:
        decay = np.maximum(np.abs(decay), np.where(poles.imag == 0, least_decay, LEAST_DAMPING))
    # No ODE changes sign at each step without oscillating, so such a mode is made a fast one.
    decay = np.where((poles.imag == 0) & (poles.real < 0), FASTEST, np.minimum(decay, FASTEST))
    turn = np.where(poles.imag == 0, 0, np.angle(poles))
    rates = np.asarray((vectors * (1j * turn - decay) @ np.linalg.pinv(vectors)).real)
    # A pair that all but does so needs states that are vast between the samples.
    flips = (poles.real < 0).all() and np.abs(rates).max() > FASTEST * np.pi
    return -FASTEST * np.eye(len(block)) if flips else rates


def _modal_basis(a: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """A basis in which `a` has 2-by-2 blocks, and each block's states are white."""
    poles, vectors = np.linalg.eig(a)
    real = np.flatnonzero(poles.imag == 0)
    real = real[np.argsort(-poles[real].real)]  # close poles share a block
    pairs = [part for vector in vectors.T[poles.imag > 0] for part in (vector.real, vector.imag)]
    basis = np.column_stack([*pairs, *vectors.T[real].real])
    inverse = np.linalg.pinv(basis)
    for block in (slice(k, k + 2) for k in range(0, len(a), 2)):
        sizes, axes = np.linalg.eigh(inverse[block] @ spread @ inverse[block].T)
        basis[:, block] = basis[:, block] @ axes * np.sqrt(sizes.clip(1e-8 * sizes.max() + RIDGE))
    return basis


class Subspace:
    """Of a log read at a stride, with `lags` of them in the past and in the future."""

    def __init__(
        self, signals: Signals, stride: int, lags: int, feedthrough: bool, integrators: list[int]
    ) -> None:
        self.stride, self.integrators = stride, integrators
        rows = signals.rows(2 * lags, stride)
        y = signals.with_changes(integrators, stride).codes[rows]
        u = signals.mean_actions(rows, stride)
        outputs, both = y.shape[2], flat(np.concatenate([y, u], 2))
        width, size = both.shape[1] // (2 * lags), both.shape[1] // 2
        self.means = both.mean(0)
        both -= self.means
        self.gram = gram = both.T @ both / len(both) + RIDGE * np.eye(2 * size)
        self.past, self.next = np.arange(size), np.arange(width, size + width)
        self.y, self.u = size + np.arange(outputs), size + np.arange(outputs, width)
        self.direct = np.isin(range(outputs), integrators) | feedthrough

        arx = np.zeros((outputs, size + width))
        for direct in np.unique(self.direct):
            terms = np.append(self.past, self.u) if direct else self.past
            fitted = np.linalg.solve(gram[np.ix_(terms, terms)], gram[np.ix_(terms, self.y)]).T
            arx[np.ix_(self.direct == direct, terms)] = fitted[self.direct == direct]
        arx[:, self.y] = -np.eye(outputs)
        # Each future reading, less what the future before it explains.
        left = np.vstack(
            [
                np.pad(arx[:, size - k * width :], [(0, 0), (0, size - (k + 1) * width)])
                for k in range(lags)
            ]
        )
        past_root = np.linalg.cholesky(gram[:size, :size])
        future_root = np.linalg.cholesky(left @ gram[size:, size:] @ left.T)
        cross = linalg.solve_triangular(future_root, left @ gram[size:, :size], lower=True)
        axes = np.linalg.svd(linalg.solve_triangular(past_root, cross.T, lower=True), False)[0]
        self.projection = linalg.solve_triangular(past_root, axes, lower=True, trans="T").T
        self.most_order = min(len(self.projection), len(rows) // 4)

    def _discrete(self, order: int) -> Linear:
        """The regressions of the next state and of the readings on the state and the input."""
        pick, states = np.eye(len(self.gram)), self.projection[:order]
        terms = np.vstack([states @ pick[self.past], pick[self.u]])
        targets = np.vstack([states @ pick[self.next], pick[self.y]])
        spread, cross = terms @ self.gram @ terms.T, targets @ self.gram @ terms.T
        weights = np.linalg.solve(spread, cross.T).T
        blind = order + np.flatnonzero(~self.direct)
        weights[blind] = 0
        weights[blind, :order] = np.linalg.solve(spread[:order, :order], cross[blind, :order].T).T
        misses = targets - weights @ terms
        moved = states @ (self.means[self.next] - self.means[self.past])  # the next state's mean
        offsets = np.append(moved, self.means[self.y]) - weights[:, order:] @ self.means[self.u]
        (a, c), (b, d) = (
            np.split(part, [order])
            for part in (weights[:, :order], np.column_stack([offsets, weights[:, order:]]))
        )
        return Linear(a, b, c, d, spread, misses @ self.gram @ misses.T, [], None)

    def slowest(self, order: int) -> float:
        """The least decay in a sample, which is negative for growth, in the model of this order."""
        largest = np.abs(np.linalg.eigvals(self._discrete(order).a)).max(initial=1e-9)
        return -float(np.log(largest)) / self.stride

    def model(self, order: int, least_decay: float | None) -> Linear:
        """With `order` states beside the integrators."""
        found, free, inputs = self._discrete(order), self.integrators, len(self.u)
        basis = _modal_basis(found.a, found.spread[:order, :order]) if order else np.eye(0)
        inverse = np.linalg.pinv(basis)
        modal = inverse @ found.a @ basis
        least = least_decay and least_decay * self.stride
        blocks = [_logarithm(modal[k : k + 2, k : k + 2], least) for k in range(0, order, 2)]
        a = linalg.block_diag(np.eye(0), *blocks)
        _, once, twice = _held(a, 2)
        b, c, d = np.linalg.solve(once, inverse @ found.b), found.c @ basis, found.d
        sums = np.linalg.solve(once.T, c[free].T).T  # whose mean over a stride is the change
        a = np.pad(np.vstack([a, sums]), [(0, 0), (0, len(free))])
        b = np.vstack([b, d[free] - sums @ twice @ b])
        c[free], d[free] = 0, 0
        origins = np.eye(len(c))[:, free]
        change = linalg.block_diag(
            np.vstack([inverse, np.zeros((len(free), order))]), np.eye(inputs)
        )
        pushes = linalg.block_diag(inverse, origins.T)
        return Linear(
            a / self.stride,
            b / self.stride,
            np.hstack([c, origins]),
            d,
            change @ found.spread @ change.T,
            pushes @ found.noise @ pushes.T / self.stride,
            free,
            least_decay,
        )


def _first_state(model: Linear) -> tuple[np.ndarray, np.ndarray]:
    """The state [D, m] to expect under an input, and the covariance about that."""
    size, spread = model.size, model.spread
    of_inputs = spread[size:, size:] + 1e-3 * np.eye(len(spread) - size)
    expected = np.linalg.solve(of_inputs, spread[size:, :size]).T
    unknown = np.diag(np.arange(size) >= size - len(model.integrators))
    return expected, spread[:size, :size] - expected @ spread[size:, :size] + unknown


def with_noise(model: Linear, sensor_noise: np.ndarray) -> NoisyLinear:
    """For readings whose noise has the variances `sensor_noise` [Q]."""
    first, noise = _first_state(model)[1], np.diag(sensor_noise)
    parts = linalg.expm(model.a), model.c, first, model.noise, noise
    return NoisyLinear(*map(torch.tensor, parts))


def misses(model: Linear, gains: np.ndarray, y: np.ndarray, u: np.ndarray) -> np.ndarray:
    """[B, H, Q]: the errors of forecasts along the windows `y` and `u` [B, n + H, ...]."""
    step, once = _held(model.a)
    drives = np.pad(u, [(0, 0), (0, 0), (1, 0)], constant_values=1).swapaxes(0, 1)
    pushes, wanted = drives @ (once @ model.b).T, y.swapaxes(0, 1) - drives @ model.d.T
    state = u[:, 0] @ _first_state(model)[0].T
    state[:, model.size - len(model.integrators) :] = y[:, 0, model.integrators]
    states = np.empty_like(pushes)
    with np.errstate(all="ignore"):  # a poor model may run away
        for index, push in enumerate(pushes):
            if index < len(gains):
                state = state + (wanted[index] - state @ model.c.T) @ gains[index].T
            states[index], state = state, state @ step.T + push
        return np.asarray((states @ model.c.T - wanted)[len(gains) :].swapaxes(0, 1))


def probes(model: Linear) -> np.ndarray:
    """[Q, 2, D]: what gives each sensor's level and its rate from the state, with a spread of 1."""
    rows = np.stack([model.c, model.c @ model.a], 1)
    spreads = np.sqrt((rows @ model.spread[: model.size, : model.size] * rows).sum(2))
    return np.asarray(rows / np.where(spreads > 0, spreads, 1)[..., None], np.float32)


def calibration(
    model: Linear, noisy: NoisyLinear, gains: np.ndarray, feedthrough: bool, horizon: int
) -> Arrays:
    """The tensors of a plain layout and a modal field that are this model."""
    size, order = model.size, model.size - len(model.integrators)
    rates = np.hstack([model.a, model.b[:, 1:]])
    moving = np.einsum("ij,jk,ik->i", rates, model.spread, rates)
    speeds = np.sqrt(moving + (model.noise.diagonal() + 0.1 / horizon) / horizon)[:, None]
    padded = np.pad(model.a / speeds, (0, size % 2))
    tensors = {
        "field.speeds": speeds,
        "field.blocks": np.stack([padded[k : k + 2, k : k + 2] for k in range(0, size, 2)]),
        "field.forcing": model.b / speeds,
        "layout.linear": np.hstack([model.c, model.d[:, 1:]]) if feedthrough else model.c,
        "layout.offset": model.d[:, 0],
        "layout.first_state": _first_state(model)[0],
        "layout.schedule": gains,
    }
    tensors |= {f"layout.{name}": values.numpy() for name, values in noisy._asdict().items()}
    tensors["layout.sensor_noise"] = noisy.sensor_noise.numpy() + ROUND_OFF * np.eye(len(model.c))
    if model.integrators:
        tensors["field.integrands"] = (model.a / speeds)[order:]
    return {name: values.astype(np.float32) for name, values in tensors.items()}
