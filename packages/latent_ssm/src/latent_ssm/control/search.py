"""Improve a sequence of actions by sampling around it."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

Score = Callable[[Tensor], Tensor]  # plans [N, H, m] -> costs [N]

CORRELATIONS = (0.0, 0.6, 0.9, 0.98)  # between one step's noise and the next's
# Noise sizes, as powers of ten of the action range. Fine ones hold a goal, coarse ones find a way.
CONTINUOUS_DECADES = (-3.5, -0.2)
DISCRETE_DECADES = (-0.7, 0.5)
ELITES = (2, 4, 8, 16)


@functools.cache
def _smoothers(steps: int) -> Tensor:
    """[len(CORRELATIONS), H, H]: each turns white noise into a first-order process."""
    lags = (torch.arange(steps)[:, None] - torch.arange(steps)).abs()
    return torch.linalg.cholesky(torch.tensor(CORRELATIONS)[:, None, None] ** lags)


class Search:
    """Plans are [H, m], within `low` and `high`, or one-hot if `discrete`."""

    def __init__(self, low: Tensor, high: Tensor, discrete: bool, candidates: int) -> None:
        self.low, self.high, self.discrete = low, high, discrete
        self.generator = torch.Generator()
        each = -(-candidates // len(CORRELATIONS))
        sizes = torch.logspace(*(DISCRETE_DECADES if discrete else CONTINUOUS_DECADES), each)
        self.sizes = sizes[:, None, None] * (1 if discrete else high - low)

    def allowed(self, plans: Tensor) -> Tensor:
        if self.discrete:
            return torch.nn.functional.one_hot(plans.argmax(-1), plans.shape[-1]).float()
        return plans.clamp(self.low, self.high)

    def improve(self, plan: Tensor, score: Score, iterations: int, coarse: bool = False) -> Tensor:
        """A plan that is no worse. One whose cost is not finite never wins.

        A `coarse` search saves time by leaving out the finer half of the noise.
        """
        kept, sizes = plan[None], self.sizes[coarse * len(self.sizes) // 2 :]
        for _ in range(iterations):
            white = torch.randn(
                len(CORRELATIONS), len(sizes), *plan.shape, generator=self.generator
            )
            noise = torch.einsum("cij,cnjm->cnim", _smoothers(len(plan)), white) * sizes
            plans = self.allowed(torch.cat([kept, plan + noise.flatten(0, 1)]))
            costs = score(plans).nan_to_num(torch.inf, torch.inf, torch.inf)
            ranked = plans[costs.argsort(stable=True)]
            # Means of the best cancel much of their noise. They are scored in the next round.
            plan = ranked[0]
            kept = torch.stack([plan, *(ranked[:count].mean(0) for count in ELITES)])
        return plan
