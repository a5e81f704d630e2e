"""Put signals with their own time stamps on one set of times, inventing no reading."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from latent_ssm.data.readers.cells import Table
from latent_ssm.data.readers.clocks import usual_step
from latent_ssm.data.readers.options import NeedsOptionsError, listing
from latent_ssm.data.readers.recording import check_rising
from latent_ssm.data.splits import find_gaps
from latent_ssm.errors import DataError

SAME_TIME = 0.1  # of the slowest sensor's step
UNREAD = -1


class Signal(NamedTuple):
    name: str
    table: Table
    rows: np.ndarray  # [n], in the table
    time: np.ndarray  # [n] seconds
    values: np.ndarray  # [n]; a camera's are its rows

    def part(self, kept: slice | np.ndarray) -> "Signal":
        return self._replace(rows=self.rows[kept], time=self.time[kept], values=self.values[kept])

    def readings(self) -> "Signal":
        """Its rows that have a stamp and a value, once they are known to be in order."""
        known = np.isfinite(self.time) & np.isfinite(self.values)
        read = self if known.all() else self.part(known)
        check_rising(self.table.where, read.time, read.rows, self.table.place)
        return read


class Joined(NamedTuple):
    lead: Signal  # the rows that give the times, K of them
    sensors: np.ndarray  # [K, n]
    actions: np.ndarray  # [K, m]; NaN where an input is not on record
    notes: list[str]


def as_rows(sensors: Sequence[Signal], inputs: Sequence[Signal]) -> Joined:
    """The signals of one table, row by row as they are."""
    values = np.stack([signal.values for signal in (*sensors, *inputs)]).T
    return Joined([*sensors, *inputs][0], values[:, : len(sensors)], values[:, len(sensors) :], [])


def join(sensors: Sequence[Signal], inputs: Sequence[Signal], tolerance: float | None) -> Joined:
    """The times at which every sensor has a reading, and the held inputs from each to the next."""
    given = [*sensors, *inputs]
    complete = all(s.table is given[0].table and np.isfinite(s.values).all() for s in given)
    if complete and np.isfinite(given[0].time).all():
        return as_rows(sensors, inputs)
    inputs = [signal.readings() for signal in inputs]
    sensors = [signal.readings() for signal in sensors]
    if not all(len(signal.time) for signal in (*sensors, *inputs)):
        empty = next(s for s in (*sensors, *inputs) if not len(s.time))
        note = f"left out a run in which {empty.name!r} has no value."
        return Joined(empty, np.zeros((0, len(sensors))), np.zeros((0, len(inputs))), [note])
    # With no sensor, this is a video's log, and its fastest input gives the times.
    lead = (min if sensors else max)(sensors or inputs, key=_pace)
    for signal in (*sensors, *inputs):
        _check_overlap(signal, lead, held=any(signal is other for other in inputs))
    notes: list[str] = []
    found = np.zeros((len(lead.time), len(sensors)), np.int64)
    for column, sensor in enumerate(sensors):
        found[:, column] = _readings_at(lead, sensor, tolerance, notes)
    whole = (found != UNREAD).all(axis=1)  # the model takes no mask, so other times are left out
    lead, found = lead.part(whole), found[whole]
    values = np.zeros(found.shape)
    for column, sensor in enumerate(sensors):
        values[:, column] = sensor.values[found[:, column]]
    if unused := [f"{s.name} ({len(s.time):,})" for s in sensors if len(s.time) > len(lead.time)]:
        notes.append(
            f"kept the {len(lead.time):,} times at which every sensor has a reading. "
            f"These have more: {listing(unused, 5)}."
        )
    for signal in given[: len(sensors)]:
        lost = np.flatnonzero(~np.isfinite(signal.values + signal.time))
        if len(lost):
            notes.append(
                f"{signal.name!r} has no reading in {len(lost):,} of {len(signal.time):,} rows, "
                f"from {signal.table.place(signal.rows[lost[0]])}. Steps pass over them."
            )
    actions = np.zeros((len(lead.time), len(inputs)))
    for column, (signal, raw) in enumerate(zip(inputs, given[len(sensors) :], strict=True)):
        actions[:, column], changed = _held(signal, lead.time)
        if empty_rows := len(raw.time) - len(signal.time):
            notes.append(f"{signal.name!r} is held through {empty_rows:,} rows that lack it.")
        if changed:
            notes.append(
                f"{signal.name!r} changes within {changed:,} of {len(lead.time) - 1:,} steps, "
                "and each of those takes its time-average."
            )
    return Joined(lead, values, actions, notes)


def _pace(signal: Signal) -> float:
    """Readings a second, over its usual steps."""
    return 1 / (usual_step(signal.time) or np.inf)


def _check_overlap(signal: Signal, lead: Signal, *, held: bool) -> None:
    span = lead.time[-1] - lead.time[0]
    lasts = span if held else 0  # a setting may have been sent once, before the first reading
    apart = signal.time[0] > lead.time[-1] or signal.time[-1] + lasts < lead.time[0]
    if apart and signal.table is not lead.table:
        a, b = (
            f"{s.name!r} in {s.table.where} runs from {s.time[0]:.9g} s to {s.time[-1]:.9g} s"
            for s in (signal, lead)
        )
        raise DataError(f"{a}, and {b}. They do not overlap; signals need one clock to be joined.")


def _nearest(stamps: np.ndarray, time: np.ndarray) -> np.ndarray:
    """For each time, the index of the nearest stamp."""
    return np.searchsorted((stamps[:-1] + stamps[1:]) / 2, time)


def _readings_at(
    lead: Signal, sensor: Signal, tolerance: float | None, notes: list[str]
) -> np.ndarray:
    """[K]: the index of the sensor's reading at each of the lead's times, or UNREAD."""
    if np.array_equal(sensor.time, lead.time):
        return np.arange(len(lead.time))
    step, own = usual_step(lead.time), usual_step(sensor.time)
    # The second bound keeps a neighbour from standing in for a reading that is missing.
    reach = min(SAME_TIME * step, 0.75 * own) if tolerance is None else tolerance
    found = _nearest(sensor.time, lead.time)
    skew = np.abs(sensor.time[found] - lead.time)
    close = (skew <= reach) & (_nearest(lead.time, sensor.time[found]) == np.arange(len(found)))
    within = (lead.time >= sensor.time[0] - own) & (lead.time <= sensor.time[-1] + own)
    # In one table, cells that are empty at random may leave few whole rows.
    if close.sum() < (0.1 if sensor.table is lead.table else 0.5) * within.sum():
        enough = max(1.1 * float(np.quantile(skew[within], 0.9)), 0.55 * min(own, step))
        raise NeedsOptionsError(
            f"{sensor.table.where}: {sensor.name!r} and {lead.name!r} are read together at only "
            f"{close.sum():,} of {within.sum():,} times, and no reading is invented. Leave one "
            f"out, or let readings up to {enough:.2g} s apart count as simultaneous.",
            f"--tolerance {enough:.2g}",
        )
    if (worst := skew[close].max(initial=0)) > 1e-3 * step:
        notes.append(f"{sensor.name!r} was read up to {worst:.2g} s from {lead.name!r}.")
    return np.where(close, found, UNREAD)


def _held(signal: Signal, grid: np.ndarray) -> tuple[np.ndarray, int]:
    """[K]: an input's mean from each time to the next, and the steps within which it changes."""
    if not len(grid):
        return np.zeros(0), 0
    time, values, own = signal.time, signal.values, usual_step(signal.time)
    near = grid[_nearest(grid, time)]  # 0.1 in one file may be 0.10000000000000002 in another
    time = np.where(np.abs(near - time) < 1e-3 * min(own or np.inf, usual_step(grid)), near, time)
    if len(time) > 5 and np.isclose(np.diff(time), own, rtol=0.5, atol=0).mean() > 0.8:
        # Logged at a fixed rate, and not on each change: it may do anything while it is silent.
        lapses = find_gaps(time)
        lapses = np.append(lapses[values[lapses] != values[lapses - 1]], len(time))
        time = np.insert(time, lapses, time[lapses - 1] + 1.5 * own)
        values = np.insert(values, lapses, np.nan)
    time = np.concatenate([[min(time[0], grid[0]) - 1], time, [max(time[-1], grid[-1]) + 1]])
    values = np.concatenate([[np.nan], values, values[-1:]])
    first, last = np.searchsorted(time, grid, "right") - 1, np.searchsorted(time, grid[1:]) - 1

    def occurs(flags: np.ndarray) -> np.ndarray:
        """[K - 1]: whether a value that is flagged begins within each step."""
        counts = np.cumsum(flags)
        return np.asarray(counts[last] > counts[first[:-1]])

    changes = occurs(values != np.roll(values, 1))
    centre = signal.values[0]  # sums about it keep the digits of an input far from zero
    totals = np.append(0, np.cumsum(np.nan_to_num(values[:-1] - centre) * np.diff(time)))
    means = centre + np.diff(np.interp(grid, time, totals)) / np.diff(grid)
    means[occurs(np.isnan(values)) | np.isnan(values[first[:-1]])] = np.nan
    actions = values[first]
    actions[:-1][changes] = means[changes]
    return actions, int((changes & ~np.isnan(means)).sum())
