"""ASAM MDF 3 and 4, through asammdf."""

from pathlib import Path

import numpy as np

from latent_ssm.data.readers.catalog import needed
from latent_ssm.data.readers.cells import CUT_OFF, Table
from latent_ssm.data.readers.options import Options
from latent_ssm.errors import import_extra

TIME = 1  # the kind of master channel; others count an angle, a distance or rows


def read_mdf(path: Path, options: Options) -> list[Table]:
    """A table for each channel group, in physical units. Samples flagged invalid are missing."""
    tables = []
    with import_extra("asammdf", "mdf").MDF(path) as file:
        origin = round(file.header.start_time.timestamp() * 1e6) * 1000
        titles = [getattr(group.channel_group, "acq_name", "") for group in file.groups]
        titles = [t if t and titles.count(t) == 1 else f"group_{i}" for i, t in enumerate(titles)]
        names = {
            index: [f"{titles[index]}.{channel.name}" for channel in group.channels]
            for index, group in enumerate(file.groups)
            if group.channel_group.cycles_nr
        }
        for index in needed(names, options):
            group, master = file.groups[index], file.masters_db.get(index)
            wanted = [(None, index, i) for i in range(len(group.channels)) if i != master]
            found = file.select(wanted, copy_master=False, ignore_value2text_conversions=True)
            signals = {}
            for signal in found:
                values = signal.samples
                if values.dtype.kind in "biuf" and values.ndim == 1:
                    invalid = signal.invalidation_bits
                    signals[signal.name] = (
                        values if invalid is None else np.where(invalid, np.nan, values)
                    )
            if signals:
                timed = (
                    master is not None
                    and getattr(group.channels[master], "sync_type", TIME) == TIME
                )
                time = found[0].timestamps if timed else None
                tables.append(Table.of(path, signals, time, titles[index], origin))
                if len(found[0]) < group.channel_group.cycles_nr:
                    tables[-1].notes.append(CUT_OFF)
    return tables
