"""Which windows each step sees. They follow from the seed and the step alone."""

import numpy as np
import torch
from torch import Tensor

from latent_ssm.config import Stage
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.model.api import LatentSSM
from latent_ssm.training import parallel
from latent_ssm.training.pool import Batch, Pool, pool_capacity, sample_stretches

POOL_STEPS = 2000  # before data larger than a pool moves on to the next
VALIDATION_WINDOWS = 512


class Feed:
    """The pools of one split. `room` is the most observations that a window may take."""

    pool: Pool
    starts: Tensor  # the rows of the pool at which this stage's windows can start

    def __init__(self, model: LatentSSM, data: Trajectories, room: int, share: float = 1.0) -> None:
        self.model, self.data, self.share = model, data, share
        plan = model.architecture
        self.most_horizon = max(1, (room - 1) // round(plan.knot_dt / plan.dt) + 1 - plan.knots)
        self.holds: tuple[int, ...] = ()  # all that the present pool depends on

    def length(self, stage: Stage) -> int:
        """Knots in a window. Horizons are stated for a history of 4, and grow with it."""
        if not stage.horizon:
            return self.model.encoder.span
        knots = self.model.architecture.knots
        return knots + min(self.most_horizon, max(stage.horizon, round(stage.horizon * knots / 4)))

    def start(self, stage: Stage) -> None:
        self.stage, self.for_decoder = stage, "decoder" in stage.trains
        capacity = int(self.share * pool_capacity(self.model, self.data, self.for_decoder))
        window = self.length(stage) * self.model.architecture.stride
        self.usable = self.data.select(self.data.spans[self.data.lengths >= self._least_rows()])
        self.capacity, self.piece = max(capacity, 2 * window), max(512, 8 * window)
        self.rotates = self.usable.lengths.sum() > self.capacity
        self.new_stage = True

    def _least_rows(self) -> int:
        return min(self.model.history + 1, int(np.median(self.data.lengths)))

    def refresh(self, step: int) -> bool:
        """Make `pool` the one for this step. True if its tensors are not those of the last."""
        turn = step // POOL_STEPS
        due = (self.for_decoder, *((turn, self.capacity, self.piece) if self.rotates else ()))
        if due == self.holds and not self.new_stage:
            return False
        if due != self.holds:
            seed = [self.model.config.seed, turn]
            rows = sample_stretches(self.usable, self.capacity, self.piece, seed)
            self.pool, self.holds = Pool(self.model, rows, self.for_decoder), due
        self.pool.codes, self.new_stage = None, False
        if "encoder" not in self.stage.trains or not self.model.learned_streams:
            self.pool.freeze()
        self.knots = min(self.length(self.stage), int(self.pool.steps_left.max()) + 1)
        self.starts = self.pool.starts(self.knots)
        return True

    def draw(self, step: int) -> Tensor:
        """The rows of the pool at which this process's windows start."""
        rng = np.random.default_rng([self.model.config.seed, step])
        chosen = torch.from_numpy(rng.integers(len(self.starts), size=self.stage.batch_size))
        return parallel.own_rows(self.starts[chosen]).to(self.pool.device, non_blocking=True)

    def spread(self, count: int = VALIDATION_WINDOWS) -> Batch:
        """Windows spaced evenly over the pool."""
        if self.pool.codes is None:  # keep a batch of frames within memory
            values = self.knots * sum(rows[0].numel() for rows in self.pool.prepared)
            count = min(count, max(16, (1 << 23) // values))
        starts = self.starts[:: -(-len(self.starts) // count)]
        return self.pool.batch(starts.to(self.pool.device), self.knots)
