"""Share the budget of minutes or steps among the stages, and keep the place in it."""

import math
import time
from collections.abc import Sequence

from pydantic import BaseModel

from latent_ssm.config import Config, Stage
from latent_ssm.files import Json

WARM_UP_STEPS = 30
LEAST_STAGE_STEPS = 500  # an epoch limit never cuts a stage shorter than this


class Position(BaseModel, ser_json_inf_nan="constants"):
    """All that a resumed run needs, apart from tensors."""

    stage: int = 0
    step: int = 0  # of the whole run
    stage_step: int = 0
    optimiser_step: int = 0
    seconds: float = 0.0
    stage_start: float = 0.0
    stage_seconds: float = math.inf
    stage_steps: float = math.inf
    checks: int = 0  # validations done in this stage
    best: float = math.inf
    recoveries: int = 0
    curves: list[Json] = []


class Schedule:
    def __init__(self, config: Config, stages: Sequence[Stage], started: float) -> None:
        self.config, self.stages, self.started = config, stages, started
        self.at = Position()
        self.began, self.first = self.now(), 0  # the time and the step from which speed is taken
        self.seconds = math.inf
        if config.minutes is not None:
            # The rest is for what follows the last stage: samples, the readout and saving.
            self.seconds = 60 * config.minutes - min(3.0, 0.1 * 60 * config.minutes)

    def resume(self, position: Position) -> None:
        self.at, self.started = position, time.monotonic() - position.seconds
        self.began, self.first = position.seconds, position.step

    def now(self) -> float:
        return time.monotonic() - self.started

    def begin_stage(self, windows: int, cost: int = 1) -> None:
        """Give the current stage its share of what is left, for data with this many windows."""
        at, stage = self.at, self.stages[self.at.stage]
        share = stage.share / sum(later.share for later in self.stages[at.stage :])
        at.stage_start, at.stage_seconds = at.seconds, share * max(1e-3, self.seconds - at.seconds)
        at.stage_steps = math.inf
        if self.config.steps is not None:
            at.stage_steps = math.ceil(round(share * (self.config.steps - at.step)) / cost)
        elif stage.epochs is not None:
            at.stage_steps = max(
                LEAST_STAGE_STEPS, round(stage.epochs * windows / stage.batch_size)
            )

    def end_stage(self) -> None:
        at = self.at
        at.stage, at.stage_step, at.optimiser_step, at.checks = at.stage + 1, 0, 0, 0

    @property
    def stage_done(self) -> float:
        """The share of the current stage that is done. On the clock, each gets at least a step."""
        at = self.at
        by_steps = at.stage_step / at.stage_steps if at.stage_steps else 1.0
        by_time = (at.seconds - at.stage_start) / at.stage_seconds if at.stage_step else 0.0
        return min(1.0, max(by_steps, by_time))

    @property
    def done(self) -> float:
        shares = [stage.share for stage in self.stages]
        return (sum(shares[: self.at.stage]) + shares[self.at.stage] * self.stage_done) / sum(
            shares
        )

    @property
    def seconds_left(self) -> float:
        by_clock = self.seconds - self.at.seconds
        if self.config.steps is None:
            return by_clock
        at, training = self.at, self.at.seconds - self.began
        return min(
            by_clock, training * (self.config.steps - at.step) / max(1, at.step - self.first)
        )

    @property
    def learning_rate(self) -> float:
        """A short warm-up, then a straight line to zero; lowered after each divergence."""
        warm = min(1.0, (self.at.optimiser_step + 1) / WARM_UP_STEPS)
        peak = self.stages[self.at.stage].learning_rate * 0.2**self.at.recoveries
        return peak * warm * (1 - self.stage_done)
