"""Time the reading of each format against its library alone, and weigh imports of long videos.

Run: python benchmarks/import_speed.py [FILE_NAME...]
"""

import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import asammdf
import av
import lvm_read
import nptdms
import numpy as np
import pandas as pd
import pyulog
import scipy.io
from mcap.reader import make_reader
from rosbags import rosbag1, rosbag2
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_typestore

from latent_ssm.data.readers import read

REPEATS = 3
SIGNALS = ("torque", "position", "velocity")
VIDEO_FRAMES = (1_000, 16_000)
DAY_FIRST = "%d.%m.%Y %H:%M:%S.%f"
# Linux only. Unlike getrusage, this peak is not inherited from the parent process.
PEAK_MEMORY = """
import sys
from pathlib import Path
from latent_ssm.data.readers import import_recordings
import_recordings(sys.argv[1], sys.argv[2])
print(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""
Job = Callable[[], object]  # each format writes a file, and gives the job of its library alone


def csv(path: Path, table: pd.DataFrame) -> Job:
    table.to_csv(path, index=False, float_format="%.4f")
    return partial(pd.read_csv, path)


def dated_csv(path: Path, table: pd.DataFrame) -> Job:
    stamps = pd.date_range("2024-03-25", periods=len(table), freq="1ms").strftime(DAY_FIRST)
    csv(path, table.assign(time=stamps))
    return partial(pd.read_csv, path, parse_dates=["time"], date_format=DAY_FIRST)


def parquet(path: Path, table: pd.DataFrame) -> Job:
    table.to_parquet(path)
    return partial(pd.read_parquet, path)


def excel(path: Path, table: pd.DataFrame) -> Job:
    table.to_excel(path, index=False)
    return partial(pd.read_excel, path, engine="calamine")


def matlab(path: Path, table: pd.DataFrame) -> Job:
    scipy.io.savemat(path, {k: v.to_numpy() for k, v in table.items()}, do_compression=True)
    return partial(scipy.io.loadmat, path)


def tdms(path: Path, table: pd.DataFrame) -> Job:
    channel = partial(nptdms.ChannelObject, "rig", properties={"wf_increment": 0.001})
    with nptdms.TdmsWriter(path) as file:
        for _, part in table.groupby(table.index // 1000):  # a segment a second
            file.write_segment([channel(name, part[name].to_numpy()) for name in SIGNALS])
    return partial(nptdms.TdmsFile.read, path)


def lvm(path: Path, table: pd.DataFrame) -> Job:
    head = "LabVIEW Measurement\t\nX_Columns\tOne\n\t\nChannels\t3\t\t\t\n***End_of_Header***\n"
    rows = table.rename(columns={"time": "X_Value"}).to_csv(sep="\t", index=False)
    path.write_text(head + rows)
    return partial(lvm_read.read, path, read_from_pickle=False, dump_file=False)


def mdf(path: Path, table: pd.DataFrame) -> Job:
    with asammdf.MDF() as file:
        file.append(table.set_index("time"))
        file.save(path, compression=2)

    def alone() -> object:
        with asammdf.MDF(path) as file:
            return file.select(SIGNALS)

    return alone


def ulog(path: Path, table: pd.DataFrame) -> Job:
    def record(kind: bytes, content: bytes) -> bytes:
        return struct.pack("<Hc", len(content), kind) + content

    layout = "rig:uint64_t timestamp;" + "".join(f"float {name};" for name in SIGNALS)
    parts = [b"ULog\x01\x12\x35\x01" + bytes(8), record(b"F", layout.encode())]
    parts.append(record(b"A", b"\0\0\0rig"))
    for stamp, *values in table.itertuples(index=False):
        parts.append(record(b"D", struct.pack("<HQfff", 0, round(1e6 * stamp), *values)))
    path.write_bytes(b"".join(parts))
    return partial(pyulog.ULog, str(path))


def ros(path: Path, table: pd.DataFrame) -> Job:
    """One topic of joint states."""
    old = path.suffix == ".bag"
    store = get_typestore(Stores.ROS1_NOETIC if old else Stores.LATEST)
    kind, types = "sensor_msgs/msg/JointState", store.types
    encode = store.serialize_ros1 if old else store.serialize_cdr
    folder, plugin = path.with_suffix(""), rosbag2.StoragePlugin.MCAP
    with (
        rosbag1.Writer(path)
        if old
        else rosbag2.Writer(folder, version=9, storage_plugin=plugin) as bag
    ):
        link = bag.add_connection("/rig", kind, typestore=store)
        for row, (_, effort, position, velocity) in enumerate(table.to_numpy().copy()[..., None]):
            stamp = types["builtin_interfaces/msg/Time"](*divmod(row * 10**6, 10**9))
            header = types["std_msgs/msg/Header"](*[row] * old, stamp, "")
            message = types[kind](header, ["arm"], position, velocity, effort)
            bag.write(link, row * 10**6, encode(message, kind))
    if not old:
        next(folder.glob("*.mcap")).rename(path)

    def alone() -> object:
        if old:
            with AnyReader([path]) as bag:
                return [bag.deserialize(content, kind) for *_, content in bag.messages()]
        with path.open("rb") as file:
            messages = make_reader(file).iter_messages()
            return [store.deserialize_cdr(message.data, kind) for *_, message in messages]

    return alone


FORMATS = {  # a file's name: its writer, and its rows
    "plain.csv": (csv, 1_000_000),
    "dated.csv": (dated_csv, 200_000),
    "log.parquet": (parquet, 1_000_000),
    "log.xlsx": (excel, 30_000),
    "log.mat": (matlab, 1_000_000),
    "log.tdms": (tdms, 1_000_000),
    "log.lvm": (lvm, 200_000),
    "log.mf4": (mdf, 1_000_000),
    "log.ulg": (ulog, 300_000),
    "log.bag": (ros, 50_000),
    "log.mcap": (ros, 50_000),
}


def seconds(job: Job) -> float:
    start = time.process_time()
    job()
    return time.process_time() - start


def time_format(path: Path) -> None:
    write, rows = FORMATS[path.name]
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(rows, 3)), columns=SIGNALS)
    table.insert(0, "time", np.arange(rows) / 1000)
    inputs = "effort" if write is ros else "torque"
    ours = partial(read, path, inputs=inputs, outputs=SIGNALS[1:])
    jobs = write(path, table), ours
    if (found := ours().steps) != rows - 1:
        sys.exit(f"{path.name} gave {found} steps; expected {rows - 1}.")
    rounds = [[seconds(job) for job in jobs] for _ in range(REPEATS)]
    alone, whole = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{path.name:12} {rows:9,} rows: library {alone:.3f} s, read {whole:.3f} s, "
        f"{whole / alone:.2f}x"
    )


def weigh_video(folder: Path, count: int) -> None:
    path = folder / "clip.mp4"
    ramp = np.broadcast_to(np.arange(128, dtype=np.uint8)[:, None], (128, 128, 3))
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=30, width=128, height=128)
        for number in range(count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(ramp, number, 1))))
        container.mux(stream.encode())
    command = [sys.executable, "-c", PEAK_MEMORY, str(path), str(folder / "clip.h5")]
    peak = int(subprocess.run(command, capture_output=True, check=True).stdout) * 1024
    print(f"{count} frames ({count * ramp.size / 1e6:.0f} MB raw): peak memory {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or FORMATS:
            time_format(Path(scratch, name))
        for count in () if sys.argv[1:] else VIDEO_FRAMES:
            weigh_video(Path(scratch), count)
