"""Give a table's columns their roles: time, inputs, outputs and labels."""

import re
from dataclasses import replace

import numpy as np

from latent_ssm.data.description import Reading
from latent_ssm.data.readers.cells import SECONDS, Table, usual_step
from latent_ssm.data.readers.counters import is_counter
from latent_ssm.data.readers.options import (
    NeedsOptionsError,
    Options,
    find_name,
    fold,
    listing,
    same_name,
)
from latent_ssm.data.readers.recording import Recording
from latent_ssm.errors import DataError

SENSORS = "sensors"
FOOTERS = {"total", "totals", "sum", "mean", "average", "min", "max"}
UNIT = f"({'|'.join(SECONDS)})"
TIME_NAME = re.compile(
    rf"t( {UNIT})?|(times?|time ?stamps?|date ?time|elapsed( time)?|seconds)( ?{UNIT})?"
)


def time_column(table: Table, options: Options) -> str | None:
    """The column of time stamps: the one given, or else the only one with a name like `time`."""
    if options.time is not None:
        return find_name(options.time, table.names, table.where)
    if recalled := _recalled(table, options, "time"):
        return recalled
    words = {name: " ".join(re.findall(r"[^\W_]+", fold(name))) for name in table.names}
    taken = {fold(name) for name in options.names}
    found = [n for n in table.names if TIME_NAME.fullmatch(words[n]) and fold(n) not in taken]
    found = [name for name in found if name != "T"]  # as often a torque or a temperature
    return found[0] if len(found) == 1 else None


def _recalled(table: Table, options: Options, option: str) -> str | None:
    """The column that `option` named in the run's own data, if this table has it too."""
    name = options.recalled(option)
    names = [*table.names, *table.constants]
    return next((n for n in names if name and same_name(n, name)), None)


def _stamp_step(table: Table, clock: str) -> float:
    """The usual step of stamps that may be faulty, in their own unit; 0 if they are no numbers."""
    try:
        return usual_step(table.numbers(clock))
    except DataError:
        return 0.0


def _as_earlier(table: Table, options: Options) -> Options:
    """`options`, with the run's own --episode and --dt where they suit this table."""
    dt, clock, replaced = options.dt, time_column(table, options), options.earlier.replaced_step
    if dt is None and options.time is None and options.time_format is None:
        same_stamps = (
            clock and replaced is not None and np.isclose(_stamp_step(table, clock), replaced, 0.05)
        )
        if same_stamps or not clock:
            dt = _recalled(table, options, "dt")
        if same_stamps and dt is None and options.earlier.steps:
            dt = options.earlier.steps[0]
    episode = options.episode or _recalled(table, options, "episode")
    return options.model_copy(update={"dt": dt, "episode": episode})


def _choose(table: Table, typed: tuple[str, ...] | None) -> list[str]:
    """The columns meant. The name of a matrix stands for all of its columns."""
    chosen = []
    for name in typed or ():
        parts = [n for n in table.names if re.fullmatch(rf"{re.escape(fold(name))}_\d+", fold(n))]
        exact = fold(name) in map(fold, table.names)
        chosen += parts if parts and not exact else [find_name(name, table.names, table.where)]
    return chosen


def _step(table: Table, dt: float | str) -> tuple[float, str | None]:
    """The seconds between rows, and the column that held them."""
    if isinstance(dt, float):
        return dt, None
    name = find_name(dt, [*table.names, *table.constants], table.where)
    values = np.array([table.constants[name]]) if name in table.constants else table.numbers(name)
    values = values[~np.isnan(values)]
    if values.min() != values.max() or not 0 < values[0] < np.inf:
        raise DataError(
            f"{table.where}: --dt names {name!r}, which runs from {values.min():g} to "
            f"{values.max():g}; expected one positive number. For time stamps, use --time."
        )
    return float(values[0]), name


def read_table(table: Table, options: Options, *, is_log: bool = False) -> Recording:
    """A table as a recording. The log of a video needs no outputs."""
    where = table.where
    if options.time is not None and options.dt is not None:
        raise DataError("Give either --time or --dt, not both.")
    options = _as_earlier(table, options)
    clock = time_column(table, options)
    step, step_column = (0.0, None) if options.dt is None else _step(table, options.dt)
    episode = options.episode and find_name(options.episode, table.names, where)
    inputs, outputs, labels = (
        _choose(table, typed) for typed in (options.inputs, options.outputs, options.labels)
    )
    if len({*inputs, *outputs}) < len(inputs + outputs) or set(labels) & {*inputs, *outputs}:
        raise DataError(
            f"{where}: a column is named twice among --inputs, --outputs and --labels. "
            "Give each one role."
        )
    taken = {clock, step_column, episode, *inputs, *outputs, *labels}
    spare = [name for name in table.names if name not in taken]
    needed = [] if clock or step else ["--dt SECONDS"]
    if options.outputs is None and not is_log:
        outputs = [name for name in spare if table.holds_numbers(name)]
        spare = [name for name in spare if name not in outputs]
        if options.inputs is None and len(outputs) > 1:
            needed.insert(0, "--inputs COLUMNS --outputs COLUMNS")
    if not (inputs + outputs + labels if is_log else outputs):
        needed.insert(0, "--inputs COLUMNS" if is_log else "--outputs COLUMNS")
    if needed:
        roles = " Say which are inputs and which are outputs." * ("COLUMNS" in needed[0])
        timing = " Give the seconds between rows, or name their time stamps with --time."
        raise NeedsOptionsError(
            f"{where} has the columns {listing(table.names)}.{roles}"
            f"{timing * ('SECONDS' in needed[-1])}",
            " ".join(needed),
        )

    first, table = _data_rows(table, options.rows, None if step else clock)
    index = table.cells.index
    if clock and not step:
        time = table.seconds(clock, options)
    else:
        time = (first + np.arange(len(index))) * step
    values = {name: table.numbers(name) for name in (*inputs, *outputs, *labels)}

    def matrix(names: list[str]) -> np.ndarray:
        return np.array([values[name] for name in names]).reshape(len(names), len(time)).T

    counters = []
    if options.outputs is None:
        counters = [n for n in outputs if is_counter(n, values[n], time, matrix(inputs))]
        counters = counters if counters != outputs else []
        outputs = [name for name in outputs if name not in counters]
    recording = Recording(
        where,
        time,
        {SENSORS: matrix(outputs)} if outputs else {},
        matrix(inputs),
        lambda row: table.place(index[row]),
        labels={name: values[name] for name in labels},
        columns={SENSORS: outputs},
        input_columns=inputs,
        reading=Reading(
            time_unit=table.time_unit,
            steps=(usual,) if (usual := step or usual_step(time)) > 0 else (),
            replaced_step=_stamp_step(table, clock) if clock and step else None,
        ),
    )
    if episode:
        runs = table.cells[episode].ffill().factorize()[0]
        recording.starts = (np.flatnonzero(np.diff(runs)) + 1).tolist()
    for text in table.notes:
        recording.note(text)
    if clock and options.time is None:
        recording.notes.append(f"--dt replaces {clock!r}." if step else f"Time is {clock!r}.")
    if counters:
        recording.notes.append(
            f"Left out, as they only count rows or time: {listing(counters)}. "
            "To keep one, name it in --outputs."
        )
    if spare:
        recording.notes.append(f"Columns not used: {listing(spare)}.")
    return recording


def _data_rows(table: Table, rows: slice, clock: str | None) -> tuple[int, Table]:
    """The first row's number and the rows asked for, less empty and repeated stamped rows."""
    cells, notes = table.cells, list(table.notes)
    while len(cells) and fold(str(cells.iloc[-1, 0])).rstrip(":") in FOOTERS:
        notes.append(f"{table.place(cells.index[-1])} sums up the table, and is not a sample.")
        cells = cells[:-1]
    if cells.iloc[:, 0].hasnans or (clock and cells[clock].hasnans):
        filled = cells.notna().any(axis=1)
        # Without stamps, an empty row between others may be a lost sample.
        cells = cells[filled if clock else filled.cummax() & filled[::-1].cummax()]
    if not len(cells.iloc[rows]):
        raise DataError(f"{table.where} has {len(cells)} data rows, and --rows selects none.")
    first, cells = rows.indices(len(cells))[0], cells.iloc[rows]
    if clock and (cells[clock] == cells[clock].shift()).any():
        repeated = ((cells == cells.shift()) | cells.isna()).all(axis=1)
        if repeated.any():
            notes.append(f"dropped {repeated.sum()} rows that repeat the row before.")
            cells = cells[~repeated]
    return first, replace(table, cells=cells, notes=notes)
