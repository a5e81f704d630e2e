"""do-mpc, given a plant's true equations and its true state."""

import warnings

import casadi
import numpy as np

from benchmarks.control_plants import Plant

with warnings.catch_warnings(action="ignore"):  # about its optional features
    import do_mpc


class DoMpc:
    """A step costs `prices` times the squared errors, plus `move_prices` times the squared moves.

    The model is the plant's own discrete step, which is quicker than do-mpc's collocation.
    """

    def __init__(
        self,
        plant: Plant,
        prices: dict[str, float],
        move_prices: np.ndarray,
        horizon: int = 30,
        high: dict[str, float] | None = None,
    ) -> None:
        model = do_mpc.model.Model("discrete")
        x = model.set_variable("_x", "x", (len(plant.first_state), 1))
        u = model.set_variable("_u", "u", (len(plant.inputs), 1))
        model.set_variable("_p", "goal", (len(prices), 1))
        model.set_rhs("x", casadi.vertcat(*plant.advance(x, u)))
        model.setup()
        self.mpc = mpc = do_mpc.controller.MPC(model)
        mpc.settings.n_horizon, mpc.settings.t_step = horizon, plant.dt
        mpc.settings.store_lagr_multiplier, mpc.settings.use_terminal_bounds = False, True
        mpc.settings.supress_ipopt_output()
        cost = sum(
            price * (model.x["x"][plant.outputs[name]] - model.p["goal"][index]) ** 2
            for index, (name, price) in enumerate(prices.items())
        )
        mpc.set_objective(lterm=cost, mterm=cost)
        mpc.set_rterm(u=move_prices)
        low, most = np.transpose(list(plant.inputs.values()))
        mpc.bounds["lower", "_u", "u"], mpc.bounds["upper", "_u", "u"] = low, most
        ceiling = np.full(len(plant.first_state), np.inf)
        for name, limit in (high or {}).items():
            ceiling[plant.outputs[name]] = limit
        mpc.bounds["upper", "_x", "x"] = ceiling
        self._names, self._parameters = list(prices), mpc.get_p_template(1)
        mpc.set_p_fun(lambda _: self._parameters)
        mpc.setup()
        mpc.x0, mpc.u0 = plant.first_state, np.clip(0, low, most)
        mpc.set_initial_guess()

    def set_goal(self, goal: dict[str, float]) -> None:
        self._parameters["_p", 0, "goal"] = [goal[name] for name in self._names]

    def act(self, state: np.ndarray) -> np.ndarray:
        return self.mpc.make_step(state[:, None])[:, 0]
