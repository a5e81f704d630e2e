"""A table's cells, and the numbers and times that people write in them."""

import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from latent_ssm.data.readers.options import NeedsOptionsError, Options, fold, words
from latent_ssm.data.splits import find_gaps
from latent_ssm.errors import DataError

MISSING = {"", "nan", "-nan", "na", "n/a", "#n/a", "null", "none", "nat", "-", "--", "<na>"}
SECONDS = {"s": 1.0, "sec": 1.0, "seconds": 1.0, "ms": 1e-3, "msec": 1e-3, "millis": 1e-3}
SECONDS |= {"milliseconds": 1e-3, "us": 1e-6, "μs": 1e-6, "usec": 1e-6, "micros": 1e-6}
SECONDS |= {"microseconds": 1e-6, "ns": 1e-9, "nanoseconds": 1e-9, "min": 60.0, "minutes": 60.0}
SECONDS |= {"h": 3600.0, "hours": 3600.0, "days": 86400.0}
OTHER_MARK = {".": ",", ",": "."}
DIGIT_SPACES = "[ '\u2019\u00a0\u202f]"
DATE = r"\d:\d|\d[-/]\w+[-/]\d|\.\d\d?\.\d|\d [A-Za-z]+,? \d|[A-Za-z] \d+, \d"
ISO = r"\d{4}-\d\d-\d\d([T ][\d:.]+ ?(Z|[+-][\d:]+)?)?$"
CLOCK = r"\d+:\d\d(?::\d\d)?(?:\.\d+)?"


def _grouped(mark: str) -> str:
    """The pattern of a number with thousands separators, where `mark` is the decimal mark."""
    return rf"[+-]?[1-9]\d{{0,2}}(?:[{OTHER_MARK[mark]}]\d{{3}})+(?:[{mark}]\d*)?"


def decimal_mark(cells: pd.Series) -> str | None:
    """The mark that most of these texts prove. 1,234 proves nothing; 0,234 and 1.234,5 do."""
    votes = {}
    for mark, other in OTHER_MARK.items():
        decimal = cells.str.fullmatch(rf"[+-]?\d*[{mark}]\d+(?:[eE][+-]?\d+)?")
        decimal |= cells.str.fullmatch(_grouped(mark)) & cells.str.contains(mark, regex=False)
        votes[mark] = int((decimal & ~cells.str.fullmatch(_grouped(other))).sum())
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None


@dataclass
class Table:
    """Named columns of cells. The index counts data rows from 0, and survives slicing."""

    where: str
    cells: pd.DataFrame
    place: Callable[[int], str]  # from the index to the user's name for the row
    decimal: str | None = None
    units: dict[str, str] = field(default_factory=dict)  # from a row beneath the header
    constants: dict[str, float] = field(default_factory=dict)  # scalars beside the columns
    notes: list[str] = field(default_factory=list)
    time_unit: str | None = None  # set by `seconds`

    @property
    def names(self) -> list[str]:
        return list(self.cells.columns)

    def _text(self, name: str) -> pd.Series:
        text = self.cells[name].astype("str").str.strip()
        return text.mask(text.str.lower().isin(MISSING))

    def _fault(self, name: str, bad: pd.Series) -> str:
        row = bad[bad].index[0]
        cell = str(self.cells[name][row])
        return f"{self.where}, {self.place(row)}: column {name!r} holds {cell[:40]!r}"

    def _parsed(self, name: str) -> tuple[pd.Series, pd.Series]:
        """A column as numbers, and where it holds something else."""
        column = self.cells[name]
        if column.dtype.kind in "biuf":
            return column, pd.Series(False, column.index)
        text = self._text(name).str.lower().replace({"true": "1", "false": "0"})
        text = text.str.replace("\u2212", "-")
        spaced = text.str.fullmatch(rf"[+-]?\d{{1,3}}(?:{DIGIT_SPACES}\d{{3}})+(?:[.,]\d*)?")
        text = text.mask(spaced, text[spaced].str.replace(DIGIT_SPACES, "", regex=True))
        mark = decimal_mark(text) or self.decimal
        unsure = text.str.fullmatch(_grouped("."))
        if mark is None and unsure.any():
            raise NeedsOptionsError(
                f"{self._fault(name, unsure)}, whose comma may be a decimal mark or a thousands "
                "separator. Say which the decimal mark is.",
                "--decimal ,",
            )
        mark = mark or "."
        text = text.mask(text.str.fullmatch(_grouped(mark)), text.str.replace(OTHER_MARK[mark], ""))
        numbers = pd.to_numeric(text.str.replace(mark, "."), errors="coerce")
        return numbers, numbers.isna() & text.notna()

    def holds_numbers(self, name: str) -> bool:
        """Whether a column is mostly numbers, as opposed to remarks or nothing at all."""
        sample = self.cells[name].dropna()[:1000].to_frame()
        numbers, bad = replace(self, cells=sample)._parsed(name)
        return bool(numbers.count() > bad.sum())

    def numbers(self, name: str) -> np.ndarray:
        """A column as float64, with NaN where a value is missing."""
        numbers, bad = self._parsed(name)
        if bad.any():
            raise DataError(
                f"{self._fault(name, bad)}; expected a number. Correct or empty that cell, or "
                "leave the row out with --rows."
            )
        if not numbers.count():
            raise DataError(f"{self.where}: column {name!r} is empty.")
        return numbers.to_numpy(float, na_value=np.nan)

    def seconds(self, name: str, options: Options) -> np.ndarray:
        """A column of times in seconds. Dates and Unix times count from their first row."""
        time_format = options.time_format
        if time_format and "%" not in time_format and fold(time_format) not in SECONDS:
            raise DataError(
                f"--time-format is {time_format!r}; expected a unit (s, ms, us, ns, min, h, days) "
                "or a pattern such as '%d/%m/%Y %H:%M:%S'."
            )
        column = self.cells[name]
        if column.dtype.kind in "mM":
            return _elapsed(column)
        if time_format and "%" in time_format:
            return self._dates(name, time_format)
        if not time_format and "%" in (pattern := options.recalled("time_format") or ""):
            with suppress(DataError):  # this file spells its times in another way
                return self._dates(name, pattern)
        sample = column.dropna()[:20].astype("str")
        if column.dtype.kind not in "iuf" and sample.str.contains(DATE).any():
            return self._dates(name, None)
        values = self.numbers(name)
        unit = fold(time_format or "") or self._unit(name)
        start = values[np.isfinite(values).argmax()]
        for candidate in [unit] if unit else ["s", "ms", "us", "ns"]:
            if 1e9 < start * SECONDS[candidate] < 4e9:  # the years 2001 to 2096
                self.notes.append(f"read {name!r} as Unix time in {candidate}.")
                whole = column.dtype == np.int64  # float64 would round nanoseconds
                elapsed = (column - column.iloc[0]).to_numpy() if whole else values - start
                return elapsed * SECONDS[candidate]
        unit = self.time_unit = unit or self._earlier_unit(name, values, options)
        if not unit and 40_000 < start < 50_000:  # the years 2009 to 2036
            raise NeedsOptionsError(
                f"{self.where}: column {name!r} starts at {start:g}, which may be seconds "
                "(--time-format s) or a spreadsheet's date (--time-format days).",
                "--time-format days",
            )
        if unit and SECONDS[unit] != 1:
            self.notes.append(f"converted {name!r} from {unit} to seconds.")
            return values * SECONDS[unit]
        return values

    def _unit(self, name: str) -> str | None:
        said = words(f"{name} {self.units.get(name, '')}")
        return next((word for word in reversed(said) if word in SECONDS), None)

    def _earlier_unit(self, name: str, values: np.ndarray, options: Options) -> str | None:
        """The run's own unit or seconds, whichever gives a step like that of the run's data."""
        step, earlier = usual_step(values), options.earlier
        if not earlier.steps or not step > 0:
            return None
        misfit = {
            unit: np.abs(np.log10(step * SECONDS[unit] / np.array(earlier.steps))).min()
            for unit in (earlier.time_unit or "s", "s")
        }
        unit = min(misfit, key=misfit.__getitem__)
        if misfit[unit] > 2:
            raise NeedsOptionsError(
                f"{self.where}: column {name!r} has no unit and steps by {step:g}, but the run's "
                f"data steps by {earlier.steps[0]:g} s. Give its unit (s, ms, us, ns, min, h).",
                "--time-format UNIT",
            )
        return unit

    def _dates(self, name: str, pattern: str | None) -> np.ndarray:
        text = self._text(name)
        if pattern:
            readings = [pd.to_datetime(text, format=pattern, errors="coerce", utc=True)]
        else:
            readings = _read_dates(text.str.replace(r"(:\d\d),(\d)", r"\1.\2", regex=True))
        bad = min((stamps.isna() & text.notna() for stamps in readings), key=pd.Series.sum)
        if bad.any():
            raise DataError(
                f"{self._fault(name, bad)}; expected a date or a time like the other rows'. "
                "Correct that cell, or give the pattern with --time-format."
            )
        whole = [_elapsed(stamps) for stamps in readings if stamps.count() == text.count()]
        rising = [time for time in whole if not (np.diff(time) < 0).any()] or whole[:1]
        # Read the wrong way, a log that passes midnight pauses there for a month.
        rising = [time for time in rising if not len(find_gaps(time[~np.isnan(time)]))] or rising
        differ = pd.Series(np.abs(rising[0] - rising[-1]) > 0, text.index)
        if differ.any():
            raise NeedsOptionsError(
                f"{self._fault(name, differ)}, which can be read in two ways. Give its pattern.",
                "--time-format '%M:%S'"
                if text.dropna().str.fullmatch(CLOCK).all()
                else "--time-format '%d/%m/%Y %H:%M:%S'",
            )
        return rising[0]


def usual_step(stamps: np.ndarray) -> float:
    steps = np.diff(stamps[np.isfinite(stamps)][:10_000])
    return float(np.median(steps)) if len(steps) else 0.0


def _elapsed(stamps: pd.Series) -> np.ndarray:
    if not stamps.count():
        return np.full(len(stamps), np.nan)
    return (stamps - stamps.dropna().iloc[0]).dt.total_seconds().to_numpy()


def _read_dates(text: pd.Series) -> list[pd.Series]:
    """Each way to read a column of dates or clock times, with NaT where it fails."""
    first = text.dropna().iloc[0]
    if re.fullmatch(CLOCK, first):
        short = text.str.count(":") == 1  # minutes and seconds, or hours and minutes
        forms = ("0:" + text, text + ":00") if short.any() else (text,)
        return [pd.to_timedelta(text.mask(short, form), errors="coerce") for form in forms]
    if re.match(ISO, first):
        return [pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)]
    readings = []
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        for dayfirst in (False,) if first[:4].isdecimal() else (True, False):
            pattern = guess_datetime_format(first, dayfirst=dayfirst) or "mixed"
            parse: Callable[..., Any] = partial(
                pd.to_datetime, errors="coerce", utc=True, dayfirst=dayfirst
            )
            stamps = parse(text, format=pattern).dt.as_unit("us")
            if pattern != "mixed":  # writers often drop a fraction of zero
                other = pattern.replace("%S", "%S.%f").replace(".%f.%f", "")
                rest = parse(text[stamps.isna()], format=other)
                stamps = stamps.fillna(rest.dt.as_unit("us"))
            readings.append(stamps)
    return readings
