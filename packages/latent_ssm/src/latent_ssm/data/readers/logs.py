"""Put a log's inputs, sensors and labels on the time stamps of its video."""

import numpy as np

from latent_ssm.data.angles import detect_period, wrap
from latent_ssm.data.readers.frames import Frames
from latent_ssm.data.readers.offset import REACH, estimate_offset
from latent_ssm.data.readers.options import NeedsOptionsError
from latent_ssm.data.readers.recording import Recording
from latent_ssm.data.readers.tables import SENSORS
from latent_ssm.errors import DataError

SLACK = 0.05  # of a frame: an estimated offset may put the first frame just before the log
SLOWER = 1.5  # frames between readings, from which a sensor is not read at every frame


class Log:
    """A log as functions of time. They give NaN in its gaps and beyond its ends.

    A pause within one frame's `step` is no gap: the frames are further apart themselves.
    """

    def __init__(self, recording: Recording, step: float) -> None:
        broken = np.concatenate([[0], recording.breaks().cumsum()])
        self.rows = np.flatnonzero(np.isfinite(recording.time))
        self.time = recording.time[self.rows]
        if len(self.time) < 2 or (np.diff(self.time) <= 0).any():
            raise DataError(f"{recording.where}: a log needs two rows or more, on one clock.")
        # [N]: whether the stretch from each row to the next is on record.
        self.joined = (np.diff(broken[self.rows]) == 0) | (np.diff(self.time) <= step)
        self.joined = np.append(self.joined, False)
        self.end = self.time[-1] + np.median(np.diff(self.time))  # the last input is held too
        self.step, self.slack = step, SLACK * step

    def means(self, values: np.ndarray, stamps: np.ndarray) -> np.ndarray:
        """[F - 1]: the time-average of a held input between each stamp and the next."""
        values, edges = values[self.rows], np.append(self.time, self.end)
        filled = np.flatnonzero(np.isfinite(values))
        latest = np.searchsorted(filled, np.arange(len(values)), "right")  # counting from 1
        brief = np.append(False, np.diff(edges[np.append(filled, -1)]) <= self.step)[latest]
        values = np.where(brief, np.append(np.nan, values[filled])[latest], values)
        known = np.isfinite(values) & np.append(self.joined[:-1], True)

        def integral(heights: np.ndarray) -> np.ndarray:
            totals = np.concatenate([[0], np.cumsum(heights * np.diff(edges))])
            return np.diff(np.interp(stamps, edges, totals))

        covered = integral(known)
        whole = covered > np.maximum(np.diff(stamps) - self.slack, 0)
        return integral(np.where(known, values, 0)) / np.where(whole, covered, np.nan)

    def readings(self, values: np.ndarray, stamps: np.ndarray) -> np.ndarray | None:
        """[F]: a sensor slower than the camera at the frames nearest to its readings, else None."""
        known = np.isfinite(values[self.rows])
        time, values = self.time[known], values[self.rows][known]
        if len(time) > 1 and np.median(np.diff(time)) < SLOWER * self.step:
            return None
        frames = np.searchsorted((stamps[:-1] + stamps[1:]) / 2, time)
        close, found = np.abs(stamps[frames] - time) <= self.step / 2, np.full(len(stamps), np.nan)
        found[frames[close]] = values[close]
        return found

    def samples(self, values: np.ndarray, stamps: np.ndarray) -> tuple[np.ndarray, float | None]:
        """[F]: a sensor between its two nearest rows, and its period if it wraps."""
        known = np.flatnonzero(np.isfinite(values[self.rows]))
        if len(known) < 2:
            return np.full(len(stamps), np.nan), None
        time, values = self.time[known], values[self.rows][known]
        period = detect_period(values, np.array([[0, len(values)]]))
        row = np.clip(np.searchsorted(time, stamps, "right") - 1, 0, len(values) - 2)
        before, after = stamps - time[row], time[row + 1] - stamps
        joined = self.joined[known[:-1]] & (np.diff(known) == 1) | (
            np.diff(time) <= SLOWER * self.step
        )
        change = values[row + 1] - values[row]
        if period:
            change = wrap(change, period)
        between = values[row] + change * before / (before + after)
        if period:
            low = -period / 2 if values.min() < -period / 4 else 0.0
            between = (between - low) % period + low
        inside = joined[row] & (before >= 0) & (after >= 0)
        nearest = np.where(np.abs(before) < np.abs(after), values[row], values[row + 1])
        close = np.minimum(np.abs(before), np.abs(after)) <= self.slack
        return np.where(inside, between, np.where(close, nearest, np.nan)), period


def attach(video: Recording, table: Recording, offset: float | None) -> Recording:
    """`video` with the log's columns. `offset` is the log's time at the video's time 0."""
    frames = next(iter(video.streams.values()))
    if not isinstance(frames, Frames) or len(frames) < 2:
        raise DataError(
            f"{video.where} is not a run of frames, so {table.where} cannot be its log."
        )
    step = float(np.median(np.diff(video.time)))
    video.notes += table.notes
    log = Log(table, step)
    if len(gaps := np.flatnonzero(~log.joined[:-1])):
        video.note(f"{table.where} has a gap before {table.places(log.rows[gaps + 1])}.")
    stated, offset = offset is not None, offset or 0.0
    apart = video.time[-1] + offset <= log.time[0] or video.time[0] + offset >= log.end
    estimate = None
    if not stated and table.actions.shape[1]:
        evidence = (frames, video.time, video.starts, log.time, table.actions[log.rows])
        estimate = None if apart else estimate_offset(*evidence, near=0.0)
        if estimate is None and (apart or abs(log.time[0]) > REACH * step / 2):
            estimate = estimate_offset(*evidence, near=log.time[0])
    if apart:
        likely = log.time[0] if estimate is None else estimate
        raise NeedsOptionsError(
            f"{table.where} runs from {log.time[0]:.9g} s ({table.place(log.rows[0])}) to "
            f"{log.time[-1]:.9g} s ({table.place(log.rows[-1])}) and does not overlap "
            f"{video.where}, which runs from {video.time[0] + offset:.9g} s to "
            f"{video.time[-1] + offset:.9g} s. Give the log's time at the video's first frame: "
            f"{likely:.9g} {'if they start together' if estimate is None else 'fits the motion'}.",
            f"--offset {likely:.9g}",
        )
    if estimate is not None:
        offset = estimate
        video.note(f"estimated offset {offset:+.6g} s (the log's time at the first frame).")
    elif not stated:
        video.note(
            f"the offset to {table.where} could not be estimated with confidence, so NO SHIFT is "
            "applied. Unless the log's time 0 is the first frame, give --offset."
        )
    stamps = video.time + offset

    def sampled(name: str, values: np.ndarray) -> np.ndarray:
        samples, period = log.samples(values, stamps)
        video.periods |= {name: period} if period else {}
        return samples

    video.actions = np.zeros((len(stamps), table.actions.shape[1]))
    for column, values in enumerate(table.actions.T):
        video.actions[:-1, column] = log.means(values, stamps)
    video.input_columns, video.columns = table.input_columns, table.columns
    if SENSORS in table.streams:
        columns = np.asarray(table.streams[SENSORS]).T
        sensors = [
            sampled(name, values) if (slow := log.readings(values, stamps)) is None else slow
            for name, values in zip(table.columns[SENSORS], columns, strict=True)
        ]
        video.streams[SENSORS] = np.stack(sensors, 1)
    video.labels = {name: sampled(name, values) for name, values in table.labels.items()}
    outside = int(((stamps < log.time[0] - log.slack) | (stamps > log.end + log.slack)).sum())
    if outside:
        video.note(f"{outside} of {len(stamps)} frames lie outside {table.where}.")
    return video
