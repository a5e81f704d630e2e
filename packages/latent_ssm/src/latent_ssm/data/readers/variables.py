"""Named arrays, as MATLAB and NumPy files hold them, sorted into tables."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from latent_ssm.data.readers.cells import Table
from latent_ssm.data.readers.clocks import is_time_name
from latent_ssm.data.readers.options import words


def flatten(tree: Any, prefix: str = "") -> dict[str, Any]:
    """The leaves of nested dicts, tuples or HDF5 groups, under dotted names."""
    if not isinstance(tree, Mapping | tuple):
        return {prefix: tree}
    leaves: dict[str, Any] = {}
    for key, branch in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        leaves |= flatten(branch, f"{prefix}.{key}" if prefix else str(key))
    return leaves


def _is_clock(name: str, values: np.ndarray) -> bool:
    """Whether this is `t` or `time`, or a rising vector such as `t_u`."""
    own = name.rpartition(".")[2]
    if values.ndim != 1 or is_time_name(own):
        return values.ndim == 1
    return own != "T" and bool({"t", "time"} & {*words(own)}) and bool((np.diff(values) > 0).all())


def tables_of_arrays(where: str, variables: Mapping[str, object]) -> list[Table]:
    """A table for each length of vector or matrix, and for each struct that has its own time."""
    arrays = {
        name: np.squeeze(values)
        for name, values in variables.items()
        if isinstance(values, np.ndarray | int | float)
        and np.asarray(values).dtype.kind in "biufmM"
    }
    series = {name: a for name, a in arrays.items() if a.ndim in (1, 2) and a.size}
    clocks = {name: len(values) for name, values in series.items() if _is_clock(name, values)}
    homes = {(name.rpartition(".")[0], length) for name, length in clocks.items()}
    groups: dict[tuple[str | None, int], dict[str, np.ndarray]] = {}
    for name, values in series.items():
        length = max(set(values.shape) & set(clocks.values()) or values.shape)
        timed = [home for home, rows in homes if rows == length]
        above = [home for home in timed if not home or name.startswith(f"{home}.")]
        home = max(above, key=len) if above else timed[0] if len(timed) == 1 else None
        groups.setdefault((home, length), {})[name] = values if len(values) == length else values.T
    constants = {n: float(a) for n, a in arrays.items() if a.ndim == 0 and a.dtype.kind in "biuf"}
    tables = []
    for columns in groups.values():
        table = Table.of(where, columns)
        own = [name for name in columns if name in clocks]
        plain = [name for name in own if is_time_name(name.rpartition(".")[2])] or own
        table.constants, table.likely_clock = constants, plain[0] if len(plain) == 1 else None
        tables.append(table)
    return tables
