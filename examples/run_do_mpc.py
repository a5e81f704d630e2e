"""Model predictive control by do-mpc, on a learned model and without torch.

    latent-ssm export runs/oven --format casadi
    python examples/run_do_mpc.py runs/oven/casadi temp 55

It steers one sensor to a goal, with every input, within the ranges of the data. The model's own
step stands in for the machine, and do-mpc is given its state. On a rig, get the state from
encoder.casadi or from do-mpc's estimators.
"""

import argparse
import json
import warnings
from pathlib import Path

import casadi
import numpy as np

with warnings.catch_warnings(action="ignore"):  # about its optional features
    import do_mpc
casadi.GlobalOptions.setNumpyMode(-1)  # do-mpc expects NumPy to treat CasADi's values as of old


def controller(ode, output, about, sensor, goal, horizon=30):
    model = do_mpc.model.Model("continuous")
    x = model.set_variable("_x", "x", (about["state_size"], 1))
    u = model.set_variable("_u", "u", (len(about["action_names"]), 1))
    model.set_rhs("x", ode(x, u))
    model.set_expression("error", output(state=x, action=u)["sensors"][sensor] - goal)
    model.setup()

    mpc = do_mpc.controller.MPC(model)
    mpc.settings.n_horizon, mpc.settings.t_step = horizon, about["dt"]
    mpc.settings.supress_ipopt_output()
    low, high = np.array(about["action_low"]), np.array(about["action_high"])
    mpc.bounds["lower", "_u", "u"], mpc.bounds["upper", "_u", "u"] = low, high
    # The states are of about unit size, which gives the sensor's scale.
    slopes = output.factory("slopes", ["state", "action"], ["jac:sensors:state"])
    scale = np.linalg.norm(slopes(0, low).full()[sensor])
    mpc.set_objective(lterm=(model.aux["error"] / scale) ** 2, mterm=casadi.DM(0))
    mpc.set_rterm(u=1 / (high - low) ** 2)
    mpc.setup()
    mpc.u0 = (low + high) / 2
    mpc.set_initial_guess()
    return mpc


def run(folder, name, goal, steps):
    """Yields the time, the sensor's reading and the action at each step."""
    about = json.loads((folder / "model.json").read_text())
    if name not in about["sensor_names"]:
        raise SystemExit(f"There is no sensor {name!r}; expected one of {about['sensor_names']}.")
    ode, step, output = (
        casadi.Function.load(str(folder / f"{file}.casadi")) for file in ("ode", "step", "output")
    )
    sensor, state = about["sensor_names"].index(name), np.zeros((about["state_size"], 1))
    mpc = controller(ode, output, about, sensor, goal)
    for k in range(steps):
        action = mpc.make_step(state)
        reading = output(state=state, action=action)["sensors"][sensor]
        yield k * about["dt"], float(reading), action.ravel()
        state = step(state, action).full()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("sensor")
    parser.add_argument("goal", type=float)
    parser.add_argument("--steps", type=int, default=60)
    given = parser.parse_args()
    for seconds, reading, action in run(given.folder, given.sensor, given.goal, given.steps):
        print(f"{seconds:8g} s  {given.sensor} {reading:<10.5g} inputs {action.round(4).tolist()}")
