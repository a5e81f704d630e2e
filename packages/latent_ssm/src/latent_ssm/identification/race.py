"""Choose the model of a sensor log by a race of brief fits, judged on held-out simulations."""

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple, Protocol

import numpy as np
from scipy import stats

from latent_ssm.errors import ConfigError
from latent_ssm.identification import candidates
from latent_ssm.identification.candidates import label, plain_spec, weights
from latent_ssm.identification.signals import rounding_error
from latent_ssm.identification.starts import NEARLY, SIZES, Start, Starts
from latent_ssm.identification.structure import SHORT_DELAY, Structure
from latent_ssm.identification.subspace import Linear
from latent_ssm.model.spec import Spec

# Shares of the whole budget.
LINEAR_TRIAL, LINEAR_SEARCH = 0.02, 0.12
NETWORK_TRIAL, NETWORK_SEARCH = 0.05, 0.4
KINEMATIC_TRIAL, FINAL_ROUND = 0.07, 0.07
LEAST_STEPS = 100  # of a budget in which a network could show anything
LINEAR_STEPS = 80  # the most for a linear trial
SECOND_CHANCE = 0.25
FREE_ORIGIN = 1.5  # the ratio of errors that it is worth
EXACT = 5e-4  # an error, as a share of the spread, that is near the round-off of a simulation
CLOSE, DECISIVE = 1.5, 5.0  # ratios of errors after a brief fit
LEAST_GAIN = 0.03  # for which a model may be less plain
STANDARD_ERRORS = 1.5  # of the folds' gains, for a rival that loses on some fold
FEW_MOVES_GAIN = 3.0  # the ratio of errors that a rival needs where the inputs seldom change
HISTORY_LOSSES = (1.2, 1.6)  # ratios of errors that the shorter histories are worth
READINGS_PER_STATE = 4  # with which a history is long enough
MOST_WEIGHTS = 3000  # beyond which an iteration takes many seconds


class Outcome(NamedTuple):
    score: float  # the held-out error, or infinity
    spec: Spec  # with the fitted weights as its calibration
    errors: tuple[float, ...]  # on each fold


class Trials(Protocol):
    """Builds a candidate, fits it briefly by its own stages, and scores it."""

    def __call__(
        self, spec: Spec, share: float, lead: int = 0, most_steps: int | None = None
    ) -> Outcome:
        """`share` is of the whole budget. Forecasts start `lead` or more rows into a stretch."""

    @property
    def interrupted(self) -> bool: ...

    @property
    def spent(self) -> float:
        """The share of the time that has passed; 0 where only steps are counted."""

    @property
    def folds(self) -> int:
        """The fits behind one score: more than one where little data is held out."""

    def say(self, message: str) -> None: ...


class Race:
    def __init__(self, kinematic: Spec, structure: Structure, trials: Trials) -> None:
        self.kinematic, self.structure, self.trials = kinematic, structure, trials
        self.config, self.starts = kinematic.config, Starts(structure)
        self.open = not candidates.plain_settings(self.config)  # to the kinematic model
        self.lead = kinematic.timing.history * self.open  # the longest history of a candidate
        self.scores: candidates.Scores = {}
        # A nonlinearity can hide an integrator from a linear model, or look like one.
        self.passed_over: Start | None = None
        self.drifting: tuple[int, ...] = ()  # the sensors whose zero wanders
        self.margin = 1 + LEAST_GAIN * trials.folds  # little data favours a model by chance
        self.floor = float(np.exp(np.log(self.starts.noise).mean() / 2))  # the error of one step
        self.alone = self.config.field == "linear"  # and so with more time for each trial

    def _try(self, spec: Spec, share: float, most_steps: int | None = None) -> Outcome:
        outcome = self.trials(spec, share, self.lead, most_steps)
        self.scores[label(spec)] = outcome.score
        tried, best = (
            "{}, order {}".format(*x)
            for x in (label(spec), min(self.scores, key=self.scores.__getitem__))
        )
        self.trials.say(f"Tried {tried}: held-out error {outcome.score:.3g}. Best so far: {best}.")
        return outcome

    def _try_linear(self, start: Start) -> Outcome:
        """One with too many weights stays as the subspace method left it."""
        spec = plain_spec(self.kinematic, self.structure, start)
        if weights(spec, start.model.size, 0) > MOST_WEIGHTS:
            return self._try(spec.model_copy(update={"stages": ()}), 0)
        return self._try(spec, LINEAR_TRIAL * (4 if self.alone else 1), LINEAR_STEPS)

    def _knee(self, sizes: tuple[int, ...]) -> Start:
        """The subspace model to begin with. This settles the history too."""
        starts, order = self.starts, self.config.order
        start = starts.knee(self.structure.integrators or (), sizes)
        if start is None:
            raise ConfigError(
                f"order is {order}, but this data cannot give a model of that many states. "
                "Lower it, or leave it out."
                if order
                else f"A model has at most {SIZES[-1]} integrators, unless order is set."
            )
        starts.shorten(self._history_for(start.model))
        self.lead = max(self.lead, starts.history * self.structure.timing.stride)
        return starts.at(start.model.size, tuple(start.model.integrators)) or start

    def _history_for(self, model: Linear) -> int:
        """The shortest that loses little."""
        *shorter, longest = histories = self.structure.histories
        if READINGS_PER_STATE * model.size <= histories[0] and self.structure.delay <= SHORT_DELAY:
            return histories[0]
        errors = {lags: self.starts.read_from(model, lags).error for lags in histories}
        pairs = zip(shorter, HISTORY_LOSSES, strict=False)
        return next(
            (lags for lags, loss in pairs if errors[lags] < loss * errors[longest]), longest
        )

    def _with_integrators(self, start: Start, plain: Outcome) -> tuple[Start, Outcome]:
        """The same, or a rival with integrators."""
        order, idle = self.config.order, self.structure.idle
        # One block of a drifting log favours either by chance, and an integrator needs no origin.
        free = None if idle else self.starts.with_drift(start, self.structure.levels)
        if free and (tried := self._try_linear(free)).score < NEARLY**2 * plain.score:
            self.drifting, self.passed_over = tuple(free.model.integrators), start
            return free, tried
        if not idle and plain.score < max(4 * EXACT, 2 * self.floor):  # no drift spoils it
            return start, plain
        free = self.starts.with_integrators(start, self.structure.levels, bool(order))
        if not set(idle) <= set(free.model.integrators if free else ()):
            free = self.starts.knee(idle, (order,) if order else SIZES) or free
        if free is None:
            return start, plain
        # Integrators extrapolate boldly. With no other evidence, they must be clearly better.
        tried, likely = self._try_linear(free), idle and free.model.size <= start.model.size
        if tried.score < plain.score * (NEARLY if likely else NEARLY**-2):
            self.passed_over = None if idle else start
            return free, tried
        self.passed_over = free if idle else None
        return start, plain

    def _merit(self, outcome: Outcome) -> float:
        """Its score, allowing for what a held-out block cannot show.

        That has the training data's origin, so leaving out a level that foretells nothing gains
        nothing there. If it also has the same moves, a large network may know them by heart.
        """
        idle = {*self.structure.idle, *self.drifting} & set(candidates.integrators_of(outcome.spec))
        by_heart = self.structure.repeats and outcome.spec.layout.kind != "plain"
        return outcome.score * (DECISIVE if by_heart else 1) / (FREE_ORIGIN if idle else 1)

    def _is_no_fluke(self, rival: Outcome, linear: Outcome) -> bool:
        """The folds of a short log disagree widely, and one of several rivals wins by chance."""
        before, after = (
            np.log(x.errors) + np.log(self._merit(x) / x.score) for x in (linear, rival)
        )
        gains = before - after
        if self.structure.few_moves and gains.mean() < np.log(FEW_MOVES_GAIN):
            return False  # it would guess at every other setting of the inputs
        return (
            len(gains) == 1 or gains.min() > 0 or gains.mean() > STANDARD_ERRORS * stats.sem(gains)
        )

    def _climb(self, start: Start, best: Outcome, sizes: Sequence[int]) -> tuple[Start, Outcome]:
        """Try `sizes` in turn. Fewer states must lose little, and more must gain clearly."""
        trials, lowest, failures = self.trials, best.score, 0
        for size in sizes:
            late = trials.spent > LINEAR_SEARCH * (4 if self.alone else 1) or trials.interrupted
            other = None if late else self.starts.at(size, tuple(start.model.integrators))
            if other is None or (size > start.model.size and best.score < EXACT):
                break
            tried, fewer = self._try_linear(other), size < start.model.size
            worth = self.margin ** min(2, size - start.model.size)
            if tried.score < (max(lowest * self.margin, EXACT) if fewer else best.score / worth):
                start, best, lowest, failures = other, tried, min(lowest, tried.score), 0
            elif fewer or (failures := failures + 1) == 2:  # an oscillation needs two more states
                break
        return start, best

    def _linear(self) -> tuple[Start, Outcome]:
        sizes = (self.config.order,) if self.config.order else SIZES
        start = self._knee(sizes)
        best = self._try_linear(start)
        if self.structure.integrators is None and not self.trials.interrupted:
            start, best = self._with_integrators(start, best)
        knee = start.model.size
        start, best = self._climb(start, best, [size for size in sizes[::-1] if size < knee])
        larger = [size for size in sizes if size > knee == start.model.size]
        return self._climb(start, best, larger)

    def _networks(self, start: Start, linear: Outcome) -> list[Spec]:
        """A nonlinear plant may need more states than its best linear model, or far fewer."""
        size, free, specs = start.model.size, tuple(start.model.integrators), []
        sizes = [size + 2, size, size + 4] if size <= 4 else [size, size + 2, size // 2 + len(free)]
        wanted = [(n, free) for n in ([size] if self.config.order or size > 16 else sizes)]
        if self.passed_over is not None:
            own, its = self.passed_over.model.size, tuple(self.passed_over.model.integrators)
            others = (own - 1 if own > 2 * len(its) > 0 else own + 2,) * (not self.config.order)
            wanted = [(own, its), (size, free), *((n, its) for n in others)]
        # A linear model's last states may only mimic a nonlinearity, such as friction.
        name = label(linear.spec)[0]
        close = [n for (k, n), x in self.scores.items() if k == name and x < CLOSE * linear.score]
        if (fewest := min(close, default=size)) < min(n for n, _ in wanted) and size <= 16:
            wanted.append((fewest, free))
        for other in filter(None, (self.starts.at(*each) for each in wanted)):
            base, states = self.kinematic, other.model.size
            width = candidates.width_for(base, states, len(self.structure.signals.codes))
            if weights(base, states, width) < MOST_WEIGHTS or self.config.field == "modal":
                spec = plain_spec(base, self.structure, other, width)
                fitted = spec.calibration | (linear.spec.calibration if other is start else {})
                specs.append(spec.model_copy(update={"calibration": fitted}))
        return specs

    def _is_settled(self, linear: Outcome, networks: Sequence[Outcome]) -> bool:
        """Whether networks gain nothing, and simulations err little more than one step must."""
        gains = any(self.margin * outcome.score < linear.score for outcome in networks)
        return not gains and linear.score < 1.5 * self.floor

    def _rivals(self, start: Start, linear: Outcome) -> list[Outcome]:
        trials, folds, tried = self.trials, self.trials.folds, list[Outcome]()
        for spec in self._networks(start, linear):
            if tried and (trials.interrupted or trials.spent > NETWORK_SEARCH):
                break
            tried.append(self._try(spec, NETWORK_TRIAL * min(2, folds)))
            if len(tried) >= 2 and self._is_settled(linear, tried):
                return tried
        outdone = any(DECISIVE * outcome.score < linear.score for outcome in tried)
        if self.open and not (trials.interrupted or outdone or self._is_settled(linear, tried)):
            given = self.structure.integrators
            free = (self.structure.idle or self.drifting) if given is None else given
            kinematic = candidates.kinematic_spec(self.kinematic, free)
            tried.append(self._try(kinematic, KINEMATIC_TRIAL * folds))
        tried.sort(key=self._merit)
        if folds > 1 or not tried or trials.interrupted or self._is_settled(linear, tried):
            return tried
        best, *others = map(self._merit, tried)
        if self.margin * best > self._merit(linear):  # a linear winner would leave time unused
            # Drift may be a nonlinearity that no network has found yet.
            sober = [x for x in tried if self.drifting and not candidates.integrators_of(x.spec)]
            return [self._try((sober or tried)[0].spec, SECOND_CHANCE)]
        if others and others[0] < CLOSE * best:
            return [x if trials.interrupted else self._try(x.spec, FINAL_ROUND) for x in tried[:2]]
        return tried

    def run(self) -> Spec:
        start, linear = self._linear()
        winner, reason, forced = linear, "No other kind was tried.", self.config.field == "modal"
        hurried = self.trials.interrupted or (self.config.steps or LEAST_STEPS) < LEAST_STEPS
        # Below the rounding, a network would only learn the levels that were recorded by heart.
        exact = linear.score < max(EXACT, NEARLY * rounding_error(self.structure.signals))
        skipped = self.alone or ((hurried or exact) and not forced)
        if rivals := [] if skipped else self._rivals(start, linear):
            proven = [x for x in rivals if forced or self._is_no_fluke(x, linear)]
            rival = min(proven or rivals, key=self._merit)
            no_larger = label(rival.spec)[1] <= start.model.size
            # A further state can hold any origin, so that alone must not win.
            bought = not no_larger and self._merit(linear) == linear.score
            judge = attrgetter("score") if bought else self._merit
            if forced or (proven and self.margin * judge(rival) < judge(linear)):
                winner = rival
            reason = (
                f"After a brief fit, the held-out error is {linear.score:.3g} for a linear model, "
                f"and {rival.score:.3g} for the best other."
            )
            if not proven and rival.score < linear.score:
                reason += " On so little data, that gain may be chance."
            if self.structure.repeats:
                reason += " The log repeats its moves, which a large network learns by heart."
        return candidates.explained(winner.spec, self.structure, self.scores, reason)
