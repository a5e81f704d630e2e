"""Give the signals of tables their roles: time, inputs, outputs and labels."""

from dataclasses import dataclass

import numpy as np

from latent_ssm.data.readers.catalog import Catalog, Names
from latent_ssm.data.readers.cells import Table
from latent_ssm.data.readers.clocks import usual_clock, usual_step
from latent_ssm.data.readers.options import NeedsOptionsError, Options, listing
from latent_ssm.errors import DataError

MOST_LISTED = 40


@dataclass
class Roles:
    inputs: list[str]
    outputs: list[str]
    labels: list[str]
    unused: list[str]
    clocks: dict[Table, str | None]  # each table's column of stamps
    episodes: dict[Table, str | None]  # and the one that counts its runs
    step: float | None  # seconds, in place of the stamps

    @property
    def chosen(self) -> list[str]:
        return [*self.outputs, *self.labels, *self.inputs]


def columns_called(
    tables: list[Table], typed: str | None, recalled: str | None
) -> dict[Table, str]:
    """The column that each table has for an option. One that was typed must be in some table."""
    name = typed or recalled
    names = {table: Names(table.where, table.names, table.aliases) for table in tables}
    found = {table: own.one(name) for table, own in names.items() if name and own.has(name)}
    if typed and not found:
        Catalog(tables).one(typed)  # raises, and lists what there is
    return found


def clocks_of(tables: list[Table], options: Options) -> dict[Table, str | None]:
    named = columns_called(tables, options.time, options.recalled("time"))
    return {table: named.get(table) or usual_clock(table, options) for table in tables}


def stamp_step(table: Table, clock: str) -> float:
    """The usual step of stamps that may be faulty, in their own unit; 0 if they are no numbers."""
    try:
        return usual_step(table.numbers(clock))
    except DataError:
        return 0.0


def _step(
    catalog: Catalog, main: Table, clock: str | None, options: Options
) -> tuple[float | None, str]:
    """The seconds between rows, if they stand in for stamps, and the column that held them."""
    constants = {name: value for table in catalog.tables for name, value in table.constants.items()}
    names, dt, run = Names(catalog.where, [*catalog.names, *constants]), options.dt, options.earlier
    if dt is None and options.time is None and options.time_format is None:
        # The run's own --dt replaces only stamps like those that it replaced then.
        alike = False
        if clock and run.replaced_step is not None:
            alike = bool(np.isclose(stamp_step(main, clock), run.replaced_step, rtol=0.05))
        if (alike or not clock) and (recalled := options.recalled("dt")) and names.has(recalled):
            dt = recalled
        elif alike and run.steps:
            dt = run.steps[0]
    if not isinstance(dt, str):
        return dt, ""
    name = names.one(dt)
    if name in constants:
        values = np.array([constants[name]])
    else:
        values = catalog.table(name).numbers(catalog.columns[name][1])
    low, high = np.nanmin(values), np.nanmax(values)
    if low != high or not 0 < low < np.inf:
        raise DataError(
            f"{catalog.where}: --dt names {name!r}, which runs from {low:g} to {high:g}; "
            "expected one positive number. For time stamps, use --time."
        )
    return float(low), name


def choose_roles(catalog: Catalog, options: Options, *, is_log: bool) -> Roles:
    """The roles that were given. Other signals are outputs, unless this is a video's log."""
    where, tables = catalog.where, list(catalog.tables)
    if options.time is not None and options.dt is not None:
        raise DataError("Give either --time or --dt, not both.")
    clocks = clocks_of(tables, options)
    inputs, outputs, labels = (
        [name for typed in role or () for name in catalog.all(typed)]
        for role in (options.inputs, options.outputs, options.labels)
    )
    if len({*inputs, *outputs}) < len(inputs + outputs) or set(labels) & {*inputs, *outputs}:
        raise DataError(
            f"{where}: a column is named twice among --inputs, --outputs and --labels. "
            "Give each one role."
        )
    for name in filter(catalog.is_camera, inputs + labels):
        raise DataError(f"{where}: {name!r} is a camera, which can only be among the --outputs.")
    named = {*outputs, *inputs, *labels}
    main = next(map(catalog.table, [*outputs, *inputs, *labels]), None)
    main = main or max(tables, key=lambda table: len(table.cells))
    step, step_column = _step(catalog, main, clocks[main], options)
    episodes = columns_called(tables, options.episode, options.recalled("episode"))
    spare = [
        name
        for name, (table, column) in catalog.columns.items()
        if name not in named and name != step_column
        if column not in (clocks[table], episodes.get(table))
    ]
    needed = []
    if options.outputs is None and not is_log:
        fits = {t for t in tables if (clocks[t] and not step) or len(t.cells) == len(main.cells)}
        outputs = [name for name in spare if catalog.table(name) in fits]
        outputs = list(filter(catalog.is_signal, outputs))
        holders = set(map(catalog.table, outputs))
        if options.inputs is None and (len(outputs) > 1 or not outputs):
            needed.append("--inputs COLUMNS --outputs COLUMNS")
        elif len(holders) > len({table.where for table in holders}):  # all of a bag is too much
            needed.append("--outputs COLUMNS")
    if not needed and not (inputs + outputs + labels if is_log else outputs):
        needed.append("--inputs COLUMNS" if is_log else "--outputs COLUMNS")
    roles = Roles(inputs, outputs, labels, [], clocks, {t: episodes.get(t) for t in tables}, step)
    chosen = set(roles.chosen)
    roles.unused = [name for name in spare if name not in chosen]
    if not step and not all(clocks[table] for table in {main, *map(catalog.table, chosen)}):
        needed.append("--dt SECONDS")
    if needed:
        which = " Say which are inputs and which are outputs." * ("COLUMNS" in needed[0])
        timing = " Give the seconds between rows, or name their time stamps with --time."
        raise NeedsOptionsError(
            f"{where} has the columns {listing(catalog.names)}.{which}"
            f"{timing * ('SECONDS' in needed[-1])}",
            " ".join(needed),
            catalog.overview(options, MOST_LISTED) if which else "",
        )
    return roles
