"""Measure the verdict and the error bands, on plants and recordings that are drawn at random.

Each model is judged on its own held-out part, as a user's is. The truth is its worst output's fit
in a simulation of fresh, well-excited data with no noise.
"""

import argparse
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import linalg, signal

import latent_ssm
from benchmarks import recordings
from benchmarks.jobs import config_field
from latent_ssm import LatentSSM, Trajectories
from latent_ssm.data.angles import wrap
from latent_ssm.files import Json

Rng = np.random.Generator
Policy = Callable[[int, np.ndarray], np.ndarray]  # the sample and the readings -> the inputs
FAILS_BELOW, DOES_WELL = 50.0, 85.0  # percent fit
AHEAD = (1, 10, 30)
SOUND = ("steps", "noise", "binary", "closed loop", "idle input")
UNSOUND = (
    *("constant", "feedback", "sine", "collinear", "few steps"),
    *("short", "noisy", "disturbed", "stray sensor", "untrained"),
)


class Plant(NamedTuple):
    """Of order 1 to 4, and linear or with one bend: in its input, its state or its sensor."""

    a: np.ndarray
    b: np.ndarray
    c: np.ndarray
    bend: str

    @classmethod
    def draw(cls, rng: Rng, inputs: int) -> "Plant":
        blocks = []
        for speed in 10 ** rng.uniform(-1.2, -0.2, rng.integers(1, 3)):
            damping = rng.uniform(0.1, 0.8)
            swing = speed * np.array([[-damping, 1], [-1, -damping]])
            blocks.append(swing if rng.random() < 0.6 else np.array([[-speed]]))
        a = linalg.expm(linalg.block_diag(*blocks))
        b, c = rng.normal(size=(len(a), inputs)), rng.normal(size=(rng.integers(1, 3), len(a)))
        b /= np.sqrt(np.trace(linalg.solve_discrete_lyapunov(a, b @ b.T)))
        c /= np.sqrt((c @ linalg.solve_discrete_lyapunov(a, b @ b.T) @ c.T).diagonal())[:, None]
        return cls(a, b, c, str(rng.choice(["none", "none", "input", "state", "sensor"])))

    def record(
        self, rng: Rng, policy: Policy, count: int, noise: float = 0, kicks: float = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Readings [count, n] and inputs [count, m]. Kicks enter as the inputs do."""
        x, readings, applied = np.zeros(len(self.a)), [], []
        for k in range(count):
            y = self.c @ x
            y += 0.15 * y**2 * (self.bend == "sensor") + noise * rng.normal(size=len(y))
            u = policy(k, y)
            push = np.tanh(1.5 * u) if self.bend == "input" else u
            x = self.a @ x + self.b @ (push + kicks * rng.normal(size=len(u)))
            x /= 1 + 0.05 * np.square(x).sum() * (self.bend == "state")
            readings.append(y)
            applied.append(u)
        return np.array(readings), np.array(applied)


def steps(rng: Rng, count: int, inputs: int, hold: float) -> np.ndarray:
    turns = (rng.random((count, inputs)) < 1 / hold).cumsum(0)
    return np.take_along_axis(rng.uniform(-1, 1, (count + 1, inputs)), turns, 0)


def policy_for(kind: str, rng: Rng, count: int, inputs: int) -> Policy:
    u = steps(rng, count, inputs, rng.uniform(3, 20))
    if kind == "noise":
        u = signal.lfilter([0.3], [1, -0.8], rng.normal(size=u.shape), axis=0)
    elif kind == "binary":
        u = np.sign(u)
    elif kind == "constant":
        u[:, -1] = 0.3
    elif kind == "sine":
        u[:, -1] = np.sin(rng.uniform(0.03, 0.5) * np.arange(count))
    elif kind == "collinear":
        u[:, 1] = -0.8 * u[:, 0]
    elif kind == "few steps":
        u = rng.uniform(-1, 1, (4, inputs)).repeat(-(-count // 4), 0)
    gain, free = rng.choice([-0.3, 0.3]), kind != "feedback"
    if kind in ("closed loop", "feedback"):
        return lambda k, y: np.append(u[k, :-1], np.tanh(gain * y[0] + free * u[k, -1]))
    return lambda k, y: u[k]


def coverage(model: LatentSSM, data: Trajectories) -> list[float]:
    """The share of sensor readings within the 90% band, at each of `AHEAD` steps."""
    n, starts = model.history, data.window_starts(model.history + AHEAD[-1] + 1)
    windows = data.windows(starts[:: 1 + len(starts) // 1000], n + AHEAD[-1] + 1)
    ((y,), u), (stream,) = (
        (windows.observations.values(), windows.actions),
        model.description.streams,
    )
    band = model.predict_bands(y[:, :n], u[:, : n - 1], u[:, n - 1 :])
    misses = y[:, n:] - band.mean
    for column, period in zip(misses.T, stream.column_periods, strict=True):
        column[:] = wrap(column, period) if period else column
    within = np.abs(misses) <= band.high - band.mean
    return [round(float(within[:, step - 1].mean()), 3) for step in AHEAD]


def trial(seed: int, config: latent_ssm.Config, runs: Path | None) -> Json:
    """Three recordings in five are sound. A run that is in `runs` already is not trained again."""
    rng = np.random.default_rng(seed)
    kind = str(rng.choice(SOUND if seed % 5 < 3 else UNSOUND))
    inputs = 2 if kind in ("collinear", "idle input") else int(rng.integers(1, 3))
    plant = Plant.draw(rng, inputs)
    if kind == "idle input":
        plant.b[:, 1] = 0
    count = 100 if kind == "short" else int(rng.integers(800, 2000))
    noise = rng.uniform(0.5, 1.5) if kind == "noisy" else 10 ** rng.uniform(-2.3, -1.3)
    kicks = rng.uniform(0.7, 2) if kind == "disturbed" else 10 ** rng.uniform(-2, -1)
    kicks = 0.5 if kind == "feedback" else kicks
    policy = policy_for(kind, np.random.default_rng([seed, 1]), 10_000, inputs)
    if kind == "few steps":
        policy = policy_for(kind, rng, count, inputs)

    def recorded(y: np.ndarray, u: np.ndarray) -> Trajectories:
        if kind == "stray sensor":
            stray = signal.lfilter([0.3], [1, -0.95], rng.normal(size=(len(y), 1)), axis=0)
            y = np.hstack([y, stray])
        return Trajectories.from_arrays(y[None], u[None, :-1], dt=1.0)

    data = recorded(*plant.record(rng, policy, count, noise, kicks))
    if kind == "untrained":
        config = latent_ssm.Config(field="mlp", steps=int(rng.integers(10, 60)))
    run = runs and runs / str(seed)
    if run and (run / "config.json").exists():
        model = latent_ssm.load(run)
    else:
        model = latent_ssm.train(data, config, out=run, progress=False)
    result, n = latent_ssm.evaluate(model, data), model.history

    fresh = recorded(*plant.record(rng, policy_for("steps", rng, n + 1000, inputs), n + 1000))[0]
    y, u = fresh.observations[None], fresh.actions[None]
    misses = (model.predict(y[:, :n], u[:, : n - 1], u[:, n - 1 :]) - y[:, n:])[0]
    fits = 100 * (1 - np.sqrt(np.square(misses, dtype=float).mean(0)) / y[0, n:].std(0))
    row = {
        "seed": seed,
        "recording": kind,
        "bend": plant.bend,
        "field": model.spec.field.kind,
        "status": result.verdict.status,
        "fresh_fit": round(float(np.nan_to_num(fits, nan=-np.inf).min()), 1),
        "reason": result.verdict.reasons[0],
    }
    if kind in (*SOUND, "disturbed"):
        later = plant.record(rng, lambda k, y: policy(count + k, y), 4000, noise, kicks)
        row["coverage"] = coverage(model, recorded(*later))
    return row


def summary(rows: list[Json]) -> Json:
    good = [row for row in rows if row["status"] == "good"]
    well = [row for row in rows if row["fresh_fit"] >= DOES_WELL]
    held = np.array([row["coverage"] for row in rows if "coverage" in row])
    return {
        "plants": len(rows),
        "fail": sum(row["fresh_fit"] < FAILS_BELOW for row in rows),
        "called good": len(good),
        "called good and fail": sum(row["fresh_fit"] < FAILS_BELOW for row in good),
        "lowest fit called good": min((row["fresh_fit"] for row in good), default=None),
        "do well": len(well),
        "do well and called good": sum(row["status"] == "good" for row in well),
        "plants with bands": len(held),
        "mean coverage": held.mean(0).round(3).tolist(),
        "covered 85 to 95%": ((held >= 0.85) & (held <= 0.95)).sum(0).tolist(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--first", type=int, default=1000, help="seed of the first plant; tuning used those below")
    add("--plants", type=int, default=100)
    add("--config", nargs="+", type=config_field, default=[("steps", 100)], metavar="KEY=VALUE")
    add("--runs", type=Path, help="a folder that keeps the trained runs")
    add("--real", type=Path, metavar="FOLDER", help="score the bands on the public logs instead")
    arguments = parser.parse_args()
    config, rows = latent_ssm.Config(**dict(arguments.config)), []
    warnings.simplefilter("ignore", latent_ssm.ExtrapolationWarning)
    if arguments.real:
        for read in (recordings.tanks, recordings.dfki, recordings.disk):
            training, test = read(arguments.real, False)
            model = latent_ssm.train(training, config, progress=False)
            print(json.dumps({"log": read.__name__, "coverage": coverage(model, test)}), flush=True)
        return
    for seed in range(arguments.first, arguments.first + arguments.plants):
        rows.append(trial(seed, config, arguments.runs))
        print(json.dumps(rows[-1]), flush=True)
    print(json.dumps(summary(rows)))


if __name__ == "__main__":
    main()
