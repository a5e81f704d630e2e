"""`fit`: change a model's weights, never its sizes. On a trained model that is fine-tuning."""

from pathlib import Path

import numpy as np

from latent_ssm.config import TRAINING_KEYS, Config, Stage
from latent_ssm.data import splits
from latent_ssm.data.matching import match
from latent_ssm.data.missing import incomplete_sensors
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.errors import ConfigError
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.devices import pick_device, seeded
from latent_ssm.model.layouts.physical import PhysicalLayout
from latent_ssm.training.checkpoints import Checkpoint
from latent_ssm.training.feed import Split, feeds_for, split
from latent_ssm.training.finishing import FINE_TUNING_RATE, finish
from latent_ssm.training.loop import Trainer
from latent_ssm.training.session import Session, session_for
from latent_ssm.training.uncertainty import estimates

READOUT_STEPS_A_MINUTE = 2000


def fit(
    model: LatentSSM, data: Trajectories, config: Config | None = None, *, progress: bool = True
) -> LatentSSM:
    """Train `model` in place, by default with its own config, and return it."""
    config = settings_for(model.config, config)
    own = [encoder.module for encoder in model.encoders if hasattr(encoder, "module")]
    with session_for(config, progress, encoders=own) as session:  # type: ignore[arg-type]
        return fit_in(session, model, data, config)


def settings_for(own: Config, given: Config | None) -> Config:
    """`given`'s settings for training, on a model that `own` shaped."""
    if given is None:
        return own
    usual = Config(preset=given.preset)
    changed = {key for key, value in given if value != getattr(usual, key)}
    for key in sorted(changed - set(TRAINING_KEYS)):
        if getattr(given, key) != getattr(own, key):
            raise ConfigError(
                f"{key} cannot change once a model is built. Leave it out, or train a new model."
            )
    taken = set(TRAINING_KEYS) - ({"losses", "stages"} - changed)
    return own.model_copy(update={key: getattr(given, key) for key in taken})


def is_trained(model: LatentSSM) -> bool:
    return bool(model.metrics.get("steps"))


def split_for(model: LatentSSM, data: Trajectories, config: Config) -> Split:
    """A new model gets the split that it was identified on."""
    parts = split(data, config, model.history if is_trained(model) else 0)
    return Split(*(match(model.description, part) for part in parts))


def _fine_tuning(stages: tuple[Stage, ...]) -> list[Stage]:
    """The encoder stays as it is, so that goals, labels and the decoder keep their meaning."""
    return [
        stage.model_copy(
            update={"trains": trains, "learning_rate": FINE_TUNING_RATE * stage.learning_rate}
        )
        for stage in stages
        if (trains := tuple(part for part in stage.trains if part != "encoder"))
    ]


def fit_in(
    session: Session,
    model: LatentSSM,
    data: Trajectories,
    config: Config,
    folder: Path | None = None,
    checkpoint: Checkpoint | None = None,
) -> LatentSSM:
    """Checkpoints are written in `folder`."""
    parts, tuning = split_for(model, data, config), is_trained(model)
    stages = model.spec.stages if config.stages == model.config.stages else config.stages
    trained = model.spec.trained_parts | splits.trained_parts(data, parts.training)
    model.revise(config=config, stages=stages, trained_parts=trained)
    if not model.timing.silence and any(next(incomplete_sensors(x), None) for x in parts):
        model.revise(timing=model.timing.model_copy(update={"silence": model.longest_silence}))
    model.to(pick_device(config.device, model.spec.needs_float64)).learning()
    session.reporter.say(
        f"Training on {model.device} with {parts.training.steps:,} steps, and "
        f"{parts.validation.steps:,} held out. The state has {model.state_size} numbers, from "
        f"{model.history} observations."
    )
    with seeded(config.seed, model.device):
        feeds = feeds_for(model, parts)
        trainer = Trainer(model, feeds, _fine_tuning(stages) if tuning else stages, session, folder)
        if checkpoint is not None:
            trainer.resume(checkpoint)
        trainer.run()
        at = trainer.schedule.at
        # By the budget, since a fit that converges in a few steps still needs a good readout.
        budget = config.steps or READOUT_STEPS_A_MINUTE * (config.minutes or 0)
        finish(model, *feeds, readout_steps=int(np.clip(max(at.step, budget), 100, 2000)))
    model.revise(calibration={}, anchors={})
    model.metrics = {
        "steps": at.step,
        "seconds": round(trainer.schedule.now(), 1),
        "device": model.device.type,
        "stopped_early": trainer.stopped,
        "recoveries": at.recoveries,
        "fine_tuned": tuning,
        "curves": at.curves,
    }
    if isinstance(model.layout, PhysicalLayout):
        model.metrics["physics"] = estimates(model, model.layout.equations, feeds[0])
    if trainer.stopped:
        session.reporter.say(f"Training ended early because {trainer.stopped}.")
    return model.for_use()
