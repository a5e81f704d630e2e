"""Split the data, and choose the windows of each step from the seed and the step alone."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latent_ssm.config import Config, Stage
from latent_ssm.data import missing, splits
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.errors import DataError
from latent_ssm.identification.timescales import LEAST_LAGS
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.encoders.base import ENCODERS
from latent_ssm.model.reading import sample_stretches
from latent_ssm.training import parallel
from latent_ssm.training.pool import Batch, Pool, pool_capacity

POOL_STEPS = 2000  # before data larger than a pool moves on to the next
SMALL_BYTES = 32 << 20
VALIDATION_WINDOWS = 512
VALIDATION_POOL = 0.25  # of the training pool's size


class Split(NamedTuple):
    training: Trajectories
    validation: Trajectories


def unbroken(data: Trajectories, config: Config, history: int = 0) -> Trajectories:
    """`data` cut at gaps in time, and wherever a history could hold no reading of a sensor."""
    if silence := missing.usual_silence(data):
        history = history or (config.history or 0) * (config.stride or 1)
        joint = config.encoder in ENCODERS and ENCODERS[config.encoder].joint  # it needs them all
        data = missing.without_silences(data, 0 if joint else history - 1 if history else silence)
    return splits.split_at_gaps(data)


def split(data: Trajectories, config: Config, history: int = 0) -> Split:
    """Each stretch of both parts is longer than `history`, or than the least that may be chosen."""
    if not isinstance(data, Trajectories):
        raise DataError(
            f"data is a {type(data).__name__}; expected Trajectories, from load or from_arrays."
        )
    least = max(3, (history or (config.history or LEAST_LAGS) * (config.stride or 1)) + 1)
    whole = unbroken(data, config, history)
    if len(whole) and whole.lengths.max() >= least:
        training, validation = splits.split(whole, config.validation_fraction, least)
        if len(training) and len(validation):
            return Split(training, validation)
    raise DataError(
        f"The episodes are too short: the longest has {whole.lengths.max(initial=0)} observations. "
        f"Training needs two episodes of {least}, or one of {2 * least}."
    )


def longest_window(data: Trajectories) -> int:
    """The observations that a window may take, leaving a choice of windows in most of the data."""
    typical = int(np.median(np.repeat(data.lengths, data.lengths)))
    return min(typical, max(3 * typical // 4, 2 * LEAST_LAGS))


class Feed:
    """The pools of one part of the data. Each takes `share` of the most that one may."""

    pool: Pool
    starts: Tensor  # the rows of the pool at which this stage's windows can start
    length: int  # of those windows, in observations a stride apart

    def __init__(self, model: LatentSSM, data: Trajectories, share: float = 1.0) -> None:
        self.model, self.data, self.share = model, data, share
        timing = model.timing
        strides = (longest_window(data) - 1) // round(timing.stride_dt / timing.dt)
        self.most_horizon = max(1, strides + 1 - timing.lags)
        self.holds: tuple[int, ...] = ()  # all that the present pool depends on
        self.small: dict[tuple[int, ...], Pool] = {}  # spares reading frames again after a decoder

    def _length_for(self, stage: Stage) -> int:
        """Horizons are stated for a history of 4, and grow with it."""
        if not stage.horizon:
            return self.model.span
        lags = self.model.timing.lags
        return lags + min(self.most_horizon, max(stage.horizon, round(stage.horizon * lags / 4)))

    def start(self, stage: Stage) -> None:
        self.stage, self.for_decoder = stage, "decoder" in stage.trains
        capacity = int(self.share * pool_capacity(self.model, self.data, self.for_decoder))
        window = self._length_for(stage) * self.model.timing.stride
        least = min(self.model.history + 1, int(np.median(self.data.lengths)))
        self.usable = self.data.select(self.data.spans[self.data.lengths >= least])
        self.capacity, self.piece = max(capacity, 2 * window), max(512, 8 * window)
        self.rotates = self.usable.lengths.sum() > self.capacity
        self.new_stage = True

    def refresh(self, step: int) -> bool:
        """Make `pool` the one for this step. True if its tensors are not those of the last."""
        turn = step // POOL_STEPS
        due = (self.for_decoder, *((turn, self.capacity, self.piece) if self.rotates else ()))
        if due == self.holds and not self.new_stage:
            return False
        if due != self.holds:
            seed = [self.model.config.seed, turn]
            rows = sample_stretches(self.usable, self.capacity, self.piece, seed)
            if self.holds:
                del self.pool  # or two would be held at once
            self.pool = self.small.get(due) or Pool(self.model, rows, self.for_decoder)
            if not self.for_decoder and sum(x.nbytes for x in self.pool.prepared) < SMALL_BYTES:
                self.small = {due: self.pool}
            self.holds = due
        self.pool.codes, self.new_stage = None, False
        if "encoder" not in self.stage.trains or not self.model.learned_streams:
            self.pool.freeze()
        self.length = min(self._length_for(self.stage), int(self.pool.steps_left.max()) + 1)
        self.starts = self.pool.starts(self.length)
        return True

    def draw(self, step: int) -> Tensor:
        """The rows of the pool at which this process's windows start."""
        rng = np.random.default_rng([self.model.config.seed, step])
        chosen = torch.from_numpy(rng.integers(len(self.starts), size=self.stage.batch_size))
        rows = parallel.own_rows(self.starts[chosen])
        if self.pool.device.type == "cuda":  # only pinned memory is kept until its copy is done
            return rows.pin_memory().to(self.pool.device, non_blocking=True)
        return rows.to(self.pool.device)

    def spread(self, count: int = VALIDATION_WINDOWS) -> Batch:
        """Windows spaced evenly over the pool."""
        if self.pool.codes is None:  # keep a batch of frames within memory
            values = self.length * sum(rows[0].numel() for rows in self.pool.prepared)
            count = min(count, max(16, (1 << 23) // values))
        starts = self.starts[:: -(-len(self.starts) // count)]
        return self.pool.batch(starts.to(self.pool.device), self.length)


def feeds_for(model: LatentSSM, parts: Split) -> tuple[Feed, Feed]:
    return Feed(model, parts.training), Feed(model, parts.validation, VALIDATION_POOL)
