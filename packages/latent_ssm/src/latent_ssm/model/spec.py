"""What `identify` makes of the data: plain values, from which `build` makes the model."""

from typing import Annotated, Literal

import numpy as np
from pydantic import ConfigDict, Field, JsonValue

from latent_ssm.config import Config, Settings, Solver, Stage
from latent_ssm.data.description import Description

Size = Annotated[int, Field(ge=0, le=8192)]
Arrays = dict[str, np.ndarray]


class Part(Settings):
    """A registered class, and the keywords of its constructor."""

    kind: str
    settings: dict[str, JsonValue] = {}


class EncoderPart(Part):
    streams: tuple[int, ...]  # of the description
    coordinates: Size


class Guess(Settings):
    """A choice that was made from the data."""

    setting: str  # the key of `Config` that overrides it
    choice: str
    reason: str


class Timing(Settings):
    """A state is read from `lags` observations, each a stride after the last."""

    dt: float = Field(gt=0)  # usual seconds between observations
    stride_dt: float = Field(gt=0)  # usual seconds in a stride
    stride: int = Field(ge=1, le=100_000)  # observations in a stride of the fastest recording
    lags: Size
    uneven: bool
    silence: int = Field(default=0, ge=0)  # rows in a row that a sensor could lack in training

    @property
    def history(self) -> int:
        return (self.lags - 1) * self.stride + 1


class Spec(Settings):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    config: Config
    description: Description
    timing: Timing
    encoders: tuple[EncoderPart, ...]
    layout: Part
    field: Part
    decoders: tuple[Part | None, ...]  # for each stream
    solver: Solver
    substeps: int = Field(ge=1, le=64)  # solver steps in a stride
    input_dtype: Literal["float32", "float64"] = "float32"
    stages: tuple[Stage, ...] = ()  # the config's, as they suit this model
    scenes: tuple[int, ...] = ()  # the cameras whose forecasts show the episode's own scene
    guesses: tuple[Guess, ...] = ()
    findings: dict[str, JsonValue] = {}  # figures behind the guesses, for the report
    # Starting values by their names in the state dict. A run stores the weights instead.
    calibration: Arrays = Field(default={}, exclude=True, repr=False)
    # By "encoder.name": a sample of the data that holds an encoder near its start in training.
    anchors: Arrays = Field(default={}, exclude=True, repr=False)

    @property
    def coordinates(self) -> int:
        return sum(part.coordinates for part in self.encoders)

    @property
    def needs_float64(self) -> bool:
        return "float64" in (self.input_dtype, *(s.dtype for s in self.description.streams))
