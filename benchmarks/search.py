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
# The orders that the sets' own literature uses.
ORDERS = {"silverbox": 4, "wiener-hammerstein": 6, "mirror": 28, "emps": 2, "disk": 4, "tanks": 2}


def on_sensors(system: str) -> dict[str, list[dict[str, Any]]]:
    order, given = ORDERS.get(system, 4), recordings.GIVEN[system]
    usual = {"learning_rate": 3e-3, "batch": 64, "order": order, "horizon": 50}
    usual |= {
        "past": min(max(20, order), given - 1),
        "feedthrough": system in ("silverbox", "mirror"),
    }
    changes = [{"batch": 256, "learning_rate": 6e-3}, {"order": order + 4, "horizon": 100}]
    if system in ("tanks", "emps"):  # slow beside their sampling, as continuous time suits
        changes += [
            {"past": 5, "horizon": horizon, "tau_steps": tau, "learning_rate": rate}
            for horizon, tau, rate in [
                (30, 8, 1e-3),
                (30, 30, 3e-3),
                (100, 30, 3e-3),
                (100, 200, 3e-3),
            ]
        ]
    told = {
        "order": order,
        "history": given,
        "penalty": 1e-8,
        "every": 6 if system == "mirror" else 1,
    }
    penalties = (1e-5, 1e-3, 1e-2) if system in ("tanks", "emps") else ()
    return {
        "deepsi": _varied(usual, *changes),
        "jax-sysid": _varied(told, *({"penalty": penalty} for penalty in penalties)),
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
            grids = on_sensors(system)
            work = partial(recordings.work, folder=arguments.data, cache=arguments.cache)
        for method in (method for method in arguments.methods if method in grids):
            job = partial(jobs.Job, system, method, SEED, arguments.seconds, 1, "tuning")
            tried = [job(settings, cpu_clock=True) for settings in grids[method]]
            trials = [
                {"settings": result["job"]["settings"], "error": report.overall_error(result)}
                for result in jobs.run(tried, work, arguments.output)
            ]
            searches = json.loads(jobs.SEARCH_RESULTS.read_text())
            searches.setdefault(method, {})[system] = {
                "seconds": arguments.seconds,
                "trials": trials,
            }
            with atomic(jobs.SEARCH_RESULTS) as scratch:
                scratch.write_text(json.dumps(searches, indent=1) + "\n")


if __name__ == "__main__":
    main()
