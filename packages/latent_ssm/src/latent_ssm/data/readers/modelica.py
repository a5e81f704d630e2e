"""The result files of Dymola and OpenModelica, which are MATLAB files of version 4."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from latent_ssm.data.readers.cells import Table


def _texts(rows: np.ndarray, *, transposed: bool = False) -> list[str]:
    """The rows or the columns of a matrix of characters, less their padding."""
    characters = rows.view("U1").reshape(len(rows), -1)
    lines = characters.T if transposed else characters
    return ["".join(c or "\0" for c in line).partition("\0")[0].strip() for line in lines.tolist()]


def read_modelica(path: Path, variables: Mapping[str, np.ndarray]) -> list[Table]:
    if "names" in variables:  # version 1.0, which has a column for each name
        names, columns = _texts(variables["names"]), variables["data"].T
        return [Table.of(path, dict(zip(names[1:], columns[1:], strict=True)), columns[0])]
    transposed = "binTrans" in _texts(variables["Aclass"])
    names = _texts(variables["name"], transposed=transposed)
    places, fixed, moving = (
        variables[key] if transposed else variables[key].T
        for key in ("dataInfo", "data_1", "data_2")
    )
    signals, constants = {}, {}
    # Variables that are equal or opposite share a row, counted from 1. The first holds the time.
    for name, block, row in zip(names, *places[:2].astype(int).tolist(), strict=True):
        if block == 1:
            constants[name] = float(np.sign(row) * fixed[abs(row) - 1, 0])
        elif block == 2 and row != 1:
            signals[name] = moving[row - 1] if row > 0 else -moving[-row - 1]
    table = Table.of(path, signals, moving[0])
    table.constants = constants
    return [table]
