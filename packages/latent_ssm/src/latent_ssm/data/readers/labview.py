"""LabVIEW's files: TDMS through npTDMS, and .lvm through lvm_read."""

from pathlib import Path
from typing import Any

import numpy as np

from latent_ssm.data.readers.catalog import needed
from latent_ssm.data.readers.cells import CUT_OFF, Table
from latent_ssm.data.readers.clocks import SECONDS, is_time_name
from latent_ssm.data.readers.faults import decoding
from latent_ssm.data.readers.options import Options
from latent_ssm.errors import import_extra

WHOLE_BYTES = (
    1 << 28
)  # one pass is quickest, but of a larger file only the chosen channels are read
LEAD_IN_BYTES, BIG_ENDIAN = 28, 1 << 6
Waveform = tuple[float, float, int]  # the first time, the step, and Unix nanoseconds at time 0


def read_tdms(path: Path, options: Options) -> list[Table]:
    """A table for the channels of a group that share their timing."""
    tables = []
    library = import_extra("nptdms", "labview").TdmsFile
    with (library.read if path.stat().st_size < WHOLE_BYTES else library.open)(path) as file:
        sets: dict[tuple[str, int, Waveform | None], list[Any]] = {}
        for group in file.groups():
            for channel in filter(len, group.channels()):
                sets.setdefault((group.name, len(channel), _waveform(channel)), []).append(channel)
        names = {key: [f"{key[0]}.{c.name}" for c in channels] for key, channels in sets.items()}
        for key in needed(names, options):
            group, length, wave = key
            signals = {channel.name: channel[:] for channel in sets[key]}
            time = None if wave is None else wave[0] + wave[1] * np.arange(length)
            table = Table.of(path, signals, time, group, wave[2] if wave else 0)
            dates = [name for name, values in signals.items() if values.dtype.kind == "M"]
            table.likely_clock = dates[0] if len(dates) == 1 else None
            # LabVIEW gives any plain array a step of 1, so stamps beside it are the better clock.
            if wave and wave[1] == 1 and (dates or any(map(is_time_name, signals))):
                table.cells, table.clock = table.cells[list(signals)], None
            tables.append(table)
        if tables and not _ends_whole(path):
            tables[0].notes.append(CUT_OFF)
    return tables


def _ends_whole(path: Path) -> bool:
    """npTDMS passes over a cut within a segment's header. Each lead-in gives its segment's size."""
    position, end = 0, path.stat().st_size
    with path.open("rb", buffering=0) as file:
        while len(lead_in := file.read(LEAD_IN_BYTES)) == LEAD_IN_BYTES:
            size = int.from_bytes(lead_in[12:20], "big" if lead_in[4] & BIG_ENDIAN else "little")
            position += LEAD_IN_BYTES + size
            file.seek(min(position, end))
    return position == end


def _waveform(channel: Any) -> Waveform | None:
    about = channel.properties
    if not about.get("wf_increment"):
        return None
    scale = SECONDS.get(about.get("wf_xunit_string", "s"), 1.0)
    start = np.datetime64(about.get("wf_start_time", "1970"), "ns").astype(np.int64)
    origin = max(int(start), 0)  # 1904 stands for no date
    return scale * about.get("wf_start_offset", 0.0), scale * about["wf_increment"], origin


def read_lvm(path: Path, options: Options) -> list[Table]:
    """Segments follow each other, and one whose time starts again is a new episode."""
    with decoding(path, options.encoding):
        text = path.read_text(options.encoding)
    content = import_extra("lvm_read", "labview").read_str(text)
    parts: dict[tuple[str, ...], list[tuple[np.ndarray, np.ndarray]]] = {}
    cut = False
    for segment in (content[number] for number in range(content["Segments"])):
        names, rows = segment["Channel names"], segment["data"]
        rows = np.pad(rows, ((0, 0), (0, len(names) - rows.shape[1])), constant_values=np.nan)
        cut = len(rows) < np.nanmax(segment.get("Samples", [0]))
        clocks: dict[bytes, list[int]] = {}
        for column, name in enumerate(names):
            if name == "X_Value":  # it stamps the channels after it
                time = rows[:, column]
            elif name != "Comment":
                if "X_Value" not in names:
                    time = segment["X0"][column] + segment["Delta_X"][column] * np.arange(len(rows))
                clocks.setdefault(time.astype(float).tobytes(), []).append(column)
        for stamps, columns in clocks.items():
            time = np.frombuffer(stamps)
            parts.setdefault(tuple(names[c] for c in columns), []).append((time, rows[:, columns]))
    tables = []
    for names, segments in parts.items():
        time, values = map(np.concatenate, zip(*segments, strict=True))
        table = Table.of(path, dict(zip(names, values.T, strict=True)), time)
        ends = np.cumsum([len(stamps) for stamps, _ in segments])[:-1]
        table.starts = ends[time[ends] <= time[ends - 1]].tolist()
        tables.append(table)
    if tables and cut:
        tables[0].notes.append(CUT_OFF)
    return tables
