"""Time and peak memory of recording, training and evaluating, as the dataset grows."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def command(*words: object) -> str:
    """Run one of ours, and give its seconds and peak memory as table cells."""
    began = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "latent_ssm", *map(str, words)], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"latent-ssm {words[0]} failed.")
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return f"{time.perf_counter() - began:.0f} s, {megabytes:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", nargs="+", type=int, default=[20_000, 200_000, 2_000_000])
    parser.add_argument("--steps", type=int, default=2000)
    arguments = parser.parse_args()
    lines = ["| Frames | Record | Train | Evaluate | Training speed | A step |", "| --- " * 6 + "|"]
    first = None
    for frames in arguments.frames:
        with tempfile.TemporaryDirectory() as scratch:
            data, run = Path(scratch) / "data.h5", Path(scratch) / "run"
            cells = [
                command("generate-data", "--steps", frames, "-o", data),
                command("train", data, "--steps", arguments.steps, "-o", run),
                command("evaluate", run),
            ]
            metrics = json.loads((run / "metrics.json").read_text())
        seconds, first = metrics["seconds"], first or metrics["seconds"]
        start, *_, end = (p for p in metrics["curves"] if p["stage"] == "short forecasts")
        step = 1000 * (end["seconds"] - start["seconds"]) / (end["step"] - start["step"])
        lines.append(
            f"| {frames:,} | {' | '.join(cells)} | {first / seconds:.0%} | {step:.1f} ms |"
        )
    print("\n".join(lines))


if __name__ == "__main__":
    main()
