"""What all the plain candidates of a sensor log share: feedthrough, dead time and the history."""

from dataclasses import dataclass

import numpy as np

from latent_ssm.config import Config
from latent_ssm.data.arrays import spans_of
from latent_ssm.data.description import Description
from latent_ssm.data.missing import interpolated
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.errors import ConfigError
from latent_ssm.identification.signals import (
    Signals,
    coupling,
    dead_time,
    has_few_moves,
    level_is_idle,
    memory,
    repeats_itself,
    starts_at_rest,
)
from latent_ssm.identification.timescales import lags_to_span, stride_to_span
from latent_ssm.model.spec import Guess, Timing

HISTORIES, MOST_HISTORY = (20, 50, 100), 256
SHORT_DELAY = 15  # samples, which the usual history covers
LEAST_HORIZON, MOST_HORIZON = 100, 300  # steps of training, to start with
LEAST_INFORMATION = 0.02  # a share of the residual variance
FEW_STRETCHES = 8
MOST_TESTED = 16  # sensors, as integrators
MOST_MERGED, MOST_LOST = 16, 0.02  # the share of a signal's variance that merging may lose


@dataclass(frozen=True)
class Structure:
    signals: Signals
    timing: Timing
    histories: list[int]  # to choose from, the shorter first
    horizon: int  # in samples, within which the plant forgets little
    merged: int  # samples that training may take as one step
    feedthrough: bool
    from_rest: bool
    delay: int  # in samples
    sensors: dict[int, str]  # by coordinate, those that are no angle
    integrators: tuple[int, ...] | None  # as the user gave them
    idle: tuple[int, ...]  # the coordinates whose level foretells nothing
    repeats: bool  # whether the log makes the same moves again and again
    few_moves: bool  # whether they are too few to show how the plant bends
    guesses: list[Guess]

    @property
    def levels(self) -> list[int]:
        """The coordinates that could be integrators."""
        return list(self.sensors)[:MOST_TESTED]

    def integrator_guess(self, integrators: list[int]) -> Guess:
        choice = ", ".join(self.sensors[index] for index in integrators) or "none"
        reason = (
            "Forecasts are as good where nothing depends on their level."
            if integrators
            else "Forecasts gain from the level of every sensor, or the log is too short to tell."
        )
        return Guess(setting="integrators", choice=choice, reason=reason)


def _plain_sensors(description: Description) -> dict[int, str]:
    sensors, first = dict[int, str](), 0
    for stream in description.streams:
        pairs = zip(stream.column_names, stream.column_periods, strict=True)
        names = [name for name, period in pairs if not period]
        sensors |= dict(enumerate(names, first))
        first += 2 * stream.channels - len(names)  # an angle is a cosine and a sine, at the end
    return sensors


def _feedthrough(signals: Signals) -> tuple[bool, str]:
    at_once, feedback = coupling(signals) if signals.actions.shape[1] else (0, 0)
    if at_once < LEAST_INFORMATION:
        return False, "No input tells anything of the readings at its own sample."
    # Feedback looks the same. But then the readings explain most of what is new in the input.
    if feedback > LEAST_INFORMATION and at_once + feedback > np.log(2):
        return False, "The inputs follow the readings, as under feedback."
    return True, "An input tells of the readings at its own sample, and does not follow them."


def _merged(signals: Signals, most: int) -> int:
    """The longest run of samples over which every signal is nearly constant."""
    merged = 1
    while 2 * merged <= most:
        rows = signals.rows(2 * merged, most=2000)
        both = np.concatenate([signals.codes[rows], signals.actions[rows]], 2)
        if both.var(1).mean(0).max() > MOST_LOST:
            break
        merged *= 2
    return merged


def find_structure(
    config: Config,
    sample: Trajectories,
    codes: np.ndarray,
    actions: np.ndarray,
    longest_window: int,
    silence: int,
) -> Structure:
    """`codes` [N, Q] and `actions` [N, m] are those of `sample`, standardised."""
    time, stride = sample.time[sample.rows], config.stride or stride_to_span(silence)
    dt = stride * sample.dt
    signals = Signals.on_a_grid(codes, actions, time, sample.lengths, dt)
    feedthrough, why = _feedthrough(signals)
    delay = dead_time(signals) if config.dead_time is None else round(config.dead_time / dt)
    room = int(np.clip(longest_window // stride // 3, 2, MOST_HISTORY))
    wanted = [HISTORIES[0] + delay] if delay > SHORT_DELAY else HISTORIES
    least = lags_to_span(silence, stride)
    histories = sorted({config.history or min(max(lags, least), room) for lags in wanted})
    steps = np.diff(time)[np.setdiff1d(np.arange(len(time) - 1), sample.lengths.cumsum() - 1)]
    uneven = bool(steps.std() > 0.01 * sample.dt)
    timing = Timing(
        dt=sample.dt, stride_dt=dt, stride=stride, lags=histories[0], uneven=uneven, silence=silence
    )
    sensors, integrators = _plain_sensors(sample.description), None
    if config.integrators is not None:
        if unknown := [name for name in config.integrators if name not in sensors.values()]:
            raise ConfigError(
                f"integrators names {unknown[0]!r}, but the sensors that are no angle are "
                f"{', '.join(sensors.values()) or 'none'}."
            )
        integrators = tuple(index for index, name in sensors.items() if name in config.integrators)
    angles = [index for index in range(codes.shape[1]) if index not in sensors]
    late = f"An input tells nothing of the readings of the next {delay} samples."
    guesses = [
        Guess(setting="feedthrough", choice=str(feedthrough).lower(), reason=why),
        Guess(
            setting="dead_time",
            choice=f"{delay * dt:.3g} s",
            reason=late if delay else "No input clearly acts late.",
        ),
    ]
    feedthrough = feedthrough if config.feedthrough is None else config.feedthrough
    remembered = 2 * memory(signals, MOST_MERGED * LEAST_HORIZON)
    exact = feedthrough or silence  # a merged step has no input of its own, and skips readings
    merged = 1 if exact else _merged(signals, min(MOST_MERGED, remembered // LEAST_HORIZON))
    horizon = int(np.clip(remembered, LEAST_HORIZON, merged * MOST_HORIZON)) + min(
        delay, MOST_HISTORY
    )
    # Only where episodes are few does the state at their start say much.
    spans = spans_of(sample.lengths)
    rests = len(spans) <= FEW_STRETCHES and any(
        starts_at_rest(interpolated(codes[a:b]), actions[a:b]) for a, b in spans
    )
    if rests:
        reason = "The readings hardly move until an input first changes."
        guesses.append(Guess(setting="from_rest", choice="true", reason=reason))
    return Structure(
        signals=signals,
        timing=timing,
        histories=histories,
        horizon=horizon,
        merged=merged,
        feedthrough=feedthrough and actions.shape[1] > 0,
        from_rest=rests if config.from_rest is None else config.from_rest,
        delay=delay,
        sensors=sensors,
        integrators=integrators,
        idle=tuple(i for i in list(sensors)[:MOST_TESTED] if level_is_idle(signals, i, angles)),
        repeats=repeats_itself(signals),
        few_moves=has_few_moves(actions),
        guesses=guesses,
    )
