"""Put signals with their own time stamps on one set of times, inventing no reading."""

from collections.abc import Sequence, Set
from typing import NamedTuple

import numpy as np

from latent_ssm.data.readers.cells import Table
from latent_ssm.data.readers.clocks import usual_step
from latent_ssm.data.readers.options import NeedsOptionsError
from latent_ssm.data.readers.recording import check_rising
from latent_ssm.data.splits import find_gaps
from latent_ssm.errors import DataError

SAME_TIME = 0.1  # of the slower signal's step
MOSTLY = 0.8  # of the steps, which are alike in a log at a fixed rate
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


def join(
    sensors: Sequence[Signal], inputs: Sequence[Signal], tolerance: float | None, due: Set[str]
) -> Joined:
    """The times at which any sensor is read, and the held inputs from each to the next.

    The signals that are `due`, as cameras and labels are, cannot be missing: they give the times.
    """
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
    needed, notes = [sensor for sensor in sensors if sensor.name in due], list[str]()
    lead = min(needed, key=_pace) if needed else max(sensors or inputs, key=_pace)
    for signal in (*sensors, *inputs):
        _check_overlap(signal, lead, held=any(signal is other for other in inputs))
    if needed:
        found = [_readings_at(lead, other, tolerance, insist=True) for other in needed]
        lead = lead.part((np.array(found) != UNREAD).all(0))
    elif sensors:
        lead = _every_time(next(s for s in given if s.name == lead.name), sensors, tolerance)
    values = np.full((len(lead.time), len(sensors)), np.nan)
    for column, sensor in enumerate(sensors):
        at = _readings_at(lead, sensor, tolerance, insist=bool(needed) and sensor.name not in due)
        read = at != UNREAD
        values[read, column] = sensor.values[at[read]]
        skew = np.abs(sensor.time[at] - lead.time)[read].max(initial=0)
        if skew > 1e-3 * usual_step(lead.time):
            notes.append(f"{sensor.name!r} was read up to {skew:.2g} s from {lead.name!r}.")
        if read.sum() < len(sensor.time):
            notes.append(
                f"kept {read.sum():,} of the {len(sensor.time):,} readings of {sensor.name!r}, "
                f"at the times of {lead.name!r}."
            )
    actions = np.zeros((len(lead.time), len(inputs)))
    for column, (signal, raw) in enumerate(zip(inputs, given[len(sensors) :], strict=True)):
        actions[:, column], changed = _held(signal, lead.time)
        if empty_rows := np.isfinite(raw.time).sum() - len(signal.time):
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


def _every_time(fastest: Signal, sensors: Sequence[Signal], tolerance: float | None) -> Signal:
    """The times of the `fastest` sensor, and those of any reading that is near none of them.

    A table with even steps keeps all its rows, since its inputs may change at each.
    """
    lead = fastest._replace(values=np.zeros(len(fastest.time))).part(np.isfinite(fastest.time))
    steps = np.diff(lead.time)
    if not np.isclose(steps, usual_step(lead.time), rtol=SAME_TIME, atol=0).mean() > MOSTLY:
        lead = fastest.readings()
    lead = lead.readings()
    for sensor in sensors:
        extra = np.delete(sensor.time, (at := _readings_at(lead, sensor, tolerance))[at != UNREAD])
        places = np.searchsorted(lead.time, extra)
        rows = np.insert(lead.rows, places, lead.rows[places.clip(max=len(lead.rows) - 1)])
        lead = lead._replace(rows=rows, time=np.insert(lead.time, places, extra), values=0 * rows)
    return lead


def _readings_at(
    lead: Signal, sensor: Signal, tolerance: float | None, insist: bool = False
) -> np.ndarray:
    """[K]: the index of the sensor's reading at each of the lead's times, or UNREAD.

    If we `insist`, a sensor that is seldom read at those times is refused.
    """
    if np.array_equal(sensor.time, lead.time) or not len(lead.time):
        return np.arange(len(lead.time))
    step, own = usual_step(lead.time), usual_step(sensor.time)
    # The second bound keeps a neighbour from standing in for a reading that is missing.
    reach = min(SAME_TIME * max(step, own), 0.75 * min(step or own, own or step))
    found = _nearest(sensor.time, lead.time)
    skew = np.abs(sensor.time[found] - lead.time)
    close = skew <= (reach if tolerance is None else tolerance)
    close &= _nearest(lead.time, sensor.time[found]) == np.arange(len(found))
    within = (lead.time >= sensor.time[0] - own) & (lead.time <= sensor.time[-1] + own)
    possible = min(within.sum(), len(np.unique(found[within])))
    # In one table, cells that are empty at random may leave few whole rows.
    if insist and close.sum() < (0.1 if sensor.table is lead.table else 0.5) * possible:
        enough = 0.55 * min(own, step)
        raise NeedsOptionsError(
            f"{sensor.table.where}: {sensor.name!r} and {lead.name!r} are read together at only "
            f"{close.sum():,} of {possible:,} times, and no reading is invented. Leave one "
            f"out, or let readings up to {enough:.2g} s apart count as simultaneous.",
            f"--tolerance {enough:.2g}",
        )
    return np.where(close, found, UNREAD)


def _held(signal: Signal, grid: np.ndarray) -> tuple[np.ndarray, int]:
    """[K]: an input's mean from each time to the next, and the steps within which it changes."""
    if not len(grid):
        return np.zeros(0), 0
    time, values, own = signal.time, signal.values, usual_step(signal.time)
    near = grid[_nearest(grid, time)]  # 0.1 in one file may be 0.10000000000000002 in another
    time = np.where(np.abs(near - time) < 1e-3 * min(own or np.inf, usual_step(grid)), near, time)
    if len(time) > 5 and np.isclose(np.diff(time), own, rtol=0.5, atol=0).mean() > MOSTLY:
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
