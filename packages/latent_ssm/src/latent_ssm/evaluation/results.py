"""What `evaluate` returns. docs/evaluation.md explains each figure."""

import math
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

from latent_ssm.data.trajectories import Trajectories
from latent_ssm.files import Json
from latent_ssm.model.effects import InputEffect

Status = Literal["good", "partial", "failed"]
Kind = Literal["label", "sensor", "frames", "lookup", "latent"]
Judgement = Literal["fits", "too small", "too large"]
LEVEL = 0.9  # of the bands that are scored, tabled and drawn


@dataclass(frozen=True)
class Verdict:
    status: Status
    passed: bool  # true for "good" alone
    headline: str
    reasons: list[str]
    failing: list[str]  # the outputs that do not pass
    good_for: dict[str, bool]  # by use


@dataclass(frozen=True)
class Scope:
    """What was scored."""

    part: Literal["validation", "fresh"]
    stretches: int
    windows: int
    horizon: int  # steps of a forecast
    stride: int  # observations in one such step
    notes: list[str]


@dataclass(frozen=True)
class ErrorCurve:
    """The error of one quantity after each step of a forecast."""

    name: str
    kind: Kind
    metric: str
    unit: str
    model: np.ndarray  # [H]
    hold_still: np.ndarray  # [H]
    constant: float  # the error of always giving the mean
    ratio: float | None  # to the better of those two, over all steps; None if nothing moves
    coverage: np.ndarray | None = None  # [H]: the share of true values within the band
    steadied_ratio: float | None = None  # for frames: `ratio`, with a camera's shake taken out


@dataclass(frozen=True)
class ChannelScore:
    name: str
    rmse: float
    fit_percent: float | None  # None for a constant channel
    linear_rmse: float | None
    linear_fit_percent: float | None
    forgets: bool  # whether a nudge to the first state has faded by the end


@dataclass(frozen=True)
class Trace:
    """The stretch of a free simulation that moves most."""

    time: np.ndarray  # [T] seconds
    measured: np.ndarray  # [T, n]
    simulated: np.ndarray
    residuals: np.ndarray
    linear: np.ndarray | None
    half_widths: np.ndarray | None  # of the band


@dataclass(frozen=True)
class Correlations:
    """Of the one-step errors of n sensors, with the bounds that chance exceeds once in 100."""

    own: np.ndarray  # [n, L + 1], with themselves from lag 0 on
    own_bound: float
    inputs: np.ndarray  # [n, m, 2 L + 1], with each input from L strides later to L earlier
    input_bounds: np.ndarray  # [n, m]


@dataclass(frozen=True)
class Simulation:
    channels: list[ChannelScore]
    stretches: int
    samples: int
    diverged: bool
    baseline: str  # what the linear model is, and what it was fitted on
    trace: Trace = field(repr=False)
    correlations: Correlations | None = field(repr=False)


@dataclass(frozen=True)
class StateCheck:
    size: int
    dimensions_in_use: int
    variance_shares: np.ndarray  # [D], by principal direction
    collapsed: bool
    spare_coordinates: list[int]
    residual_from_history: float | None
    unexplained_by_state: float | None
    judgement: Judgement
    findings: list[str]
    paths: np.ndarray = field(repr=False)  # [B, H + 1, D] encoded
    forecast_paths: np.ndarray = field(repr=False)


@dataclass(frozen=True)
class InputCheck:
    error: np.ndarray  # [H] in coordinates, with the recorded inputs
    shuffled_error: np.ndarray
    shuffled_ratio: float
    predictable_from_state: float | None  # share of the inputs' variance
    learned: bool  # whether every input is reliable, and one has an effect
    findings: list[str]
    each: list[InputEffect]


@dataclass(frozen=True)
class Example:
    """One forecast of one camera. The first frame is the last that the model saw."""

    stream: str
    caption: str
    seconds: np.ndarray  # [H + 1]
    true: np.ndarray  # [H + 1, ...]
    predicted: np.ndarray


@dataclass(frozen=True)
class Evaluation:
    verdict: Verdict
    scope: Scope
    seconds: np.ndarray  # [H], usual time ahead after each step
    curves: list[ErrorCurve]
    diverged_share: float
    simulation: Simulation | None
    state: StateCheck
    inputs: InputCheck | None
    training: Json
    examples: list[Example] = field(repr=False)
    recorded: Trajectories | None = field(repr=False)  # an excerpt of the sensors' training data

    def as_dict(self) -> Json:
        """The figures as strict JSON values, without pictures. What is not finite is None."""
        return dict(_plain(self))


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return {f.name: _plain(getattr(value, f.name)) for f in fields(value) if f.repr}
    if isinstance(value, BaseModel):
        return _plain(dict(value))
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def figure(value: float | None, unit: str = "") -> str:
    """A number as the report and the terminal show it."""
    if value is None:
        return "n/a"
    if not math.isfinite(value):
        return "diverged"
    return (f"{value:.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}") + unit


def percent(share: float | None) -> str:
    if share is None or not math.isfinite(share):
        return figure(share)
    return f"{share:.1%}" if abs(share) < 0.1 else figure(float(round(100 * share)), "%")
