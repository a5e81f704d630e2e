"""PX4's flight logs, through pyulog."""

import contextlib
import io
from pathlib import Path

from latent_ssm.data.readers.cells import CUT_OFF, Table
from latent_ssm.data.readers.options import Options
from latent_ssm.errors import import_extra

HEADER_BYTES = 16


def read_ulog(path: Path, options: Options) -> list[Table]:
    """A table for each topic. Further instances of a topic are `topic_1`, `topic_2` and so on."""
    with contextlib.redirect_stdout(io.StringIO()):  # it prints what it thinks of damage
        log = import_extra("pyulog", "px4").ULog(str(path))
    tables = []
    for data in log.data_list:
        topic = f"{data.name}_{data.multi_id}" if data.multi_id else data.name
        signals = {
            f"{topic}.{name}": values
            for name, values in data.data.items()
            if name != "timestamp" and "_padding" not in name
        }
        table = Table.of(path, signals, data.data["timestamp"] / 1e6, topic)
        table.units |= {name: "us" for name in signals if "timestamp" in name}
        tables.append(table)
    if tables and (log.file_corruption or not (log.has_data_appended or _ends_whole(path))):
        tables[0].notes.append(CUT_OFF)
    return tables


def _ends_whole(path: Path) -> bool:
    """pyulog passes over half a message in silence. Each has its size in its first two bytes."""
    content, position = path.read_bytes(), HEADER_BYTES
    last = len(content) - 2
    while position < last:
        position += 3 + content[position] + 256 * content[position + 1]
    return position == len(content)
