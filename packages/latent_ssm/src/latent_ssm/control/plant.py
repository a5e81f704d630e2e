"""A model that stands in for the machine, so that a controller can be tuned before it meets one."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch

from latent_ssm.control.analysis import analyse
from latent_ssm.control.equilibria import equilibrium
from latent_ssm.errors import ControlError
from latent_ssm.estimation.dynamics import Dynamics
from latent_ssm.estimation.kalman import spread_axes
from latent_ssm.estimation.noise import fitted_noise
from latent_ssm.estimation.readings import on_cpu, one_action
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.arguments import Values


class ModelPlant(gym.Env[Any, Any]):
    """`plant` as the machine of `model`'s controller. With `noise`, it reads as its data did."""

    def __init__(self, plant: LatentSSM, model: LatentSSM, noise: bool = False) -> None:
        self.plant, self.dt = on_cpu(plant), model.dt
        if not plant.can_decode:
            raise ControlError("A run needs a decoder to be the plant. Train it with decoder=True.")
        found, due = (_channels(each) for each in (plant, model))
        if found != due:
            raise ControlError(
                f"The plant has the channels {found}; expected {due}, in that order."
            )
        description, self._dynamics = plant.description, Dynamics(self.plant)
        spaces = {s.name: gym.spaces.Box(-np.inf, np.inf, s.shape) for s in description.streams}
        self.observation_space = gym.spaces.Dict(dict(spaces))
        size, self._step = description.actions.size, self._dynamics.step(self.dt)
        self.action_space = (
            gym.spaces.Discrete(size)
            if description.actions.discrete
            else gym.spaces.Box(-np.inf, np.inf, (size,), np.float64)
        )
        silent = np.zeros((0, plant.spec.coordinates))
        self._noise = spread_axes(fitted_noise(self.plant).measurement.numpy()) if noise else silent

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Values, dict[str, Any]]:
        """At rest where `options` puts sensors or labels, or else at its most stable rest."""
        super().reset(seed=seed)
        rests = [equilibrium(self.plant, options)] if options else analyse(self.plant).equilibria
        start = np.append(rests[0].state, rests[0].action) if rests else self._dynamics.points[0]
        self._point = start
        return self._reading(), {"action": start[self._dynamics.size :]}

    def step(self, action: Values) -> tuple[Values, float, bool, bool, dict[str, Any]]:
        applied = one_action(self.plant, action)
        before = np.append(self._point[: self._dynamics.size], applied)
        self._point = np.append(self._dynamics.evaluate(self._step, before), applied)
        return self._reading(), 0.0, False, False, {}

    @torch.no_grad()
    def _reading(self) -> dict[str, np.ndarray]:
        noise = self.np_random.standard_normal(len(self._noise)) @ self._noise
        codes = torch.from_numpy(self._dynamics.evaluate(self.plant.output, self._point) + noise)
        streams = enumerate(self.plant.description.streams)
        return {s.name: self.plant.restore(codes.float(), i).numpy() for i, s in streams}


def _channels(model: LatentSSM) -> list[str]:
    streams = model.description.streams
    seen = [s.column_names if s.kind == "vector" else [f"{s.name} {s.shape}"] for s in streams]
    return [name for names in (*seen, model.description.actions.column_names) for name in names]
