"""The best linear start of each size, among subspace models at several strides."""

from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from latent_ssm.identification import subspace
from latent_ssm.identification.signals import LEAST_ROWS, MOST_TERMS, innovations
from latent_ssm.identification.structure import Structure
from latent_ssm.identification.subspace import Linear, Subspace
from latent_ssm.model.fields.modal import LEAST_DAMPING
from latent_ssm.model.gains import NoisyLinear, kalman_gains

SIZES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 14, 16, 18, 20, 24, 28, 32, 36, 40)
LEAST_VARIANCE = 1e-8  # of an error, as a share of the signal's: float32 holds little more
RUN_AWAY, USELESS = 25.0, 1.3  # likewise, the most that one error counts for, and their mean
WINDOWS, MOST_STEPS = 24, 2000
PATIENCE = 5  # sizes in a row that gain nothing
UNIT_ROOT = 20  # time constants in a log; with fewer, a Dickey-Fuller test at 1% finds no decay
NEARLY = 1.1  # a ratio of errors that the choice of windows alone can make


def forecast_error(misses: np.ndarray, known: np.ndarray | None = None) -> float:
    """One figure for errors [B, H, Q] of standardised coordinates, of the readings `known`.

    It is the geometric mean of the RMSE over the coordinates, and over the whole horizon (which
    counts twice), its first 4th, 16th and 64th. The short ones still tell models
    apart on a plant that is unstable, or driven by noise.
    """
    known = np.ones(misses.shape, bool) if known is None else known
    sizes = np.nan_to_num(np.abs(misses), nan=np.inf).clip(max=RUN_AWAY**0.5) * known
    counts = known.sum(0)
    totals = np.square(sizes, dtype=float).sum(0).clip(max=USELESS * counts)
    ends = [-(-len(totals) // part) - 1 for part in (1, 1, 4, 16, 64)]
    totals, counts = totals.cumsum(0)[ends], counts.cumsum(0)[ends]
    if not (read := counts > 0).any():
        return USELESS**0.5
    return float(np.exp(np.log(totals[read] / counts[read] + LEAST_VARIANCE).mean() / 2))


class Start(NamedTuple):
    error: float  # on the training data
    model: Linear
    noisy: NoisyLinear
    gains: np.ndarray


class Starts:
    def __init__(self, structure: Structure) -> None:
        self.signals = signals = structure.signals
        self.feedthrough, self.history = structure.feedthrough, structure.histories[-1]
        self.longest = self.history
        self.noise = innovations(signals, self.feedthrough)
        horizon, delay = structure.horizon, structure.delay
        length = min(self.history + min(4 * horizon, MOST_STEPS), 3 * signals.longest_window // 4)
        rows = signals.rows(max(self.history + 1, length), most=WINDOWS)
        self.windows = signals.codes[rows], signals.actions[rows]
        wanted = [(1, 12), (1, 40), (4, 12), (16, 12), (64, 12), (1 + delay // 24, 40)]
        possible = {
            (s, signals.lags_for(lags, s)) for s, lags in wanted if 8 * s < horizon + 8 * delay
        }
        if (step := signals.slowest_step) > 1:  # so that a slow sensor's real readings count
            possible.add((step, signals.lags_for(12, step)))
        # Slow modes that lie close together show only over many lags.
        possible.add((1, signals.lags_for(200, terms=2 * MOST_TERMS)))
        self.readings = sorted({(s, n) for s, n in possible if n > 1} or {(1, 1)})
        self._subspace, self.at = cache(self._decompose), cache(self._best)

    def shorten(self, history: int) -> None:
        """Read states from so many samples from now on. Forecasts start at the same rows."""
        self.history, self.at = history, cache(self._best)

    def read_from(self, model: Linear, history: int) -> Start:
        noisy = subspace.with_noise(model, self.noise)
        gains = kalman_gains(noisy, torch.ones(history, len(self.noise)).bool()).numpy()
        y, u = (values[:, self.longest - history :] for values in self.windows)
        return Start(forecast_error(subspace.misses(model, gains, y, u)), model, noisy, gains)

    def _decompose(self, reading: tuple[int, int], integrators: tuple[int, ...]) -> Subspace:
        """`reading` is a stride and its lags."""
        return Subspace(self.signals, *reading, self.feedthrough, list(integrators))

    def _best(self, size: int, integrators: tuple[int, ...]) -> Start | None:
        """None if the data cannot give so many states."""
        order, starts = size - len(integrators), []
        for reading in self.readings:
            found = self._subspace(reading, integrators)
            if not 0 <= order <= found.most_order:
                continue
            # A log cannot show a time constant much longer than itself. A slower model, or an
            # unstable one, must be clearly better.
            limits = (2 / len(self.signals.codes), LEAST_DAMPING, None)
            start, slowest = (
                self.read_from(found.model(order, limits[0]), self.history),
                found.slowest(order),
            )
            for binding, looser in pairwise(limits):
                if binding and slowest < binding:
                    other = self.read_from(found.model(order, looser), self.history)
                    start = other if NEARLY**2 * other.error < start.error else start
            starts.append(start)
        return min(starts, key=lambda start: start.error, default=None)

    def knee(self, integrators: tuple[int, ...], sizes: tuple[int, ...] = SIZES) -> Start | None:
        """The smallest that is nearly as good as any."""
        starts: list[Start] = []
        for size in sizes:
            if start := self.at(size, integrators):
                starts.append(start)
            errors = [start.error for start in starts]
            # With many sensors, each state gains little until there are enough for them all.
            patient = len(errors) <= PATIENCE or size <= 2 * self.signals.codes.shape[1]
            if not patient and NEARLY * min(errors[-PATIENCE:]) > min(errors[:-PATIENCE]):
                break
        return next((start for start in starts if start.error <= NEARLY * min(errors)), None)

    def _unit_roots(self, model: Linear) -> int:
        """Its poles that are too slow for this log to tell from an integrator."""
        order, rows = model.size - len(model.integrators), len(self.signals.codes)
        poles = np.linalg.eigvals(model.a[:order, :order])
        return int((np.abs(poles) < UNIT_ROOT / rows).sum()) * (rows >= LEAST_ROWS)

    def with_drift(self, plain: Start, outputs: list[int]) -> Start | None:
        """A start as large as `plain`, with an integrator in place of each unit root, if any."""
        best = plain
        while roots := self._unit_roots(best.model):
            free = best.model.integrators
            starts = (self.at(plain.model.size, (*free, i)) for i in outputs if i not in free)
            fewer = [start for start in starts if start and self._unit_roots(start.model) < roots]
            if not fewer:
                break
            best = min(fewer, key=lambda start: start.error)
        return None if best is plain else best

    def with_integrators(self, plain: Start, outputs: list[int], fixed_size: bool) -> Start | None:
        """A start in which as many of `outputs` as can be are integrators, if any can.

        Any model can gain an integrator that does nothing, so one that needs more states for it
        must be clearly better.
        """
        best, pairs = plain, self.signals.codes[self.signals.rows(2, 1, 2000)]
        before, after = pairs[:, 0], pairs[:, 1]
        slow = np.square(after - before).mean(0) < 0.2 * before.var(0)
        for output in (output for output in outputs if slow[output]):
            free, size = (*best.model.integrators, output), best.model.size
            sizes = [size] if fixed_size else range(max(1, size - 1), size + 2)
            for start in filter(None, (self.at(size, free) for size in sizes)):
                if start.error < best.error * NEARLY ** (1 if start.model.size <= size else -2):
                    best = start
                    break
        return None if best is plain else best
