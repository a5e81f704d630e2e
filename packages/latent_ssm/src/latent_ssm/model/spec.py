"""The sizes of one model: the config with every open choice settled by the data."""

from typing import Annotated, Literal

from pydantic import Field

from latent_ssm.config import Settings, Solver

Size = Annotated[int, Field(ge=0, le=8192)]


class StreamEncoding(Settings):
    """How one observation stream becomes coordinates."""

    kind: Literal["sensors", "moments", "custom"]
    coordinates: Size
    features: Size = 0  # numbers that the learned head takes
    masks_background: bool = False
    pixel_noise: float = 0.0  # left in the frames after any mask, on a scale of 0 to 1


class Architecture(Settings):
    encoder: Literal["coordinates", "paper"]
    field: Literal["structured", "paper"]
    streams: tuple[StreamEncoding, ...]  # empty for the paper's encoder, which takes all at once
    coordinates: Size  # the leading numbers of the state, which observations give directly
    hidden_states: Size
    knots: Size  # observations of the history that are read
    stride: int = Field(ge=1, le=100_000)  # the most observations from one knot to the next
    dt: float = Field(gt=0)  # usual seconds between observations
    knot_dt: float = Field(gt=0)  # usual seconds between knots
    uneven: bool
    width: Size
    plain: bool  # whether the default field and observer go without products
    solver: Solver
    substeps: int = Field(ge=1, le=64)  # solver steps in knot_dt
    decoder: bool

    @property
    def state_size(self) -> int:
        return self.coordinates * (1 if self.encoder == "paper" else 2) + self.hidden_states

    @property
    def history(self) -> int:
        return (self.knots - 1) * self.stride + 1
