"""Choose the model of a sensor log by a race of brief fits, judged on held-out simulations."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from latent_ssm.config import Config, Stage
from latent_ssm.errors import ConfigError
from latent_ssm.identification import subspace
from latent_ssm.identification.starts import NEARLY, SIZES, Start, Starts
from latent_ssm.identification.structure import SHORT_DELAY, Structure
from latent_ssm.model.spec import Guess, Part, Spec

WIDTH = 16
READINGS_PER_STATE = 4  # with which a history is long enough
HORIZON_STEPS = 12_800  # in the windows of one iteration, at first
# Shares of the whole budget.
LINEAR_TRIAL, LINEAR_SEARCH = 0.02, 0.12
NETWORK_TRIAL, KINEMATIC_TRIAL, FINAL_ROUND = 0.05, 0.08, 0.07
LINEAR_STEPS = 80  # the most for a linear trial
LEAST_GAIN = 0.03  # for which a model may be less plain
MOST_WEIGHTS = 3000  # beyond which an iteration takes many seconds
NAMES = {"linear": "linear", "modal": "linear plus network"}
HISTORY_RULE = (
    "The filter reads 20 samples, and any long dead time. It reads 50 if the model has many states "
    "and forecasts better for it, and at most a third of a short stretch."
)


class Outcome(NamedTuple):
    score: float  # the held-out error, or infinity
    spec: Spec  # with the fitted weights as its calibration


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


def _own_settings(config: Config) -> list[str]:
    """Those that the user gave, and that only a plain model has."""
    keys = ("order", "feedthrough", "dead_time", "integrators")
    given = [key for key in keys if getattr(config, key) is not None]
    return given + ["solver = 'exponential'"] * (config.solver == "exponential")


def enters(config: Config, sensors_only: bool) -> bool:
    """Whether the race runs. A setting that only the kinematic model has asks for that model."""
    own = _own_settings(config)
    if config.field in NAMES or own:
        asked = f"field = {config.field!r}" if config.field in NAMES else own[0]
        if not sensors_only:
            raise ConfigError(
                f"{asked} is for data with sensors alone, and no encoder of your own."
            )
        if config.field not in (*NAMES, "structured") or config.hidden_states is not None:
            raise ConfigError(
                f"{asked} needs the field 'linear' or 'modal', whose whole state is set by order, "
                "not by hidden_states."
            )
        return True
    kinematic = (
        "field",
        "hidden_states",
        "stride",
        "solver",
        "substeps",
        "stages",
        "losses",
        "optimiser",
    )
    usual = Config()
    return (
        False  # noqa: SIM223
        and sensors_only
        and all(getattr(config, key) == getattr(usual, key) for key in kinematic)
    )


def _size(spec: Spec) -> int:
    settings = spec.layout.settings
    return int(settings.get("size") or 2 * spec.coordinates + settings["hidden"])  # type: ignore[arg-type, operator]


def _name(spec: Spec) -> str:
    free = ", with integrators" * bool(spec.layout.settings.get("integrators"))
    return f"{NAMES.get(spec.field.kind, 'kinematic')}{free}"


class Race:
    def __init__(self, kinematic: Spec, structure: Structure, trials: Trials) -> None:
        self.kinematic, self.structure, self.trials = kinematic, structure, trials
        self.config = config = kinematic.config
        self.starts = Starts(structure)
        self.open = config.field == "structured" and not _own_settings(config)
        self.lead = max(
            structure.histories[-1] * structure.timing.stride, kinematic.timing.history * self.open
        )
        self.results: dict[tuple[str, int], float] = {}
        self.doubtful: Start | None = None  # with integrators that a nonlinearity may have hidden
        self.best: Outcome | None = None
        # A small held-out part favours a model by chance.
        self.margin = 1 + LEAST_GAIN * trials.folds

    def _spec(self, start: Start, width: int = 0, fitted: Spec | None = None) -> Spec:
        """With the weights of `fitted`, a linear model from the same start, if it is given."""
        structure, model = self.structure, start.model
        tensors = subspace.calibration(model, start.gains, structure.feedthrough, structure.horizon)
        layout = {
            "size": model.size,
            "integrators": model.integrators,
            "feedthrough": structure.feedthrough,
        }
        horizon = min(structure.horizon, structure.signals.longest_window) // structure.merged
        stage = Stage(
            name="simulation error",
            trains=("dynamics",),
            share=1,
            horizon=horizon,
            merged=structure.merged,
            batch_size=int(np.clip(HORIZON_STEPS // horizon, 32, 512)),
            learning_rate=1,
            optimiser="lm",
        )
        field = {"width": width, "stable": model.stable}
        changes = {
            "timing": structure.timing.model_copy(update={"lags": len(start.gains)}),
            "layout": Part.model_validate(
                {"kind": "plain", "settings": layout | {"width": width // 2}}
            ),
            "field": Part.model_validate(
                {"kind": "modal" if width else "linear", "settings": field}
            ),
            "solver": "exponential" if self.config.solver == "rk4" else self.config.solver,
            "substeps": self.config.substeps or 1,
            "stages": (stage,),
            "calibration": fitted.calibration if fitted else self.kinematic.calibration | tensors,
        }
        return self.kinematic.model_copy(update=changes)

    def _try(self, spec: Spec, share: float) -> Outcome:
        outcome = self.trials(
            spec, share, self.lead, LINEAR_STEPS if spec.field.kind == "linear" else None
        )
        self.results[_name(spec), _size(spec)] = outcome.score
        self.best = min(filter(None, (self.best, outcome)), key=lambda tried: tried.score)
        self.trials.say(
            f"Tried {_name(spec)}, {_size(spec)} states: held-out error {outcome.score:.3g}. "
            f"Best so far: {_name(self.best.spec)}, {_size(self.best.spec)} states."
        )
        return outcome

    def _weights(self, size: int, width: int) -> int:
        signals = self.kinematic.coordinates + self.kinematic.description.actions.size
        return size * (2 + signals + 2 * self.kinematic.coordinates) + width * 3 * (
            size + signals // 2
        )

    def _knee(self, sizes: tuple[int, ...]) -> Start:
        """The subspace model to begin with. This settles the history too."""
        starts, short, order = self.starts, self.structure.histories[0], self.config.order
        start = starts.knee(self.structure.integrators or (), sizes)
        if start is None:
            raise ConfigError(
                f"order is {order}, but this data cannot give a model of that many states. "
                "Lower it, or leave it out."
                if order
                else f"A model has at most {SIZES[-1]} integrators, unless order is set."
            )
        few = READINGS_PER_STATE * start.model.size <= short and self.structure.delay <= SHORT_DELAY
        if few or starts.error_with(start, short) < NEARLY * start.error:
            starts.shorten(short)
        return starts.at(start.model.size, tuple(start.model.integrators)) or start

    def _linear(self) -> tuple[Start, Outcome]:
        """From the knee of the subspace models, climb down or up while that is worth it."""
        config, given = self.config, self.structure.integrators
        sizes = (config.order,) if config.order else SIZES
        start = self._knee(sizes)
        only = 1 if config.field != "linear" else 4  # with no rivals, the search may take longer
        share = LINEAR_TRIAL * only * (self._weights(start.model.size, 0) < MOST_WEIGHTS)
        best = self._try(self._spec(start), share)
        if given is None and not self.trials.interrupted:
            free = self.starts.with_integrators(start, self.structure.levels, bool(config.order))
            if free is not None:
                tried = self._try(self._spec(free), share)
                allowed = NEARLY if free.model.size <= start.model.size else 1 / NEARLY
                if tried.score < allowed * best.score:
                    start, best = free, tried
                elif free.model.size <= start.model.size:
                    self.doubtful = free
        first, integrators = start.model.size, tuple(start.model.integrators)
        for rest in (
            [size for size in sizes[::-1] if size < first],
            [size for size in sizes if size > first],
        ):
            failures = 0
            for size in rest:
                spent = self.trials.spent > LINEAR_SEARCH * only
                other = (
                    None if spent or self.trials.interrupted else self.starts.at(size, integrators)
                )
                if (
                    other is None
                    or failures == 1 + (size > first)
                    or start.model.size < first < size
                ):
                    break
                tried = self._try(self._spec(other), share)
                lowest = min(
                    score for (name, _), score in self.results.items() if name == _name(tried.spec)
                )
                if tried.score < (
                    self.margin * lowest if size < first else best.score / self.margin
                ):
                    start, best, failures = other, tried, 0
                else:
                    failures += 1
        return start, best

    def _networks(self, start: Start, linear: Outcome) -> list[Spec]:
        """A nonlinear plant often needs more states than its best linear model."""
        size, free = start.model.size, tuple(start.model.integrators)
        sizes = (
            [size + 2, size, size + 4]
            if size <= 6
            else [size, size + 2, size // 2][: 3 if size <= 12 else 1]
        )
        numbers = len(self.structure.signals.codes) * self.kinematic.coordinates
        starts = [self.starts.at(n, free) for n in ([size] if self.config.order else sizes)]
        specs = []
        for other in filter(None, [self.doubtful, *starts[: 2 if self.doubtful else 3]]):
            width = self.config.width or WIDTH
            while (
                not self.config.width
                and width > 4
                and 4 * self._weights(other.model.size, width) > numbers
            ):
                width //= 2
            if (
                self._weights(other.model.size, width) < MOST_WEIGHTS
                or self.config.field == "modal"
            ):
                specs.append(self._spec(other, width, linear.spec if other is start else None))
        return specs

    def _nonlinear(self, start: Start, linear: Outcome) -> list[Outcome]:
        """The rivals of the linear model, best first."""
        trials, folds, tried = self.trials, self.trials.folds, list[Outcome]()
        for spec in self._networks(start, linear):
            if tried and (trials.interrupted or trials.spent > 0.4):
                break
            tried.append(self._try(spec, NETWORK_TRIAL * min(2, folds)))
            if len(tried) == 2 and self._is_linear(linear, tried):
                return tried
        if self.open and not trials.interrupted and not self._is_linear(linear, tried):
            tried.append(self._try(self.kinematic, KINEMATIC_TRIAL * folds))
        tried.sort(key=lambda outcome: outcome.score)
        if folds == 1 and len(tried) > 1 and tried[1].score < min(2 * tried[0].score, linear.score):
            tried = [x if trials.interrupted else self._try(x.spec, FINAL_ROUND) for x in tried[:2]]
        return tried

    def _is_linear(self, linear: Outcome, networks: Sequence[Outcome]) -> bool:
        """Whether networks gain nothing, and its simulations err little more than one step must."""
        floor = float(np.exp(np.log(self.starts.noise).mean() / 2))
        gains = any(self.margin * outcome.score < linear.score for outcome in networks)
        return not gains and linear.score < max(1.5 * floor, 1e-3)

    def run(self) -> Spec:
        start, linear = self._linear()
        winner, reason = linear, "No other kind was tried."
        if self.config.field == "modal" or not (
            self.config.field == "linear" or self.trials.interrupted
        ):
            rival = min(self._nonlinear(start, linear), key=lambda tried: tried.score, default=None)
            if rival is not None:
                if self.margin * rival.score < linear.score or self.config.field == "modal":
                    winner = rival
                reason = (
                    f"The held-out error is {linear.score:.3g} for a linear model, and "
                    f"{rival.score:.3g} for the best other after a brief fit."
                )
        return self._explained(winner.spec, reason)

    def _explained(self, spec: Spec, reason: str) -> Spec:
        guesses = [Guess(setting="field", choice=spec.field.kind, reason=reason)]
        replaced = {"field"}
        if spec.layout.kind == "plain":
            name, free = _name(spec), spec.layout.settings["integrators"]
            errors = sorted(
                (size, score) for (kind, size), score in self.results.items() if kind == name
            )
            by_order = ", ".join(f"{score:.3g} with {size}" for size, score in errors)
            guesses += [
                Guess(
                    setting="order",
                    choice=str(_size(spec)),
                    reason=f"The held-out error is {by_order}.",
                ),
                Guess(setting="history", choice=str(spec.timing.lags), reason=HISTORY_RULE),
                *self.structure.guesses_with(free),  # type: ignore[arg-type]
            ]
            if width := spec.field.settings["width"]:
                why = f"It is {WIDTH}, unless the data then has under four numbers for each weight."
                guesses.append(Guess(setting="width", choice=str(width), reason=why))
            replaced |= {"width", "hidden_states", "stride", "history", "substeps"}
        candidates = [
            {
                "kind": kind,
                "order": size,
                "error": score,
                "chosen": (kind, size) == (_name(spec), _size(spec)),
            }
            for (kind, size), score in self.results.items()
        ]
        own_stages = self.config.stages != Config().stages
        changes = {
            "guesses": (
                *(guess for guess in spec.guesses if guess.setting not in replaced),
                *guesses,
            ),
            "findings": spec.findings
            | {"candidates": candidates, "cut_short": self.trials.interrupted},
            "stages": self.config.stages if own_stages else spec.stages,
        }
        return spec.model_copy(update=changes)
