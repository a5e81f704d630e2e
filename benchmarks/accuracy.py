"""Train latent-ssm and its peers on simulated systems, and compare their open-loop forecasts."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import jobs, report
from benchmarks.jobs import OURS, PEERS, Job, Result, Scores
from benchmarks.systems import CAMERAS, PENDULUM, SYSTEMS, dataset, dataset_path

REFERENCES = ("hold-still", "true-equations")
CURVE_SECONDS = (10.0, 30.0)
LONG_SECONDS = 600.0


def work(job: Job, cache: Path) -> Result:
    # Imported here so that the parent stays small: a child's peak memory starts from its parent's.
    from benchmarks import scoring

    def tests() -> dict[str, Any]:
        parts = SYSTEMS[job.system].tests
        return {part: dataset(job.system, part, cache, job.group) for part in parts}

    if job.method in REFERENCES:
        reference = scoring.hold_still if job.method == "hold-still" else scoring.true_equations
        return jobs.untrained(scoring.score(reference, tests()))
    training = dataset(job.system, "train", cache, job.group)

    def score(model: Any) -> Scores:
        probed, sets = scoring.Probed(model, training), tests()
        scores = scoring.score(probed, sets)
        # An ablation may have no continuous time to check.
        if job.system == "pendulum" and job.method == OURS and not job.settings:
            scores |= scoring.in_between(probed, sets["tracking"])
        return scores

    return jobs.train_and_score(job, training, score)


def main_jobs(arguments: argparse.Namespace, system: str, method: str) -> Iterator[Job]:
    job = partial(Job, system, method, threads=arguments.threads, group=arguments.group)
    seconds = arguments.seconds or SYSTEMS[system].seconds
    drawn = system == "pendulum" and "curve" in arguments.extras
    earlier = tuple(stop for stop in CURVE_SECONDS if drawn and stop < seconds)
    if method == OURS:
        # Our schedule depends on the budget, so each point of the curve is a run of its own.
        for seed in arguments.seeds or range(5):
            for budget in (*earlier, float(seconds)):
                yield job(seed, budget, settings=jobs.our_settings(arguments))
    elif method in PEERS and system not in CAMERAS:
        settings = jobs.peer_settings(method, system)
        for seed in arguments.seeds or range(3):
            yield job(seed, float(seconds), settings=settings, snapshots=earlier)
    elif method == "hold-still" or (method == "true-equations" and system == "pendulum"):
        yield job()


def long_jobs(arguments: argparse.Namespace, results: list[Result]) -> Iterator[Job]:
    """Ten minutes for the peer that did best on the pendulum."""
    peers = [r for r in results if r["job"]["system"] == "pendulum" and r["job"]["method"] in PEERS]
    if peers and "long" in arguments.extras:
        method = min(peers, key=report.overall_error)["job"]["method"]
        settings = jobs.peer_settings(method, "pendulum")
        for seed in arguments.seeds or range(3):
            yield Job(
                "pendulum", method, seed, LONG_SECONDS, arguments.threads, arguments.group, settings
            )


def main() -> None:
    parser = jobs.options(__doc__, list(SYSTEMS), [*REFERENCES, *PEERS, OURS], "runs/accuracy")
    parser.add_argument(
        "--extras",
        nargs="*",
        choices=["curve", "long"],
        default=["curve", "long"],
        help="on the pendulum: scores after 10 s and 30 s, and ten minutes for the best peer",
    )
    arguments = parser.parse_args()
    chosen = jobs.chosen(arguments, main_jobs)
    for system in {job.system for job in chosen}:
        for part in ("train", *SYSTEMS[system].tests):
            dataset_path(system, part, arguments.cache, arguments.group)

    folder = arguments.output / arguments.group
    run = partial(
        jobs.run, work=partial(work, cache=arguments.cache), folder=folder, again=arguments.again
    )
    run(long_jobs(arguments, run(chosen)))
    units = {
        name: "mean angle error in degrees"
        if system.env_id == PENDULUM
        else "mean error of the state, in standard deviations"
        for name, system in SYSTEMS.items()
    }
    print(report.write_tables(folder, units))
    report.write_plot(folder, "pendulum", units["pendulum"])


if __name__ == "__main__":
    main()
