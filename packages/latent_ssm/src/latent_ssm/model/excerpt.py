"""The excerpt of its sensors' training data that a run keeps, for the baseline and the spectra."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from latent_ssm.data.arrays import spans_of
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.model.network import Network
from latent_ssm.model.reading import sample_stretches

MOST_ROWS, MOST_VALUES = 1 << 14, 1 << 17
MOST_SIGNALS = 64


def sensors_alone(model: Network, data: Trajectories) -> Trajectories:
    """`data` with only the sensors that the model forecasts, and no labels."""
    streams = tuple(model.description.streams[i] for i in model.decodable("vector"))
    return replace(
        data,
        description=model.description.model_copy(update={"streams": streams, "labels": ()}),
        streams={stream.name: data.streams[stream.name] for stream in streams},
        labels=data.labels[:, :0],
    )


def take_excerpt(model: Network, data: Trajectories) -> dict[str, Tensor]:
    """Tensors for the run's samples. There are none without sensors, or with too many."""
    data = sensors_alone(model, data)
    signals = sum(s.channels for s in data.description.streams) + model.description.actions.size
    if not data.streams or signals > MOST_SIGNALS:
        return {}
    most = min(MOST_ROWS, MOST_VALUES // signals)
    data = sample_stretches(data, most, most // 2 - 1, [0])
    arrays = {"lengths": data.lengths, "time": data.time[data.rows]}
    arrays["actions"] = data.actions[data.rows]
    for index, values in zip(model.decodable("vector"), data.streams.values(), strict=True):
        arrays[str(index)] = np.concatenate([values[block] for block in data.blocks()])
    return {f"excerpt.{name}": torch.from_numpy(values) for name, values in arrays.items()}


def read_excerpt(model: Network, samples: dict[str, Tensor]) -> Trajectories | None:
    if "excerpt.time" not in samples:
        return None
    lengths, time, actions = (
        samples[f"excerpt.{x}"].numpy() for x in ("lengths", "time", "actions")
    )
    streams = {
        model.description.streams[index].name: samples[f"excerpt.{index}"].numpy()
        for index in model.decodable("vector")
    }
    labels = np.zeros((len(time), 0))
    return sensors_alone(
        model, Trajectories(model.description, spans_of(lengths), streams, actions, time, labels)
    )
