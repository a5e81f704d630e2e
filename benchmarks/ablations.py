"""Test the paper's claims on its preset, and our additions on the default, at equal step counts.

They guide the design, so they are scored on the tuning episodes.
"""

import argparse
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks import jobs
from benchmarks.jobs import OURS, Job, Result
from benchmarks.systems import dataset
from latent_ssm.config import PRESETS

FUTURE = 4
PAPER = {
    "as published (RK4)": {},
    "no contractive or Lipschitz loss": {"losses": {"contractive": 0, "lipschitz": 0}},
    "Euler": {"solver": "euler"},
    "MLP predictor": {"solver": "discrete"},
}
STAGES = PRESETS["default"]["stages"]
DEFAULT = {
    "default": {},
    "Adam for SOAP": {"optimiser": "adam"},
    "squared error for its logarithm": {"losses": {"forecast": 0, "invariance": 30}},
    "the paper's field": {"field": "paper"},
    "no consistency loss": {"losses": {"consistency": 0}},
    "no retention loss": {"losses": {"retention": 0}},
    "no anchor loss": {"losses": {"anchor": 0}},
    "no polish": {"stages": [stage for stage in STAGES if stage["name"] != "polish"]},
    "with the Lipschitz loss": {"losses": {"lipschitz": 1}},
    "with the contractive loss": {"losses": {"contractive": 1}},
}
NOISY = {"default": {}, "no contractive loss": {"losses": {"contractive": 0}}}
# For each study: its systems, its variants, what they share, and the score that is shown.
STUDIES: dict[str, tuple[list[str], dict[str, Any], dict[str, Any], str]] = {
    "paper": (
        ["pendulum-slow", "pendulum"],
        PAPER,
        {"preset": "paper", "decoder": True},
        "4 steps",
    ),
    "default": (["pendulum", "CartPole-v1"], DEFAULT, {}, "20 steps"),
    "noise": (["pixel-noise"], NOISY, {}, "4 steps"),
}


def strip_of(model: Any, test: Any) -> np.ndarray:
    """[2, 4, H, W]: true and predicted frames, at the 90th percentile of speed."""
    from benchmarks import scoring

    rows = scoring.start_rows(test)
    speeds = np.abs(test.labels[scoring.following(rows, FUTURE) + 1, 1]).mean(1)
    row = rows[np.argsort(speeds)[[int(0.9 * len(rows))]]]
    future = scoring.following(row, FUTURE)
    predicted = model.predict(*scoring.history(test, row, model.history), test.actions[future])
    (true,) = test.observations_at(future + 1).values()
    return np.concatenate([true, predicted])[..., 0]


def work(job: Job, cache: Path, folder: Path) -> Result:
    from benchmarks import scoring

    part = "test" if job.system == "CartPole-v1" else "tracking"
    training, test = (dataset(job.system, name, cache, job.group) for name in ("train", part))
    if job.method == "hold-still":
        return jobs.untrained(scoring.score(scoring.hold_still, {"test": test}))

    def score(model: Any) -> jobs.Scores:
        if model.can_decode:
            folder.mkdir(parents=True, exist_ok=True)
            np.save(folder / f"{job.name}.npy", strip_of(model, test))
        return scoring.score(scoring.Probed(model, training), {"test": test})

    return jobs.train_and_score(job, training, score)


def draw_strips(first_seed: dict[tuple[str, str], Job], folder: Path) -> None:
    systems = STUDIES["paper"][0]
    figure = Figure(figsize=(10, 5.6), layout="constrained")
    panels = figure.subplots(1 + len(PAPER), len(systems))
    for column, system, title in zip(
        panels.T, systems, ["Slow motion", "Fast motion"], strict=True
    ):
        strips = [np.load(folder / f"{first_seed[name, system].name}.npy") for name in PAPER]
        for axes, frames in zip(column, [strips[0][0], *(s[1] for s in strips)], strict=True):
            axes.imshow(np.hstack(frames), cmap="gray", vmin=0, vmax=255)
            axes.set(xticks=[], yticks=[])
        column[0].set_title(f"{title}, steps 1 to {FUTURE}")
    for axes, name in zip(panels[:, 0], ["true", *PAPER], strict=True):
        axes.set_ylabel(name.replace(" or ", "\nor "), rotation=0, ha="right", va="center")
    figure.savefig(folder / "paper-ablations.png", dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", nargs="+", choices=list(STUDIES), default=list(STUDIES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--paper-steps", type=int, default=2400)
    parser.add_argument("--default-steps", type=int, default=1200)
    parser.add_argument("--cache", type=Path, default=Path("data/benchmarks"))
    parser.add_argument("--output", type=Path, default=Path("runs/ablations"))
    arguments = parser.parse_args()
    folder = arguments.output
    run = partial(jobs.run, work=partial(work, cache=arguments.cache, folder=folder), folder=folder)

    for study in arguments.studies:
        systems, variants, shared, horizon = STUDIES[study]
        steps = arguments.paper_steps if study == "paper" else arguments.default_steps
        cells = {
            ("hold still", system): [Job(system, "hold-still", group="tuning")]
            for system in systems
        }
        for name, changes in variants.items():
            settings = shared | changes | {"steps": steps, "minutes": None}
            for system in systems:
                cells[name, system] = [
                    Job(system, OURS, s, group="tuning", settings=settings) for s in arguments.seeds
                ]
        lines = [
            f"| Error at {horizon} | {' | '.join(systems)} |",
            "| --- " * (len(systems) + 1) + "|",
        ]
        for name in ["hold still", *variants]:
            texts = []
            for system in systems:
                scores = (result["curve"][-1]["scores"] for result in run(cells[name, system]))
                errors = [score.get(f"test, {horizon}", np.inf) for score in scores]
                spread = f" ({min(errors):.3g} to {max(errors):.3g})" if len(errors) > 1 else ""
                texts.append(f"{statistics.median(errors):.3g}{spread}")
            lines.append(f"| {name} | {' | '.join(texts)} |")
        print("\n".join(lines), end="\n\n", flush=True)
        if study == "paper":
            draw_strips({cell: seeds[0] for cell, seeds in cells.items()}, folder)


if __name__ == "__main__":
    main()
