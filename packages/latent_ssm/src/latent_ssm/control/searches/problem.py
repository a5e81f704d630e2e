"""What a search is given, and what it gives back."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latent_ssm.control.constraints import Limits, OutputLimits
from latent_ssm.estimation.dynamics import Dynamics
from latent_ssm.estimation.observer import Load


class Plan(NamedTuple):
    actions: np.ndarray  # [H, m]
    states: np.ndarray  # [H, D], after each
    codes: np.ndarray  # [H, Q]
    limited: np.ndarray  # [H, n], as `OutputLimits.measure` gives them


@dataclass(frozen=True)
class Problem:
    dynamics: Dynamics
    limits: Limits
    output_limits: OutputLimits
    state: np.ndarray  # [D], now
    load: Load
    last_action: np.ndarray  # [m]
    now: float  # seconds from the first call of `act`
    since: float  # seconds that the first move may count on, for its rate
    step_seconds: float

    def times(self, steps: int) -> np.ndarray:
        """[H]: when each action of a plan ends."""
        return self.now + self.step_seconds * np.arange(1, steps + 1)

    def move_seconds(self, steps: int) -> np.ndarray:
        """[H]: from the action before to each action of a plan."""
        return np.append(self.since, np.full(steps - 1, self.step_seconds))

    def allowed(self, plans: np.ndarray) -> np.ndarray:
        return self.limits.clip(plans, self.last_action, self.move_seconds(plans.shape[-2]))

    def step(self, states: Tensor, actions: Tensor) -> Tensor:
        """[N, D], with the load."""
        drift = torch.from_numpy(self.load.drift * self.step_seconds).float()
        return self.dynamics.step(self.step_seconds)(states, actions) + drift

    def output(self, states: Tensor, actions: Tensor) -> Tensor:
        """[..., Q], with the load. A reading is taken under the action that led up to it."""
        bias = torch.from_numpy(self.load.bias).float()
        return self.dynamics.model.output(states, actions) + bias
