"""Tables in text, spreadsheet and Parquet files."""

import csv
import io
import re
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import pandas as pd

from latent_ssm.data.readers.catalog import Catalog
from latent_ssm.data.readers.cells import CUT_OFF, Table, decimal_mark
from latent_ssm.data.readers.faults import decoding
from latent_ssm.data.readers.header import HEAD_ROWS, find_header, headed
from latent_ssm.data.readers.options import NeedsOptionsError, Options, fold, listing
from latent_ssm.errors import DataError, import_extra

MAX_TABLE_BYTES = 4 << 30
PLAIN_DATE = re.compile(r"\d{4}-\d\d-\d\d[T ][\d:.]+Z?$")  # quickest to parse while reading
KEY = re.compile(r"""[\s"'-]*([^\W\d][\w .]*)["']?\s*(:(?!\d\d[:.,;\t ])|=)""")  # not a clock time


def _check_size(path: Path) -> None:
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise DataError(f"{path} is over the limit of 4 GiB for one table. Split it into files.")


def read_parquet(path: Path, options: Options) -> list[Table]:
    _check_size(path)
    import_extra("pyarrow", "tables")
    cells = pd.read_parquet(path)
    dated = cells.index.dtype.kind in "mM"
    if dated and not cells.index.name:
        cells.index.name = "index" if "time" in cells else "time"
    clock = str(cells.index.name) if dated else None
    cells = cells.reset_index(drop=not any(cells.index.names)).rename(columns=str)
    return [Table(str(path), cells, decimal=options.decimal, likely_clock=clock)]


def read_text(path: Path, options: Options) -> list[Table]:
    _check_size(path)
    try:
        with decoding(path, options.encoding):
            return [_text(path, options)]
    except pd.errors.ParserError as error:
        raise DataError(f"{path} is not a regular table: {str(error).strip()}.") from None


def _text(path: Path, options: Options) -> Table:
    def lines() -> Iterator[tuple[int, str]]:
        with path.open(encoding=options.encoding) as file:
            yield from ((number, line) for number, line in enumerate(file, 1) if line.strip(blank))

    blank = " \t\n"
    head = list(islice(lines(), HEAD_ROWS))
    tail = [re.sub(r'"[^"]*"', "", line.strip()) for _, line in head[len(head) // 2 :]]
    keys = [match[1] for line in tail if (match := KEY.match(line))]
    if 2 * len(keys) > len(tail) and len(set(keys)) > 1:
        raise DataError(
            f"{path} is not a table: its lines are `key: value` pairs, such as {keys[0]!r}. Save "
            "it with a row for each sample and a column for each signal, or import the bag itself."
        )
    used = (mark for mark in "\t;|," if 2 * sum(mark in line for line in tail) > len(tail))
    separator = next(used, None)
    if separator is None and 2 * sum(" " in line for line in tail) <= len(tail):
        separator = ","
    if separator == "\t":  # pandas then takes a line of tabs for a row of empty cells
        blank = " \n"
        head = list(islice(lines(), HEAD_ROWS))
    rows = [
        next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        if separator
        else next(csv.reader([" ".join(line.lstrip("#%").split())], delimiter=" "))
        for _, line in head
    ]
    header = find_header(str(path), rows, options)
    sample = pd.Series([c.strip() for row in rows[header.rows :] for c in row], dtype="string")
    decimal = options.decimal or decimal_mark(sample)
    if decimal is None and (separator != "," or sample.str.contains(",").any()):
        decimal = options.recalled("decimal")
    if decimal is None and separator == ";" and sample.str.contains(",").any():
        decimal = ","
    with (
        path.open(encoding=options.encoding) as file,
        warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning),
    ):
        skipped = head[header.rows][0] - 1
        for _ in range(skipped):  # pandas would pair a title's stray quote with a later one
            file.readline()
        try:
            cells = pd.read_csv(
                file,
                sep=separator or r"\s+",
                names=range(len(header.names)),
                index_col=False,
                decimal=decimal or ".",
                skipinitialspace=any(f"{separator} " in line for _, line in head),
                parse_dates=[
                    i for i, cell in enumerate(rows[header.rows]) if PLAIN_DATE.match(cell)
                ],
                date_format="ISO8601",
            )
        except pd.errors.ParserError as error:
            message = re.sub(r"(?<=line )\d+", lambda n: str(int(n[0]) + skipped), str(error))
            raise pd.errors.ParserError(message.rpartition("error: ")[2]) from None
    if cells[0].dtype.kind not in "biufM":
        cells = cells[~cells[0].astype("str").str.match(r"#(?![A-Z/0]+[!?]$)")]  # not #DIV/0!

    def place(row: int) -> str:
        return f"line {next(islice(lines(), header.rows + row, None), ('?',))[0]}"

    table = headed(str(path), cells, header, options, decimal)
    table.place = place
    if separator and _ends_within_a_row(path, separator, head[-1 - (len(head) < HEAD_ROWS)][1]):
        table.cells = table.cells[:-1]
        table.notes.append(CUT_OFF)
    return table


def _ends_within_a_row(path: Path, separator: str, usual: str) -> bool:
    """Whether the last line has no end, and fewer cells than the `usual` line."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 4 * len(usual) - 64))
        last = re.split(rb"[\r\n]", file.read())[-1]
    short = last.count(separator.encode()) < usual.rstrip().rstrip(separator).count(separator)
    return short and bool(re.match(rb'[ "]*[-+.\d]', last))


def read_workbook(path: Path, options: Options) -> list[Table]:
    """The sheet that has the signals, or all sheets if the signals are spread over them."""
    _check_size(path)
    sheets = _sheets(path)
    chosen = [name for name in sheets if fold(name) == fold(options.sheet or name)]
    if not chosen:
        raise DataError(f"{path} has no sheet {options.sheet!r}. It has: {listing(sheets)}.")
    tables, errors = [], []
    for name in chosen:
        try:
            tables.append(_sheet(str(path), name, sheets[name](), options))
        except DataError as error:
            errors.append(error)
    if not tables:
        raise errors[0]
    whole = [table for table in tables if all(map(Catalog([table]).has, options.signals))]
    if len(whole) > 1 and (options.signals or whole[0].names == whole[1].names):
        raise NeedsOptionsError(
            f"{path} has tables on the sheets {listing(t.group for t in whole)}.", "--sheet NAME"
        )
    alone = len(whole) == 1 and (options.outputs or len(whole[0].names) > len(options.signals) + 1)
    return whole if alone else tables


def _sheets(path: Path) -> dict[str, Callable[[], pd.DataFrame]]:
    """How to read each sheet. Only xlrd knows the oldest forms of .xls."""
    if path.suffix.lower() != ".xls":
        import_extra("python_calamine", "tables")
        book = pd.ExcelFile(io.BytesIO(path.read_bytes()), engine="calamine")
        return {str(name): partial(_cells, book, name) for name in book.sheet_names}
    xlrd = import_extra("xlrd", "tables")
    old = xlrd.open_workbook(path, logfile=io.StringIO())

    def cell(kind: int, value: object) -> object:
        if kind == xlrd.XL_CELL_DATE:
            return xlrd.xldate_as_datetime(value, old.datemode)
        return None if kind == xlrd.XL_CELL_ERROR or value == "" else value

    def cells(index: int) -> pd.DataFrame:
        sheet = old.sheet_by_index(index)
        rows = (map(cell, sheet.row_types(r), sheet.row_values(r)) for r in range(sheet.nrows))
        return pd.DataFrame(map(list, rows))

    return {name: partial(cells, index) for index, name in enumerate(old.sheet_names())}


def _cells(book: pd.ExcelFile, sheet: int | str) -> pd.DataFrame:
    return pd.read_excel(book, sheet, header=None)


def _sheet(where: str, name: str, cells: pd.DataFrame, options: Options) -> Table:
    head = cells[:HEAD_ROWS].astype("string").fillna("").replace(r"^(\d+)\.0$", r"\1", regex=True)
    header = find_header(where, head.to_numpy().tolist(), options)
    cells = cells[header.rows :].reset_index(drop=True).infer_objects()
    table = headed(where, cells, header, options, options.decimal)
    table.group, table.place = name, lambda row: f"row {header.rows + row + 1}"
    return table
