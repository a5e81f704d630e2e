"""Which reader takes which file."""

from collections.abc import Callable, Iterable
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import NamedTuple

from latent_ssm.data.readers.cells import Table
from latent_ssm.data.readers.options import Options
from latent_ssm.errors import ConfigError

ReadTables = Callable[[Path, Options], Iterable[Table]]


class Reader(NamedTuple):
    read: ReadTables
    suffixes: frozenset[str]
    folder: Callable[[Path], bool] | None


_READERS: list[Reader] = []


def register_reader(
    read: ReadTables, *suffixes: str, folder: Callable[[Path], bool] | None = None
) -> None:
    """Have `read(path, options)` open files with these suffixes, and folders that pass `folder`.

    It gives one `Table` for each clock in the file. The reader that was registered last wins.
    """
    if not (suffixes or folder) or not all(suffix.startswith(".") for suffix in suffixes):
        raise ConfigError(f"suffixes is {suffixes}; expected one or more such as '.csv'.")
    _READERS.insert(0, Reader(read, frozenset(map(str.lower, suffixes)), folder))


@cache
def _load_plugins() -> None:
    """Import the modules that installed packages name, so that the command line has them too."""
    for plugin in entry_points(group="latent_ssm.readers"):
        plugin.load()


def table_suffixes() -> set[str]:
    _load_plugins()
    return {suffix for reader in _READERS for suffix in reader.suffixes}


def table_reader(path: Path) -> ReadTables | None:
    _load_plugins()
    if path.is_dir():
        return next((r.read for r in _READERS if r.folder and r.folder(path)), None)
    return next((r.read for r in _READERS if path.suffix.lower() in r.suffixes), None)
