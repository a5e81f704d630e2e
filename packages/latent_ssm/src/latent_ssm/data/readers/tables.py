"""Turn the chosen signals of one or more tables into a recording."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd

from latent_ssm.data.description import Reading
from latent_ssm.data.readers.catalog import Catalog
from latent_ssm.data.readers.cells import Table
from latent_ssm.data.readers.clocks import Stamps, read_stamps, usual_step
from latent_ssm.data.readers.counters import is_counter, is_set_point
from latent_ssm.data.readers.frames import Frames
from latent_ssm.data.readers.join import Joined, Signal, as_rows, join
from latent_ssm.data.readers.options import Options, fold, listing
from latent_ssm.data.readers.recording import Recording
from latent_ssm.data.readers.roles import Roles, choose_roles, stamp_step
from latent_ssm.errors import DataError

SENSORS = "sensors"
FOOTERS = {"total", "totals", "sum", "mean", "average", "min", "max"}


def read_tables(tables: Sequence[Table], options: Options, *, is_log: bool = False) -> Recording:
    """Tables on one clock as a recording. The log of a video needs no outputs."""
    catalog = Catalog(tables)
    roles = choose_roles(catalog, options, is_log=is_log)
    used = list(dict.fromkeys(map(catalog.table, roles.chosen)))
    rows = options.rows if len(used) == 1 else slice(None)  # or else they count the joined rows
    samples = {table: _samples(table, roles, rows, options) for table in used}
    if roles.step and len({len(table.cells) for table, _ in samples.values()}) > 1:
        counts = {catalog.table(name): name for name in roles.chosen}
        found = listing(f"{name} has {len(table.cells)}" for table, name in counts.items())
        raise DataError(f"{catalog.where}: one --dt needs equal numbers of rows, but {found}.")
    zero = samples[used[0]][1].origin
    times = {t: stamps.seconds + (stamps.origin - zero) / 1e9 for t, (_, stamps) in samples.items()}
    signals = {}
    for name in roles.chosen:
        source, column = catalog.columns[name]
        table = samples[source][0]
        index = table.cells.index.to_numpy()
        values = 1.0 * index if column in table.cameras else table.numbers(column)
        signals[name] = Signal(name, table, index, times[source], values)
    inputs, notes = [signals[name] for name in roles.inputs], list[str]()
    if options.outputs is None:
        candidates = [signals[name] for name in roles.outputs if not catalog.is_camera(name)]
        unmeasured = {
            "only count rows or time": [s.name for s in candidates if _only_counts(s, inputs)],
            "are set, not measured": [s.name for s in candidates if is_set_point(s.name)],
        }
        for reason, names in unmeasured.items():
            if names and (rest := [name for name in roles.outputs if name not in names]):
                roles.outputs = rest
                notes.append(
                    f"Left out, as they {reason}: {listing(names)}. "
                    "To keep one, name it in --outputs."
                )
    sensors = [signals[name] for name in (*roles.outputs, *roles.labels)]
    # A video's log is put on the frames' times later, which needs to see where its holes are.
    dense = (
        is_log and len(used) == 1 and all(np.isnan(s.values).mean() < 0.5 for s in signals.values())
    )
    due = {*filter(catalog.is_camera, roles.outputs), *roles.labels}
    joined = partial(join, tolerance=options.tolerance, due=due)
    runs = _join_runs(sensors, inputs, as_rows if dense else joined)
    kept = options.rows if len(used) > 1 else slice(None)
    recording = _recording(catalog, roles, runs, kept, options)

    clocks = [roles.clocks[table] for table in used]
    steps = [roles.step or usual_step(time) for time in times.values()]
    recording.reading = Reading(
        time_unit=next((stamps.unit for _, stamps in samples.values() if stamps.unit), None),
        steps=tuple(step for step in steps if step > 0),
        cameras=tuple(filter(catalog.is_camera, roles.outputs)),
        replaced_step=stamp_step(used[0], clocks[0]) if clocks[0] and roles.step else None,
    )
    for table in tables:
        said = samples[table][0].notes if table in samples else table.notes
        recording.notes += [f"{table.where}: {text}" for text in said]
    recording.notes += [f"{catalog.where}: {text}" for run in runs for text in run.notes]
    if options.time is None and (found := listing(map(repr, dict.fromkeys(filter(None, clocks))))):
        recording.notes.append(f"--dt replaces {found}." if roles.step else f"Time is {found}.")
    recording.notes += notes + [f"Columns not used: {listing(roles.unused)}."] * bool(roles.unused)
    return recording


def _samples(table: Table, roles: Roles, rows: slice, options: Options) -> tuple[Table, Stamps]:
    """The rows asked for, less footers and empty or repeated rows, and their stamps."""
    cells, notes = table.cells, list(table.notes)
    clock = None if roles.step else roles.clocks[table]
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
    if clock and _repeats(cells[clock]):
        if table.clock:  # a solver's event or a burst of messages, of which the last stands
            repeated = cells[clock] == cells[clock].shift(-1)
            cells = cells.groupby((~repeated).shift(fill_value=True).cumsum()).ffill()
            text = "share their time stamp with the next"
        else:
            repeated = ((cells == cells.shift()) | cells.isna()).all(axis=1)
            text = "repeat the row before"
        if repeated.any():
            notes.append(f"dropped {repeated.sum()} rows that {text}.")
            cells = cells[~repeated]
    starts = np.searchsorted(cells.index, table.starts)
    if episode := roles.episodes[table]:
        runs = cells[episode].ffill().factorize()[0]
        starts = np.union1d(starts, np.flatnonzero(np.diff(runs)) + 1)
    starts = np.unique(starts[(starts > 0) & (starts < len(cells))])
    table = replace(table, cells=cells, notes=notes, starts=starts.tolist())
    if not clock:
        return table, Stamps((first + np.arange(len(cells))) * (roles.step or 0))
    stamps = read_stamps(table, clock, options)
    if len(unstamped := cells.index[~np.isfinite(stamps.seconds)]):
        first_place = table.place(unstamped[0])
        notes.append(f"left out {len(unstamped):,} row(s) with no time stamp, from {first_place}.")
    return table, stamps


def _repeats(stamps: pd.Series) -> bool:
    return bool((stamps.array[1:] == stamps.array[:-1]).any())


def _only_counts(signal: Signal, inputs: list[Signal]) -> bool:
    drives = np.zeros((len(signal.time), len(inputs)))
    for column, drive in enumerate(inputs):
        same = drive.table is signal.table
        drives[:, column] = (
            drive.values if same else np.interp(signal.time, drive.time, drive.values)
        )
    read = np.flatnonzero(np.isfinite(signal.values))
    return is_counter(signal.name, signal.values[read], signal.time[read], drives[read])


def _join_runs(
    sensors: list[Signal],
    inputs: list[Signal],
    combine: Callable[[list[Signal], list[Signal]], Joined],
) -> list[Joined]:
    """Each run by itself, since its clock may start again and no input is held into it."""
    tables = list(dict.fromkeys(signal.table for signal in (*sensors, *inputs)))
    if len({len(table.starts) for table in tables}) > 1:
        found = listing(f"{table.where} has {len(table.starts) + 1}" for table in tables)
        raise DataError(f"Signals that are joined need the same runs, but {found}. See --episode.")
    runs = {t: [slice(*ends) for ends in pairwise([0, *t.starts, len(t.cells)])] for t in tables}
    return [
        combine(
            [signal.part(runs[signal.table][run]) for signal in sensors],
            [signal.part(runs[signal.table][run]) for signal in inputs],
        )
        for run in range(len(tables[0].starts) + 1)
    ]


def _recording(
    catalog: Catalog, roles: Roles, runs: list[Joined], kept: slice, options: Options
) -> Recording:
    def rows(parts: list[np.ndarray]) -> np.ndarray:
        return (parts[0] if len(parts) == 1 else np.concatenate(parts))[kept]

    time, values = rows([run.lead.time for run in runs]), rows([run.sensors for run in runs])
    ends = np.cumsum([len(run.lead.time) for run in runs])
    ends -= kept.indices(int(ends[-1]))[0]
    places = rows([run.lead.rows for run in runs])
    if not len(time):
        raise DataError(
            f"{catalog.where} has no time at which all of {listing(roles.chosen)} have a value. "
            "Check --rows and the columns."
        )
    streams: dict[str, np.ndarray | Frames] = {}
    vector = []
    for index, name in enumerate(roles.outputs):
        table, column = catalog.columns[name]
        if column in table.cameras:
            frames = table.cameras[column](values[:, index].astype(np.int64))
            streams[name] = Frames(frames, options, f"{table.where}, {name}")
        else:
            vector.append(index)
    if vector:
        streams[SENSORS] = values if len(vector) == values.shape[1] else values[:, vector]
    return Recording(
        catalog.where,
        time,
        streams,
        rows([run.actions for run in runs]),
        lambda row: runs[np.searchsorted(ends, row, "right")].lead.table.place(places[row]),
        labels=dict(zip(roles.labels, values.T[len(roles.outputs) :], strict=True)),
        columns={SENSORS: [roles.outputs[index] for index in vector]},
        input_columns=roles.inputs,
        starts=np.unique(ends[(ends > 0) & (ends < len(time))]).tolist(),
    )
