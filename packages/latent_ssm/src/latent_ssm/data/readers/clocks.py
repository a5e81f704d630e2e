"""Find a table's time stamps, and turn them into seconds."""

import re
import warnings
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from latent_ssm.data.description import Reading
from latent_ssm.data.readers.cells import Table
from latent_ssm.data.readers.options import NeedsOptionsError, Options, fold, words
from latent_ssm.data.splits import find_gaps
from latent_ssm.errors import DataError

SECONDS = dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0)
SECONDS |= dict.fromkeys(("ms", "msec", "millis", "millisecond", "milliseconds"), 1e-3)
SECONDS |= dict.fromkeys(("us", "μs", "usec", "micros", "microsecond", "microseconds"), 1e-6)
SECONDS |= dict.fromkeys(("ns", "nsec", "nanos", "nanosecond", "nanoseconds"), 1e-9)
SECONDS |= {"min": 60.0, "minutes": 60.0, "h": 3600.0, "hours": 3600.0, "days": 86400.0}
UNIT = f"({'|'.join(SECONDS)})"
TIME_NAME = re.compile(
    rf"t( {UNIT})?|(times?|time ?stamps?|date ?time|elapsed( time)?|seconds|tout)( ?{UNIT})?"
)
UNIX_SECONDS = (1e9, 4e9)  # the years 2001 to 2096
DAY_COUNTS = {  # in about the years 2009 to 2036
    "a spreadsheet's date": (40_000, 50_000),
    "a MATLAB date": (733_000, 744_000),
    "a Julian date": (2_455_000, 2_465_000),
}
DATE = r"\d:\d|\d[-/]\w+[-/]\d|\.\d\d?\.\d|\d [A-Za-z]+,? \d|[A-Za-z] \d+, \d"
ISO = r"\d{4}-\d\d-\d\d([T ][\d:.]+ ?(Z|[+-][\d:]+)?)?$"
CLOCK = r"\d+:\d\d(?::\d\d)?(?:\.\d+)?"


class Stamps(NamedTuple):
    seconds: np.ndarray  # [N]; dates and Unix times count from their first row
    origin: int = 0  # nanoseconds at their zero, by which tables line up
    unit: str | None = None  # of stamps that are numbers


def is_time_name(name: str) -> bool:
    """`T` is not: it is as often a torque or a temperature."""
    return name != "T" and bool(TIME_NAME.fullmatch(" ".join(words(fold(name)))))


def usual_clock(table: Table, options: Options) -> str | None:
    """The format's own stamps, or else the only column that is named or labelled as time."""
    if table.clock:
        return table.clock
    taken = {fold(name) for name in options.names}
    free = [name for name in table.names if fold(name) not in taken]
    found = [name for name in free if name == table.likely_clock]
    found = found or [name for name in free if is_time_name(name)]
    found = found or [n for n in free[:1] if fold(table.units.get(n, "")).strip("[]()") in SECONDS]
    return found[0] if len(found) == 1 else None


def usual_step(stamps: np.ndarray) -> float:
    """The median step, among the first that are not zero."""
    steps = np.diff(stamps[np.isfinite(stamps)][:10_000])
    return float(np.median(steps[steps != 0])) if steps.any() else 0.0


def read_stamps(table: Table, name: str, options: Options) -> Stamps:
    form, column = options.time_format or "", table.cells[name]
    if form and "%" not in form and fold(form) not in SECONDS:
        raise DataError(
            f"--time-format is {form!r}; expected a unit (s, ms, us, ns, min, h, days) "
            "or a pattern such as '%d/%m/%Y %H:%M:%S'."
        )
    if column.dtype.kind in "mM":
        return _elapsed(column)
    if "%" in form:
        return _dates(table, name, form)
    if not form and "%" in (pattern := options.recalled("time_format") or ""):
        with suppress(DataError):  # this file spells its times in another way
            return _dates(table, name, pattern)
    if column.dtype.kind not in "iuf" and column.dropna()[:20].astype(str).str.contains(DATE).any():
        return _dates(table, name, None)
    values = table.numbers(name)
    first = int(np.isfinite(values).argmax())
    start = float(values[first])
    own = re.sub(r"^(\w+\.)+(?=\w)", "", name)  # a struct may be called `h` or `ms`
    said = [word for word in words(f"{own} {table.units.get(name, '')} {form}") if word in SECONDS]
    unit = said[-1] if said else _likely_unit(table, name, values, start, options.earlier)
    scale = SECONDS[unit]
    unix = UNIX_SECONDS[0] < start * scale < UNIX_SECONDS[1]
    if unix:
        table.notes.append(f"read {name!r} as Unix time in {unit}.")
    elif scale != 1:
        table.notes.append(f"converted {name!r} from {unit} to seconds.")
    dated = unix or (unit == "days" and start > DAY_COUNTS["a spreadsheet's date"][0])
    if dated and column.dtype in (np.int64, np.uint64):  # float64 would round nanoseconds
        ticks = column.to_numpy(np.int64)
        return Stamps((ticks - ticks[0]) * scale, int(ticks[0]) * round(scale * 1e9), unit)
    zero = start if dated else 0.0
    seconds = (values - zero) * scale if dated or scale != 1 else values
    if dated or column.dtype == np.float32:
        precision = np.float32 if column.dtype == np.float32 else np.float64
        seconds = _evened(seconds, scale * float(np.spacing(precision(np.nanmax(np.abs(values))))))
    return Stamps(seconds, table.origin + round(zero * scale * 1e9), unit)


def _evened(seconds: np.ndarray, resolution: float) -> np.ndarray:
    """Even steps, if the stamps differ from them only by their number type's `resolution`."""
    rows = np.arange(len(seconds))
    step = (seconds[-1] - seconds[0]) / max(rows[-1], 1)
    for digits in range(1, 18) if step > 4 * resolution else ():
        rounded = float(f"{step:.{digits}g}")
        if abs(rounded - step) * rows[-1] <= resolution:
            even = seconds[0] + rows * rounded
            return even if np.abs(even - seconds).max() <= 2 * resolution else seconds
    return seconds


def _likely_unit(table: Table, name: str, values: np.ndarray, start: float, run: Reading) -> str:
    """The unit of stamps that state none. It asks where seconds would be a guess."""
    step, whole = usual_step(values), not (values[np.isfinite(values)][:10_000] % 1).any()
    lacks = f"{table.where}: column {name!r} has no unit"
    for unit in ("s", "ms", "us", "ns"):
        unix = UNIX_SECONDS[0] < start * SECONDS[unit] < UNIX_SECONDS[1]
        if unix and _is_logging_step(step * SECONDS[unit], below=1000):
            return unit
    if run.steps and step > 0:  # the run's own unit or seconds, whichever gives a step like its
        misfit = {
            unit: np.abs(np.log10(step * SECONDS[unit] / np.array(run.steps))).min()
            for unit in (run.time_unit or "s", "s")
        }
        if misfit[unit := min(misfit, key=misfit.__getitem__)] < 2:
            return unit
    coarser = bool(run.steps) and step > max(run.steps)
    lacks += f", the run's data steps by {run.steps[0]:g} s," if coarser else ""
    for kind, (low, high) in DAY_COUNTS.items():
        if low < start < high:
            raise NeedsOptionsError(
                f"{lacks} and starts at {start:g}, which may be seconds (--time-format s) or "
                f"{kind} (--time-format days).",
                "--time-format days",
            )
    if not coarser and _is_logging_step(step, below=20 if whole else 1000):
        if whole and step > 1:
            table.notes.append(f"read {name!r} as seconds. --time-format gives another unit.")
        return "s"
    raise NeedsOptionsError(
        f"{lacks} and it steps by {step:g}. Give its unit: s, ms, us, ns, min, h or days.",
        "--time-format UNIT",
    )


def _is_logging_step(seconds: float, below: float) -> bool:
    """Slow loggers step by half minutes, and fast ones by round numbers of ticks."""
    return seconds < below or (round(seconds) % 30 == 0 and round(seconds) % 1000 != 0)


def _dates(table: Table, name: str, pattern: str | None) -> Stamps:
    text = table.text(name)
    if pattern:
        readings = [pd.to_datetime(text, format=pattern, errors="coerce", utc=True)]
    else:
        readings = _read_dates(text.str.replace(r"(:\d\d),(\d)", r"\1.\2", regex=True))
    bad = min((stamps.isna() & text.notna() for stamps in readings), key=pd.Series.sum)
    if bad.any():
        raise DataError(
            f"{table.fault(name, bad)}; expected a date or a time like the other rows'. "
            "Correct that cell, or give the pattern with --time-format."
        )
    whole = [_elapsed(stamps) for stamps in readings if stamps.count() == text.count()]
    rising = [s for s in whole if not (np.diff(s.seconds) < 0).any()] or whole[:1]
    # Read the wrong way, a log that passes midnight pauses there for a month.
    rising = [s for s in rising if not len(find_gaps(s.seconds[~np.isnan(s.seconds)]))] or rising
    differ = pd.Series(np.abs(rising[0].seconds - rising[-1].seconds) > 0, text.index)
    if differ.any():
        raise NeedsOptionsError(
            f"{table.fault(name, differ)}, which can be read in two ways. Give its pattern.",
            "--time-format '%M:%S'"
            if text.dropna().str.fullmatch(CLOCK).all()
            else "--time-format '%d/%m/%Y %H:%M:%S'",
        )
    return rising[0]


def _elapsed(stamps: pd.Series) -> Stamps:
    if not stamps.count():
        return Stamps(np.full(len(stamps), np.nan))
    first = stamps.dropna().iloc[0]
    return Stamps((stamps - first).dt.total_seconds().to_numpy(), first.as_unit("ns").value)


def _read_dates(text: pd.Series) -> list[pd.Series]:
    """Each way to read a column of dates or clock times, with NaT where it fails."""
    first = text.dropna().iloc[0]
    if re.fullmatch(CLOCK, first):
        short = (text.str.count(":") == 1).fillna(
            False
        )  # minutes and seconds, or hours and minutes
        forms = ("0:" + text, text + ":00") if short.any() else (text,)
        return [pd.to_timedelta(text.mask(short, form), errors="coerce") for form in forms]
    if re.match(ISO, first):
        return [pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)]

    def parse(cells: pd.Series, pattern: str, dayfirst: bool) -> pd.Series:
        stamps = pd.to_datetime(cells, "coerce", dayfirst, utc=True, format=pattern)
        return stamps.dt.as_unit("us")

    readings = []
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        for dayfirst in (False,) if first[:4].isdecimal() else (True, False):
            pattern = guess_datetime_format(first, dayfirst=dayfirst) or "mixed"
            stamps = parse(text, pattern, dayfirst)
            if pattern != "mixed":  # writers often drop a fraction of zero
                other = pattern.replace("%S", "%S.%f").replace(".%f.%f", "")
                stamps = stamps.fillna(parse(text[stamps.isna()], other, dayfirst))
            readings.append(stamps)
    return readings
