"""jax-sysid, told the order: a linear model, then a network added to both of its equations."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax_sysid.models import LinearModel, Model

from latent_ssm import Trajectories

UNITS, PROBE = 16, 40
GAIN = 0.1  # of the networks, so that a first step does not make the model run away
ADAM_RATES = (1e-4, 1e-3, 1e-2)
LINEAR_SHARE = 0.25  # of the time


def _next_state(x: Any, u: Any, params: Any) -> Any:  # jax-sysid passes these by name
    a, b, _, _, first, bias, last = params[:7]
    return a @ x + b @ u + GAIN * last @ jnp.tanh(first @ jnp.concatenate([x, u]) + bias)


def _output(x: Any, u: Any, params: Any) -> Any:
    (c, d), (first, bias, last) = params[2:4], params[7:]
    return c @ x + d @ u + GAIN * last @ jnp.tanh(first @ jnp.concatenate([x, u]) + bias)


def _fit_until(model: Any, records: Any, deadline: float, clock: Callable[[], float]) -> None:
    """L-BFGS-B takes a count of iterations, so two short runs measure how many there is time for.

    Where its line search fails before the deadline, steps of Adam move it on, until those fail too.
    """

    def fit(iterations: int, adam: int = 0, rate: float = 0) -> float:
        began = clock()
        options = {"adam_eta": rate, "adam_epochs": adam, "memory": 100, "iprint": -1}
        model.optimization(lbfgs_epochs=iterations, **options)
        model.fit(*records)
        return clock() - began

    fit(1)
    compiling, failures = fit(1), 0
    each = max(fit(0, PROBE, ADAM_RATES[0]) - compiling, 0.01) / PROBE
    while (left := int((deadline - clock() - 2 * compiling) / each)) > PROBE:
        before, adam = model.Jopt, min(left // 4, 200) * bool(failures)
        fit(left - adam, adam, ADAM_RATES[failures - 1])
        failures = 1 if model.Jopt < 0.999 * before else failures + 1
        if failures > len(ADAM_RATES):
            return


class JaxSysid:
    def __init__(
        self,
        data: Trajectories,
        settings: dict[str, Any],
        seed: int,
        seconds: float,
        clock: Callable[[], float],
    ) -> None:
        began, order, self.history = clock(), settings["order"], settings["history"]
        episodes = [data[index] for index in range(0, len(data), settings.get("every", 1))]
        outputs = [episode.observations[:-1] for episode in episodes]
        inputs = [episode.actions for episode in episodes]
        (self.y_mean, self.y_scale), (self.u_mean, self.u_scale) = (
            (np.concatenate(parts).mean(0), np.concatenate(parts).std(0))
            for parts in (outputs, inputs)
        )
        records = (
            [(values - self.y_mean) / self.y_scale for values in outputs],
            [(values - self.u_mean) / self.u_scale for values in inputs],
        )
        sizes = order, len(self.y_mean), len(self.u_mean)
        linear = LinearModel(*sizes, feedthrough=True, seed=seed)
        linear.loss(rho_x0=settings["penalty"], rho_th=settings["penalty"])
        _fit_until(linear, records, began + LINEAR_SHARE * seconds, clock)
        rng, width, networks = np.random.default_rng(seed), order + sizes[2], []
        for size in sizes[:2]:
            networks += [rng.normal(size=(UNITS, width)) / np.sqrt(width), rng.normal(size=UNITS)]
            networks.append(np.zeros((size, UNITS)))
        self.model = Model(*sizes, state_fcn=_next_state, output_fcn=_output)
        self.model.init(params=[*linear.params, *networks], x0=linear.x0)
        # A trial step that runs away would otherwise end the line search.
        reach = 5 * np.abs(linear.predict(np.zeros(order), records[1][0])[1]).max()
        self.model.loss(rho_x0=settings["penalty"], rho_th=settings["penalty"], xsat=reach)
        _fit_until(self.model, records, began + seconds, clock)

    def predict(
        self, observations: np.ndarray, actions: np.ndarray, future_actions: np.ndarray
    ) -> np.ndarray:
        inputs = np.concatenate([actions, future_actions, future_actions[:, -1:]], 1)
        forecasts = []
        for y, u in zip(observations, (inputs - self.u_mean) / self.u_scale, strict=True):
            given = u[: len(y)], (y - self.y_mean) / self.y_scale
            start = self.model.learn_x0(*given, rho_x0=1e-4, RTS_epochs=10, verbosity=False)
            forecasts.append(np.asarray(self.model.predict(start, u)[0])[len(y) :])
        return np.stack(forecasts) * self.y_scale + self.y_mean
