"""LeWM under the planner's own sampling search, with the same terms in its cost.

It has no filter, load estimate or Gauss-Newton step, since its state has hundreds of numbers.
"""

from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from latent_ssm import Trajectories
from latent_ssm.control.costs import SMOOTHNESS, SPEEDING, Rollouts
from latent_ssm.control.searches.sampling import Sampling

if TYPE_CHECKING:  # its source is fetched, and only the tasks that use it need that
    from benchmarks.peers.lewm import LeWM

PAIRS = 2048
CANDIDATES, ROUNDS = 256, 3


class Trained(NamedTuple):
    lewm: "LeWM"
    spread: float  # of its embeddings
    top_speed: float
    usual_move: float  # of the action


def measured(lewm: "LeWM", data: Trajectories) -> Trained:
    starts = data.window_starts(3)
    rows = starts[:: 1 + len(starts) // PAIRS, None] + np.arange(2)
    codes = lewm.embed(torch.as_tensor(data.streams[lewm.stream.name][:][rows]))
    return Trained(
        lewm,
        spread=float(codes[:, 0].var(0).sum().sqrt()),
        top_speed=float(codes.diff(dim=1).norm(dim=-1).quantile(0.995)),
        usual_move=float(np.diff(data.actions[rows], axis=1).std()),
    )


class LewmPlanner:
    """Takes the place of both `Planner` and the `Problem` that it hands to a search."""

    output_limits = SimpleNamespace(measure=lambda states, _: states[..., :0], excess=np.abs)

    def __init__(
        self,
        trained: Trained,
        goal: np.ndarray,
        low: float = -1.0,
        high: float = 1.0,
        *,
        horizon: int = 30,
        seed: int = 0,
    ) -> None:
        self.lewm, self._spread, self._top_speed, self._usual_move = trained
        self._goal = self.lewm.embed(torch.as_tensor(goal)[None, None])[0, 0]
        ends = {"low": np.array([low]), "high": np.array([high])}
        self.limits = SimpleNamespace(discrete=False, commanded=np.array([True]), **ends)
        self._search, self._plan = Sampling(CANDIDATES, seed), np.zeros((horizon, 1))
        self._frames: list[np.ndarray] = []
        self._actions = [np.zeros(1, np.float32)] * (self.lewm.history - 1)

    def act(self, frame: np.ndarray) -> np.ndarray:
        self._frames = [*(self._frames or [frame] * self.lewm.history)[1:], frame]
        history = (torch.as_tensor(np.array(x))[None] for x in (self._frames, self._actions))
        self.state = self.lewm.encode(*history)[0].numpy()
        shifted = np.concatenate([self._plan[1:], self._plan[-1:]])
        plan = self._search.improve(self, self._cost, shifted, ROUNDS)
        self._plan = shifted if plan is None else plan.actions
        self._actions = [*self._actions[1:], self._plan[0].astype(np.float32)]
        return self._actions[-1]

    def times(self, steps: int) -> np.ndarray:
        return np.arange(steps)

    def allowed(self, plans: np.ndarray) -> np.ndarray:
        return plans.clip(self.limits.low, self.limits.high)

    def step(self, states: Tensor, actions: Tensor) -> Tensor:
        return self.lewm.rollout(states, actions[:, None].float())[:, 0]

    def output(self, states: Tensor, actions: Tensor) -> Tensor:
        return self.lewm.newest(states)

    def _cost(self, rollouts: Rollouts) -> Tensor:
        """A speed is the distance between one embedding and the next."""
        codes, now = rollouts.codes, self.lewm.newest(torch.from_numpy(self.state))
        distances = (codes - self._goal).norm(dim=-1) / self._spread
        speeds = codes.diff(dim=1, prepend=now.expand(len(codes), 1, -1)).norm(dim=-1)
        moves = (rollouts.actions.diff(dim=1) / self._usual_move).square().sum((1, 2))
        speeding = (speeds / self._top_speed - 1).relu().sum(1)
        lateness = torch.linspace(0.2, 1, codes.shape[1])
        return distances @ lateness + SMOOTHNESS * moves + SPEEDING * speeding
