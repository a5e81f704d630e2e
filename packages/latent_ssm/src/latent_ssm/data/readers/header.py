"""Find the row that names a table's columns."""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd

from latent_ssm.data.readers.cells import MISSING, Table
from latent_ssm.data.readers.clocks import SECONDS
from latent_ssm.data.readers.options import Options, fold, listing, spellings
from latent_ssm.errors import DataError

MAX_COLUMNS = 8192
HEAD_ROWS = 300  # the header is looked for among these
VALUE = re.compile(
    r"[+\-\u2212]?[.,]?\d[\d\s.,:/'+\-TZE]*([AP]M)?|[+-]?inf|true|false",
    re.IGNORECASE,
)
GARBLED = re.compile(r"[+-]?\d[^/]*\d")


class Header(NamedTuple):
    names: list[str]
    units: dict[str, str]
    rows: int  # above the data
    constants: dict[str, str]  # numbers in the row of units


def _numbers_channels(row: list[str]) -> bool:
    """Whether a row is like `time,1,2`: a name, and then rising channel numbers."""
    first, *rest = filter(None, row) if any(row) else [""]
    numbers = [int(cell) for cell in rest if cell.isdecimal() and len(cell) < 4]
    rising = numbers == sorted(set(numbers)) and (len(numbers) > 1 or numbers == [1])
    return not VALUE.fullmatch(first) and len(numbers) == len(rest) and rising


def find_header(where: str, rows: list[list[str]], options: Options) -> Header:
    """The row that names the columns, beneath any titles and above any row of units."""
    width = max(map(len, rows), default=0)
    if width > MAX_COLUMNS:
        raise DataError(f"{where} has {width} columns; the limit is {MAX_COLUMNS}, a sample a row.")
    cells = [[cell.strip() for cell in row] + [""] * (width - len(row)) for row in rows]
    value = np.array([[bool(VALUE.fullmatch(cell)) for cell in row] for row in cells], bool)
    if not value.any():
        raise DataError(f"{where} has no rows of numbers in its first {HEAD_ROWS} lines.")
    text = np.array([[cell.lower() not in MISSING for cell in row] for row in cells]) & ~value
    body = np.flatnonzero(value.any(axis=1))
    body = body[len(body) // 2 :]
    numeric = value[body].sum(axis=0) > text[body].sum(axis=0)
    wanted = {fold(name) for name in options.names if not VALUE.fullmatch(name)}

    def merit(index: int) -> tuple[int, bool, int]:
        row = [cells[index][0].lstrip("#% "), *cells[index][1:]]
        matches = sum(bool(wanted.intersection(spellings(cell))) for cell in row) if wanted else 0
        # pandas leaves the name of its index column empty.
        named = (text[index] | ~numeric)[int(width > 1 and not row[0]) :].all()
        numbered = (text[index] | value[index])[numeric].all() and _numbers_channels(row)
        clean = (named and not value[index].any()) or (numbered and text[index][numeric].any())
        return matches, bool(clean), int(text[index].sum())

    candidates = np.flatnonzero(text[: body[0]].any(axis=1)).tolist()
    best = max(candidates, key=merit, default=None)
    if best is None or not any(merit(best)[:2]):
        start = int(np.argmax((value | ~numeric).all(axis=1) | (value.sum(axis=1) > 1)))
        if cells[start] == [str(column) for column in range(width)]:  # pandas' default names
            return Header(cells[start], {}, start + 1, {})
        return Header([str(column + 1) for column in range(width)], {}, start, {})
    if (
        best
        and fold(cells[best][0]).strip("[]()") in SECONDS
        and _numbers_channels(cells[best - 1])
    ):
        best -= 1  # those were the units of numbered channels
    names = [cells[best][0].lstrip("#% "), *cells[best][1:]]
    filled = np.flatnonzero([bool(name) for name in names])
    if numeric[filled[-1] + 1 :].any():
        raise DataError(
            f"{where} names {filled[-1] + 1} columns ({listing(filter(None, names))}), but its "
            f"rows hold {np.flatnonzero(numeric)[-1] + 1}. Name them all. If commas are also "
            "decimal marks, save the file with semicolons between columns."
        )
    # A row of units may also hold numbers, such as the step, in columns that have no data.
    start = (
        best
        + 1
        + int(value[best + 1 :, numeric if numeric.any() else slice(None)].any(axis=1).argmax())
    )
    # Missing or garbled samples are no units.
    while start > best + 1 and all(
        map(GARBLED.fullmatch, np.array(cells[start - 1])[text[start - 1]])
    ):
        start -= 1
    units = dict(zip(names, cells[best + 1], strict=True)) if start > best + 1 else {}
    return Header(
        names, units, start, {n: cell for n, cell in units.items() if VALUE.fullmatch(cell)}
    )


def headed(
    where: str, cells: pd.DataFrame, header: Header, options: Options, decimal: str | None
) -> Table:
    """The table of the columns that have a name of their own."""
    counts = Counter(header.names)
    for name in options.names:
        if any(counts[other] > 1 and fold(other) == fold(name) for other in counts):
            raise DataError(f"{where} has several columns called {name!r}. Rename all but one.")
    keep = [
        index for index, name in enumerate(header.names) if name and name not in header.constants
    ]
    names = [
        name if counts[name] == 1 else f"{name} #{index + 1}"
        for index, name in enumerate(header.names)
    ]
    cells = cells.iloc[:, keep].set_axis([names[index] for index in keep], axis=1)
    beside = Table(where, pd.DataFrame([header.constants]), decimal=decimal)
    constants = {n: beside.numbers(n).item() for n in beside.names if beside.holds_numbers(n)}
    return Table(where, cells, decimal=decimal, units=header.units, constants=constants)
