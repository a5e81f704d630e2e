"""Decide whether several files are episodes, or signals that share a clock."""

from collections.abc import Iterator
from itertools import chain, islice

from latent_ssm.data.readers.catalog import Catalog
from latent_ssm.data.readers.cells import Table
from latent_ssm.data.readers.clocks import usual_clock
from latent_ssm.data.readers.options import Options, listing, spellings
from latent_ssm.errors import DataError

File = list[Table]


def _signals(file: File, options: Options) -> frozenset[str]:
    """Its names, without their units, less those that are for keeping time or count."""
    shared = {options.time, options.episode, *(usual_clock(table, options) for table in file)}
    shared = {spellings(name)[-1] for name in shared if name}
    return frozenset(spellings(name)[-1] for name in Catalog(file).names) - shared


def _offers(file: File, options: Options) -> frozenset[str]:
    return frozenset(filter(Catalog(file).has, options.signals))


def runs_of(files: Iterator[File], options: Options) -> Iterator[File]:
    """The tables of each recording: a file's own, unless the chosen signals are spread over files.

    Then the first file of each kind belongs to the first recording, and so on.
    """
    head = list(islice(files, 2))
    spread = len(head) > 1 and (
        _offers(head[0], options) != set(options.signals)
        or (options.outputs is None and not _signals(head[0], options) & _signals(head[1], options))
        or (options.outputs is None and not _offers(head[1], options) and bool(options.signals))
    )
    if not spread:
        yield from chain(head, files)
        return
    every = [*head, *files]
    offers = [_offers(file, options) for file in every]
    for typed in set(options.signals).difference(*offers):
        Catalog([table for file in every for table in file]).all(typed)  # raises
    kinds: dict[frozenset[str], list[File]] = {}
    for file, offered in zip(every, offers, strict=True):
        if offered or options.outputs is None:
            kinds.setdefault(offered or _signals(file, options), []).append(file)
    distinct = {offered for offered in offers if offered}
    if sum(map(len, distinct)) > len(set(options.signals)) or (
        options.outputs and set(options.signals) in distinct
    ):  # they are episodes after all, and reading them names the one that lacks a column
        yield from every
        return
    if len({len(kind) for kind in kinds.values()}) > 1:
        found = listing(f"{len(kind)} like {kind[0][0].where}" for kind in kinds.values())
        raise DataError(
            f"The signals are in separate files, but there are {found}. "
            "Give one file of each kind for each run, in the same order."
        )
    for run in zip(*kinds.values(), strict=True):
        yield [table for file in run for table in file]
