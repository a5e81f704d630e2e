"""Standardised sensor readings are coordinates as they stand."""

from torch import Tensor, nn

from latent_ssm.config import Config
from latent_ssm.data.description import Stream
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.model.calibration import Columns
from latent_ssm.model.encoders.base import Encoder, Survey, register_encoder
from latent_ssm.model.reading import map_rows


def fitted_columns(sample: Trajectories) -> tuple[Columns, Tensor]:
    """The scaling of data with one stream of sensors, and its readings [N, n]."""
    (readings,) = map_rows(sample, lambda observations: observations)
    columns = Columns.of(sample.description.streams[0])
    columns.fit(readings)
    return columns, readings


@register_encoder("sensors")
class SensorEncoder(Encoder):
    learned = False

    def __init__(self, stream: Stream, *, coordinates: int) -> None:
        super().__init__()
        self.columns = Columns.of(stream)

    def prepare(self, *observations: Tensor) -> Tensor:
        return self.columns(*observations)

    @classmethod
    def survey(cls, sample: Trajectories, config: Config, **modules: nn.Module) -> Survey:
        columns, readings = fitted_columns(sample)
        calibration = columns.state_dict(prefix="columns.")
        return Survey(columns.size, columns(readings), calibration=calibration)
