"""Fit the equations of two cascaded tanks to the public benchmark, and score its test record.

python examples/tanks_physics.py dataBenchmark.csv [--remainder] [-o RUN]

The data is by Schoukens, Mattsson, Wigren and Noël: doi:10.4121/12960104, CC BY-SA 4.0.
"""

import argparse

import numpy as np
import pandas as pd
import torch
from torch import nn

import latent_ssm

GIVEN = 50  # samples of the test record that may set the state
BRIM = 10.0  # of the upper tank, which has no sensor and so no unit of its own


class Tanks(nn.Module):
    """A pump fills the upper tank, which drains into the lower. Part of any overflow does too."""

    initial_state = (5.0, 5.0)  # the lower level, which is measured, and then the upper

    def __init__(self):
        super().__init__()
        first = {"pump": 0.05, "upper_outlet": 0.15, "inflow": 0.15, "lower_outlet": 0.05}
        first |= {"caught": 0.5, "pump_offset": 0.5, "sensor_offset": 0.5, "exponent": 0.5}
        for name, value in first.items():
            self.register_parameter(name, nn.Parameter(torch.tensor(value)))

    def forward(self, state, inputs):
        lower, upper = state.unbind(-1)
        head = (upper.clamp(min=0.01) / BRIM) ** self.exponent  # 0.5 by Torricelli's law
        depth = (lower - self.sensor_offset).clamp(min=0.01)
        overflow = 0.25 * nn.functional.softplus(upper - BRIM, beta=4)
        filling = self.pump * (inputs[..., 0] - self.pump_offset) - self.upper_outlet * head
        draining = self.inflow * head - self.lower_outlet * depth.sqrt()
        return torch.stack([draining + self.caught * overflow, filling - overflow], -1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("--remainder", action="store_true", help="add a learned term")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-o", "--output", help="a folder for the run and its report")
    arguments = parser.parse_args()
    table = pd.read_csv(arguments.table)
    training, test = (
        latent_ssm.Trajectories.from_arrays(
            table[[f"y{part}"]].to_numpy()[None],
            table[[f"u{part}"]].to_numpy()[None, :-1],
            dt=4.0,
            columns=["level"],
            input_columns=["pump"],
        )
        for part in ("Est", "Val")
    )
    config = latent_ssm.Config(remainder=arguments.remainder, seed=arguments.seed)
    model = latent_ssm.train(training, config, physics=Tanks(), out=arguments.output)
    for row in model.metrics["physics"]:
        print(f"{row['name']:<14} {row['value']:8.4f} ± {row['standard_error'] or np.inf:.2g}")

    levels, volts = test[0].observations[None], test[0].actions[None]
    forecast = model.predict(levels[:, :GIVEN], volts[:, : GIVEN - 1], volts[:, GIVEN - 1 :])
    print(f"Test RMSE: {np.sqrt(np.mean((forecast - levels[:, GIVEN:]) ** 2)):.3f} V")
    if arguments.output:
        latent_ssm.write_report(
            model, latent_ssm.evaluate(model, test), f"{arguments.output}/report.html"
        )


if __name__ == "__main__":
    main()
