"""Control, estimation and RL with one run of the pendulum, from pixels alone."""

import argparse
import hashlib
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch

import latent_ssm
from benchmarks import control_tasks as tasks
from benchmarks import jobs
from benchmarks.control_lewm import LewmPlanner, measured
from benchmarks.control_tasks import Figures
from benchmarks.systems import PENDULUM, TRAINING_STEPS
from latent_ssm.files import atomic

FIRST_SEEDS = {"published": 0, "tuning": 1000}
OURS = ("poles", "lqr", "reach", "swing_up", "other_mass", "dropped_frames", "fault")
TASKS = (*OURS, "latent_agent", "frames_agent", "lewm_reach", "lewm_swing_up")


class Bench:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.model = arguments, latent_ssm.load(arguments.run)
        digest = hashlib.sha256((arguments.run / "model.safetensors").read_bytes()).hexdigest()
        self.folder = arguments.output / f"{arguments.group}-{digest[:8]}"
        self.training_seconds = float(self.model.metrics["seconds"])

    def run(self, task: str) -> None:
        """Store the task's figures, unless they are there for as many episodes."""
        arguments, path = self.arguments, self.folder / f"{task}.json"
        count = arguments.peer_swings if task == "lewm_swing_up" else arguments.episodes
        if not arguments.again and self.results().get(task, {}).get("episodes") == count:
            return
        began, first = time.perf_counter(), FIRST_SEEDS[arguments.group]
        seeds = range(first, first + count)
        if task in OURS:
            figures = getattr(tasks, task)(self.model, seeds)
        elif task == "lewm_reach":
            figures = tasks.reach(self.lewm, seeds, LewmPlanner, horizon=arguments.peer_horizon)
        elif task == "lewm_swing_up":
            figures = tasks.swing_up(self.lewm, seeds, LewmPlanner)
        else:
            figures = self.agent(seeds, latent=task == "latent_agent")
        with atomic(path) as scratch:
            scratch.write_text(json.dumps({"episodes": count, **figures}, indent=1))
        print(f"{task}: {time.perf_counter() - began:.0f} s", file=sys.stderr)

    def results(self) -> dict[str, Figures]:
        return {path.stem: json.loads(path.read_text()) for path in self.folder.glob("*.json")}

    @cached_property
    def lewm(self) -> object:
        """LeWM, trained on the run's own dataset for as long as the run was."""
        from benchmarks.peers.lewm import LeWM

        source, seconds = self.model.description.source, self.arguments.peer_seconds
        seconds = seconds or self.training_seconds
        path = self.folder / f"lewm-{seconds:.0f}s.safetensors"
        with tempfile.TemporaryDirectory() as scratch:
            recorded = latent_ssm.generate_data(
                Path(scratch) / "data.h5", **source.model_dump(), steps=TRAINING_STEPS
            )
            data = latent_ssm.Trajectories.load(recorded)
            if not path.exists():
                settings = jobs.peer_settings("lewm", "pendulum")
                job = jobs.Job(
                    "pendulum", "lewm", seconds=seconds, settings=settings, cpu_clock=True
                )
                with atomic(path) as partial:
                    jobs.train(job, data)[-1][1].save(partial)
            return measured(LeWM.load(path), data)

    def agent(self, seeds: range, latent: bool) -> Figures:
        """On latent states it stops after a set number of steps. On frames it uses all its time."""
        from examples.train_agent import STEPS, train_agent, worst_degrees

        def make_env() -> gym.Env:
            if latent:
                return latent_ssm.LatentStates(gym.make(PENDULUM), self.model)
            return gym.make(PENDULUM, frame_stack=4)

        before = self.training_seconds if latent else 0
        policy, steps = ("MlpPolicy", STEPS) if latent else ("CnnPolicy", 10**9)
        began, seconds = time.perf_counter(), 60 * self.arguments.agent_minutes - before
        agent = train_agent(make_env, policy, steps, seconds, seed=seeds.start + 10_000)
        minutes = (before + time.perf_counter() - began) / 60
        errors = np.array([worst_degrees(agent, make_env(), seed) for seed in seeds])
        return {
            "passed": int((errors < 10).sum()),
            "median_error": float(np.median(errors)),
            "minutes": minutes,
            "steps": agent.num_timesteps,
        }


def rows(results: dict[str, Figures]) -> Iterator[tuple[str, str, str, bool | None]]:
    """Each measured row of the table: task, target, result, and whether the target is met."""

    def share(figures: Figures, key: str = "passed") -> tuple[str, float]:
        return f"{figures[key]} of {figures['episodes']}", figures[key] / figures["episodes"]

    for task, name, limit, due, milliseconds in (
        ("reach", "Reach a goal image", 1, 98, 20),
        ("swing_up", "Swing up at 20 N·m", 5, 90, 50),
        ("lqr", "Balance by LQR", 1, None, 1),
    ):
        if not (ours := results.get(task)):
            continue
        count, passed = share(ours)
        found = f"{count} within {limit}°; worst {ours['worst_error']:.2g}°"
        yield name, f"{due}%" if due else "", found, due and passed >= due / 100
        p99 = ours["p99_ms"]
        found = f"{p99:.3g} ms (median {ours['median_ms']:.3g})"
        yield f"{name}: a step's 99th percentile", f"{milliseconds} ms", found, p99 < milliseconds
        if peer := results.get(f"lewm_{task}"):
            shared = min(ours["episodes"], peer["episodes"])
            for average in (np.mean, np.median):
                mine, theirs = (average(x["final_errors"][:shared]) for x in (ours, peer))
                found = f"{mine:.2g}° against {theirs:.3g}°, in {shared} episodes"
                title = f"{name}: {average.__name__} final error beside LeWM"
                yield title, "A fifth", found, 5 * mine <= theirs
            yield f"{name}: LeWM", "", f"{share(peer)[0]} within {limit}°", None
    for name in ("hanging", "upright") if "poles" in results else ():
        poles = results["poles"][name]
        found = f"{', '.join(poles['poles'])}; off by {poles['percent']:.2g}%"
        yield f"Poles, {name}", "3%", found, poles["percent"] < 3
    if figures := results.get("other_mass"):
        found = (
            "planner {planner:.2g}°, LQR {lqr:.2g}°; {planner_without:.2g}° with no load estimate"
        )
        yield "30% more or less mass: worst error after 8 s", "", found.format(**figures), None
    if figures := results.get("dropped_frames"):
        error, inside = figures["mean_error"], figures["percent_inside"]
        yield "Half the frames dropped: mean angle error", "0.3°", f"{error:.2g}°", error < 0.3
        yield "Truth inside the 95% bands", "90 to 99%", f"{inside:.1f}%", 90 <= inside <= 99
    if figures := results.get("fault"):
        (flagged, hits), (alarms, false) = share(figures, "flagged"), share(figures, "false_alarms")
        yield "30% more mass: flagged within 1 s", "95%", flagged, hits >= 0.95
        yield "Unchanged episodes with an alarm", "5%", alarms, false <= 0.05
    for task, name in (("latent_agent", "latent states"), ("frames_agent", "stacked frames")):
        if figures := results.get(task):
            count, passed = share(figures)
            found = f"{count} within 10°; {figures['minutes']:.1f} min, {figures['steps']:,} steps"
            if task == "latent_agent":
                yield (
                    f"PPO on {name}",
                    "90%, 10 min",
                    found,
                    passed >= 0.9 and figures["minutes"] <= 10,
                )
            else:
                yield f"PPO on {name}", "", found, None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--run", type=Path, required=True, help="a run trained on the default pendulum's frames")
    add("--tasks", nargs="*", choices=TASKS, default=TASKS, help="none: only print the table")
    add("--episodes", type=int, default=100)
    add("--peer-swings", type=int, default=5, help="LeWM's swing-ups, at a minute each")
    add("--peer-seconds", type=float, help="LeWM's training time (default: the run's)")
    add("--peer-horizon", type=int, default=2, help="LeWM's for reaching: the best of 2, 4 and 8")
    add("--agent-minutes", type=float, default=10)
    add("--group", choices=list(FIRST_SEEDS), default="published", help="the seeds to use")
    add("--threads", type=int, default=1)
    add("--again", action="store_true", help="rerun the chosen tasks even if they have results")
    add("--output", type=Path, default=Path("runs/benchmarks/control"))
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    bench = Bench(arguments)
    for task in arguments.tasks:
        bench.run(task)
    print("| Task | Target | Result | Met |\n| --- | --- | --- | --- |")
    for *cells, met in rows(bench.results()):
        print("|", " | ".join([*cells, "" if met is None else "yes" if met else "no"]), "|")


if __name__ == "__main__":
    main()
