"""Tell the user how training goes: a bar on standard error, and TensorBoard logs if asked."""

from pathlib import Path
from types import TracebackType
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from latent_ssm.errors import import_extra
from latent_ssm.files import Json


class Reporter:
    def __init__(self, shown: bool, tensorboard: Path | None) -> None:
        self.console = Console(stderr=True, quiet=not shown, markup=False, highlight=False)
        columns = (
            TextColumn("{task.description:<17}"),
            BarColumn(),
            TextColumn("{task.fields[more]}"),
        )
        self.bar = Progress(
            *columns,
            console=self.console,
            disable=not (shown and self.console.is_terminal),
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
        )
        self.task = self.bar.add_task("surveying data", total=1.0, more="")
        self.printed = -1
        self.writer = None
        if tensorboard is not None:
            self.writer = import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter(
                tensorboard
            )

    def __enter__(self) -> Self:
        self.bar.start()
        return self

    def __exit__(
        self, *failure: type[BaseException] | BaseException | TracebackType | None
    ) -> None:
        if not self.bar.disable:
            self.bar.stop()
        if self.writer is not None:
            self.writer.close()

    def say(self, message: str) -> None:
        self.console.print(message, soft_wrap=True)

    def begin(self, work: str) -> None:
        """Name work that comes before the stages."""
        self.bar.update(self.task, description=work)

    def update(self, point: Json, done: float, seconds_left: float) -> None:
        """`point` is one entry of the learning curves, and `done` the share of all training."""
        minutes, seconds = divmod(round(max(0, seconds_left)), 60)
        more = f"{done:4.0%}  {minutes}:{seconds:02} left"
        if point["validation"] is not None:
            more += f"  validation error {point['validation']:.3g}"
        self.bar.update(self.task, description=point["stage"], completed=done, more=more)
        if self.bar.disable and int(10 * done) > self.printed:  # a log file gets ten lines
            self.printed = int(10 * done)
            self.say(f"{point['stage']:<17} {more}")
        scalars = {f"loss/{name}": value for name, value in point["losses"].items()}
        scalars[f"validation/{point['stage']}"] = point["validation"]
        for name, value in scalars.items():
            if self.writer is not None and value is not None:
                self.writer.add_scalar(name, value, point["step"])
