"""Forecasts of whole scenes: several parts, passers-by, unsteady cameras and real footage."""

import argparse
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import jobs, scene_footage, scene_sets, scoring
from benchmarks.jobs import OURS, Job, Scores
from latent_ssm import LatentSSM, Trajectories
from latent_ssm.data import splits
from latent_ssm.model.readout import Readout
from latent_ssm.training.pool import Pool

FOOTAGE = {"apple": scene_footage.apple, "humanoid": scene_footage.humanoid}
DRAWN = [f"drawn-{seed}" for seed in range(20)]
HORIZONS = {"apple": 60, "humanoid": 30}
SIMULATED_HORIZON = 10
TUNING_SHARE = 0.2  # of the training data, which stands in for the test


def start_rows(data: Trajectories, history: int, steps: int) -> np.ndarray:
    """Every tenth row from the 20th of each episode, or from the first that has a history."""
    rows = data.spans[:, :1] + np.arange(max(20, history - 1), data.lengths.max(), 10)
    return rows[rows + steps < data.spans[:, 1:]]


@torch.no_grad()
def probe_for(model: Any, training: Trajectories) -> Readout:
    """That of `scoring.Probed`. Our model encodes each frame once, not once for each history."""
    if not isinstance(model, LatentSSM):
        return scoring.Probed(model, training).probe
    pool, lags = Pool(model, training), model.timing.lags
    pool.freeze()
    windows = pool.batch(pool.starts(lags), lags)
    states = model.observe(windows.codes, windows.actions, windows.dts)
    labels = training.labels[training.rows[pool.rows(windows.starts, lags)[:, -1]]]
    return Readout(states.shape[1], [None] * labels.shape[1]).fit(states, torch.tensor(labels))


def point_errors(model: Any, training: Trajectories, test: Trajectories, steps: int) -> Scores:
    """The mean distance of marked points from the truth, as a probe reads them from the state."""
    probe, rows = probe_for(model, training), start_rows(test, model.history, steps)
    state = scoring.encode(model, test, rows)
    final = model.rollout(state, test.actions[scoring.following(rows, steps)])[:, -1]

    def distance(places: np.ndarray, truth: np.ndarray) -> float:
        return float(np.linalg.norm((places - truth).reshape(-1, 2), axis=1).mean())

    now, later = test.labels[rows], test.labels[rows + steps]
    read, forecast = (probe(torch.as_tensor(s)).numpy() for s in (state, final))
    moved = distance(now, later)
    return {
        "share": distance(forecast, later) / moved,
        "share at the start": distance(read, now) / moved,
        "distance": distance(forecast, later),
    }


def pixel_errors(model: LatentSSM, test: Trajectories, steps: int) -> Scores:
    """The squared error of the forecast frame, as a share of holding the last one."""
    (frames,), misses = test.streams.values(), np.zeros(2)
    rows = start_rows(test, model.history, steps)
    for part in np.array_split(rows, 1 + len(rows) // 32):
        seen, actions = scoring.history(test, part, model.history)
        states = model.rollout(
            model.encode(seen, actions), test.actions[scoring.following(part, steps)]
        )
        guesses = np.stack([model.decode(states[:, -1], scene=seen), seen[:, -1]])
        misses += np.square(guesses - frames[part + steps].astype(float)).sum((1, 2, 3, 4))
    return {"share": misses[0] / misses[1]}


def work(arguments: argparse.Namespace, job: Job) -> jobs.Result:
    if job.cpu_clock:
        time.monotonic = time.process_time  # the clock of our budget
    arguments.cache.mkdir(parents=True, exist_ok=True)
    if job.system in FOOTAGE:
        training, test = FOOTAGE[job.system](arguments.footage, arguments.cache)
    else:
        training, test = scene_sets.recorded(job.system, arguments.cache)
    steps, guesses = HORIZONS.get(job.system, SIMULATED_HORIZON), []
    if job.group == "tuning":
        training, test = splits.split(training, TUNING_SHARE, 2 * steps)

    def score(model: Any) -> Scores:
        if job.method == OURS:
            guesses.extend(guess.model_dump() for guess in model.spec.guesses)
            model.save(arguments.output / job.name)
        if job.system == "humanoid":
            return pixel_errors(model, test, steps)
        return point_errors(model, training, test, steps)

    return jobs.train_and_score(job, training, score) | {"guesses": guesses}


def jobs_of(arguments: argparse.Namespace, scene: str, method: str) -> Iterator[Job]:
    if method == OURS:
        settings = {"decoder": True} | jobs.our_settings(arguments)
    elif scene in FOOTAGE:  # LeWM needs inputs, and draws no frames
        return
    else:
        settings = jobs.peer_settings(method, "pendulum")
    seconds = arguments.seconds or (120 if scene == "apple" else 300)
    given = {"threads": arguments.threads, "group": arguments.group, "settings": settings}
    for seed in arguments.seeds or [0]:
        yield Job(scene, method, seed, seconds, cpu_clock=arguments.cpu_clock, **given)


def main() -> None:
    named = [*scene_sets.SCENES, *FOOTAGE]
    parser = jobs.options(__doc__, [*named, *DRAWN], [OURS, "lewm"], "runs/benchmarks/scenes")
    parser.set_defaults(systems=named)
    parser.add_argument("--footage", type=Path, help="holds apple_pendulum and g1_humanoid")
    parser.add_argument("--cpu-clock", action="store_true", help="count processor time")
    arguments = parser.parse_args()
    if arguments.footage is None and FOOTAGE.keys() & arguments.systems:
        parser.error("apple and humanoid need --footage. Give it, or choose other --systems.")
    print(
        "| Scene | Method | Seed | Share of holding still's error | Peak MB |\n"
        + "| --- " * 5
        + "|"
    )
    chosen = jobs.chosen(arguments, jobs_of)
    for result in jobs.run(chosen, partial(work, arguments), arguments.output, arguments.again):
        job, share = result["job"], result["curve"][-1]["scores"].get("share", np.nan)
        cells = job["system"], job["method"], job["seed"], f"{share:.3f}"
        print("|", *(f"{cell} |" for cell in cells), f"{result.get('peak_mb', np.nan):.0f} |")


if __name__ == "__main__":
    main()
