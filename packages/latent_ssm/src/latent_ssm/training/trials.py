"""`identify`: hand the identification its training data, and a way to try candidates."""

import math
import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from latent_ssm.config import Config
from latent_ssm.data.matching import match
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.identification.race import Outcome
from latent_ssm.identification.run import choose_spec
from latent_ssm.identification.starts import forecast_error
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.arguments import typed_for
from latent_ssm.model.building import Encoders, build, encoders_by_stream
from latent_ssm.model.devices import pick_device, seeded
from latent_ssm.model.reading import action_vectors
from latent_ssm.model.spec import Spec
from latent_ssm.training import parallel
from latent_ssm.training.checkpoints import SearchCheckpoint, SearchJob
from latent_ssm.training.feed import Split, feeds_for, longest_window, split, unbroken
from latent_ssm.training.loop import Trainer
from latent_ssm.training.pretraining import Pretraining
from latent_ssm.training.progress import Reporter
from latent_ssm.training.session import Session, session_for

LEAST_HELD_OUT = 400  # steps; with fewer, candidates are cross-validated
FOLDS = 3
SCORED_WINDOWS, SCORED_STEPS = 48, 2000
TRIAL_PACE = 2.5  # a budget of steps is for the final fit, so a trial's share of it counts more


def _folds(whole: Trajectories) -> list[Split]:
    """Each holds out every third episode or, of fewer than three, a third of each."""
    if len(whole) >= FOLDS:
        turn = np.arange(len(whole)) % FOLDS
        return [
            Split(*(whole.select(whole.spans[x]) for x in (turn != k, turn == k)))
            for k in range(FOLDS)
        ]
    cuts = whole.spans[:, :1] + whole.lengths[:, None] * np.arange(FOLDS + 1) // FOLDS
    rests = (np.concatenate([cuts[:, [0, k]], cuts[:, [k + 1, -1]]]) for k in range(FOLDS))
    return [
        Split(whole.select(rest[rest[:, 1] > rest[:, 0]]), whole.select(cuts[:, k : k + 2]))
        for k, rest in enumerate(rests)
    ]


@torch.no_grad()
def _held_out_error(model: LatentSSM, held: Trajectories, firsts: np.ndarray, lead: int) -> float:
    """The error of what `predict` gives on held-out rows, the same for any model.

    A history may reach back into training rows, as far as `firsts`, the sorted rows at which
    stretches begin. So a short block is scored whole.
    """
    starts, stops = held.spans.T
    earliest = firsts[np.searchsorted(firsts, starts, "right") - 1]
    data = held.select(np.stack([np.maximum(earliest, starts - lead), stops], 1))
    length = max(lead + 1, min(lead + SCORED_STEPS, longest_window(data)))
    starts = data.window_starts(length)
    rows = starts[:: 1 + len(starts) // SCORED_WINDOWS, None] + np.arange(length)
    streams = zip(data.description.streams, data.observations_at(rows).values(), strict=True)
    readings = [typed_for(stream, torch.from_numpy(x)).to(model.device) for stream, x in streams]
    actions = action_vectors(data, rows[:, :-1]).to(model.action_low)
    dts = torch.from_numpy(np.diff(data.time[rows])).float().to(model.device)
    first, now = lead - model.history, lead - 1
    codes, history = model.embed(readings), [x[:, first:lead] for x in readings]
    gaps = bool(codes.isnan().any())
    state = model.infer(history, actions[:, first:now], dts[:, first:now], gaps)
    counts = [model.substeps_for(seconds) for seconds in dts[:, now:].amax(0).tolist()]
    states = model.unroll(state, actions[:, now:], dts[:, now:], counts)
    forecast = model.output_along(states, actions[:, now:]).clamp(
        *model.code_stops().to(model.device)
    )
    scored = max(1, len(counts) - 1)  # the last reading lacks its input
    true = codes[:, lead:][:, :scored].cpu().numpy()
    return forecast_error(forecast[:, :scored].cpu().numpy() - true, ~np.isnan(true))


@dataclass(frozen=True)
class BriefFits:
    """The `Trials` of `choose_spec`."""

    splits: list[Split]
    firsts: np.ndarray
    session: Session
    encoders: Mapping[str, nn.Module]
    config: Config
    physics: nn.Module | None

    def _fitted(self, spec: Spec, parts: Split, share: float, most_steps: int | None) -> LatentSSM:
        config = spec.config
        limits = [most_steps, config.steps and round(TRIAL_PACE * share * config.steps / 10) * 10]
        budget = {
            "minutes": config.minutes and share * config.minutes,
            "steps": min((steps for steps in limits if steps is not None), default=None),
        }
        brief = spec.model_copy(update={"config": config.model_copy(update=budget)})
        model = build(brief, self.encoders, self.physics)
        model.to(pick_device(config.device, spec.needs_float64))
        quiet = replace(self.session, started=time.monotonic(), reporter=Reporter(False, None))
        stages = [stage for stage in spec.stages if "decoder" not in stage.trains]
        with seeded(config.seed, model.device), torch.enable_grad():
            if share and not self.interrupted:
                Trainer(model, feeds_for(model, parts), stages, quiet).run()
        return model.eval()

    def __call__(
        self, spec: Spec, share: float, lead: int = 0, most_steps: int | None = None
    ) -> Outcome:
        """Weights that were fitted to one of several folds are not kept."""
        errors = []
        for given in self.splits:
            parts = Split(*(match(spec.description, part) for part in given))
            model = self._fitted(spec, parts, share / self.folds, most_steps)
            rows = max(lead, model.history)
            errors.append(_held_out_error(model, parts.validation, self.firsts, rows))
        if self.folds == 1:
            weights = {name: values.cpu().numpy() for name, values in model.state_dict().items()}
            spec = spec.model_copy(update={"calibration": weights})
        shared = tuple(parallel.largest(*errors))
        return Outcome(statistics.geometric_mean(shared), spec, shared)

    @property
    def folds(self) -> int:
        return len(self.splits)

    @property
    def spent(self) -> float:
        seconds = 60 * (self.config.minutes or math.inf)
        return parallel.largest((time.monotonic() - self.session.started) / seconds)[0]

    @property
    def interrupted(self) -> bool:
        return self.session.interrupted

    def say(self, message: str) -> None:
        self.session.reporter.say(message)


def identify_in(
    session: Session,
    data: Trajectories,
    config: Config,
    encoder: Encoders,
    physics: nn.Module | None,
    descend: Pretraining | None = None,
) -> Spec:
    parts, own = split(data, config), encoders_by_stream(encoder, data.description)
    named = {data.description.streams[index].name: module for index, module in own.items()}
    window, judged, whole = min(map(longest_window, parts)), [parts], unbroken(data, config)
    # Separate episodes say more than one block of their length.
    if parts.validation.steps * min(2, len(parts.validation) ** 0.5) < LEAST_HELD_OUT:
        folds = _folds(whole.select(whole.spans[whole.lengths >= window]))
        if all(len(part) and longest_window(part) >= window for fold in folds for part in fold):
            judged = folds
    trials = BriefFits(judged, np.sort(whole.spans[:, 0]), session, named, config, physics)
    job = SearchJob(config=config, data_files=(), trained_parts={})
    descend = descend or Pretraining(session, SearchCheckpoint(job), None)
    with seeded(config.seed):
        return choose_spec(parts.training, window, config, own, trials, descend, physics)


def identify(
    data: Trajectories,
    config: Config | None = None,
    *,
    encoder: Encoders = None,
    physics: nn.Module | None = None,
    progress: bool = True,
) -> Spec:
    """Look at the training split of `data`, and describe the model that suits it."""
    config = config or Config()
    with session_for(config, progress) as session:
        return identify_in(session, data, config, encoder, physics)
