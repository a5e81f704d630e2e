"""`train`: `identify`, `build` and `fit` in turn, and the run folder around them."""

import copy
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from torch import nn

from latent_ssm.config import Config
from latent_ssm.data import splits
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.errors import ConfigError, DataError, RunError, TrainingError
from latent_ssm.files import StrPath, remove_partials
from latent_ssm.model import storage
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.building import Encoders, build, encoders_by_stream, load, restore
from latent_ssm.training.checkpoints import (
    SearchCheckpoint,
    SearchJob,
    read_checkpoint,
    read_search,
)
from latent_ssm.training.feed import split
from latent_ssm.training.fit import fit_in, is_trained, settings_for
from latent_ssm.training.loop import INTERRUPTED
from latent_ssm.training.pretraining import Pretraining
from latent_ssm.training.session import session_for
from latent_ssm.training.trials import identify_in


def train(
    data: Trajectories,
    config: Config | None = None,
    *,
    start: LatentSSM | None = None,
    encoder: Encoders = None,
    physics: nn.Module | None = None,
    out: StrPath | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    data_files: Sequence[StrPath] = (),
) -> LatentSSM:
    """Learn a model of `data`. Labels are read only afterwards, to fit the readout.

    With `out`, the run is checkpointed and saved in that folder, and `resume` continues it.
    Ctrl-C ends training early and returns the best model so far. `start` is a trained model, a
    copy of which is adapted to `data`. `encoder` is the user's own module from a batch of
    observations to features, or a dict of them by stream. `physics` is their own
    module from a state and inputs to rates. `data_files` is noted in the run, for commands that
    are later given no data.
    """
    folder = None if out is None else Path(out)
    _check_arguments(
        data, config, start, (encoder, physics) != (None, None), folder, resume, overwrite
    )
    writes = folder is not None and os.environ.get("RANK", "0") == "0"
    with storage.claimed(folder) if folder and writes else nullcontext():
        checkpoint = read_checkpoint(folder) if folder and resume else None
        search = read_search(folder) if folder and resume else None
        model: LatentSSM | None = None
        if checkpoint is not None:
            model = restore(checkpoint.model, encoder, physics)
            config = _same_job(model.spec, is_trained(model) * model.history, data, config, folder)
            if model.spec.findings.get("cut_short") and not is_trained(model):
                model = checkpoint = None  # its candidates had not all been tried
        elif folder and resume and not search and storage.has_model(folder):
            model = load(folder, encoder, physics=physics)
            tuned = bool(model.metrics.get("fine_tuned"))
            _same_job(model.spec, tuned * model.history, data, config, folder)
            return model
        elif folder and not (overwrite or search):
            _refuse_a_run(folder)
        if model is None and search:
            config = _same_job(search.job, 0, data, config, folder)
        if model is None and start is not None:
            model, config = copy.deepcopy(start), settings_for(start.config, config)
        config = config or Config()
        own = encoders_by_stream(encoder, data.description).values()
        with session_for(config, progress, folder, own) as opened:
            spent = search.seconds if search and model is None else 0.0
            session = replace(opened, started=opened.started - spent)
            files = tuple(str(Path(file).resolve()) for file in data_files)
            if model is None:
                search = search or _new_search(data, config, files)
                descend = Pretraining(session, search, folder)
                spec = identify_in(session, data, config, encoder, physics, descend)
                model = build(spec, encoder, physics)
                files = files or search.job.data_files
            model.revise(data_files=files or (model.spec.data_files if checkpoint else ()))
            fit_in(session, model, data, config, folder, checkpoint)
            if folder and writes:
                _save(model, folder, session.reporter.say)
    return model


def _check_arguments(
    data: Trajectories,
    config: Config | None,
    start: LatentSSM | None,
    own_parts: bool,
    folder: Path | None,
    resume: bool,
    overwrite: bool,
) -> None:
    if not isinstance(data, Trajectories):
        raise DataError(
            f"data is a {type(data).__name__}; expected Trajectories, from load or from_arrays."
        )
    if folder is None and (resume or (config is not None and config.tensorboard)):
        raise ConfigError("resume and tensorboard need a run folder: give `out`.")
    if resume and overwrite:
        raise ConfigError("Give either resume or overwrite, not both.")
    if start is not None and not isinstance(start, LatentSSM):
        raise ConfigError(f"start is a {type(start).__name__}; expected a model, from load.")
    if start is not None and own_parts and not resume:
        raise ConfigError(
            "The model in `start` brings its own parts: leave out encoder and physics."
        )


def _new_search(data: Trajectories, config: Config, files: tuple[str, ...]) -> SearchCheckpoint:
    filmed = data.description.has_camera
    parts = splits.trained_parts(data, split(data, config).training) if filmed else {}
    return SearchCheckpoint(SearchJob(config=config, data_files=files, trained_parts=parts))


def _refuse_a_run(folder: Path) -> None:
    if storage.has_model(folder) or any((folder / name).exists() for name in storage.UNFINISHED):
        raise RunError(
            f"{folder} already holds a run. Continue it with --resume, replace it with "
            "--overwrite, or choose another folder with -o."
        )


def _same_job(
    saved: storage.RunRecord | SearchJob,
    history: int,
    data: Trajectories,
    config: Config | None,
    folder: Path | None,
) -> Config:
    """The config to resume with, once it and the data are known to be those of the `saved` run.

    `history` is that of the model which it fine-tunes, or else 0.
    """
    tuned = history > 0
    config = settings_for(saved.config, config) if tuned else config or saved.config
    changed = [
        key for key, value in saved.config if key != "device" and getattr(config, key) != value
    ]
    if changed:
        raise ConfigError(
            f"The run in {folder} was started with other settings for {', '.join(changed)}. "
            "Resume with the same settings, or with none."
        )
    training, _ = split(data, config, history)
    parts, known = splits.trained_parts(data, training).items(), saved.trained_parts.items()
    if not (all(part in known for part in parts) and (tuned or len(parts) == len(known))):
        raise RunError(
            f"The run in {folder} was trained on other data. Resume with the same data, or adapt "
            "it to this with --from and another folder."
        )
    return config


def _save(model: LatentSSM, folder: Path, say: Callable[[str], None]) -> None:
    """Only a finished training replaces another run."""
    stopped = model.metrics["stopped_early"]
    if stopped and storage.has_model(folder) and not _is_earlier_part(model, folder):
        kept = f"The run that was in {folder} is kept, since only a finished one replaces it."
        if stopped == INTERRUPTED:
            say(kept)
            return
        for name in storage.UNFINISHED:
            (folder / name).unlink(missing_ok=True)
        raise TrainingError(f"Training ended early because {stopped}. {kept}")
    storage.write_model(folder, model.stored())
    for name in storage.UNFINISHED:
        remove_partials(folder / name)
        if stopped != INTERRUPTED:
            (folder / name).unlink(missing_ok=True)


def _is_earlier_part(model: LatentSSM, folder: Path) -> bool:
    """Whether the model in `folder` is this same training, from when it was last interrupted."""
    try:
        earlier = storage.read_model(folder).metrics
    except RunError:
        return False
    curves = earlier.get("curves", [])[:1]
    return earlier.get("stopped_early") == INTERRUPTED and curves == model.metrics["curves"][:1]
