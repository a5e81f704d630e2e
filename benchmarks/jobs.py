"""Run each training job in a process of its own, and keep its result as a JSON file."""

import argparse
import hashlib
import itertools
import json
import multiprocessing
import os
import resource
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import latent_ssm
from latent_ssm.errors import TrainingError
from latent_ssm.files import atomic

OURS = "latent-ssm"
PEERS = ("lewm", "deepsi", "jax-sysid")
SEARCH_RESULTS = Path(__file__).parent / "peers" / "search.json"

Result = dict[str, Any]
Scores = dict[str, float]


@dataclass(frozen=True)
class Job:
    system: str
    method: str
    seed: int = 0
    seconds: float = 0
    threads: int = 1
    group: str = "published"  # or "tuning": which data is used
    settings: dict[str, Any] = field(default_factory=dict)  # a peer's, or fields of our Config
    snapshots: tuple[float, ...] = ()  # earlier seconds at which a peer is scored too
    cpu_clock: bool = False  # count a peer's processor time, which a busy machine changes less

    @property
    def name(self) -> str:
        digest = hashlib.sha256(json.dumps(asdict(self), sort_keys=True).encode()).hexdigest()
        return f"{self.system}_{self.method}_{self.seconds:g}s_seed{self.seed}_{digest[:8]}"


def peer_settings(method: str, system: str, fallback: str = "pendulum") -> dict[str, Any]:
    """The winner of the search on `system` or, where there was none, on `fallback`."""
    searches = json.loads(SEARCH_RESULTS.read_text())[method]
    trials = searches[system if system in searches else fallback]["trials"]
    return min(trials, key=lambda trial: trial["error"])["settings"]


def train(job: Job, data: latent_ssm.Trajectories) -> list[tuple[float, Any]]:
    """The job's models, each after its seconds of training. Only a peer has more than one."""
    unlabelled = data.description.model_copy(update={"labels": ()})
    data = replace(data, description=unlabelled, labels=data.labels[:, :0])
    if job.method == OURS:
        usual = {"minutes": job.seconds / 60, "seed": job.seed, "decoder": False, "device": "cpu"}
        fields = usual | job.settings
        return [(job.seconds, latent_ssm.train(data, latent_ssm.Config(**fields), progress=False))]
    clock = time.process_time if job.cpu_clock else time.perf_counter
    if job.method == "jax-sysid":
        from benchmarks.peers.jaxsysid import JaxSysid

        return [(job.seconds, JaxSysid(data, job.settings, job.seed, job.seconds, clock))]
    from benchmarks.peers.common import Peer, fit

    kind: type[Peer]
    if job.method == "lewm":
        from benchmarks.peers.lewm import LeWM as kind
    elif data.description.streams[0].kind == "image":
        from benchmarks.peers.deepsi import ImageSubnet as kind
    else:
        from benchmarks.peers.deepsi import SensorSubnet as kind
    stops = [*job.snapshots, job.seconds]
    return list(zip(stops, fit(kind, data, job.settings, job.seed, stops, clock), strict=True))


def train_and_score(
    job: Job, data: latent_ssm.Trajectories, score: Callable[[Any], Scores]
) -> Result:
    """Time and memory are read before any scoring. A failed training has no scores."""
    import torch

    torch.set_num_threads(job.threads)
    torch.optim.SGD([torch.zeros(1)], 1)  # the first optimiser imports for seconds, off the clock
    began = time.perf_counter()
    try:
        models = train(job, data)
    except TrainingError as error:
        return {"curve": [{"seconds": job.seconds, "scores": {}}], "failure": str(error)}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # kB, but bytes on macOS
    return {
        "steps": getattr(models[-1][1], "metrics", {}).get("steps"),  # ours; shows a slowed machine
        "wall_seconds": time.perf_counter() - began,
        "peak_mb": peak * (1 if sys.platform == "darwin" else 1024) / 1e6,
        "curve": [{"seconds": seconds, "scores": score(model)} for seconds, model in models],
    }


def untrained(scores: Scores) -> Result:
    """The result of a reference that needs no training time."""
    return {"curve": [{"seconds": 0, "scores": scores}]}


def run(
    jobs: Iterable[Job], work: Callable[[Job], Result], folder: Path, again: bool = False
) -> list[Result]:
    """Run, one at a time, the jobs that have no result in `folder`. Return every job's result.

    A job that crashes is not stored. The others still run, and then the program fails.
    """
    paths = [(job, folder / f"{job.name}.json") for job in jobs]
    due = [(job, path) for job, path in paths if again or not path.exists()]
    minutes = sum(job.seconds for job, _ in due) / 60
    print(f"{len(due)} jobs to run, {minutes:.0f} minutes of training", file=sys.stderr)
    crashed = []
    for job, path in due:
        os.environ["OMP_NUM_THREADS"] = str(job.threads)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            future = process.submit(work, job)
            if error := future.exception():
                traceback.print_exception(error)
                crashed.append(job.name)
                continue
        result = {"job": asdict(job), **future.result()}
        with atomic(path) as scratch:
            scratch.write_text(json.dumps(result, indent=1))
        scores = "; ".join(f"{k}: {v:.3g}" for k, v in result["curve"][-1]["scores"].items())
        print(job.name, result.get("failure", scores), file=sys.stderr)
    if crashed:
        sys.exit(f"These jobs crashed: {', '.join(crashed)}")
    return [json.loads(path.read_text()) for _, path in paths]


def config_field(text: str) -> tuple[str, Any]:
    """KEY=VALUE, where the value is JSON or else plain text."""
    key, value = text.split("=", 1)
    try:
        return key, json.loads(value)
    except json.JSONDecodeError:
        return key, value


def options(
    about: str | None, systems: Sequence[str], methods: Sequence[str], output: str
) -> argparse.ArgumentParser:
    """The options that the benchmarks of accuracy share."""
    parser = argparse.ArgumentParser(description=about)
    add = parser.add_argument
    add("--systems", nargs="+", choices=systems, default=systems)
    add("--methods", nargs="*", choices=methods, default=methods, help="none: only write tables")
    add("--seeds", nargs="+", type=int, help="training seeds (default: the published ones)")
    add("--seconds", type=float, help="training time (default: each system's published one)")
    add("--threads", type=int, default=2)
    add("--group", choices=["published", "tuning"], default="published", help="the data to use")
    add("--config", nargs="+", type=config_field, default=[], metavar="KEY=VALUE", help="for ours")
    add("--preset", help="for ours")
    add("--again", action="store_true", help="rerun the chosen jobs even if they have results")
    add("--cache", type=Path, default=Path("data/benchmarks"), help="for recorded datasets")
    add("--output", type=Path, default=Path(output), help="for results, tables and plots")
    return parser


def our_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    return dict(arguments.config) | ({"preset": arguments.preset} if arguments.preset else {})


def chosen(
    arguments: argparse.Namespace, jobs_of: Callable[[argparse.Namespace, str, str], Iterable[Job]]
) -> list[Job]:
    """The jobs of each chosen system and method."""
    pairs = itertools.product(arguments.systems, arguments.methods)
    return [job for system, method in pairs for job in jobs_of(arguments, system, method)]
