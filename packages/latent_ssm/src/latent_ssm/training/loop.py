"""The one training loop: stages, validation, the best model, recovery and checkpoints."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from latent_ssm.config import Stage
from latent_ssm.errors import RunError
from latent_ssm.model import storage
from latent_ssm.model.soap import Soap
from latent_ssm.model.solvers import FIXED_STEP
from latent_ssm.training import parallel
from latent_ssm.training.feed import Feed
from latent_ssm.training.objective import Objective
from latent_ssm.training.progress import Reporter
from latent_ssm.training.schedule import Position, Schedule, fitted_to
from latent_ssm.training.stepping import Graphed, Step, make_step

CHECKS_PER_STAGE = 20
LEAST_WINDOWS = 4  # end to end, in validation data that chooses among checkpoints
MOST_RECOVERIES = 4
DIVERGED = 5.0  # forecasts this many times worse than holding still
PARTING_DECODER_STEPS = 300
DECODER_SAMPLE = 2000
SERIAL_VALUES = 128 * 256  # in one layer's output for a batch


class Trainer:
    def __init__(
        self,
        objective: Objective,
        feeds: tuple[Feed, Feed],
        started: float,
        reporter: Reporter,
        folder: Path | None,
    ) -> None:
        self.objective, self.model, self.config = objective, objective.model, objective.model.config
        self.training, self.validation = feeds
        self.reporter, self.folder = reporter, folder
        stages = [
            stage if self.model.learned_streams else fitted_to(stage, self.training.data.steps)
            for stage in self.config.stages
            if objective.parameters_of(stage) and objective.weights_of(stage)
        ]
        self.schedule = Schedule(self.config, stages, started)
        self.best = self._weights()
        self.saved_optimiser: dict[str, Tensor] = {}
        self.stopped: str | None = None  # why training ended early, if it did
        self.graphed = self.model.device.type == "cuda" and self.config.cuda_graphs
        capturable = self.config.solver in (*FIXED_STEP, "discrete") and parallel.size() == 1
        if self.graphed and not capturable:
            self.graphed = False
            reporter.say("CUDA graphs are off: they need one process and a fixed-step solver.")

    def _weights(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self.objective.state_dict().items()}

    def run(self, interrupted: Callable[[], bool]) -> None:
        """Train to the end of the budget, or until `interrupted`, and leave the best weights."""
        schedule, at = self.schedule, self.schedule.at
        while at.stage < len(schedule.stages) and self.stopped is None:
            with self._threads_for(schedule.stages[at.stage]):
                self._run_stage(schedule.stages[at.stage], interrupted)
            schedule.end_stage()
        # A run cut short still needs a decoder to be of use. No checkpoint sees these steps.
        self.folder = None
        while at.stage < len(schedule.stages):
            if "decoder" in schedule.stages[at.stage].trains:
                self._run_stage(schedule.stages[at.stage], lambda: False, PARTING_DECODER_STEPS)
            schedule.end_stage()

    @contextmanager
    def _threads_for(self, stage: Stage) -> Iterator[None]:
        """One thread for small MLPs: more would only wait for each other."""
        plan, threads = self.model.architecture, torch.get_num_threads()
        built_in = plan.streams and all(stream.kind != "custom" for stream in plan.streams)
        small = stage.horizon and built_in and plan.width * stage.batch_size <= SERIAL_VALUES
        torch.set_num_threads(1 if small else threads)
        try:
            yield
        finally:
            torch.set_num_threads(threads)

    def _run_stage(self, stage: Stage, interrupted: Callable[[], bool], steps: int = 0) -> None:
        schedule, at, feed = self.schedule, self.schedule.at, self.training
        self.objective.eval()
        feed.start(stage)
        self._start_validation(stage)
        optimiser = self._optimiser(stage)
        if at.stage_step == 0:
            (at.seconds,) = parallel.largest(schedule.now())
            schedule.begin_stage(feed.data.steps)
            if stage is next((s for s in schedule.stages if "decoder" in s.trains), None):
                self._start_decoders()
        if steps:
            at.stage_steps, at.stage_seconds = steps, math.inf
        step: Step | None = None
        saved_at = at.seconds
        while schedule.stage_done < 1:
            if feed.refresh(at.step) or step is None:
                step = make_step(self.objective, optimiser, feed.pool, stage, feed.knots)
                step = Graphed(step) if self.graphed else step
                self._train_mode(stage)
            torch.default_generator.manual_seed(hash((self.config.seed, at.step, parallel.rank())))
            optimiser.prepare(at.optimiser_step, schedule.learning_rate)
            terms = step(feed.draw(at.step))
            at.step, at.stage_step = at.step + 1, at.stage_step + 1
            at.optimiser_step += 1
            at.seconds, stopping = parallel.largest(schedule.now(), interrupted())
            if schedule.stage_done * CHECKS_PER_STAGE >= at.checks + 1:
                if not self._check(stage, terms):
                    optimiser, step = self._optimiser(stage), None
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
                self.stopped = "it was interrupted"
                self._check(stage, terms)
                break
        self.objective.eval().load_state_dict(self.best)

    def _start_decoders(self) -> None:
        at = self.schedule.at
        torch.default_generator.manual_seed(self.config.seed)
        self.training.refresh(at.step)
        self.objective.start_decoders(self.training.spread(DECODER_SAMPLE))
        parallel.copy_from_first(self.model.decoders.state_dict().values())
        at.best, self.best = math.inf, self._weights()  # its error is in other units

    def _optimiser(self, stage: Stage) -> Soap:
        side = 256 if self.config.optimiser == "soap" else 0
        optimiser = Soap(self.objective.parameters_of(stage), side)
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
        self.model.encoder.train("encoder" in stage.trains)
        self.model.field.train()

    def _check(self, stage: Stage, terms: dict[str, Tensor]) -> bool:
        """Validate, and keep the best weights. After a divergence, restore them and say False."""
        schedule, at = self.schedule, self.schedule.at
        at.checks = int(schedule.stage_done * CHECKS_PER_STAGE)
        self.objective.eval()
        parallel.copy_from_first(self.model.encoder.buffers())  # BatchNorm's statistics
        judged = bool(stage.horizon) or "decoder" in stage.trains
        score = self.objective.score(self.validation.spread()) if judged else 0.0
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
        elif not judged or (stage.horizon and self._validation_is_short()):
            self.best = self._weights()
        elif score <= at.best:
            at.best, self.best = score, self._weights()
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

    def _validation_is_short(self) -> bool:
        """A few forecasts favour a checkpoint by chance, and the last is then the better guess."""
        plan, feed = self.model.architecture, self.validation
        return feed.data.steps * plan.dt < LEAST_WINDOWS * feed.knots * plan.knot_dt

    @staticmethod
    def _worse_than_start(values: dict[str, float]) -> bool:
        """Whether training forecasts miss by the whole spread of the data. Long forecasts alone
        may run away early on, or on a short log, while training is sound.
        """
        return values.get("forecast", math.inf) > 0 and values.get("invariance", math.inf) > 100

    def _save_checkpoint(self, optimiser: Soap) -> None:
        if self.folder is None or parallel.rank():
            return
        groups = {
            "now": self.objective.state_dict(),
            "best": self.best,
            "optimiser": optimiser.state(),
        }
        tensors = {
            k: v for name, g in groups.items() for k, v in storage.with_prefix(name, g).items()
        }
        metadata = {
            "record": self.model.record.model_dump_json(),
            "position": self.schedule.at.model_dump_json(),
        }
        storage.write_files(self.folder, {storage.CHECKPOINT: storage.pack(tensors, metadata)})

    def resume(self, path: Path) -> None:
        tensors, metadata = storage.read_tensors(path)
        saved, record = storage.parse_record(metadata.get("record", ""), path), self.model.record
        if (saved.trained_parts, saved.architecture) != (record.trained_parts, record.architecture):
            raise RunError(f"{path} was trained on other data. Resume with the same data.")
        self.objective.load_state_dict(storage.under_prefix("best", tensors))
        self.best = self._weights()
        self.objective.load_state_dict(storage.under_prefix("now", tensors))
        self.saved_optimiser = storage.under_prefix("optimiser", tensors)
        self.schedule.resume(Position.model_validate_json(metadata["position"]))
