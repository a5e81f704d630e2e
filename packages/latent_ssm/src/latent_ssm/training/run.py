"""`train`: from `Trajectories` to a trained, and optionally saved, model."""

import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from latent_ssm.config import Config
from latent_ssm.data import splits
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.errors import ConfigError, DataError, RunError
from latent_ssm.files import StrPath, remove_partials
from latent_ssm.model import storage
from latent_ssm.model.api import Encoders, LatentSSM, encoders_by_stream, load
from latent_ssm.model.devices import pick_device
from latent_ssm.training import parallel
from latent_ssm.training.feed import Feed
from latent_ssm.training.finishing import finish
from latent_ssm.training.loop import Trainer
from latent_ssm.training.objective import Objective
from latent_ssm.training.progress import Reporter
from latent_ssm.training.survey import LEAST_KNOTS, survey


def train(
    data: Trajectories,
    config: Config | None = None,
    *,
    encoder: Encoders = None,
    out: StrPath | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    data_files: Sequence[StrPath] = (),
) -> LatentSSM:
    """Learn a model of `data`. Labels are read only afterwards, to fit the readout.

    With `out`, the run is checkpointed and saved in that folder, and `resume` continues it.
    Ctrl-C ends training early and returns the best model so far. `encoder` is the user's own
    module from a batch of observations to features, or a dict of them by stream. `data_files` is
    noted in the run, for commands that are later given no data.
    """
    started = time.monotonic()
    if not isinstance(data, Trajectories):
        raise DataError(
            f"data is a {type(data).__name__}; expected Trajectories, from load or from_arrays."
        )
    folder = None if out is None else Path(out)
    checkpoint, config = _check_folder(folder, config, resume, overwrite)
    if folder is not None and resume and checkpoint is None and (folder / storage.CONFIG).exists():
        return load(folder, encoder)  # it had finished
    device = pick_device(config.device)
    encoders = encoders_by_stream(encoder, [stream.name for stream in data.description.streams])
    training, validation = _split(data, config)
    if device.type == "cuda":
        torch.cuda.set_device(device)

    with (
        parallel.process_group(),
        torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
        torch.enable_grad(),
    ):
        first = parallel.rank() == 0
        logs = folder / "tensorboard" if folder and config.tensorboard and first else None
        with Reporter(progress and first, logs) as reporter:
            torch.manual_seed(config.seed)
            rooms = [_room(part) for part in (training, validation)]
            parts = splits.trained_parts(data, training)
            model, anchors = survey(training, min(rooms), config, encoders, parts)
            files = tuple(str(Path(file).resolve()) for file in data_files)
            model.record = model.record.model_copy(update={"data_files": files})
            objective = Objective(model.to(device), anchors)
            parallel.copy_from_first(objective.state_dict().values())
            reporter.say(
                f"Training on {device} with {training.steps:,} steps, and {validation.steps:,} "
                f"held out. The state has {model.state_size} numbers, from {model.history} "
                "observations."
            )
            feeds = Feed(model, training, rooms[0]), Feed(model, validation, rooms[1], share=0.25)
            trainer = Trainer(objective, feeds, started, reporter, folder)
            if checkpoint is not None:
                trainer.resume(checkpoint)
            with _caught_signals() as signals:
                trainer.run(lambda: bool(signals))
                at = trainer.schedule.at
                finish(objective, *feeds, readout_steps=int(np.clip(at.step, 100, 2000)))
                model.metrics |= {
                    "steps": at.step,
                    "seconds": round(trainer.schedule.now(), 1),
                    "device": device.type,
                    "stopped_early": trainer.stopped,
                    "recoveries": at.recoveries,
                    "curves": at.curves,
                }
                (interrupted,) = parallel.largest(bool(signals))
                if folder is not None and first:
                    _save(model, folder, keep_checkpoint=bool(interrupted and trainer.stopped))
            if trainer.stopped:
                reporter.say(
                    f"Training ended early because {trainer.stopped}. The best model is kept."
                )
    if signal.SIGTERM in signals:
        raise SystemExit(128 + signal.SIGTERM)
    return model.for_use()


def _save(model: LatentSSM, folder: Path, keep_checkpoint: bool) -> None:
    model.save(folder)
    (folder / storage.REPORT).unlink(missing_ok=True)  # it showed the model that was replaced
    remove_partials(folder / storage.CHECKPOINT)
    if not keep_checkpoint:
        (folder / storage.CHECKPOINT).unlink(missing_ok=True)


def _check_folder(
    folder: Path | None, config: Config | None, resume: bool, overwrite: bool
) -> tuple[Path | None, Config]:
    """The checkpoint to resume from, if any, and the config to train with."""
    if folder is None:
        if resume or (config is not None and config.tensorboard):
            raise ConfigError("resume and tensorboard need a run folder: give `out`.")
        return None, config or Config()
    if resume and overwrite:
        raise ConfigError("Give either resume or overwrite, not both.")
    if folder.exists() and not folder.is_dir():
        raise RunError(f"{folder} is a file; expected a folder for the run.")
    folder.mkdir(parents=True, exist_ok=True)  # fail now rather than after training
    checkpoint = folder / storage.CHECKPOINT
    taken = [name for name in storage.FILES if (folder / name).exists()]
    if not (resume and taken):
        if storage.CONFIG in taken:
            storage.read_record(folder)  # even overwrite replaces only a run
        if taken and not overwrite:
            raise RunError(
                f"{folder} already holds a run ({taken[0]}). Continue it with --resume, replace it "
                "with --overwrite, or choose another folder with -o."
            )
        return None, config or Config()
    saved = storage.record_to_resume(folder) or storage.read_record(
        folder
    )  # which says what is missing
    config = config or saved.config
    changed = [
        key for key, value in saved.config if key != "device" and getattr(config, key) != value
    ]
    if changed:
        raise ConfigError(
            f"The run in {folder} was started with other settings for {', '.join(changed)}. "
            "Resume with the same settings, or with none."
        )
    return (checkpoint if checkpoint.exists() else None), config


def _split(data: Trajectories, config: Config) -> tuple[Trajectories, Trajectories]:
    least = max(3, (config.history or LEAST_KNOTS) * (config.stride or 1) + 1)
    whole = splits.split_at_gaps(data)
    if len(whole) and whole.lengths.max() >= least:
        training, validation = splits.split(whole, config.validation_fraction, least)
        if len(training) and len(validation):
            return training, validation
    raise DataError(
        f"The episodes are too short: the longest has {whole.lengths.max(initial=0)} observations. "
        f"Training needs two episodes of {least}, or one of {2 * least}."
    )


def _room(data: Trajectories) -> int:
    """The observations that a window may take, leaving a choice of windows in most of the data."""
    typical = int(np.median(np.repeat(data.lengths, data.lengths)))
    return min(typical, max(3 * typical // 4, 2 * LEAST_KNOTS))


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
