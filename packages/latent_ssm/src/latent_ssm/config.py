"""Settings for training. A preset is nothing but a set of defaults for them."""

import difflib
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from latent_ssm.errors import ConfigError, summarise
from latent_ssm.files import Json, StrPath

Solver = Literal[
    "rk4", "euler", "exponential", "dopri5", "dopri8", "bosh3", "adaptive_heun", "discrete"
]
Optimiser = Literal["soap", "adam", "lm"]
Part = Literal["encoder", "dynamics", "decoder"]
LatentLoss = Literal[
    "variance",
    "invariance",
    "covariance",
    "contractive",
    "lipschitz",
    "forecast",
    "consistency",
    "whitening",
    "retention",
    "anchor",
]
Weight = Annotated[float, Field(ge=0)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Stops(Settings):
    """Where a sensor saturates. With neither end, it does not."""

    low: float | None = None
    high: float | None = None


class Stage(Settings):
    """A stretch of training with its own optimiser, warm-up and decay."""

    name: str
    trains: tuple[Part, ...] = Field(min_length=1)
    share: float = Field(gt=0)  # of the time, or of the steps
    horizon: int = Field(default=0, ge=0, le=1000)
    batch_size: int = Field(ge=2, le=65536)
    learning_rate: float = Field(gt=0)
    substeps: int | None = Field(default=None, ge=1, le=64)  # fewer than the model's, to go faster
    merged: int = Field(default=1, ge=1, le=64)  # steps of a forecast that "lm" takes as one
    from_rest: bool = False  # whether "lm" takes a quiet start of a log for an equilibrium
    epochs: float | None = Field(default=None, gt=0)  # ends the stage early on a short recording
    optimiser: Optimiser | None = None  # None takes the config's
    # None takes the config's latent losses.
    losses: dict[LatentLoss | Literal["imitation", "mse", "cosine"], Weight] | None = None

    @model_validator(mode="after")
    def _check_horizon(self) -> Self:
        if ("dynamics" in self.trains) != (self.horizon > 0):
            raise ValueError("a stage has a horizon above 0 if, and only if, it trains dynamics")
        if "decoder" in self.trains and (len(self.trains) > 1 or not self.losses):
            raise ValueError("the decoder trains alone, with the losses mse and cosine")
        return self


def _stage(name: str, trains: str, share: float, horizon: int, **rest: object) -> Json:
    return {"name": name, "trains": trains.split(), "share": share, "horizon": horizon, **rest}


# fmt: off
PRESETS: dict[str, Json] = {
    "default": {
        "minutes": 2.0,
        "encoder": "coordinates",
        "field": "structured",
        "losses": {"forecast": 1.0, "consistency": 0.3, "whitening": 3.0, "retention": 3.0,
                   "anchor": 2.0},
        "stages": [
            _stage("warm start", "encoder", 0.02, 0, batch_size=256, learning_rate=3e-3,
                   epochs=20, losses={"imitation": 1.0}),
            _stage("short forecasts", "encoder dynamics", 0.45, 2, batch_size=256,
                   learning_rate=6e-3, substeps=1, epochs=600),
            _stage("longer forecasts", "encoder dynamics", 0.38, 6, batch_size=128,
                   learning_rate=3e-3, substeps=1, epochs=600),
            _stage("polish", "dynamics", 0.15, 12, batch_size=128, learning_rate=4e-4, epochs=600),
            _stage("decoder", "decoder", 0.2, 0, batch_size=64, learning_rate=6e-3, epochs=600,
                   losses={"mse": 1.0, "cosine": 1.0}),
        ],
    },
    "paper": {
        "minutes": 25.0,
        "steps": 14_000,
        "encoder": "paper",
        "field": "paper",
        "coordinates": 6,
        "history": 4,
        "stride": 1,
        "substeps": 1,
        "width": 128,
        "losses": {"variance": 1.0, "invariance": 1.0, "lipschitz": 1.0,
                   "covariance": 0.1, "contractive": 0.1},
        "stages": [
            _stage("latent space", "encoder dynamics", 0.75, 4, batch_size=32, learning_rate=3e-3),
            _stage("decoder", "decoder", 0.25, 0, batch_size=32, learning_rate=3e-3,
                   losses={"mse": 1.0, "cosine": 1.0}),
        ],
    },
}
# fmt: on

# The settings that `fit` reads. All the others shape the model, and only `identify` reads them.
TRAINING_KEYS = (
    *("minutes", "steps", "seed", "device", "validation_fraction", "checkpoint_seconds"),
    *("tensorboard", "cuda_graphs", "optimiser", "losses", "lipschitz_constant", "stages"),
)


class Config(Settings):
    """How to train. What is left as None follows from the data; see docs/configuration.md."""

    preset: Literal["default", "paper"] = "default"
    minutes: float | None = Field(default=None, gt=0, le=1e6)
    steps: int | None = Field(default=None, ge=1)
    seed: int = Field(default=0, ge=0, lt=2**32)
    device: str = "auto"
    decoder: bool = True
    validation_fraction: float = Field(default=0.1, gt=0, le=0.5)
    checkpoint_seconds: float = Field(default=20.0, ge=0)
    tensorboard: bool = False
    cuda_graphs: bool = True

    encoder: str = "coordinates"  # from the data; or a registered name
    field: str = "structured"  # likewise
    solver: Solver = "rk4"
    substeps: int | None = Field(default=None, ge=1, le=64)
    coordinates: int | None = Field(default=None, ge=1, le=256)
    hidden_states: int | None = Field(default=None, ge=0, le=256)
    history: int | None = Field(default=None, ge=2, le=256)
    stride: int | None = Field(default=None, ge=1, le=10_000)
    width: int | None = Field(default=None, ge=4, le=2048)
    order: int | None = Field(default=None, ge=1, le=128)  # the whole size of a plain state
    feedthrough: bool | None = None
    dead_time: float | None = Field(default=None, ge=0)  # seconds
    integrators: tuple[str, ...] | None = None  # the sensors on whose level nothing depends
    remainder: bool = False  # whether a network is added to the user's physics
    from_rest: bool | None = None
    angles: dict[str, Weight] = {}  # a sensor's period, or 0 if it does not wrap
    stops: dict[str, Stops] = {}
    precision: Literal["float32", "float64"] | None = None  # of sensors and inputs
    mask_background: bool | None = None
    pixel_noise: float | None = Field(default=None, ge=0, le=1)
    stabilise: bool | None = None
    show_scene: bool | None = None

    optimiser: Optimiser = "soap"
    losses: dict[LatentLoss, Weight] = {}
    lipschitz_constant: float = Field(default=10.0, gt=0)
    stages: tuple[Stage, ...] = Field(default=(), max_length=100)

    def __init__(self, **settings: Any) -> None:
        for key in settings.keys() - type(self).model_fields.keys():
            close = difflib.get_close_matches(key.lower(), type(self).model_fields, 1)
            hint = f"Did you mean {close[0]!r}?" if close else "See docs/configuration.md."
            raise ConfigError(f"Unknown config key {key!r}. {hint}")
        settings = {k: v.lower() if isinstance(v, str) else v for k, v in settings.items()}
        preset = PRESETS.get(str(settings.get("preset", "default")), {})
        merged = preset | {key: value for key, value in settings.items() if value is not None}
        budget = {key: settings.get(key) for key in ("minutes", "steps")}
        if any(limit is not None for limit in budget.values()):
            merged |= budget  # either limit replaces both of the preset's
        if isinstance(settings.get("losses"), dict):
            merged["losses"] = preset.get("losses", {}) | settings["losses"]
        try:
            super().__init__(**merged)
        except ValidationError as error:
            raise ConfigError(f"Bad config: {summarise(error)}.") from None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.solver == "discrete" and self.field != "paper":
            raise ValueError("solver 'discrete' is the paper's MLP predictor: set field = 'paper'")
        if self.encoder == "paper" and self.field != "paper":
            raise ValueError("the paper's encoder gives no velocities: set field = 'paper' too")
        if not any("dynamics" in stage.trains for stage in self.stages):
            raise ValueError("no stage trains the dynamics")
        decoding = ["decoder" in stage.trains for stage in self.stages]
        if decoding != sorted(decoding):
            raise ValueError("the decoder's stages come last, once the encoder is final")
        if not (self.losses.get("forecast") or self.losses.get("invariance")):
            raise ValueError("nothing would teach prediction: give forecast or invariance a weight")
        return self

    @classmethod
    def from_toml(cls, path: StrPath, **overrides: object) -> Self:
        """Settings from a TOML file, under those of `overrides` that are not None."""
        try:
            settings = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise ConfigError(f"Cannot read {path} as TOML in UTF-8: {error}") from None
        try:
            return cls(**settings | {k: v for k, v in overrides.items() if v is not None})
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None
