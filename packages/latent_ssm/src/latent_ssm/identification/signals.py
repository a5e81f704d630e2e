"""A sensor log on an even grid of time, and what regressions on its past say about the plant."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import signal

from latent_ssm.data.arrays import spans_of
from latent_ssm.data.missing import interpolated

RIDGE = 1e-9  # of a standardised signal's variance: collinear and constant signals get no weight
MOST_WINDOWS = 12_000
MOST_TERMS = 240  # lags of all signals, in a regression on the past
LEAST_ROWS = 2000  # with which a test that finds nothing says something
COARSE = 0.1  # of its spread: a sensor with larger steps may be a switch, and not rounded
LEAST_REST = 5  # samples
LONGEST_DELAY = 128  # samples
ALIKE = 0.1  # of their variance: inputs that differ by less make the same move


@dataclass(frozen=True)
class Signals:
    codes: np.ndarray  # [N, Q], standardised
    actions: np.ndarray  # [N, m], standardised, and applied from each row on
    lengths: np.ndarray  # of the stretches
    known: np.ndarray  # [N, Q]: false where a code only lies between two readings

    @classmethod
    def on_a_grid(
        cls,
        codes: np.ndarray,
        actions: np.ndarray,
        time: np.ndarray,
        lengths: np.ndarray,
        dt: float,
    ) -> Self:
        """Readings are interpolated, and each step takes the mean of its inputs."""
        readings, inputs, known = [], [], []
        read = np.cumsum(np.pad(~np.isnan(codes), [(1, 0), (0, 0)]), 0)  # before each row
        codes = interpolated(codes)
        for start, stop in spans_of(lengths):
            stamps = time[start:stop] - time[start]
            y, u = codes[start:stop], actions[start:stop]
            rows = np.arange(start, stop)
            if np.abs(np.diff(stamps) / dt - 1).max(initial=0) > 0.1:
                impulses = np.cumsum([0 * u[0], *(u[:-1] * np.diff(stamps)[:, None])], 0)
                grid = np.arange(0, stamps[-1] + dt / 2, dt)
                rows = start + np.searchsorted(stamps, grid + dt / 2).clip(1, len(stamps)) - 1
                both = np.column_stack([np.interp(grid, stamps, x) for x in (*y.T, *impulses.T)])
                y, impulses = np.split(both, [y.shape[1]], 1)
                u = np.diff(impulses, axis=0, append=impulses[-1:]) / dt
            readings.append(y)
            inputs.append(u)
            known.append(read[rows + 1] > read[np.minimum(rows, np.roll(rows, 1) + 1)])
        counts = np.array([len(y) for y in readings])
        return cls(np.concatenate(readings), np.concatenate(inputs), counts, np.concatenate(known))

    @property
    def longest_window(self) -> int:
        """The length of the stretch that a typical row is in, less its last row."""
        return int(np.median(np.repeat(self.lengths, self.lengths))) - 1

    @cached_property
    def steps(self) -> np.ndarray:
        """[Q]: the usual rows from one reading to the next."""
        return np.rint(1 / self.known.mean(0).clip(min=1 / MOST_TERMS)).astype(int)

    @property
    def slowest_step(self) -> int:
        return int(self.steps.max())

    @cached_property
    def _totals(self) -> np.ndarray:
        return np.cumsum(np.pad(self.actions, [(1, 0), (0, 0)]), 0)

    def rows(self, length: int, stride: int = 1, most: int = MOST_WINDOWS) -> np.ndarray:
        """[B, length]: windows all over the log, each followed by one more stride."""
        spans = spans_of(self.lengths)
        starts = np.concatenate([np.arange(a, b - length * stride) for a, b in spans])
        if len(starts) > most:  # at random, since a pattern may beat with the input's
            starts = np.random.default_rng(0).choice(starts, most, replace=False)
        return starts[:, None] + stride * np.arange(length)

    def mean_actions(self, rows: np.ndarray, stride: int) -> np.ndarray:
        if stride == 1:
            return self.actions[rows]
        return (self._totals[rows + stride] - self._totals[rows]) / stride

    def with_changes(self, outputs: list[int], stride: int) -> Self:
        """With the change of `outputs` over the next stride in place of their level."""
        codes = self.codes.copy()
        codes[:, outputs] = np.roll(codes[:, outputs], -stride, 0) - codes[:, outputs]
        return replace(self, codes=codes)

    def lags_for(self, wanted: int, stride: int = 1, terms: int = MOST_TERMS) -> int:
        """As many lags as the stretches, and the number of rows, leave room for."""
        signals = self.codes.shape[1] + self.actions.shape[1]
        room = min(self.longest_window // 3, len(self.codes) // (8 * signals)) // stride
        return min(wanted, max(2, terms // signals), room)


def regress(terms: np.ndarray, targets: np.ndarray, ridge: float = RIDGE) -> np.ndarray:
    """The weights [T, K] from terms [N, K] to targets [N, T]."""
    gram = terms.T @ terms + ridge * len(terms) * np.eye(terms.shape[1])
    return np.linalg.solve(gram, terms.T @ targets).T


def flat(windows: np.ndarray) -> np.ndarray:
    return windows.reshape(len(windows), -1)


def residuals(targets: np.ndarray, *terms: np.ndarray) -> np.ndarray:
    design = np.column_stack([np.ones(len(targets)), *map(flat, terms)])
    return targets - design @ regress(design, targets).T


def _information(targets: np.ndarray, known: list[np.ndarray], added: np.ndarray) -> float:
    """What `added` tells of the best-told of `targets` [N, T], beyond `known` and beyond chance.

    It is the fall in the log of the residual variance, less the Bayesian information criterion's.
    """
    without, with_ = (residuals(targets, *x).var(0) + RIDGE for x in (known, [*known, added]))
    return float(np.log(without / with_).max() - added[0].size * np.log(len(added)) / len(added))


def coupling(signals: Signals) -> tuple[float, float]:
    """What an input tells of the same sample's readings, and what past readings tell of it."""
    rows = signals.rows(max(1, signals.lags_for(20)) + 1)
    # A value between two readings has seen the later one, and so the input that came before that.
    rows = rows[signals.known[rows[:, -1]].all(1)]
    if len(rows) <= rows.shape[1]:
        return 0.0, 0.0
    y, u = signals.codes[rows], signals.actions[rows]
    at_once = _information(y[:, -1], [y[:, :-1], u[:, :-1]], u[:, -1])
    return at_once, _information(u[:, -1], [u[:, :-1]], y[:, :-1])


def innovations(signals: Signals, feedthrough: bool) -> np.ndarray:
    """[Q]: the variance of what no linear forecast foresees, from one reading to the next."""
    variances = np.ones(len(signals.steps))
    for step in np.unique(signals.steps).tolist():
        if len(rows := signals.rows(max(1, signals.lags_for(20, step)) + 1, step)):
            y, u = signals.codes[rows], signals.mean_actions(rows, step)
            misses = residuals(y[:, -1], y[:, :-1], u if feedthrough else u[:, :-1])
            variances[signals.steps == step] = misses.var(0)[signals.steps == step]
    return variances + RIDGE


def rounding_error(signals: Signals) -> float:
    """The RMSE that the sensors' resolution alone leaves, as a geometric mean over them."""
    columns = zip(signals.codes.T, signals.known.T, strict=True)
    steps = np.array([np.diff(np.unique(y[known])).min(initial=1) for y, known in columns])
    return float(np.exp(np.log(steps).mean()) / 12**0.5) if steps.max() < COARSE else 0.0


def dead_time(signals: Signals) -> int:
    """The most samples by which any input clearly acts late."""
    inputs, near = signals.actions.shape[1], max(1, signals.lags_for(10))
    far = min(LONGEST_DELAY, signals.longest_window // 3, len(signals.codes) // 8)
    if far <= near or inputs * far > 4 * MOST_TERMS:
        return 0
    rows = signals.rows(far + 1, most=MOST_WINDOWS // 2)
    y, u = signals.codes[rows[:, -near - 1 :]], signals.actions[rows[:, :-1]]
    terms = np.column_stack([np.ones(len(y)), flat(y[:, :-1]), flat(u.swapaxes(1, 2)), y[:, -1]])
    gram = terms.T @ terms / len(terms) + RIDGE * np.eye(terms.shape[1])
    outputs, delays = y.shape[2], list[int]()
    for own in 1 + near * outputs + np.arange(inputs * far).reshape(inputs, far):
        # With this input's lags last, oldest first, Cholesky's factor has what each adds.
        order = [*np.setdiff1d(np.arange(len(gram) - outputs), own), *own, *range(-outputs, 0)]
        factor = np.square(np.linalg.cholesky(gram[np.ix_(order, order)])[-outputs:])
        added = factor[:, -outputs - far : -outputs] / factor[:, -outputs:].sum(1, keepdims=True)
        newest = (len(terms) - len(gram)) * added.sum(0)[::-1].cumsum()  # χ², if they add nothing
        freedom = outputs * np.arange(1, far + 1)
        clear = newest > 1.5 * freedom + 6 * np.sqrt(2 * freedom) + 10
        delay = int(clear.argmax())
        # A smooth input's newest lags follow from its older ones, so they add nothing either.
        others, lags = np.delete(u, len(delays), 2), u[:, ::-1, len(delays)]
        prompt, late = (
            np.log(
                residuals(y[:, -1], y[:, :-1], others, lags[:, k : k + near]).var(0) + RIDGE
            ).sum()
            for k in (0, delay)
        )
        delays.append(delay if late < prompt else 0)
    return max(delays, default=0)


def level_is_idle(signals: Signals, output: int, angles: list[int]) -> bool:
    """Whether, at every lag, the level of a slow `output` foretells no reading's change.

    `angles` are the coordinates that are cosines and sines, through which a level may act.
    """
    count, others = len(signals.codes), np.delete(np.arange(signals.codes.shape[1]), output)
    longest = min(count // (50 * (1 + len(angles))), signals.longest_window // 4)
    for lag in np.unique(np.geomspace(1, max(1, longest), 5).astype(int)):
        rows = signals.rows(3, lag, MOST_WINDOWS // 3)
        before, now, after = signals.codes[rows].swapaxes(0, 1)
        inputs = signals.actions[rows[:, 1, None] + np.linspace(0, lag - 1, 16).astype(int)]
        pushes, level = signals.mean_actions(rows[:, 1], lag), now[:, [output]]
        products = flat(now[:, others, None] * pushes[:, None])[:, :MOST_TERMS]
        known = [now[:, others], level - before[:, [output]], pushes, inputs.var(1), products]
        added = np.hstack([level, level * now[:, angles]])
        without, with_ = (
            residuals(after - now, *x).var(0) + RIDGE for x in (known, [*known, added])
        )
        # Changes over a lag overlap, so a term explains about lag / count of them by chance.
        if (with_ / without).min() < 0.97 - 10 * added.shape[1] * lag / count:
            return False
    return count >= LEAST_ROWS and bool(0 < np.square(after - now).mean(0)[output] < 1)


def starts_at_rest(codes: np.ndarray, actions: np.ndarray) -> bool:
    """Whether a stretch's readings hardly move until an input first changes."""
    steps = int((actions != actions[0]).any(1).argmax())
    if not LEAST_REST <= steps < len(codes) // 2:
        return False
    moves = np.linalg.norm(codes[steps:] - codes[:-steps], axis=1)
    return bool(np.linalg.norm(codes[: steps + 1].std(0)) < 0.05 * np.quantile(moves, 0.9))


def repeats_itself(signals: Signals) -> bool:
    """Whether the last tenth of a long log's inputs, or 2,000 rows of it, was applied before."""
    count = min(len(signals.actions) // 10, LEAST_ROWS)
    earlier, last = np.split(signals.actions, [-count])
    if len(earlier) < LEAST_ROWS or not last.size:
        return False
    sizes = signal.fftconvolve(np.square(earlier).sum(1), np.ones(count), "valid")
    distances = sizes - 2 * signal.correlate(earlier, last, "valid")[:, 0] + np.square(last).sum()
    return bool(distances.min() < ALIKE * count * last.var(0).sum() - 1e-6)


def has_few_moves(actions: np.ndarray) -> bool:
    """Whether inputs [N, m] change, but fewer than twice for each term of a quadratic in them."""
    moves = np.diff(actions, axis=0).any(1).sum()
    return bool(0 < moves < (actions.shape[1] + 1) * (actions.shape[1] + 2))


def memory(signals: Signals, longest: int) -> int:
    """The steps, up to `longest`, over which the slowest reading changes by its own spread."""
    steps = 1
    while 2 * steps <= min(longest, signals.longest_window // 2):
        before, after = signals.codes[signals.rows(2, steps, 2000)].swapaxes(0, 1)
        changes = np.square(after - before).mean(0)
        if changes[changes > 0].min(initial=1) >= 1:
            break
        steps *= 2
    return steps
