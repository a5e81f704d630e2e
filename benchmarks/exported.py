"""A step of the controller exported as C, beside one of do-mpc on the true equations.

It takes the models that `python -m benchmarks.control_rigs` has trained.
"""

import argparse
import ctypes
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import latent_ssm
from benchmarks.control_dompc import DoMpc
from benchmarks.control_plants import PLANTS, Plant
from benchmarks.control_rigs import END, HORIZON, SETTLED, play

REPLAYS = 500
COLUMNS = ("Plant", "States", "C step, µs", "do-mpc step, ms", "Ratio", "Offset", "RAM, bytes")
# A call from Python takes longer than a step, so the timed loop is in C too.
DRIVER = """
#include "model.h"
static model_controller controller;
int size(void) { return sizeof controller; }
void start(void) { model_controller_init(&controller); }
void act(const double *reading, double *action) {
    model_controller_step(&controller, reading, action);
}
void replay(const double *readings, int steps, double *action) {
    start();
    for (int k = 0; k < steps; ++k) act(readings + k * MODEL_SENSORS, action);
}
"""


class Compiled:
    """What `play` needs of a controller whose goal stays as it was exported."""

    def __init__(self, regulator: latent_ssm.LQR, folder: Path) -> None:
        latent_ssm.export_c(regulator.model, folder, controller=regulator)
        (folder / "driver.c").write_text(DRIVER)
        flags = ["-std=c99", "-Wall", "-Werror", "-O2", "-shared", "-fPIC", "-o", "loop.so"]
        subprocess.run(["gcc", *flags, "driver.c", "model.c", "-lm"], cwd=folder, check=True)
        self.library = ctypes.CDLL(str(folder / "loop.so"))
        self.action, self.readings = np.empty(len(regulator.action_low)), []
        self.library.start()

    def set_goal(self, goal: dict[str, float]) -> None:
        pass

    def act(self, reading: np.ndarray, applied_action: object = None) -> np.ndarray:
        self.readings.append(reading)
        self.library.act(*map(np.ctypeslib.as_ctypes, (reading, self.action)))
        return self.action.copy()

    def microseconds(self) -> float:
        """The mean processor time of a step, on the readings so far."""
        readings, action = map(np.ctypeslib.as_ctypes, (np.array(self.readings), self.action))
        began = time.process_time()
        for _ in range(REPLAYS):
            self.library.replay(readings, len(readings), action)
        return 1e6 * (time.process_time() - began) / (REPLAYS * len(readings))


def compare(plant: Plant, model: latent_ssm.LatentSSM, folder: Path) -> list[str]:
    """One row of the table. Both hold the plant's first goal through a step in its load."""
    goal = {name: values[0] for name, values in plant.goals.items()}
    low, high = np.transpose(list(plant.inputs.values()))
    columns = [list(plant.outputs).index(name) for name in goal]
    ours = Compiled(latent_ssm.LQR(model, goal, low, high), folder)
    cost = latent_ssm.Planner(model, goal, low, high, horizon=HORIZON).cost
    prices = dict(zip(goal, cost.goal.slopes().diagonal() ** 2, strict=True))
    mine, peer = (
        play(plant, controller, [goal] * END, plant.load, seed=0)
        for controller in (ours, DoMpc(plant, prices, cost.move_prices, HORIZON))
    )
    misses = mine.outputs[SETTLED:, columns].mean(0) - list(goal.values())
    step, usual = ours.microseconds(), np.median(peer.milliseconds)
    return [
        str(model.state_size),
        f"{step:.2f}",
        f"{usual:.1f}",
        f"1/{1000 * usual / step:,.0f}",
        f"{np.max(np.abs(misses) / plant.ranges[columns]):.2%}",
        f"{ours.library.size():,}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--plants", nargs="+", choices=list(PLANTS), default=list(PLANTS))
    add("--steps", type=int, help="as given to control_rigs")
    add("--models", type=Path, default=Path("runs/benchmarks/rigs"), help="its --output")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("|", " | ".join(COLUMNS), "|\n|", " | ".join(["---"] * len(COLUMNS)), "|")
    for name in arguments.plants:
        run = arguments.models / f"{name}-{arguments.steps or 'default'}"
        model = latent_ssm.load(run)
        with tempfile.TemporaryDirectory() as folder:
            print("|", " | ".join([name, *compare(PLANTS[name], model, Path(folder))]), "|")


if __name__ == "__main__":
    main()
