"""Identify made-up plants of many kinds, each drawn at random, and simulate a fresh log of each."""

import argparse
import json
import resource
import time
import warnings

import numpy as np

import latent_ssm
from benchmarks.jobs import config_field
from benchmarks.plant_kinds import PLANTS
from latent_ssm import Trajectories
from latent_ssm.data.angles import wrap

GIVEN = 150  # samples of a test log that are not scored


def trial(
    name: str, seed: int, config: latent_ssm.Config, times: int = 1, progress: bool = False
) -> dict:
    """The fit is 100% less the RMSE of forecasts, as a share of the clean outputs' own spread."""
    rng = np.random.default_rng([list(PLANTS).index(name), seed])
    plant = PLANTS[name](rng)
    logs = [plant.record(times * plant.samples, False) for _ in range(plant.episodes)]
    noise = plant.noise * np.concatenate([y - y.mean(0) for y, _ in logs]).std(0)

    def read(clean: np.ndarray) -> np.ndarray:
        y = clean + noise * rng.normal(size=clean.shape)
        if plant.period:
            y[..., -1] = wrap(y[..., -1], plant.period)
        return y

    inputs = [u[:-1] for _, u in logs] if logs[0][1].size else None
    data = Trajectories.from_arrays([read(y) for y, _ in logs], inputs, dt=1.0)
    began, used = time.perf_counter(), time.process_time()
    model = latent_ssm.train(data, config, progress=progress)
    took, used = time.perf_counter() - began, time.process_time() - used
    given = GIVEN if plant.episodes == 1 else plant.samples // 3
    y, u = map(
        np.stack,
        zip(*(plant.record(given + plant.horizon + 1, True) for _ in range(8)), strict=True),
    )
    pushes = (u[:, : given - 1], u[:, given - 1 : -1]) if inputs else ()
    with warnings.catch_warnings(action="ignore"):  # some tests go beyond the data on purpose
        forecast = model.predict(read(y[:, :given]), *pushes, steps=plant.horizon + 1)
    truth, miss = y[:, given:-1], (forecast - y[:, given:])[:, :-1]
    if plant.period:
        miss[..., -1] = wrap(miss[..., -1], plant.period)
    spread = np.sqrt(truth.var(1).mean(0))
    return {
        "plant": name,
        "seed": seed,
        "fit": round(100 * float(1 - (np.sqrt(np.square(miss).mean((0, 1))) / spread).mean()), 2),
        "field": model.spec.field.kind,
        "states": model.state_size,
        "history": model.history,
        "seconds": round(took, 1),
        "processor_seconds": round(used, 1),
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--plants", nargs="+", choices=list(PLANTS), default=list(PLANTS))
    add("--first", type=int, default=1000, help="seed of the first draw; tuning used those below")
    add("--draws", type=int, default=1, help="of each kind")
    add("--times", type=int, default=1, help="so many times the usual samples")
    add("--config", nargs="+", type=config_field, default=[], metavar="KEY=VALUE")
    add("--progress", action="store_true")
    arguments = parser.parse_args()
    config = latent_ssm.Config(**dict(arguments.config))
    for name in arguments.plants:
        for seed in range(arguments.first, arguments.first + arguments.draws):
            print(
                json.dumps(trial(name, seed, config, arguments.times, arguments.progress)),
                flush=True,
            )


if __name__ == "__main__":
    main()
