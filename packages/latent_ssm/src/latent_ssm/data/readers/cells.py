"""A table: named signals that share their time stamps, and the numbers that people write."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from latent_ssm.data.readers.options import NeedsOptionsError
from latent_ssm.errors import DataError

MISSING = {"", "nan", "-nan", "na", "n/a", "#n/a", "null", "none", "nat", "-", "--", "<na>"}
OTHER_MARK = {".": ",", ",": "."}
DIGIT_SPACES = "[ '\u2019\u00a0\u202f]"
CUT_OFF = "the file is cut off or damaged, so this is only a part of the recording."
Camera = Callable[[np.ndarray], Iterator[np.ndarray]]  # from rising rows to their frames


def _row_number(row: int) -> str:
    return f"row {row} (counting from 0)"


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


@dataclass(eq=False)
class Table:
    """Named columns of cells. The index counts data rows from 0, and survives slicing.

    A file gives one table for each of its clocks.
    """

    where: str
    cells: pd.DataFrame
    place: Callable[[int], str] = _row_number  # from the index to the user's name for the row
    decimal: str | None = None
    units: dict[str, str] = field(default_factory=dict)  # from a row beneath the header
    constants: dict[str, float] = field(default_factory=dict)  # scalars beside the columns
    notes: list[str] = field(default_factory=list)
    clock: str | None = None  # the column of time stamps, if the format says which
    likely_clock: str | None = None  # the one to take, if the file only suggests it
    origin: int = 0  # Unix nanoseconds at the clock's zero, if the format says
    group: str = ""  # tells its columns from those of the same name in another table
    aliases: dict[str, str] = field(default_factory=dict)  # other names for its columns
    cameras: dict[str, Camera] = field(default_factory=dict)
    starts: Sequence[int] = ()  # rows known to begin an episode

    @classmethod
    def of(
        cls,
        where: str | Path,
        signals: Mapping[str, ArrayLike],
        time: ArrayLike | None = None,
        group: str = "",
        origin: int = 0,
    ) -> Self:
        """From vectors [N] or matrices [N, n], and stamps [N] as seconds or `datetime64`.

        NaN marks a missing value. Matrix `y` gives the columns y_1, y_2 and so on.
        """
        columns = {}
        for name, values in signals.items():
            array = np.asarray(values)
            if array.ndim == 1:
                columns[name] = array
            else:
                matrix = array.reshape(len(array), -1).T
                columns |= {f"{name}_{i}".lstrip("_"): row for i, row in enumerate(matrix, 1)}
        clock = None if time is None else "time stamps" if "time" in columns else "time"
        cells = pd.DataFrame(columns | ({clock: np.asarray(time)} if clock else {}), copy=False)
        table = cls(str(where), cells, clock=clock, group=group, origin=origin)
        if group:
            table.place = lambda row: f"{group}, {_row_number(row)}"
        table.units = {clock: "s"} if clock else {}
        return table

    @property
    def names(self) -> list[str]:
        return list(self.cells.columns)

    def text(self, name: str) -> pd.Series:
        text = self.cells[name].astype("string").str.strip()
        return text.mask(text.str.lower().isin(MISSING))

    def fault(self, name: str, bad: pd.Series) -> str:
        row = bad[bad].index[0]
        cell = str(self.cells[name][row])
        return f"{self.where}, {self.place(row)}: column {name!r} holds {cell[:40]!r}"

    def _parsed(self, name: str) -> tuple[pd.Series, pd.Series]:
        """A column as numbers, and where it holds something else."""
        column = self.cells[name]
        if column.dtype.kind in "biuf":
            return column, pd.Series(False, column.index)
        text = self.text(name).fillna("").str.lower().replace({"true": "1", "false": "0"})
        text = text.str.replace("\u2212", "-")
        spaced = text.str.fullmatch(rf"[+-]?\d{{1,3}}(?:{DIGIT_SPACES}\d{{3}})+(?:[.,]\d*)?")
        text = text.mask(spaced, text[spaced].str.replace(DIGIT_SPACES, "", regex=True))
        mark = decimal_mark(text) or self.decimal
        unsure = text.str.fullmatch(_grouped("."))
        if mark is None and unsure.any():
            raise NeedsOptionsError(
                f"{self.fault(name, unsure)}, whose comma may be a decimal mark or a thousands "
                "separator. Say which the decimal mark is.",
                "--decimal ,",
            )
        mark = mark or "."
        text = text.mask(text.str.fullmatch(_grouped(mark)), text.str.replace(OTHER_MARK[mark], ""))
        numbers = pd.to_numeric(text.str.replace(mark, "."), errors="coerce")
        return numbers, numbers.isna() & (text != "")

    def holds_numbers(self, name: str) -> bool:
        """Whether a column is mostly numbers, as opposed to remarks or nothing at all."""
        if self.cells[name].dtype.kind in "biufcmM":
            return self.cells[name].dtype.kind in "biuf" and bool(self.cells[name].notna().any())
        sample = self.cells[name].dropna()[:1000].to_frame()
        numbers, bad = replace(self, cells=sample)._parsed(name)
        return bool(numbers.count() > bad.sum())

    def numbers(self, name: str) -> np.ndarray:
        """A column as float64, with NaN where a value is missing."""
        column = self.cells[name]
        if column.dtype.kind in "biuf" and pd.notna(column.iloc[0]):
            return column.to_numpy(float)
        numbers, bad = self._parsed(name)
        if bad.any():
            raise DataError(
                f"{self.fault(name, bad)}; expected a number. Correct or empty that cell, or "
                "leave the row out with --rows."
            )
        if not numbers.count():
            raise DataError(f"{self.where}: column {name!r} is empty.")
        return numbers.to_numpy(float, na_value=np.nan)
