"""Time every command and public method on small and large recordings that tuned nothing.

A command is set beside starting Python with torch, which none of the model's commands can beat.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import signal

import latent_ssm
from latent_ssm.data.films import write_video

DT = 0.05
TRAINING_STEPS = "300"
LARGE_BATCH, LONG_HORIZON = 256, 100
Timings = Iterator[tuple[str, Callable[[], object]]]


def chain(rows: int, masses: int, inputs: int) -> tuple[np.ndarray, np.ndarray]:
    """Positions [rows, masses] of masses on springs, and the forces [rows, inputs] on some."""
    rng, eye = np.random.default_rng(0), np.eye(masses)
    stiffness = 8 * eye - 2 * np.eye(masses, k=1) - 2 * np.eye(masses, k=-1)
    a = np.block([[0 * eye, eye], [-stiffness, -0.5 * eye]])
    b = np.vstack([0 * eye, 4 * eye])[:, :: masses // inputs]
    plant = signal.lti(a, b, np.hstack([eye, 0 * eye]), np.zeros((masses, inputs))).to_discrete(DT)
    forces = rng.uniform(-1, 1, (rows // 5, inputs)).repeat(5, 0)
    return plant.output(forces, None)[1], forces


def write_log(path: Path, rows: int, masses: int, inputs: int) -> tuple[np.ndarray, str]:
    """The positions, and the names of the inputs."""
    positions, forces = chain(rows, masses, inputs)
    names = [f"u{i}" for i in range(inputs)]
    table = pd.DataFrame(np.hstack([forces, positions]), columns=[*names, *range(masses)])
    table.insert(0, "time", np.arange(rows) * DT)
    table.to_csv(path, index=False, float_format="%.5f")
    return positions, ",".join(names)


def sensors(folder: Path, rows: int, masses: int, inputs: int) -> list[str]:
    """Write a recording, and return the arguments that import it."""
    _, names = write_log(folder / "log.csv", rows, masses, inputs)
    return ["log.csv", "--inputs", names]


def camera(folder: Path, rows: int, height: int, width: int) -> list[str]:
    positions, names = write_log(folder / "log.csv", rows, 2, 2)
    frames = np.full((rows, height, width, 3), 40, np.uint8)
    corners = (0.4 + 0.3 * np.tanh(positions)) * [height, width]
    for frame, (top, left) in zip(frames, corners.astype(int), strict=True):
        frame[top : top + height // 5, left : left + width // 5] = 230, 120, 40
    write_video(folder / "clip.mp4", frames, 1 / DT)
    return ["clip.mp4", "--log", "log.csv", "--inputs", names]


CASES: dict[str, Callable[[Path], list[str]]] = {
    "500 rows, 1 sensor": lambda folder: sensors(folder, 500, 1, 1),
    "100,000 rows, 8 sensors": lambda folder: sensors(folder, 100_000, 8, 2),
    "1,000,000 rows, 8 sensors": lambda folder: sensors(folder, 1_000_000, 8, 2),
    "400 frames of 640x480": lambda folder: camera(folder, 400, 480, 640),
    "4,000 frames of 640x480": lambda folder: camera(folder, 4000, 480, 640),
}


def commands(folder: Path, source: list[str]) -> Timings:
    def python(*words: str) -> Callable[[], object]:
        command = [sys.executable, *words]
        return lambda: subprocess.run(command, cwd=folder, check=True, capture_output=True)

    yield "Start Python with torch", python("-c", "import torch")
    for words in (
        ["--help"],
        ["import", *source, "-o", "data.h5"],
        ["inspect", "data.h5"],
        ["train", "data.h5", "-o", "run", "--steps", TRAINING_STEPS],
        ["evaluate", "run"],
        ["predict", "run", "data.h5", "-o", "forecast.csv", "--steps", "200"],
        *(["export", "run", "--format", name] for name in ("onnx", "c", "casadi")),
    ):
        name = " ".join(words[:1] + words[2:] if words[0] == "export" else words[:1])
        yield f"latent-ssm {name}", python("-m", "latent_ssm", *words)


def methods(folder: Path) -> Timings:
    yield "Trajectories.load", lambda: latent_ssm.Trajectories.load(folder / "data.h5")
    yield "load", lambda: latent_ssm.load(folder / "run")
    data, model = latent_ssm.Trajectories.load(folder / "data.h5"), latent_ssm.load(folder / "run")
    past = data.windows(data.window_starts(model.history)[:LARGE_BATCH], model.history)
    (seen,), future = past.observations.values(), past.actions[:, -1:].repeat(LONG_HORIZON, 1)
    states = model.encode(seen, past.actions)
    for count in (1, LARGE_BATCH):
        part = slice(count)
        yield f"encode, {count}", lambda p=part: model.encode(seen[p], past.actions[p])
        yield f"rollout, {count} x 100", lambda p=part: model.rollout(states[p], future[p])
        yield f"decode, {count}", lambda p=part: model.decode(states[p])
        yield f"linearize, {count}", lambda p=part: model.linearize(states[p], future[p, 0])
    goal = model.decode(model.rollout(states[:1], 0 * future[:1].repeat(10, 1))[0, -1])  # at rest
    given, made = (seen[:1], past.actions[:1], future[:1]), dict[str, Any]()
    yield "predict, 1 x 100", lambda: model.predict(*given)
    yield "predict_bands, 1 x 100", lambda: model.predict_bands(*given)
    yield "forecast", lambda: latent_ssm.forecast(model, data, steps=200)
    yield "evaluate", lambda: made.update(result=latent_ssm.evaluate(model, data))
    yield "write_report", lambda: latent_ssm.write_report(model, made["result"], folder / "r.html")
    yield "analyse", lambda: latent_ssm.analyse(model)
    yield "LQR", lambda: made.update(lqr=latent_ssm.LQR(model, goal))
    yield "LQR.act", lambda: made["lqr"].act(seen[0, 0])
    yield "Planner", lambda: made.update(planner=latent_ssm.Planner(model, goal))
    made["planner"].act(seen[0, 0])  # the first plan starts from nothing
    yield "Planner.act", lambda: made["planner"].act(seen[0, 0])
    yield "StateEstimator", lambda: made.update(filter=latent_ssm.StateEstimator(model))
    made["filter"].step(None, seen[0, 0])
    yield "StateEstimator.step", lambda: made["filter"].step(future[0, 0], seen[0, 1])


def seconds(job: Callable[[], object]) -> float:
    began = time.perf_counter()
    job()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", type=int, choices=range(len(CASES)))
    chosen = parser.parse_args().cases or range(len(CASES))
    columns = {}
    for name in (list(CASES)[number] for number in chosen):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            column = {task: seconds(job) for task, job in commands(folder, CASES[name](folder))}
            columns[name] = column | {task: seconds(job) for task, job in methods(folder)}
    print(pd.DataFrame(columns).to_string(float_format="{:.3g} s".format))


if __name__ == "__main__":
    main()
