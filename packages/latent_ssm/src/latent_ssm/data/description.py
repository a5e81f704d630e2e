"""What a dataset holds. The same description is stored in the dataset and in the run."""

from itertools import zip_longest
from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

MAX_IMAGE_SIDE = 8192
MAX_IMAGE_CHANNELS = 16
MAX_SENSORS = 4096
MAX_INPUTS = 256
MAX_STREAMS = 32
UNNAMED = "observation"  # the stream's name when an observation is one array


class Record(BaseModel):
    """An immutable set of validated fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Stream(Record):
    """One camera, or one vector of sensor readings."""

    name: str = UNNAMED
    kind: Literal["image", "vector"]
    shape: tuple[PositiveInt, ...]
    dtype: Literal["uint8", "float32", "float64"] = "float32"
    columns: tuple[str, ...] = ()
    periods: tuple[PositiveFloat | None, ...] = ()  # for each column, if it is an angle that wraps
    crop: tuple[int, int, int, int] | None = None  # left, top, width, height in the source
    source_shape: tuple[PositiveInt, ...] | None = None  # before the crop and the resize
    value_range: tuple[float, float] | None = None  # of a map in its own units, such as depths

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        found = f"stream {self.name!r} has shape {self.shape}"
        if self.kind == "vector":
            if len(self.shape) != 1 or self.shape[0] > MAX_SENSORS:
                raise ValueError(f"{found}; expected (n,) with at most {MAX_SENSORS} sensors")
            for names in (self.columns, self.periods):
                if names and len(names) != self.shape[0]:
                    raise ValueError(f"{found}, but {len(names)} columns are described")
        elif len(self.shape) not in (2, 3) or self.channels > MAX_IMAGE_CHANNELS:
            raise ValueError(
                f"{found}; expected (H, W), or (H, W, C) with the channels last and at most "
                f"{MAX_IMAGE_CHANNELS} of them"
            )
        elif max(self.shape) > MAX_IMAGE_SIDE:
            raise ValueError(f"{found}; the limit is {MAX_IMAGE_SIDE} pixels a side, so resize it")
        return self

    @property
    def channels(self) -> int:
        """Colour channels of an image, or sensors of a vector."""
        return 1 if len(self.shape) == 2 else self.shape[-1]

    @property
    def black(self) -> float:
        """A float image is `black + span * brightness`, with a brightness from 0 to 1."""
        return self.value_range[0] if self.value_range else 0.0

    @property
    def span(self) -> float:
        return (self.value_range[1] - self.black if self.value_range else 0.0) or 1.0

    @property
    def column_names(self) -> tuple[str, ...]:
        stem = "y" if self.name == UNNAMED else f"{self.name}_"
        return self.columns or tuple(f"{stem}{i}" for i in range(self.channels))

    @property
    def column_periods(self) -> tuple[float | None, ...]:
        return self.periods or (None,) * self.channels


class Actions(Record):
    """The inputs: `size` floats, or one index among `size` choices."""

    kind: Literal["continuous", "discrete"] = "continuous"
    size: int = Field(default=0, ge=0, le=MAX_INPUTS)
    first: int = 0  # the source's number for choice 0
    columns: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        if self.columns and len(self.columns) != self.width:
            raise ValueError(f"{len(self.columns)} names were given for {self.width} inputs")
        return self

    @property
    def discrete(self) -> bool:
        return self.kind == "discrete"

    @property
    def width(self) -> int:
        """Numbers stored for each action."""
        return 1 if self.discrete else self.size

    @property
    def column_names(self) -> tuple[str, ...]:
        return self.columns or tuple(f"u{i}" for i in range(self.width))


class Label(Record):
    """A true quantity that only evaluation reads."""

    name: str
    period: PositiveFloat | None = None


class Source(Record):
    """The Gymnasium environment that made the data."""

    env_id: str
    env_args: dict[str, Any] = {}
    policy: str | None = None
    seed: int | None = None


class Reading(Record):
    """How the recordings were read. It settles what a later recording leaves open."""

    options: dict[str, JsonValue] = {}  # those of `import` that were given; a log by its name alone
    format: str | None = None
    time_unit: str | None = None  # of the stamps, whether given or found in the file
    steps: tuple[float, ...] = ()  # the usual seconds between stamps, for each clock
    cameras: tuple[str, ...] = ()  # the signals of a bag that became image streams
    replaced_step: float | None = None  # between the stamps that --dt replaced, in their own unit


class Description(Record):
    streams: tuple[Stream, ...] = Field(min_length=1, max_length=MAX_STREAMS)
    named: bool = False  # whether an observation is a dict of streams
    actions: Actions = Actions()
    labels: tuple[Label, ...] = ()
    source: Source | None = None
    reading: Reading = Reading()

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        names = [stream.name for stream in self.streams]
        if len(set(names)) != len(names) or (len(names) > 1 and not self.named):
            raise ValueError(f"several streams need distinct names and named=true; found {names}")
        return self

    def joined(self, other: Self) -> Self | None:
        """What describes both datasets, or None if they cannot be one.

        An angle need not wrap in each file, nor each choice of action be taken in each.
        """
        mine, theirs = self.model_dump(), other.model_dump()
        for a, b in zip(mine["streams"], theirs["streams"], strict=False):
            periods = tuple(p or q for p, q in zip_longest(a["periods"], b["periods"]))
            a["periods"] = b["periods"] = periods
            if a["value_range"] or b["value_range"]:
                ends = [*(a["value_range"] or (0, 1)), *(b["value_range"] or (0, 1))]
                a["value_range"] = b["value_range"] = (min(ends), max(ends))
        for a, b in zip(mine["labels"], theirs["labels"], strict=False):
            a["period"] = b["period"] = a["period"] or b["period"]
        if self.actions.discrete and other.actions.discrete:
            size = max(self.actions.size, other.actions.size)
            mine["actions"]["size"] = theirs["actions"]["size"] = size
        mine["reading"]["options"] = theirs["reading"]["options"] | mine["reading"]["options"]
        theirs |= {"source": mine["source"], "reading": mine["reading"]}
        return self.model_validate(mine) if mine == theirs else None

    @property
    def has_camera(self) -> bool:
        return any(stream.kind == "image" for stream in self.streams)

    def as_given(self, streams: dict[str, Any]) -> Any:
        """The dict itself if streams are named, or else its only array."""
        return streams if self.named else streams[self.streams[0].name]
