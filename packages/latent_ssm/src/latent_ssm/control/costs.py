"""What is wanted. Every cost scores rollouts, and `Tracking` has a least-squares form too."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from latent_ssm.control import checks
from latent_ssm.control.detours import Detours
from latent_ssm.control.goals import Goal
from latent_ssm.errors import ControlError
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.arguments import Values

SMOOTHNESS = 0.01  # the price of changing an input as much as the data does in a step
SPEEDING = 20.0  # the price of a step at twice the speeds that the data shows


class Rollouts(NamedTuple):
    states: Tensor  # [N, H, D]
    codes: Tensor  # [N, H, Q]
    actions: Tensor  # [N, H, m], that led to them
    times: np.ndarray  # [H], in seconds from the first call of `act`


class Cost(Protocol):
    def __call__(self, rollouts: Rollouts) -> Tensor:
        """[N]"""


class Tracking:
    """Follow a goal's targets, which are `dt` apart.

    As least squares, a step costs `weights` [k] times the squared errors of the goal's features,
    plus `move_prices` [m] times the squared changes of the inputs in the user's units.
    """

    def __init__(
        self,
        model: LatentSSM,
        goal: Goal,
        dt: float,
        weights: Mapping[str, float] | None = None,
        move_weights: Values = None,
        detours: bool = False,
    ) -> None:
        self.goal, self.weights, self._dt = goal, goal.weights(weights), dt
        mapped = detours and len(goal.targets) == 1 and "roadmap.links" in model.samples
        self._detours = Detours(model, goal, self.weights) if mapped else None
        # The model is untrained for inputs that are rougher than the data's.
        scale = model.actions.scale
        changes = model.samples["validation_actions"].diff(dim=1).square().mean((0, 1)).sqrt()
        usual = changes.clamp(0.1 * scale, scale).double().numpy()
        factors = checks.per_input(model, "move_weights", move_weights, np.ones(len(usual)))
        if (factors < 0).any():
            raise ControlError(f"move_weights is {move_weights!r}; expected 0 or more.")
        self.move_prices = (
            SMOOTHNESS * factors / usual**2 * (not model.description.actions.discrete)
        )
        # It is as untrained at higher speeds, and a wide search would exploit its errors there.
        self._velocities = model.layout.velocities
        speeds = model.samples["states"][:, self._velocities].abs().sort(0).values
        self._top_speeds = speeds[int(0.995 * (len(speeds) - 1))].clamp(min=1e-3)

    def targets(self, times: np.ndarray) -> np.ndarray:
        """[H, k]. The last is held."""
        rows = (times / self._dt).round().clip(max=len(self.goal.targets) - 1)
        return self.goal.targets[rows.astype(int)]

    def distances(self, states: Tensor, codes: Tensor, times: np.ndarray) -> np.ndarray:
        """[..., H], in spreads of the data, for states [..., H, D] and their coordinates."""
        features = self.goal.features(states, codes).numpy()
        straight = np.sqrt(np.square(features - self.targets(times)) @ self.weights)
        if self._detours is None:
            return straight
        return straight + np.fmax(self._detours(features, codes.numpy()) - straight, 0)

    def __call__(self, rollouts: Rollouts) -> Tensor:
        """For a search that samples. Unsquared distances keep pulling near the target, and late
        steps count most, so that a plan may first move away."""
        states, codes, actions, times = rollouts
        distances = self.distances(states, codes, times)
        moves = np.square(np.diff(actions.numpy(), axis=1)).sum(1) @ self.move_prices
        speeding = (states[..., self._velocities].abs() / self._top_speeds - 1).relu().sum((1, 2))
        costs = distances @ np.linspace(0.2, 1, len(times)) + moves
        return torch.from_numpy(costs) + SPEEDING * speeding


class UserCost:
    """A function of states [N, H, D] and actions [N, H, m] that returns [N] or [N, H]."""

    def __init__(self, model: LatentSSM, function: Callable[[Tensor, Tensor], Values]) -> None:
        if not callable(function):
            raise ControlError(f"cost is {function!r}; expected a function of states and actions.")
        self._function, self._dtype = function, model.action_low.dtype

    def __call__(self, rollouts: Rollouts) -> Tensor:
        actions = rollouts.actions.to(self._dtype, copy=True)
        costs = torch.as_tensor(self._function(rollouts.states, actions)).double()
        if costs.shape not in (actions.shape[:1], actions.shape[:2]):
            raise ControlError(
                f"cost returned shape {tuple(costs.shape)}; expected ({len(actions)},), or "
                f"{tuple(actions.shape[:2])} with one cost for each step."
            )
        return costs.reshape(len(actions), -1).sum(1)
