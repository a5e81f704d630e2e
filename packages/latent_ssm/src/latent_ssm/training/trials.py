"""`identify`: hand the identification its training data, and a way to try candidates."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import nn

from latent_ssm.config import Config
from latent_ssm.data.matching import match
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.identification.run import Outcome, choose_spec
from latent_ssm.model.building import Encoders, build, encoders_by_stream
from latent_ssm.model.devices import pick_device, seeded
from latent_ssm.model.spec import Spec
from latent_ssm.training.feed import Split, feeds_for, longest_window, split
from latent_ssm.training.loop import Trainer
from latent_ssm.training.progress import Reporter
from latent_ssm.training.session import Session, session_for


@dataclass(frozen=True)
class BriefFits:
    """The `Trials` of `choose_spec`."""

    parts: Split
    session: Session
    encoders: Mapping[str, nn.Module]

    def __call__(self, spec: Spec, share: float) -> Outcome:
        config = spec.config
        budget = {
            "minutes": config.minutes and share * config.minutes,
            "steps": config.steps and max(1, round(share * config.steps)),
        }
        model = build(
            spec.model_copy(update={"config": config.model_copy(update=budget)}), self.encoders
        )
        model.to(pick_device(config.device, spec.needs_float64))
        feeds = feeds_for(model, Split(*(match(spec.description, part) for part in self.parts)))
        quiet = replace(self.session, started=time.monotonic(), reporter=Reporter(False, None))
        with seeded(config.seed, model.device):
            trainer = Trainer(
                model, feeds, [s for s in spec.stages if "decoder" not in s.trains], quiet
            )
            trainer.run()
        weights = {name: values.cpu().numpy() for name, values in model.state_dict().items()}
        return Outcome(trainer.schedule.at.best, spec.model_copy(update={"calibration": weights}))

    @property
    def interrupted(self) -> bool:
        return self.session.interrupted

    def say(self, message: str) -> None:
        self.session.reporter.say(message)


def identify_in(session: Session, data: Trajectories, config: Config, encoder: Encoders) -> Spec:
    parts, own = split(data, config), encoders_by_stream(encoder, data.description)
    named = {data.description.streams[index].name: module for index, module in own.items()}
    window, trials = min(map(longest_window, parts)), BriefFits(parts, session, named)
    with seeded(config.seed):
        return choose_spec(parts.training, window, config, own, trials)


def identify(
    data: Trajectories,
    config: Config | None = None,
    *,
    encoder: Encoders = None,
    progress: bool = True,
) -> Spec:
    """Look at the training split of `data`, and describe the model that suits it."""
    config = config or Config()
    with session_for(config, progress) as session:
        return identify_in(session, data, config, encoder)
