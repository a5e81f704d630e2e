"""What every reader gives: rows as they were recorded, before they are cut into episodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from latent_ssm.data.description import Reading
from latent_ssm.data.readers.frames import Frames
from latent_ssm.data.readers.options import listing
from latent_ssm.data.splits import find_gaps
from latent_ssm.errors import DataError


@dataclass
class Recording:
    """N rows from one source. NaN marks a missing value."""

    where: str
    time: np.ndarray  # [N] seconds
    streams: dict[str, np.ndarray | Frames]  # [N, n] sensors, or N frames
    actions: np.ndarray  # [N, m] floats or [N] indices; row k acts from observation k to k + 1
    place: Callable[[int], str]  # a row's name in the source, such as "line 12"
    labels: dict[str, np.ndarray] = field(default_factory=dict)  # each [N]
    columns: dict[str, Sequence[str]] = field(default_factory=dict)  # by stream
    input_columns: Sequence[str] = ()
    choices: range | None = None  # of a discrete action, if the source says
    periods: dict[str, float] = field(default_factory=dict)  # angles known to wrap, by name
    rewards: np.ndarray | None = None  # [N]
    starts: Sequence[int] = ()  # rows known to begin an episode
    notes: list[str] = field(default_factory=list)
    reading: Reading = field(default_factory=Reading)

    def note(self, text: str) -> None:
        self.notes.append(f"{self.where}: {text}")

    def places(self, rows: np.ndarray) -> str:
        more = f" and {len(rows) - 3} more" if len(rows) > 3 else ""
        return listing(self.place(int(row)) for row in rows[:3]) + more

    def breaks(self) -> np.ndarray:
        """[N - 1]: whether each step crosses a known start or a gap. Time must rise elsewhere."""
        broken = np.zeros(max(len(self.time) - 1, 0), bool)
        broken[np.asarray(self.starts, np.int64) - 1] = True
        stamped = np.flatnonzero(np.isfinite(self.time))
        gaps = []
        for rows in np.split(stamped, np.searchsorted(stamped, self.starts)):
            time = self.time if len(rows) == len(self.time) else self.time[rows]
            check_rising(self.where, time, rows, self.place)
            gaps.append(rows[find_gaps(time)])
        after = np.concatenate(gaps)
        if len(after):
            self.note(f"split at a gap in time before {self.places(after)}.")
        broken[after - 1] = True
        return broken

    def spans(self) -> np.ndarray:
        """[E, 2]: the longest stretches with no break, that lack nothing but sensors' readings."""
        seen = np.isfinite(self.time)
        for label in self.labels.values():
            seen &= _whole(label)
        for name, values in self.streams.items():
            if isinstance(values, Frames):
                seen &= np.array(values.finite, bool)
            elif not (whole := _whole(values)).all():
                self.streams[name] = np.where(np.isinf(values), np.nan, values)
                self.note(
                    f"{(~whole).sum():,} of {len(whole):,} rows lack a sensor's reading, from "
                    f"{self.place(int(whole.argmin()))}. Those readings stay missing."
                )
        known = _whole(self.actions)[:-1]
        unbroken = ~self.breaks()
        missing = np.flatnonzero(~seen | np.append(~known & unbroken, False))
        if len(missing):
            firsts = missing[np.diff(missing, prepend=-2) > 1]
            self.note(
                f"values are missing in {len(missing)} of {len(seen)} rows, from "
                f"{self.places(firsts)}. No episode crosses them."
            )
        usable = seen[:-1] & seen[1:] & known & unbroken
        edges = np.flatnonzero(np.diff(usable, prepend=False, append=False)).reshape(-1, 2)
        spans = edges + np.array([0, 1])
        dropped = len(seen) - int(np.diff(spans).sum())
        if dropped:
            self.note(f"left out {dropped} of {len(seen)} rows, which are part of no whole step.")
        return spans


def check_rising(
    where: str, time: np.ndarray, rows: np.ndarray, place: Callable[[int], str]
) -> None:
    """Refuse stamps [N] that stall or fall. `rows` [N] says where each one is."""
    for step in np.flatnonzero(time[1:] <= time[:-1])[:1]:
        fault = "repeats" if time[step + 1] == time[step] else "runs backwards"
        raise DataError(
            f"{where}, {place(rows[step + 1])}: time {fault}, from "
            f"{time[step]:.9g} s to {time[step + 1]:.9g} s. Correct it, import each run "
            "with --rows or --episode, or give --dt in place of the time stamps."
        )


def _whole(values: np.ndarray) -> np.ndarray:
    """[N]: whether each row is free of NaN and infinity."""
    finite = np.isfinite(values)
    if finite.all():
        return np.ones(len(values), bool)
    return np.asarray(finite.reshape(len(values), -1).all(axis=1))
