"""Train a keypoint detector, on the run's device and clock and in all of its processes."""

import time
from pathlib import Path

import torch
from torch import Tensor

from latent_ssm.identification.painting import PaintingTask
from latent_ssm.model.devices import fast_precision, pick_device, seeded
from latent_ssm.model.soap import Soap
from latent_ssm.model.storage import Tensors, under_prefix, with_prefix
from latent_ssm.training import parallel
from latent_ssm.training.checkpoints import SearchCheckpoint
from latent_ssm.training.optimisers.first_order import Graphed, Step, descend_on
from latent_ssm.training.schedule import WARM_UP_STEPS
from latent_ssm.training.session import Session

GPU_BATCHES = 8  # a GPU takes this many at once in about the time of one
MOST_PASSES = 600  # over the frames, if the round took the whole budget


class Pretraining:
    """Each call is a round. One that `saved` holds goes on from there, and is kept in `folder`.

    Each process takes a batch of its own, so more of them see more frames in the same time.
    """

    def __init__(self, session: Session, saved: SearchCheckpoint, folder: Path | None) -> None:
        self.session, self.saved, self.folder = session, saved, folder
        self.config, self.rounds = saved.job.config, 0

    @torch.enable_grad()
    def __call__(self, task: PaintingTask, share: float, learning_rate: float) -> None:
        config, device, self.rounds = self.config, pick_device(self.config.device), self.rounds + 1
        precision, on_gpu = fast_precision(device), device.type == "cuda"
        soap, done = Soap(task.to(device).parameters()), torch.zeros((), device=device)

        def descend(starts: Tensor) -> dict[str, Tensor]:
            descend_on(task(starts, done, precision), soap)
            return {}

        graphed = on_gpu and config.cuda_graphs and parallel.size() == 1
        run: Step = Graphed(descend) if graphed else descend
        batches = parallel.size() * (GPU_BATCHES if on_gpu else 1)
        steps = share * (config.steps or max(10_000, MOST_PASSES * len(task.starts) // 24))
        seconds = share * 60 * (config.minutes or torch.inf)
        state = soap.state() | {name: x.detach() for name, x in task.named_parameters()}
        step, saved_at = self._restore(state)
        started = time.monotonic() - saved_at
        self.session.reporter.begin("finding parts")
        while True:
            spent, stopped = parallel.largest(
                time.monotonic() - started, bool(self.session.signals)
            )
            progress = max(step / steps, spent / seconds)
            if progress >= 1 or stopped or spent - saved_at >= config.checkpoint_seconds:
                self._keep(state, step, saved_at := spent)
            if progress >= 1 or stopped:
                break
            done.fill_(progress)
            rate = learning_rate * min(1, (step + 1) / WARM_UP_STEPS, 2 * (1 - progress))
            soap.prepare(step, rate)
            with seeded(hash((config.seed, self.rounds, step))):
                starts = task.draw(batches)
            run(parallel.own_rows(starts).to(device, non_blocking=True))
            step += 1
        task.cpu()

    def _restore(self, state: Tensors) -> tuple[int, float]:
        """The steps and the seconds that this round has had."""
        kept = under_prefix(str(self.rounds), self.saved.tensors)
        for name in state if kept else ():
            state[name].copy_(kept[name])
        return int(kept.get("step", 0)), float(kept.get("seconds", 0))

    def _keep(self, state: Tensors, step: int, seconds: float) -> None:
        if step and self.folder is not None and not parallel.rank():
            place = {"step": torch.tensor(step), "seconds": torch.tensor(seconds).double()}
            copies = {name: x.to("cpu", copy=True) for name, x in (state | place).items()}
            self.saved.tensors |= with_prefix(str(self.rounds), copies)
            self.saved.write(self.folder)
