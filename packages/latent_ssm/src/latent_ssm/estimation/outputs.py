"""The sensors and labels of a model, by name and in the user's units."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from latent_ssm.errors import ControlError
from latent_ssm.model.api import LatentSSM


class Output(NamedTuple):
    name: str
    period: float | None  # of an angle that wraps
    stream: int | None  # None for a label
    column: int


def outputs_of(model: LatentSSM) -> dict[str, Output]:
    """Sensors, then labels. A label does not hide a sensor of its name."""
    found: dict[str, Output] = {}
    for index in model.decodable("vector"):
        stream = model.description.streams[index]
        columns = enumerate(zip(stream.column_names, stream.column_periods, strict=True))
        found |= {name: Output(name, period, index, column) for column, (name, period) in columns}
    for column, label in enumerate(model.description.labels if model.readout else ()):
        found.setdefault(label.name, Output(label.name, label.period, None, column))
    return found


class Outputs:
    """Reads the chosen `names`, or all. `argument` says in an error where a name was given."""

    def __init__(
        self, model: LatentSSM, names: Iterable[str] | None = None, argument: str = "names"
    ) -> None:
        known = outputs_of(model)
        self.model, self.names = model, list(known if names is None else names)
        if unknown := [name for name in self.names if name not in known]:
            raise ControlError(
                f"{argument} names {unknown[0]!r}, which is no sensor or label of this model. "
                f"It has {', '.join(map(repr, known)) or 'none'}."
            )
        self.each = [known[name] for name in self.names]
        self._direct = {sensor.name: (i, sensor) for i, sensor in model.sensors().items()}

    def __call__(self, states: Tensor, codes: Tensor) -> Tensor:
        """[..., n] in float64, for states [..., D] and their coordinates [..., Q]."""
        model, columns = self.model, []
        sources: dict[int | None, Tensor] = {}
        for name, _, stream, column in self.each:
            if stream is not None and name in self._direct:  # keeps the digits far from zero
                index, sensor = self._direct[name]
                columns.append(codes[..., index].double() * sensor.scale + sensor.mean)
                continue
            if stream not in sources:
                if stream is not None:
                    sources[stream] = model.restore(codes, stream)
                elif model.readout is not None:
                    sources[stream] = model.readout(states)
            columns.append(sources[stream][..., column].double())
        return torch.stack(columns, -1) if columns else codes[..., :0].double()

    @torch.no_grad()
    def recorded(self) -> Tensor:
        """[N, n] at the states that the run keeps of its data."""
        states, actions = self.model.samples["states"], self.model.samples["actions"]
        return self(states, self.model.output(states, actions))


def spreads(recorded: Tensor) -> Tensor:
    """[n]: the standard deviations of values [N, n], and one for a constant."""
    deviations = recorded.std(0) if recorded.numel() else recorded.sum(0)
    return deviations.where(deviations > 0, 1.0)
