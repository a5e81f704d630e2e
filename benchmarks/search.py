"""Try a few settings of each peer on tuning data, and store the errors in peers/search.json."""

import argparse
import json
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import accuracy, jobs, recordings, report
from benchmarks.systems import GYMNASIUM
from latent_ssm.files import atomic

SEED = 1000


def _varied(usual: dict[str, Any], *changes: dict[str, Any]) -> list[dict[str, Any]]:
    return [usual | change for change in ({}, *changes)]


ON_IMAGES = {
    "lewm": _varied(
        {"learning_rate": 3e-3, "batch": 64, "embedding": 16, "sigreg": 0.09, "batch_norm": False},
        {"batch_norm": True},
        {"embedding": 8, "sigreg": 0.02},
        {"embedding": 4, "sigreg": 0.02},
    ),
    "deepsi": _varied(
        {
            "learning_rate": 3e-3,
            "batch": 16,
            "order": 6,
            "horizon": 5,
            "tau_steps": 10,
            "pooling": 1,
        },
        {"pooling": 2},
        {"pooling": 4, "batch": 32},
        {"pooling": 4, "batch": 32, "horizon": 10, "tau_steps": 4},
    ),
}
ON_SENSORS = {
    "deepsi": _varied(
        {"learning_rate": 1e-3, "batch": 256, "order": 4, "horizon": 50},
        {"learning_rate": 3e-3},
        {"learning_rate": 3e-3, "batch": 64},
        {"learning_rate": 3e-3, "batch": 64, "order": 8},
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    systems = ["pendulum", *GYMNASIUM, *recordings.SENSOR_LOGS]
    add = parser.add_argument
    add("--systems", nargs="+", choices=systems, required=True)
    add("--methods", nargs="+", choices=jobs.PEERS, default=jobs.PEERS)
    add("--seconds", type=float, default=30.0, help="processor time for each setting")
    add("--data", type=Path, help="the folder of public recordings")
    add("--cache", type=Path, default=Path("data/benchmarks"))
    add("--output", type=Path, default=Path("runs/search"))
    arguments = parser.parse_args()
    if arguments.data is None and set(arguments.systems) & set(recordings.SENSOR_LOGS):
        parser.error("the sensor logs need --data")
    for system in arguments.systems:
        grids, work = ON_IMAGES, partial(accuracy.work, cache=arguments.cache)
        if system in recordings.SENSOR_LOGS:
            grids = ON_SENSORS
            work = partial(recordings.work, folder=arguments.data, cache=arguments.cache)
        for method in (method for method in arguments.methods if method in grids):
            job = partial(jobs.Job, system, method, SEED, arguments.seconds, 1, "tuning")
            tried = [job(settings, cpu_clock=True) for settings in grids[method]]
            trials = [
                {"settings": result["job"]["settings"], "error": report.overall_error(result)}
                for result in jobs.run(tried, work, arguments.output)
            ]
            searches = json.loads(jobs.SEARCH_RESULTS.read_text())
            searches[method][system] = {"seconds": arguments.seconds, "trials": trials}
            with atomic(jobs.SEARCH_RESULTS) as scratch:
                scratch.write_text(json.dumps(searches, indent=1) + "\n")


if __name__ == "__main__":
    main()
