"""jax-sysid, told the order: a linear model, then a network added to both of its equations."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax_sysid.models import LinearModel, Model

from latent_ssm import Trajectories

UNITS, PROBE = 16, 40
GAIN = 0.1  # of the networks, so that a first step does not make the model run away
LINEAR_SHARE = 0.25  # of the time


def _next_state(x: Any, u: Any, params: Any) -> Any:  # jax-sysid passes these by name
    a, b, _, _, first, bias, last = params[:7]
    return a @ x + b @ u + GAIN * last @ jnp.tanh(first @ jnp.concatenate([x, u]) + bias)


def _output(x: Any, u: Any, params: Any) -> Any:
    (c, d), (first, bias, last) = params[2:4], params[7:]
    return c @ x + d @ u + GAIN * last @ jnp.tanh(first @ jnp.concatenate([x, u]) + bias)


def _fit_until(model: Any, records: Any, deadline: float, clock: Callable[[], float]) -> None:
    """L-BFGS-B takes a count of iterations, so two short runs measure how many there is time for.

    Its line search often fails at a linear model's minimum, so a few steps of Adam come first.
    """

    def fit(iterations: int, adam: int = 0) -> float:
        began = clock()
        options = {"adam_eta": 1e-4, "adam_epochs": adam, "memory": 100, "iprint": -1}
        model.optimization(lbfgs_epochs=iterations, **options)
        model.fit(*records)
        return clock() - began

    fit(1, adam=20)
    compiling, before = fit(1), np.inf
    each = max(fit(PROBE) - compiling, 0.01) / PROBE
    while (left := int((deadline - clock() - compiling) / each)) > PROBE and model.Jopt < before:
        before = (1 - 1e-4) * model.Jopt
        fit(left)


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
        self.model.loss(rho_x0=settings["penalty"], rho_th=settings["penalty"])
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
