"""What the user says about a recording, checked once for every reader."""

import csv
import math
import re
from collections.abc import Iterable
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal
from unicodedata import normalize

from pydantic import BeforeValidator, ConfigDict, Field, JsonValue, NonNegativeInt, field_validator

from latent_ssm.data.description import MAX_IMAGE_SIDE, Reading, Record
from latent_ssm.errors import DataError

Side = Annotated[int, Field(gt=0, le=MAX_IMAGE_SIDE)]
Extent = Annotated[int, Field(gt=0)]
KIND_SYNONYMS = dict.fromkeys(("image", "frames", "video", "pixels"), "images")
KIND_SYNONYMS |= dict.fromkeys(("sensor", "vector", "vectors", "table"), "sensors")


def _listed(value: object) -> object:
    if isinstance(value, str):
        return [part.strip() for part in next(csv.reader([value]), []) if part.strip()]
    return value


Names = Annotated[tuple[str, ...] | None, BeforeValidator(_listed)]


class NeedsOptionsError(DataError):
    """A file cannot be read until `flags` are added to the command."""

    def __init__(self, message: str, flags: str = "", details: str = "") -> None:
        super().__init__(message)
        self.flags, self.details = flags, details  # the details follow the command


class NoColumnError(DataError):
    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


class Options(Record):
    """The options of `latent-ssm import`. Each takes its command-line text or a Python value."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    inputs: Names = None
    outputs: Names = None
    labels: Names = None
    time: str | None = None
    time_format: str | None = None  # a unit, or a strptime pattern
    dt: float | str | None = None  # seconds, or the column that holds them
    episode: str | None = None
    tolerance: float | None = Field(default=None, ge=0)  # seconds between readings of one time
    rows: slice = Field(default_factory=lambda: slice(None))
    kind: Literal["images", "sensors", "dreamer2", "dreamer3"] | None = None
    sheet: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str = "utf-8-sig"
    log: tuple[Path, ...] = ()
    offset: float | None = None  # the log's time at the video's first frame
    crop: Annotated[
        tuple[NonNegativeInt, NonNegativeInt, Extent, Extent] | None, BeforeValidator(_listed)
    ] = None
    resize: Side | tuple[Side, Side] | Literal["none"] | None = None
    grey: bool = False
    cuts: bool = True
    earlier: Reading = Field(
        default=Reading(), exclude=True
    )  # of a run's data, if this is read for a run

    @field_validator("rows", mode="before")
    @classmethod
    def _parse_rows(cls, value: Any) -> slice:
        try:
            if isinstance(value, str):
                value = [int(end) if end.strip() else None for end in value.split(":")]
            if not isinstance(value, slice):
                start, stop = value
                value = slice(start, stop)
            if value.indices(1)[2] == 1:
                return slice(value.start, value.stop)
        except (TypeError, ValueError):
            pass
        raise ValueError("expected START:STOP in whole rows, such as 0:28000 or 28000:")

    @field_validator("dt", mode="before")
    @classmethod
    def _parse_dt(cls, value: Any) -> Any:
        try:
            seconds = float(value)
        except (TypeError, ValueError):
            return value
        if not 0 < seconds < math.inf:
            raise ValueError("expected a positive number of seconds, or a column's name")
        return seconds

    @field_validator("kind", mode="before")
    @classmethod
    def _parse_kind(cls, value: object) -> object:
        return KIND_SYNONYMS.get(value.lower(), value.lower()) if isinstance(value, str) else value

    @field_validator("resize", mode="before")
    @classmethod
    def _parse_resize(cls, value: object) -> object:
        if not isinstance(value, str) or value == "none":
            return value
        sides = value.lower().replace(",", "x").split("x")
        if len(sides) > 2 or not all(side.strip().isdecimal() for side in sides):
            raise ValueError("expected the long side (96), WIDTHxHEIGHT (96x64) or none")
        return int(sides[0]) if len(sides) == 1 else tuple(map(int, sides))

    @field_validator("log", mode="before")
    @classmethod
    def _parse_log(cls, value: object) -> object:
        return [value] if isinstance(value, str | Path) else value

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, value: str) -> str:
        try:
            "a".encode(value)
        except LookupError:
            raise ValueError("expected an encoding such as utf-8, cp1252 or utf-16") from None
        return value

    @property
    def names(self) -> list[str]:
        """Every column that the user named."""
        single = [name for name in (self.time, self.dt, self.episode) if isinstance(name, str)]
        return [*self.signals, *single]

    @property
    def signals(self) -> list[str]:
        """The names that were given a role."""
        return [*(self.inputs or ()), *(self.outputs or ()), *(self.labels or ())]

    def given(self) -> dict[str, JsonValue]:
        """The options that were set, as JSON that names no folder."""
        given = self.model_dump(mode="json", exclude_defaults=True, exclude={"rows", "log"})
        if self.rows != slice(None):
            ends = (self.rows.start, self.rows.stop)
            given["rows"] = ":".join("" if end is None else str(end) for end in ends)
        return given | ({"log": [path.name for path in self.log]} if self.log else {})

    def recalled(self, option: str) -> str | None:
        """The text that `option` had for the run's own data."""
        value = self.earlier.options.get(option)
        return value if isinstance(value, str) else None

    def seconds(self, where: str) -> float:
        """`dt`, for a source that has neither time stamps nor columns to take it from."""
        if not isinstance(self.dt, float):
            raise NeedsOptionsError(
                f"{where} has no time stamps. Give the seconds between observations.",
                "--dt SECONDS",
            )
        return self.dt


@lru_cache(maxsize=1 << 15)
def fold(name: str) -> str:
    """A name without the differences that typing it makes: case, spacing and accent coding."""
    return " ".join(normalize("NFKC", name).casefold().split())


def words(name: str) -> list[str]:
    """The folded words of a name in any style: timeMs, time_ms or Time (ms)."""
    return re.findall(r"[^\W_]+", fold(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))


def listing(names: Iterable[str], most: int = 20) -> str:
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def spellings(name: str) -> tuple[str, str, str]:
    """Ways to type a column's name, strictest first. The last leaves out a bracketed unit."""
    return name, fold(name), fold(name).replace("[", "(").partition("(")[0].strip()


def same_name(a: str, b: str) -> bool:
    """Whether two files mean one column. One may leave the unit out, but not give another."""
    return fold(a) in spellings(b) or fold(b) in spellings(a)


def find_name(typed: str, names: list[str], where: str) -> str:
    """The one among `names` that the user means."""
    for agree in (str.__eq__, lambda a, b: fold(a) == fold(b), same_name):
        found = [name for name in names if agree(name, typed)]
        if len(found) == 1:
            return found[0]
        if found:
            raise DataError(f"{where} has several columns called {typed!r}: {listing(found)}.")
    close = get_close_matches(typed, names, 1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise NoColumnError(f"{where} has no column {typed!r}. It has: {listing(names)}.{hint}", typed)
