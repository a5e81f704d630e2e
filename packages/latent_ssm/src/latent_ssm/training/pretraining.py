"""Train a keypoint detector, on the run's device and clock and in all of its processes."""

import time

import torch
from torch import Tensor

from latent_ssm.config import Config
from latent_ssm.identification.painting import PaintingTask
from latent_ssm.model.devices import fast_precision, pick_device
from latent_ssm.model.soap import Soap
from latent_ssm.training import parallel
from latent_ssm.training.optimisers.first_order import Graphed, Step, descend_on
from latent_ssm.training.schedule import WARM_UP_STEPS
from latent_ssm.training.session import Session

GPU_BATCHES = 8  # a GPU takes this many at once in about the time of one
MOST_PASSES = 600  # over the frames, if the round took the whole budget


@torch.enable_grad()
def pretrain(
    task: PaintingTask, share: float, learning_rate: float, config: Config, session: Session
) -> None:
    """Each process takes a batch of its own, so more of them see more frames in the same time."""
    device = pick_device(config.device)
    precision, on_gpu = fast_precision(device), device.type == "cuda"
    soap, done = Soap(task.to(device).parameters()), torch.zeros((), device=device)

    def descend(starts: Tensor) -> dict[str, Tensor]:
        descend_on(task(starts, done, precision), soap)
        return {}

    graphed = on_gpu and config.cuda_graphs and parallel.size() == 1
    run: Step = Graphed(descend) if graphed else descend
    batches = parallel.size() * (GPU_BATCHES if on_gpu else 1)
    steps = share * (config.steps or max(10_000, MOST_PASSES * len(task.starts) // 24))
    seconds, started = share * 60 * (config.minutes or torch.inf), time.monotonic()
    session.reporter.begin("finding parts")
    for step in range(round(steps)):
        spent, stopped = parallel.largest(time.monotonic() - started, bool(session.signals))
        if (progress := max(step / steps, spent / seconds)) >= 1 or stopped:
            break
        done.fill_(progress)
        soap.prepare(step, learning_rate * min(1, (step + 1) / WARM_UP_STEPS, 2 * (1 - progress)))
        run(parallel.own_rows(task.draw(batches)).to(device, non_blocking=True))
    task.cpu()
