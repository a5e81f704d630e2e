"""Kill `latent-ssm train` at random moments, resume it, and compare with an unbroken run."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import latent_ssm


def stamp(path: Path) -> int:
    return path.stat().st_mtime_ns if path.exists() else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--steps", type=int, default=600)
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        data = latent_ssm.generate_data(folder / "data.h5", steps=2000, env_args={"image_size": 32})
        # A checkpoint after every step, so that many kills land while one is being written.
        (folder / "config.toml").write_text(f"steps = {arguments.steps}\ncheckpoint_seconds = 0")
        command = [sys.executable, "-m", "latent_ssm", "train", str(data), "--device", "cpu"]
        command += ["--config", str(folder / "config.toml"), "--resume", "-o"]
        subprocess.run([*command, folder / "unbroken"], check=True, capture_output=True)
        expected = load_file(folder / "unbroken/model.safetensors")

        kills = runs = in_writing = 0
        while kills < arguments.kills:
            runs += 1
            run = folder / f"run-{runs}"
            while True:
                before = stamp(run / "checkpoint.safetensors")
                leftovers = set(run.glob(".*.partial-*"))
                quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
                with subprocess.Popen([*command, run], **quiet) as process:
                    if kills < arguments.kills:
                        in_start_up = rng.random() < 0.1
                        while not in_start_up and process.poll() is None:
                            if stamp(run / "checkpoint.safetensors") != before:
                                break
                            time.sleep(0.01)
                        time.sleep(rng.uniform(0, 2.0 if in_start_up else 0.8))
                        process.kill()
                if process.returncode > 0:
                    sys.exit(f"Resuming failed after {kills} kills.")
                if process.returncode == 0:
                    break
                kills += 1
                in_writing += bool(set(run.glob(".*.partial-*")) - leftovers)
            found = load_file(run / "model.safetensors")
            if any(not np.array_equal(found[name], values) for name, values in expected.items()):
                sys.exit(f"Run {runs} ended with other weights than the unbroken one.")
    print(f"{kills} kills ({in_writing} during a write) in {runs} runs: all weights are identical.")


if __name__ == "__main__":
    main()
