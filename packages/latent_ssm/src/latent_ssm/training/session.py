"""What the parts of one training share: the clock, the reporter, and any request to stop."""

import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from latent_ssm.config import Config
from latent_ssm.model.devices import full_precision, pick_device
from latent_ssm.model.encoders.custom import remembering
from latent_ssm.training import parallel
from latent_ssm.training.progress import Reporter


@dataclass(frozen=True)
class Session:
    started: float  # by `time.monotonic`
    reporter: Reporter
    signals: list[int]

    @property
    def interrupted(self) -> bool:
        """The same in every process, so all of them must ask."""
        return bool(parallel.largest(bool(self.signals))[0])


@contextmanager
def session_for(
    config: Config, progress: bool, folder: Path | None = None, encoders: Iterable[nn.Module] = ()
) -> Iterator[Session]:
    started, device = time.monotonic(), pick_device(config.device)
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        for context in (parallel.process_group(device), full_precision(), remembering(encoders)):
            stack.enter_context(context)
        first = parallel.rank() == 0
        logs = folder / "tensorboard" if folder and config.tensorboard and first else None
        reporter = stack.enter_context(Reporter(progress and first, logs))
        signals = stack.enter_context(_caught_signals())
        with torch.enable_grad():
            yield Session(started, reporter, signals)
    if signal.SIGTERM in signals:
        raise SystemExit(128 + signal.SIGTERM)


@contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM instead of dying. A second Ctrl-C acts as usual."""
    caught: list[int] = []
    on_main_thread = threading.current_thread() is threading.main_thread()

    def note(number: int, frame: object) -> None:
        caught.append(number)
        signal.signal(signal.SIGINT, previous[signal.SIGINT])

    numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
