"""The planner on a model learned from a log, beside do-mpc on the true equations."""

import argparse
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import latent_ssm
from benchmarks.control_dompc import DoMpc
from benchmarks.control_plants import PLANTS, Plant
from latent_ssm import LQR, LatentSSM, Planner

HORIZON = 30
GOAL_STEPS = 80
LOAD_STEP, SETTLED, END = 100, 250, 400
COLUMNS = (
    "Plant", "Cost over do-mpc's", "Offset: planner", "LQR", "do-mpc", "Limit passed by",
    "Median step, ms: ours / do-mpc", "99th percentile",
)  # fmt: skip


class Episode(NamedTuple):
    outputs: np.ndarray  # [T, n], without noise
    actions: np.ndarray  # [T + 1, m], from the one before the first step on
    milliseconds: np.ndarray  # [T], of processor time


def play(
    plant: Plant, controller: Planner | LQR | DoMpc, goals: Sequence[dict], load: float, seed: int
) -> Episode:
    """A step for each of `goals`, none of which is known in advance."""
    rng, state = np.random.default_rng(seed), plant.first_state
    outputs, milliseconds = [], []
    actions = [np.clip(0, *np.transpose(list(plant.inputs.values())))]
    for step, goal in enumerate(goals):
        if not isinstance(controller, LQR) and (not step or goal != goals[step - 1]):
            controller.set_goal(goal)
        reading = rng.normal(plant.read(state), plant.noise)
        began = time.process_time()
        if isinstance(controller, DoMpc):
            actions.append(controller.act(state))
        else:
            actions.append(controller.act(reading, applied_action=None if step else actions[0]))
        milliseconds.append(1000 * (time.process_time() - began))
        state = np.array(
            plant.advance(state, actions[-1].astype(float), load * (step >= LOAD_STEP))
        )
        outputs.append(plant.read(state))
    return Episode(np.array(outputs), np.array(actions), np.array(milliseconds))


def compare(plant: Plant, model: LatentSSM, seed: int) -> list[str]:
    """One row of the table. Both planners minimise the default cost of ours."""
    each = zip(*plant.goals.values(), strict=True)
    goals = [dict(zip(plant.goals, values, strict=True)) for values in each]
    low, high = np.transpose(list(plant.inputs.values()))
    columns = [list(plant.outputs).index(name) for name in plant.goals]

    def ours(**options: dict) -> Planner:
        return Planner(model, goals[0], low, high, horizon=HORIZON, **options)

    cost = ours().cost
    prices, move_prices = cost.goal.slopes().diagonal() ** 2, cost.move_prices

    def theirs() -> DoMpc:
        return DoMpc(plant, dict(zip(plant.goals, prices, strict=True)), move_prices, HORIZON)

    tour = [goal for goal in goals for _ in range(GOAL_STEPS)]
    wanted = np.array([list(goal.values()) for goal in tour])
    tours = [play(plant, make(), tour, 0, seed) for make in (ours, theirs)]
    mine, peer = (
        np.sum((run.outputs[:, columns] - wanted) ** 2 @ prices)
        + np.sum(np.diff(run.actions, axis=0) ** 2 @ move_prices)
        for run in tours
    )
    controllers = ours(), LQR(model, goals[0], low, high), theirs()
    loaded = [play(plant, x, [goals[0]] * END, plant.load, seed) for x in controllers]
    offsets = [
        np.max(np.abs(run.outputs[SETTLED:, columns].mean(0) - wanted[0]) / plant.ranges[columns])
        for run in loaded
    ]
    limited = play(plant, ours(output_high=plant.high), [goals[0]] * 150, 0, seed)
    ((name, limit),) = plant.high.items()
    column = list(plant.outputs).index(name)
    excess = max(0, limited.outputs[:, column].max() - limit) / plant.ranges[column]
    pairs = zip(tours, loaded[::2], strict=True)
    times = [np.append(first.milliseconds, second.milliseconds) for first, second in pairs]
    return [
        f"{mine / peer - 1:+.1%}",
        *(f"{share:.2%}" for share in (*offsets, excess)),
        *(" / ".join(f"{np.percentile(x, rank):.1f}" for x in times) for rank in (50, 99)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--plants", nargs="+", choices=list(PLANTS), default=list(PLANTS))
    add("--steps", type=int, help="of training (default: two minutes at most)")
    add("--seed", type=int, default=0, help="of the sensors' noise in the loop")
    add("--output", type=Path, default=Path("runs/benchmarks/rigs"), help="keeps the models")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", latent_ssm.ExtrapolationWarning)
    print("|", " | ".join(COLUMNS), "|\n|", " | ".join(["---"] * len(COLUMNS)), "|")
    for name in arguments.plants:
        run = arguments.output / f"{name}-{arguments.steps or 'default'}"
        if not run.exists():
            budget = {"steps": arguments.steps} if arguments.steps else {"minutes": 2}
            config = latent_ssm.Config(**budget)
            latent_ssm.train(PLANTS[name].log(), config, progress=False).save(run)
        cells = compare(PLANTS[name], latent_ssm.load(run), arguments.seed)
        print("|", " | ".join([name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
