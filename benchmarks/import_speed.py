"""Time the import of a million-row CSV against pandas, and weigh the import of longer videos.

Run: python benchmarks/import_speed.py
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import av
import numpy as np
import pandas as pd
from click.testing import CliRunner

from latent_ssm.cli.importing import import_command

ROWS = 1_000_000
REPEATS = 5
VIDEO_FRAMES = (1_000, 16_000)
# Linux only. Unlike getrusage, this peak is not inherited from the parent process.
PEAK_MEMORY = """
import sys
from pathlib import Path
from latent_ssm.data.readers import import_recordings
import_recordings(sys.argv[1], sys.argv[2])
print(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


def seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def run_import(table: Path) -> None:
    """The whole command in this process, so with its preview but without Python's start."""
    arguments = [str(table), "-o", str(table.with_suffix(".h5")), "--inputs", "torque"]
    CliRunner().invoke(import_command, arguments, catch_exceptions=False)


def time_table(folder: Path, digits: str | None, dates: str | None = None) -> None:
    noise = np.random.default_rng(0).normal(size=(3, ROWS))
    table = pd.DataFrame(dict(zip(("torque", "position", "velocity"), noise, strict=True)))
    stamps = pd.date_range("2024-03-05", periods=ROWS, freq="1ms")
    table.insert(0, "time", stamps.strftime(dates) if dates else np.arange(ROWS) / 1000)
    large, small = folder / "large.csv", folder / "small.csv"
    table.to_csv(large, index=False, float_format=digits)
    table[:1000].to_csv(small, index=False, float_format=digits)
    run_import(small)
    read = partial(pd.read_csv, large, parse_dates=["time"] if dates else [], date_format=dates)
    jobs = (read, lambda: run_import(large), lambda: run_import(small))
    rounds = [[seconds(job) for job in jobs] for _ in range(REPEATS)]
    peer, ours, fixed = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{large.stat().st_size / 1e6:.0f} MB CSV: pandas {peer:.2f} s, import {ours:.2f} s, "
        f"of which {fixed:.2f} s is spent on any file; the rest is {(ours - fixed) / peer:.2f}x"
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
        for digits in ("%.4f", None):
            time_table(Path(scratch), digits)
        time_table(Path(scratch), "%.4f", "%d.%m.%Y %H:%M:%S.%f")
        for count in VIDEO_FRAMES:
            weigh_video(Path(scratch), count)
