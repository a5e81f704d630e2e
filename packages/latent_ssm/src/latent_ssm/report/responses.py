"""What an identification engineer looks at first: steps, frequency responses, poles and zeros."""

from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from numpy.lib.stride_tricks import sliding_window_view
from scipy import linalg, signal

from latent_ssm.control.linear import LinearModel
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.report.charts import BASELINE, FAINT, MODEL, TALL, TRUE, add_legend, new_chart

POINTS = 300
SETTLED = 5.0  # time constants
SEGMENTS, LONGEST_SEGMENT, SHORTEST_SEGMENT = 4, 4096, 32
LEAST_COHERENCE = 0.5
STANDARD_ERRORS = 4.0  # as if the segments did not overlap
MOST_DOTS = 150


class Spectra(NamedTuple):
    speeds: np.ndarray  # [F] in rad/s
    gains: np.ndarray  # [F, n, m], complex; NaN where the inputs explain too little


def step_response(system: LinearModel, dt: float, longest: float) -> tuple[np.ndarray, np.ndarray]:
    """Seconds [T] and changes [T, n, m] after a unit step, until it settles or has run away."""
    rates = system.poles.real
    span = 2 / rates.max() if rates.max() * longest > 2 else SETTLED / max(-rates.max(), 1e-30)
    span = min(max(span, 10 * dt), longest)
    swings = span * np.abs(system.poles.imag).max() / (2 * np.pi)
    seconds = np.linspace(0, span, int(np.clip(12 * swings, POINTS, 10 * POINTS)))
    step, push = system.sampled(seconds[1])
    states = [np.zeros_like(push)]
    for _ in seconds[1:]:
        states.append(step @ states[-1] + push)
    return seconds, system.C @ np.array(states) + system.D


def frequency_response(system: LinearModel, dt: float, speeds: np.ndarray) -> np.ndarray:
    """[F, n, m], with the input held between samples, as in the recording."""
    step, push = system.sampled(dt)
    turns = np.exp(1j * speeds * dt)[:, None, None] * np.eye(len(step))
    return np.asarray(system.C @ np.linalg.solve(turns - step, push[None]) + system.D)


def zeros(system: LinearModel) -> np.ndarray:
    """The transmission zeros. With unequal numbers of inputs and outputs there are rarely any."""
    if len(system.C) != system.B.shape[1]:
        return np.zeros(0, complex)
    pencil = np.block([[system.A, system.B], [system.C, system.D]])
    found = linalg.eigvals(pencil, np.diag(np.arange(len(pencil)) < len(system.A)))
    return np.asarray(found[np.isfinite(found)])


def _centred(values: np.ndarray, period: float | None) -> np.ndarray:
    """Unwrapped. A missing reading counts as the mean and the others for more, so that what the
    inputs explain keeps its size."""
    known, centred = ~np.isnan(values), np.zeros(len(values))
    if known.any():
        readings = np.unwrap(values[known], period=period) if period else values[known]
        centred[known] = (readings - readings.mean(dtype=float)) / known.mean()
    return centred


def estimate_spectra(data: Trajectories) -> Spectra | None:
    """Welch's estimate from all inputs together. None if the data is too short or too uneven."""
    longest, inputs = int(data.lengths.max()) - 1, data.description.actions.size
    length = min(LONGEST_SEGMENT, longest, data.steps // (SEGMENTS * inputs))
    if length < SHORTEST_SEGMENT or data.intervals.std() > 0.2 * data.dt:
        return None
    periods = [period for stream in data.description.streams for period in stream.column_periods]
    pieces = []
    for start, stop in data.spans[data.lengths > length].tolist():
        y = np.hstack([values[start : stop - 1] for values in data.streams.values()]).T
        columns = [_centred(x, period) for x, period in zip(y, periods, strict=True)]
        both = np.vstack([data.actions[start : stop - 1].T, *columns], dtype=float)
        pieces.append(sliding_window_view(both, length, 1)[:, :: length // 4])
    segments = signal.detrend(np.concatenate(pieces, 1), type="constant")
    lines = np.fft.rfft(segments * signal.get_window("hann", length))[..., 1:].transpose(2, 0, 1)
    u, y = lines[:, :inputs], lines[:, inputs:]  # [F, signals, segments]
    gains = y @ (inverse := np.linalg.pinv(u, rcond=1e-4))
    left = np.square(abs(y - gains @ u)).mean(2)
    unexplained = left / np.square(abs(y)).mean(2)
    power = np.square(abs(u)).sum(2)
    shown = (unexplained < 1 - LEAST_COHERENCE)[..., None] & (power > 1e-5 * power.max(0))[:, None]
    # Beside a strong input, a weak one's gain is only what leaks from that.
    variances = left[..., None] * np.square(abs(inverse)).sum(1)[:, None]
    shown &= np.square(abs(gains)) > STANDARD_ERRORS**2 * variances
    speeds = 2 * np.pi * np.fft.rfftfreq(length, data.dt)[1:]
    # A sensor shows nothing beyond half the rate at which it is read.
    shares = np.hstack([1 - np.isnan(values[:]).mean(0) for values in data.streams.values()])
    shown &= (speeds[:, None] * data.dt <= np.pi * shares + 1e-9)[..., None]
    return Spectra(speeds, np.where(shown & (gains != 0), gains, np.nan))


def step_chart(seconds: np.ndarray, changes: np.ndarray) -> Figure:
    figure, axes = new_chart("seconds after the step", "change of the output", TALL)
    axes.axhline(0, color=FAINT, lw=1)
    axes.plot(seconds, changes, color=MODEL)
    return figure


def bode_chart(
    speeds: np.ndarray, gains: np.ndarray, spectra: Spectra | None, pair: tuple[int, int]
) -> Figure:
    figure = Figure(TALL)
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(3, 2))
    phases = np.unwrap(np.angle(gains, deg=True), period=360)
    if spectra is not None and pair[0] < spectra.gains.shape[1]:
        known = np.flatnonzero(np.isfinite(spectra.gains[:, *pair]))
        bins = (MOST_DOTS * np.log1p(known) / np.log(len(spectra.speeds))).astype(int)
        known = known[np.unique(bins, return_index=True)[1]]
        at, measured = spectra.speeds[known], spectra.gains[known, *pair]
        nearest = np.interp(at, speeds, phases)  # a phase is drawn on the model's own turn
        turned = nearest + np.angle(measured / np.exp(1j * np.radians(nearest)), deg=True)
        top.plot(at, 20 * np.log10(abs(measured)), ".", ms=4, color=BASELINE, label="from the data")
        bottom.plot(at, turned, ".", ms=4, color=BASELINE)
    top.semilogx(speeds, 20 * np.log10(abs(gains)), color=MODEL, label="model")
    bottom.plot(speeds, phases, color=MODEL)
    top.set(ylabel="gain (dB)")
    bottom.set(xlabel="frequency (rad/s)", ylabel="phase (°)")
    bottom.xaxis.set_major_formatter("{x:g}")
    bottom.minorticks_off()  # they take longer to draw than all the rest
    add_legend(top)
    return figure


def pole_zero_chart(system: LinearModel, dt: float) -> Figure:
    """Zeros beyond the Nyquist frequency say nothing about the machine, and are left out."""
    figure, axes = new_chart("real part (1/s)", "imaginary part (rad/s)")
    axes.axhline(0, color=FAINT, lw=1)
    axes.axvline(0, color=TRUE, lw=1)
    axes.plot(system.poles.real, system.poles.imag, "x", color=MODEL, mew=1.8, label="poles")
    if len(near := (found := zeros(system))[abs(found) < np.pi / dt]):
        axes.plot(near.real, near.imag, "o", color=BASELINE, mfc="none", label="zeros")
    add_legend(axes)
    return figure
