"""MATLAB files: plain arrays, and the structs and objects of Simulink, dSPACE and Modelica."""

import warnings
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import pandas as pd

from latent_ssm.data.readers.cells import Table
from latent_ssm.data.readers.clocks import SECONDS
from latent_ssm.data.readers.modelica import read_modelica
from latent_ssm.data.readers.options import Options
from latent_ssm.data.readers.variables import tables_of_arrays
from latent_ssm.errors import DataError, import_extra

MOST_SPARSE_CELLS = 1 << 24  # a larger sparse matrix is a model's, not a signal
MOST_DEPTH = 24  # handles may refer to each other


class Series(NamedTuple):
    """A signal that carries its own name, and often its own time."""

    name: str
    group: str
    alias: str  # where its numbers are in the file
    values: np.ndarray  # [N] or [N, ...]
    time: np.ndarray | None


def read_matlab(path: Path, options: Options) -> list[Table]:
    from scipy.io import loadmat  # slow to import, and seldom needed

    notes = []
    with warnings.catch_warnings(action="ignore"):  # they concern variables that are no signals
        if h5py.is_hdf5(path):  # saved with -v7.3
            with h5py.File(path) as file:
                variables, has_objects = _from_hdf5(file), "#subsystem#" in file
        else:
            variables = loadmat(path)
            if "Aclass" in variables:
                return read_modelica(path, variables)
            has_objects = "__function_workspace__" in variables
        if has_objects:
            try:
                variables = import_extra("matio", "matlab").load_from_mat(path)
            except Exception as error:  # the plain arrays are still of use
                notes.append(f"its objects, such as timeseries, were not read. {error!s:.200}")
    found = _Contents()
    for name, value in variables.items():
        if not name.startswith("__"):
            found.add(name, _plain(value))
    tables = found.tables(str(path))
    if not tables:
        raise DataError(f"{path} holds no vector or matrix of numbers. {' '.join(notes)}".strip())
    tables[0].notes += notes
    return tables


def _from_hdf5(item: Any) -> Any:
    """A variable of a v7.3 file, which stores arrays transposed and cells as references."""
    kind = item.attrs.get("MATLAB_class")
    if "MATLAB_sparse" in item.attrs:
        from scipy.sparse import csc_array

        if "data" not in item or item["data"].dtype.names:  # all zero, or complex
            return None
        parts = tuple(item[key][()] for key in ("data", "ir", "jc"))
        return csc_array(parts, (int(item.attrs["MATLAB_sparse"]), len(parts[2]) - 1))
    if isinstance(item, h5py.Group):
        fields = {name: member for name, member in item.items() if not name.startswith("#")}
        values = {name: _from_hdf5(member) for name, member in fields.items()}
        # Each field of a struct array is a list of references with no class of its own.
        if values and all(
            isinstance(values[name], list) and "MATLAB_class" not in member.attrs
            for name, member in fields.items()
        ):
            return [
                dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)
            ]
        return values
    if item.attrs.get("MATLAB_empty") or "MATLAB_object_decode" in item.attrs:
        return None
    if h5py.check_ref_dtype(item.dtype):
        return [_from_hdf5(item.file[reference]) for reference in item[()].ravel()]
    if kind in (b"char", "char"):
        return "".join(map(chr, item[()].T.ravel()))
    return None if item.dtype.names else item[()].T


def _plain(value: Any, depth: int = 0) -> Any:
    """Whatever a library loaded, as dicts, lists, text, arrays of numbers and data frames."""
    if depth > MOST_DEPTH:
        return None
    if isinstance(value, pd.DataFrame):
        return value
    if isinstance(fields := getattr(value, "properties", value), dict):  # an object, or a struct
        return {str(name): _plain(member, depth + 1) for name, member in fields.items()}
    if hasattr(value, "toarray"):
        return value.toarray() if np.prod(value.shape, dtype=float) <= MOST_SPARSE_CELLS else None
    if isinstance(value, np.ndarray):
        if type(value).__name__ == "MatlabOpaque" or not value.size:
            return None
        if value.dtype.names:
            value = [{name: row[name] for name in value.dtype.names} for row in value.ravel("F")]
        elif value.dtype.kind in "UT":
            return str(value.flat[0]) if value.size == 1 else None
        elif value.dtype.kind == "O":
            value = list(value.ravel("F"))
    if isinstance(value, list):
        members = [_plain(member, depth + 1) for member in value]
        return members[0] if len(members) == 1 else members
    return value


def _field(struct: dict[str, Any], kind: type, *names: str) -> tuple[str, Any]:
    """The first of these fields, in any case, that holds something of this kind."""
    held = {key.lower(): key for key, value in struct.items() if isinstance(value, kind)}
    return next(((held[name], struct[held[name]]) for name in names if name in held), ("", None))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_sample(node: Any) -> bool:
    """Whether this is a struct of single values, as in an array with a struct for each sample."""
    return isinstance(node, dict) and not any(
        isinstance(value, list | dict) or np.size(value) > 1 for value in node.values()
    )


class _Contents:
    """A file's signals, gathered from its variables."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.series: list[Series] = []

    def add(self, path: str, node: Any, time: np.ndarray | None = None) -> None:
        if isinstance(node, np.ndarray):
            self.arrays[path] = node
        elif isinstance(node, pd.DataFrame):  # a table or a timetable
            columns = node.reset_index(names="time") if node.index.dtype.kind in "mM" else node
            self.arrays |= {f"{path}.{name}": values.to_numpy() for name, values in columns.items()}
        elif isinstance(node, list) and node:
            self._add_list(path, node, time)
        elif isinstance(node, dict):
            self._add_struct(path, node, time)

    def _add_list(self, path: str, members: list[Any], time: np.ndarray | None) -> None:
        if all(map(_is_sample, members)):
            rows = [
                {k: v.item() for k, v in m.items() if isinstance(v, np.ndarray)} for m in members
            ]
            self.add(path, pd.DataFrame(rows))
            return
        for number, member in enumerate(members, 1):
            self.add(f"{path}_{number}", member, time)

    def _add_struct(self, path: str, node: dict[str, Any], time: np.ndarray | None) -> None:
        clocks = [x.get("Data") for x in _listed(node.get("X")) if isinstance(x, dict)]
        key, values = _field(node, np.ndarray, "data_", "data", "values", "value")
        name = _field(node, str, "name", "label", "title", "blockname")[1]
        if clocks and isinstance(node.get("Y"), dict | list):  # dSPACE
            for number, signal in enumerate(_listed(node["Y"]), 1):
                raster = signal.get("XIndex")
                own = clocks[0 if raster is None else int(raster.item()) - 1]
                self.add(f"{path}.Y_{number}", signal, own)
        elif isinstance(node.get("signals"), dict | list):  # Simulink's structure with time
            self.add(f"{path}.signals", node["signals"], node.get("time"))
            if isinstance(node.get("time"), np.ndarray):
                self.series.append(Series("", path, f"{path}.time", node["time"], node["time"]))
        elif isinstance(node.get("TimeInfo"), dict) and values is not None:  # a timeseries
            self._add_series(path, name, key, values, _timeseries_stamps(node))
        elif isinstance(node.get("Values"), dict) and "BlockPath" in node:  # a logged signal
            block = _listed(node["BlockPath"].get("path"))[-1]
            own = name or f"{block}:{int(node.get('PortIndex', np.ones(1)).item())}"
            self.add(own, node["Values"] | ({"Name": None} if "TimeInfo" in node["Values"] else {}))
        elif values is not None and values.size > 1 and (name or time is not None):
            own = _field(node, np.ndarray, "time", "t", "timestamps")[1]
            group = _field(node, str, "path")[1]
            self._add_series(path, name, key, values, time if own is None else own, group)
            rest = {k: v for k, v in node.items() if k != key and v is not own}
            self._add_fields(path, rest)
        else:
            self._add_fields(path, node)

    def _add_fields(self, path: str, node: dict[str, Any]) -> None:
        for key, member in node.items():  # an object's saved state is under `any`
            self.add(path if key == "any" else f"{path}.{key}", member)

    def _add_series(
        self,
        path: str,
        name: str | None,
        key: str,
        values: np.ndarray,
        time: np.ndarray | None,
        group: str | None = None,
    ) -> None:
        name = path.removesuffix(".signals") if name in (None, "unnamed") else str(name)
        values = np.atleast_1d(np.squeeze(values))
        length = max(values.shape) if time is None else time.size
        if length not in values.shape:
            raise ValueError(f"{name} has shape {values.shape}, but {length} time stamps")
        # Simulink saves a matrix signal with time along its last axis.
        values = values if len(values) == length else np.moveaxis(values, -1, 0)
        if values.dtype.kind in "biuf":
            alias = path if key == "Data_" else f"{path}.{key}"
            self.series.append(Series(name.replace('"', ""), group or path, alias, values, time))

    def tables(self, where: str) -> list[Table]:
        counts = Counter(series.name for series in self.series)
        clocks: dict[bytes | int, list[Series]] = {}
        for series in self.series:
            if series.name and counts[series.name] > 1:
                series = series._replace(name=f"{series.group}.{series.name}")  # noqa: PLW2901
            key = len(series.values) if series.time is None else series.time.tobytes()
            clocks.setdefault(key, []).append(series)
        tables = tables_of_arrays(where, self.arrays)
        constants = {
            n: float(a.item())
            for n, a in self.arrays.items()
            if a.size == 1 and a.dtype.kind in "iuf"
        }
        for members in clocks.values():
            time = members[0].time
            signals = {series.name: series.values for series in members if series.name}
            table = Table.of(where, signals, None if time is None else time.ravel())
            table.constants = constants
            for series in members:
                table.aliases |= {
                    series.alias + column.removeprefix(series.name): column
                    for column in table.names
                    if series.name in (column, column.rpartition("_")[0]) and series.name
                } or {series.alias: table.clock or ""}
            tables.append(table)
        return tables


def _timeseries_stamps(series: dict[str, Any]) -> np.ndarray:
    """Seconds. Even stamps are saved as a start, a step and a length."""
    about = series["TimeInfo"]
    time = next((t for t in (about.get("Time_"), series.get("Time_")) if t is not None), None)
    if time is None:
        start, step, length = (about[key].item() for key in ("Start_", "Increment_", "Length"))
        time = start + (step if length > 1 else 0) * np.arange(int(length))
    return np.asarray(time * SECONDS[about.get("Units") or "s"])
