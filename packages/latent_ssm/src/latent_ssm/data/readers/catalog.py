"""The signals of several tables under one set of names."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import TypeVar

import numpy as np

from latent_ssm.data.readers.cells import Table
from latent_ssm.data.readers.clocks import is_time_name, read_stamps, usual_clock, usual_step
from latent_ssm.data.readers.options import NoColumnError, Options, find_name, fold, listing
from latent_ssm.errors import DataError

Key = TypeVar("Key")
MEMBER = r"(_\d+|\[\d+\]|\..+)"


def _ending(spellings: dict[str, str], typed: str, tail: str, head: str) -> dict[str, list[str]]:
    """The names that are spelled as `head`, `typed` and `tail`, by their heads."""
    pattern = re.compile(rf"({head}){re.escape(fold(typed).lstrip('/'))}{tail}")
    matches = {
        name: match[1] for text, name in spellings.items() if (match := pattern.fullmatch(text))
    }
    return {
        start: [n for n in matches if matches[n] == start]
        for start in dict.fromkeys(matches.values())
    }


class Names:
    """What may be typed for each name: itself, an alias, or its end after a dot or a slash."""

    def __init__(self, where: str, names: Iterable[str], aliases: Mapping[str, str] = {}) -> None:
        self.where, self.names = where, dict.fromkeys(names)
        self.aliases = {fold(other): name for other, name in aliases.items()}

    def one(self, typed: str) -> str:
        return self._find(typed, ("",))[0]

    def all(self, typed: str) -> list[str]:
        """The name of a matrix, an array or a message stands for all of its numbers."""
        return self._find(typed, (MEMBER, ""))

    def has(self, typed: str) -> bool:
        try:
            return bool(self.all(typed))
        except DataError as error:
            return not isinstance(error, NoColumnError)  # then it has several

    def _find(self, typed: str, tails: tuple[str, ...]) -> list[str]:
        if typed in self.names:
            return [typed]
        own = {fold(name): name for name in self.names}
        if fold(typed) in self.aliases and fold(typed) not in own:
            return [self.aliases[fold(typed)]]
        if (
            MEMBER in tails
            and fold(typed) not in own
            and (found := _ending(own, typed, MEMBER, "/?"))
        ):
            return self._only(typed, found)
        try:
            return [find_name(typed, list(self.names), self.where)]
        except NoColumnError:
            for spellings, tail in product((own, self.aliases), tails[::-1]):
                if found := _ending(spellings, typed, tail, "/?") or _ending(
                    spellings, typed, tail, ".*?[./]"
                ):
                    return self._only(typed, found)
            raise

    def _only(self, typed: str, found: dict[str, list[str]]) -> list[str]:
        if len(found) > 1:
            meant = listing(names[0] for names in found.values())
            raise DataError(f"{self.where} has several columns called {typed!r}: {meant}.")
        return next(iter(found.values()))


class Catalog(Names):
    """A name that is in several tables is told apart by its table's group."""

    def __init__(self, tables: Sequence[Table]) -> None:
        found = [(t, c) for t in tables for c in (*t.names, *t.cameras) if c != t.clock]
        counts = Counter(column for _, column in found)
        self.tables, self.columns = tables, dict[str, tuple[Table, str]]()
        named, aliases = {}, dict[str, str]()
        for table, column in found:
            name = f"{table.group}.{column}" if counts[column] > 1 else column
            if name in self.columns:
                name = f"{name} #{len(self.columns) + 1}"
            self.columns[name], named[table, column] = (table, column), name
            if table.group:
                aliases |= {f"{table.group}{mark}{column}": name for mark in "./"}
        for table in tables:
            aliases |= {a: named[table, c] for a, c in table.aliases.items() if (table, c) in named}
        super().__init__(listing(dict.fromkeys(t.where for t in tables), 4), self.columns, aliases)

    def all(self, typed: str) -> list[str]:
        """A file's or a message's name does not stand for its time stamps."""
        names = super().all(typed)
        stamps = {n for n in names if is_time_name(n.rpartition(".")[2]) or ".header." in n}
        return [name for name in names if name not in stamps] or names

    def table(self, name: str) -> Table:
        return self.columns[name][0]

    def is_camera(self, name: str) -> bool:
        table, column = self.columns[name]
        return column in table.cameras

    def is_signal(self, name: str) -> bool:
        table, column = self.columns[name]
        return column in table.cameras or table.holds_numbers(column)

    def overview(self, options: Options, most: int | None = None) -> str:
        """A line for each signal, with its count of readings, its rate and its range."""
        clocks = {table: usual_clock(table, options) for table in self.tables}
        names = [n for n, (table, column) in self.columns.items() if column != clocks[table]]
        times: dict[Table, np.ndarray] = {}
        for table in {self.table(name) for name in names[:most]}:
            with suppress(DataError):  # reading it in earnest will name the fault
                if isinstance(options.dt, float):
                    times[table] = np.arange(len(table.cells)) * options.dt
                elif clock := options.time if options.time in table.names else clocks[table]:
                    times[table] = read_stamps(table, clock, options).seconds
        rows = [("Signal", "Readings", "Rate", "Range")]
        for name in names[:most]:
            table, column = self.columns[name]
            known, extent = np.ones(len(table.cells), bool), "frames"
            if column in table.cells and table.cells[column].dtype.kind in "mM":
                extent = "times"
            elif column not in table.cameras:
                try:
                    values = table.numbers(column)
                    known = np.isfinite(values)
                    extent = f"{values[known].min():.6g} to {values[known].max():.6g}"
                except ValueError:
                    known, extent = table.cells[column].notna().to_numpy(), "not all numbers"
            step = usual_step(times[table][known]) if table in times else 0
            rate = f"{1 / step:.4g} Hz" if step > 0 else "unknown"
            rows.append((name, f"{known.sum():,}", rate, extent))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        if len(names) >= len(rows):
            lines.append(f"... and {len(names) - len(rows) + 1} more. Without -o, all are listed.")
        return "\n".join(lines)


def needed(groups: Mapping[Key, Iterable[str]], options: Options) -> list[Key]:
    """The groups of signals that a reader must decode. All, unless every role is settled."""
    names = {key: Names("", group) for key, group in groups.items()}
    offered = [[key for key in names if names[key].has(typed)] for typed in options.signals]
    if options.outputs is None or not all(offered):
        return list(groups)
    return [key for key in groups if any(key in keys for keys in offered)]
