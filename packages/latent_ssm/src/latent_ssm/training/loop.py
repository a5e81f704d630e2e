"""The one training loop: stages, validation, the best model, recovery and checkpoints."""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from latent_ssm.config import Stage
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.storage import under_prefix, with_prefix
from latent_ssm.training import parallel
from latent_ssm.training.checkpoints import Checkpoint
from latent_ssm.training.feed import Feed
from latent_ssm.training.objective import Objective
from latent_ssm.training.optimisers.base import OPTIMISERS, Optimiser
from latent_ssm.training.optimisers.first_order import can_capture
from latent_ssm.training.schedule import Schedule
from latent_ssm.training.session import Session

CHECKS_PER_STAGE = 20
LEAST_WINDOWS = 4  # end to end, in validation data that chooses among checkpoints
MOST_RECOVERIES = 4
DIVERGED = 5.0  # forecasts this many times worse than holding still
PARTING_DECODER_STEPS = 300
DECODER_SAMPLE = 2000
SERIAL_VALUES = 256 * 256  # in the widest layer's output for a batch
INTERRUPTED = "it was interrupted"


class Trainer:
    def __init__(
        self,
        model: LatentSSM,
        feeds: tuple[Feed, Feed],
        stages: Sequence[Stage],
        session: Session,
        folder: Path | None = None,
    ) -> None:
        self.model, self.config, self.objective = model, model.config, Objective(model)
        parallel.copy_from_first(self.objective.state_dict().values())
        self.training, self.validation = feeds
        self.session, self.reporter, self.folder = session, session.reporter, folder
        useful = [
            s for s in stages if self.objective.parameters_of(s) and self.objective.weights_of(s)
        ]
        self.schedule = Schedule(self.config, useful, session.started)
        self.best = self._weights()
        self.saved_optimiser: dict[str, Tensor] = {}
        self.stopped: str | None = None  # why training ended early, if it did
        if model.device.type == "cuda" and self.config.cuda_graphs and not can_capture(model.spec):
            self.reporter.say("CUDA graphs are off: they need one process and a fixed-step solver.")

    def _weights(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self.objective.state_dict().items()}

    def run(self) -> None:
        """Train to the end of the budget, or until interrupted, and leave the best weights."""
        schedule, at = self.schedule, self.schedule.at
        while at.stage < len(schedule.stages) and self.stopped is None:
            with self._threads_for(schedule.stages[at.stage]):
                self._run_stage(schedule.stages[at.stage])
            schedule.end_stage()
        # A run cut short still needs a decoder to be of use. No checkpoint sees these steps.
        self.folder = None
        while at.stage < len(schedule.stages):
            if "decoder" in schedule.stages[at.stage].trains:
                self._run_stage(schedule.stages[at.stage], PARTING_DECODER_STEPS)
            schedule.end_stage()

    @contextmanager
    def _threads_for(self, stage: Stage) -> Iterator[None]:
        """One thread for small MLPs: more would only wait for each other."""
        heavy = any(encoder.heavy for encoder in self.model.each_encoder)
        widest = max((len(p) for p in self.model.field.parameters() if p.ndim), default=0)
        small = stage.horizon and not heavy and widest * stage.batch_size <= SERIAL_VALUES
        threads = torch.get_num_threads()
        torch.set_num_threads(1 if small else threads)
        try:
            yield
        finally:
            torch.set_num_threads(threads)

    def _run_stage(self, stage: Stage, steps: int = 0) -> None:
        schedule, at, feed = self.schedule, self.schedule.at, self.training
        self.objective.eval()
        feed.start(stage)
        self._start_validation(stage)
        optimiser = self._optimiser(stage)
        if at.stage_step == 0:
            (at.seconds,) = parallel.largest(schedule.now())
            schedule.begin_stage(feed.data.steps, optimiser.cost)
            if optimiser.judges_start:
                (at.best,) = parallel.largest(optimiser.score(self.validation))
            if stage is next((s for s in schedule.stages if "decoder" in s.trains), None):
                self._start_decoders()
        if steps:
            at.stage_steps, at.stage_seconds = steps, math.inf
        saved_at, fresh = at.seconds, True
        while schedule.stage_done < 1 and not optimiser.converged:
            if feed.refresh(at.step) or fresh:
                optimiser.new_pool()
                self._train_mode(stage)
            torch.default_generator.manual_seed(hash((self.config.seed, at.step, parallel.rank())))
            terms, fresh = optimiser.step(schedule), False
            at.step += max(1, min(optimiser.cost, (self.config.steps or sys.maxsize) - at.step))
            at.stage_step += 1
            at.optimiser_step += 1
            signalled = bool(self.session.signals) and not steps
            at.seconds, stopping = parallel.largest(schedule.now(), signalled)
            due = schedule.stage_done * CHECKS_PER_STAGE >= at.checks + 1
            due &= at.optimiser_step % optimiser.steps_between_checks == 0
            if due or schedule.stage_done == 1 or optimiser.converged:
                if not self._check(optimiser, terms):
                    optimiser, fresh = self._optimiser(stage), True
                    at.optimiser_step = 0
                if at.recoveries > MOST_RECOVERIES and not steps:
                    self.stopped = (
                        f"the loss diverged {at.recoveries} times, last in the stage "
                        f"{stage.name!r}; lower its learning_rate"
                    )
                    break
            if stopping or at.seconds - saved_at >= self.config.checkpoint_seconds:
                self._save_checkpoint(optimiser)
                saved_at = at.seconds
            if stopping:
                self.stopped = INTERRUPTED
                self._check(optimiser, terms)
                break
        self.objective.eval().load_state_dict(self.best)

    def _start_decoders(self) -> None:
        at = self.schedule.at
        torch.default_generator.manual_seed(self.config.seed)
        self.training.refresh(at.step)
        if not self.model.metrics.get("steps"):  # a trained one goes on from where it is
            self.objective.start_decoders(self.training.spread(DECODER_SAMPLE))
        parallel.copy_from_first(self.model.decoders.state_dict().values())
        at.best, self.best = math.inf, self._weights()  # its error is in other units

    def _optimiser(self, stage: Stage) -> Optimiser:
        kind = OPTIMISERS[stage.optimiser or self.config.optimiser]
        optimiser = kind(self.objective, stage, self.training)
        for name, tensor in self.saved_optimiser.items():
            optimiser.state()[name].copy_(tensor)
        self.saved_optimiser = {}
        return optimiser

    def _start_validation(self, stage: Stage) -> None:
        """Every stage that trains dynamics is judged at the longest horizon, so they compare."""
        longest = max(other.horizon for other in self.schedule.stages)
        self.validation.start(
            stage.model_copy(update={"horizon": longest}) if stage.horizon else stage
        )
        self.validation.refresh(0)

    def _train_mode(self, stage: Stage) -> None:
        self.model.encoders.train("encoder" in stage.trains)
        self.model.field.train()

    def _check(self, optimiser: Optimiser, terms: dict[str, Tensor]) -> bool:
        """Validate, and keep the best weights. After a divergence, restore them and say False."""
        schedule, at, stage = self.schedule, self.schedule.at, optimiser.stage
        at.checks = int(schedule.stage_done * CHECKS_PER_STAGE)
        self.objective.eval()
        parallel.copy_from_first(self.model.encoders.buffers())  # BatchNorm's statistics
        judged = bool(stage.horizon) or "decoder" in stage.trains
        score = optimiser.score(self.validation) if judged else 0.0
        (score,) = parallel.largest(score if math.isfinite(score) else math.inf)
        values = {name: float(term) for name, term in terms.items()}
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        runaway = score > DIVERGED and self._worse_than_start(finite)
        sound = math.isfinite(score) and not runaway
        sound &= all(bool(p.isfinite().all()) for p in self.objective.parameters_of(stage))
        if not sound:
            at.recoveries += 1
            self.objective.load_state_dict(self.best)
            self.reporter.say(
                "The loss diverged. Going back to the best model, with smaller steps."
            )
        elif not judged or (stage.horizon and self._validation_is_short(optimiser)):
            self.best = self._weights()
        elif score <= optimiser.slack * at.best:
            at.best, self.best = min(score, at.best), self._weights()
        point = {
            "stage": stage.name,
            "step": at.step,
            "seconds": round(at.seconds, 2),
            "losses": finite,
            "validation": score if judged and math.isfinite(score) else None,
        }
        at.curves.append(point)
        self.reporter.update(point, schedule.done, schedule.seconds_left)
        self._train_mode(stage)
        return sound

    def _validation_is_short(self, optimiser: Optimiser) -> bool:
        """A few forecasts favour a checkpoint by chance, and the last is then the better guess."""
        timing, feed = self.model.timing, self.validation
        stage = optimiser.stage
        length = stage.horizon * stage.merged if optimiser.judges_start else feed.length
        return feed.data.steps * timing.dt < LEAST_WINDOWS * length * timing.stride_dt

    @staticmethod
    def _worse_than_start(values: dict[str, float]) -> bool:
        """Whether training forecasts miss by the whole spread of the data. Long forecasts alone
        may run away early on, or on a short log, while training is sound.
        """
        return values.get("forecast", math.inf) > 0 and values.get("invariance", math.inf) > 100

    def _save_checkpoint(self, optimiser: Optimiser) -> None:
        if self.folder is not None and not parallel.rank():
            tensors = self.objective.heads.state_dict(prefix="heads.")
            tensors |= with_prefix("best", self.best) | with_prefix("optimiser", optimiser.state())
            Checkpoint(self.model.stored(), tensors, self.schedule.at).write(self.folder)

    def resume(self, checkpoint: Checkpoint) -> None:
        """The model holds the checkpoint's weights already."""
        if checkpoint.position is not None:
            self.objective.heads.load_state_dict(under_prefix("heads", checkpoint.loop))
            self.best = under_prefix("best", checkpoint.loop)
            self.saved_optimiser = under_prefix("optimiser", checkpoint.loop)
            self.schedule.resume(checkpoint.position)
