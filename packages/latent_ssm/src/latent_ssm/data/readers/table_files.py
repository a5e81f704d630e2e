"""Find the table in a text, Excel, Parquet or MATLAB file."""

import csv
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import pandas as pd

from latent_ssm.data.readers.cells import MISSING, Table, decimal_mark
from latent_ssm.data.readers.options import (
    NeedsOptionsError,
    Options,
    find_name,
    fold,
    listing,
    spellings,
)
from latent_ssm.errors import DataError, import_extra

TEXT_SUFFIXES = {".csv", ".tsv", ".tab", ".txt", ".dat", ".log"}
SUFFIXES = TEXT_SUFFIXES | {".xlsx", ".xlsm", ".parquet", ".pq", ".mat"}
MAX_TABLE_BYTES = 4 << 30
MAX_COLUMNS = 8192
HEAD_ROWS = 300  # the header is looked for among these
PLAIN_DATE = re.compile(r"\d{4}-\d\d-\d\d[T ][\d:.]+Z?$")  # quickest to parse while reading
VALUE = re.compile(
    r"[+\-\u2212]?[.,]?\d[\d\s.,:/'+\-TZE]*([AP]M)?|[+-]?inf|true|false",
    re.IGNORECASE,
)


class Header(NamedTuple):
    names: list[str]
    units: dict[str, str]
    rows: int  # above the data


def open_table(path: Path, options: Options) -> Table:
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise DataError(f"{path} is over the limit of 4 GiB for one table. Split it into files.")
    suffix = path.suffix.lower()
    if suffix == ".mat":
        return table_of_arrays(str(path), _matlab_variables(path))
    if suffix in (".parquet", ".pq"):
        import_extra("pyarrow", "tables")
        cells = pd.read_parquet(path)
        cells = cells.reset_index(drop=not any(cells.index.names)).rename(columns=str)
        return Table(str(path), cells, _row_number, options.decimal)
    if suffix in (".xlsx", ".xlsm"):
        return _excel(path, options)
    try:
        return _text(path, options)
    except UnicodeError:
        raise NeedsOptionsError(
            f"{path} is not {options.encoding.removesuffix('-sig')} text. Save it as UTF-8, or "
            "name its encoding: cp1252 for Excel's CSV, utf-16 for its Unicode text.",
            "--encoding cp1252",
        ) from None
    except pd.errors.ParserError as error:
        raise DataError(f"{path} is not a regular table: {str(error).strip()}.") from None


def _row_number(row: int) -> str:
    return f"row {row} (counting from 0)"


def _find_header(where: str, rows: list[list[str]], options: Options) -> Header:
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
        return matches, bool(named and not value[index].any()), int(text[index].sum())

    candidates = np.flatnonzero(text[: body[0]].any(axis=1)).tolist()
    best = max(candidates, key=merit, default=None)
    if best is None or not any(merit(best)[:2]):
        start = int(np.argmax((value | ~numeric).all(axis=1) | (value.sum(axis=1) > 1)))
        if cells[start] == [str(column) for column in range(width)]:  # pandas' default names
            return Header(cells[start], {}, start + 1)
        return Header([str(column + 1) for column in range(width)], {}, start)
    names = [cells[best][0].lstrip("#% "), *cells[best][1:]]
    filled = np.flatnonzero([bool(name) for name in names])
    if numeric[filled[-1] + 1 :].any():
        raise DataError(
            f"{where} names {filled[-1] + 1} columns ({listing(filter(None, names))}), but its "
            f"rows hold {np.flatnonzero(numeric)[-1] + 1}. Name them all. If commas are also "
            "decimal marks, save the file with semicolons between columns."
        )
    start = best + 1 + int(value[best + 1 :].any(axis=1).argmax())
    while start > best + 1 and not text[start - 1].any():  # missing samples, not units
        start -= 1
    return Header(
        names, dict(zip(names, cells[best + 1], strict=True)) if start > best + 1 else {}, start
    )


def _named(where: str, cells: pd.DataFrame, header: Header, options: Options) -> pd.DataFrame:
    """The columns that have a name of their own."""
    counts = Counter(header.names)
    for name in options.names:
        if any(counts[other] > 1 and fold(other) == fold(name) for other in counts):
            raise DataError(f"{where} has several columns called {name!r}. Rename all but one.")
    keep = [index for index, name in enumerate(header.names) if name]
    names = [
        name if counts[name] == 1 else f"{name} #{index + 1}"
        for index, name in enumerate(header.names)
    ]
    return cells.iloc[:, keep].set_axis([names[index] for index in keep], axis=1)


def _text(path: Path, options: Options) -> Table:
    def lines() -> Iterator[tuple[int, str]]:
        with path.open(encoding=options.encoding) as file:
            yield from ((number, line) for number, line in enumerate(file, 1) if line.strip(blank))

    blank = " \t\n"
    head = list(islice(lines(), HEAD_ROWS))
    tail = [re.sub(r'"[^"]*"', "", line.strip()) for _, line in head[len(head) // 2 :]]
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
    header = _find_header(str(path), rows, options)
    sample = pd.Series([cell.strip() for row in rows[header.rows :] for cell in row], dtype="str")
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

    return Table(str(path), _named(str(path), cells, header, options), place, decimal, header.units)


def _excel(path: Path, options: Options) -> Table:
    import_extra("openpyxl", "tables")
    with pd.ExcelFile(path, engine="openpyxl") as book:
        sheets = [str(name) for name in book.sheet_names]
        if options.sheet is not None:
            sheets = [name for name in sheets if fold(name) == fold(options.sheet)]
            if not sheets:
                raise DataError(
                    f"{path} has no sheet {options.sheet!r}. "
                    f"It has: {listing(map(str, book.sheet_names))}."
                )
        tables, errors = {}, []
        for name in sheets:
            try:
                tables[name] = _sheet(str(path), pd.read_excel(book, name, header=None), options)
            except DataError as error:
                errors.append(error)
    if not tables:
        raise errors[0]
    if len(tables) > 1:
        raise NeedsOptionsError(
            f"{path} has tables on the sheets {listing(tables)}.", "--sheet NAME"
        )
    return next(iter(tables.values()))


def _sheet(where: str, cells: pd.DataFrame, options: Options) -> Table:
    head = cells[:HEAD_ROWS].astype("str").fillna("").to_numpy().tolist()
    header = _find_header(where, head, options)
    cells = _named(where, cells[header.rows :].reset_index(drop=True), header, options)
    table = Table(
        where,
        cells.infer_objects(),
        lambda row: f"row {header.rows + row + 1}",
        options.decimal,
        header.units,
    )
    for name in [*(options.inputs or ()), *(options.outputs or ())]:
        find_name(name, table.names, where)  # or this is not the sheet that the user means
    return table


def _matlab_variables(path: Path) -> dict[str, Any]:
    if h5py.is_hdf5(path):  # saved with -v7.3, which stores arrays transposed
        variables: dict[str, Any] = {}

        def visit(name: str, item: Any) -> None:
            numeric = item.attrs.get("MATLAB_class") != b"char" and not name.startswith("#")
            if isinstance(item, h5py.Dataset) and numeric:
                variables[name.replace("/", ".")] = np.asarray(item).T

        with h5py.File(path) as file:
            file.visititems(visit)
        return variables
    from scipy.io import matlab  # slow to import, and seldom needed

    try:
        return flatten(matlab.loadmat(path, simplify_cells=True))
    except matlab.MatReadError as error:
        raise DataError(f"{path} is truncated or damaged: {error}") from error


def flatten(tree: Any, prefix: str = "") -> dict[str, Any]:
    """The leaves of nested dicts, tuples or HDF5 groups, under dotted names."""
    if not isinstance(tree, Mapping | tuple):
        return {prefix: tree}
    leaves: dict[str, Any] = {}
    for key, branch in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        leaves |= flatten(branch, f"{prefix}.{key}" if prefix else str(key))
    return leaves


def table_of_arrays(where: str, variables: Mapping[str, Any]) -> Table:
    """The longest vectors and matrices as columns. Matrix `y` gives y_1, y_2 and so on."""
    arrays = {
        name: np.squeeze(values)
        for name, values in variables.items()
        if isinstance(values, np.ndarray | int | float) and np.asarray(values).dtype.kind in "biuf"
    }
    series = {name: values for name, values in arrays.items() if values.ndim in (1, 2)}
    if not series:
        raise DataError(
            f"{where} holds no vector or matrix of numbers. From MATLAB, save plain arrays or a "
            "struct of them, or export a table object with writetable."
        )
    length = max(max(values.shape) for values in series.values())
    columns, other = {}, []
    for name, values in series.items():
        if length not in values.shape:
            other.append(name)
        elif values.ndim == 1:
            columns[name] = values
        else:
            matrix = values.T if len(values) == length else values
            columns |= {f"{name}_{i}".lstrip("_"): column for i, column in enumerate(matrix, 1)}
    constants = {name: float(value) for name, value in arrays.items() if value.ndim == 0}
    notes = [f"ignored {listing(other)}, with fewer than {length} rows."] if other else []
    return Table(where, pd.DataFrame(columns), _row_number, constants=constants, notes=notes)
