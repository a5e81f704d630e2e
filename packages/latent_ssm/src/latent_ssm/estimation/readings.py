"""What a running loop hands over, one at a time: observations, actions and time stamps."""

import copy
from collections import deque
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from latent_ssm.data.arrays import as_numbers
from latent_ssm.errors import ControlError
from latent_ssm.model import arguments
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.arguments import Values


def on_cpu(model: LatentSSM) -> LatentSSM:
    """One state at a time is too little work for a GPU."""
    if not isinstance(getattr(model, "samples", None), Mapping) or not model.samples:
        raise ControlError(
            f"Expected a trained model, from latent_ssm.load or latent_ssm.train; found "
            f"{type(model).__name__}, with no samples of its data."
        )
    return model if model.device.type == "cpu" else copy.deepcopy(model).cpu()


def positive(name: str, value: float, most: float = np.inf) -> float:
    if not (isinstance(value, int | float | np.number) and 0 < value <= most and value < np.inf):
        limit = f", at most {most:,}" if most < np.inf else ""
        raise ControlError(f"{name} is {value!r}; expected a positive number{limit}.")
    return float(value)


def count(name: str, value: int, most: float = np.inf) -> int:
    if not isinstance(value, int | np.integer):
        raise ControlError(f"{name} is {value!r}; expected a positive whole number.")
    return int(positive(name, value, most))


def resting_action(model: LatentSSM) -> np.ndarray:
    """[m]: zero for each input whose range holds it, else its mean. Choices get equal shares."""
    actions = model.description.actions
    if actions.discrete:
        return np.full(actions.size, 1 / actions.size)
    holds_zero = (model.action_low <= 0) & (model.action_high >= 0)
    return torch.where(holds_zero, 0.0, model.actions.mean).double().numpy()


def one_observation(model: LatentSSM, observation: Values) -> list[Tensor]:
    """A checked observation, as one tensor [1, ...] for each stream. A sensor may read NaN."""
    streams = model.description.streams
    if not isinstance(observation, Mapping) and len(streams) == 1:
        observation = {streams[0].name: observation}
    for stream in streams if isinstance(observation, Mapping) else ():
        if stream.kind == "vector" and stream.name in observation:
            values = np.atleast_1d(as_numbers("observation", observation[stream.name]))
            observation = {**observation, stream.name: np.where(np.isinf(values), np.nan, values)}
    tensors = arguments.observation_tensors(model.description, observation, (), "observation")
    return [values.detach().cpu()[None] for values in tensors]


def one_action(model: LatentSSM, action: Values, name: str = "action") -> np.ndarray:
    """A checked action [m] in float64, one-hot if discrete. One input may be a plain number."""
    if not model.description.actions.size and (action is None or not np.size(action)):
        return np.zeros(0)
    if action is not None:
        action = np.atleast_1d(as_numbers(name, action))
    return arguments.action_tensor(model.description.actions, action, (), name).double().numpy()


class Clock:
    """Seconds between calls, from their stamps or else the usual `dt`."""

    def __init__(self, dt: float) -> None:
        self.dt = positive("dt", dt)
        self.now: float | None = None

    def until(self, time: float | None) -> float:
        if time is not None and not (np.ndim(time) == 0 and np.isfinite(time)):
            raise ControlError(f"time is {time!r}; expected a finite number of seconds.")
        if time is None or self.now is None:
            return self.dt
        if time <= self.now:
            raise ControlError(
                f"time is {time} after {self.now}; it must increase. Call reset() to start anew."
            )
        return float(time) - self.now

    def move(self, time: float | None) -> None:
        if time is not None:
            self.now = float(time)
        elif self.now is not None:
            self.now += self.dt


class Embedder:
    """Turns each observation into coordinates, for an encoder that may read several at once.

    If the machine `starts_still`, the first observation stands in for those before it.
    """

    def __init__(self, model: LatentSSM, starts_still: bool) -> None:
        self.model, self._fill = model, starts_still
        self._frames = (model.span - 1) * model.timing.stride + 1
        self._recent: deque[list[Tensor]] = deque(maxlen=self._frames)

    @torch.inference_mode()
    def __call__(self, streams: list[Tensor] | None) -> np.ndarray:
        """[Q], with NaN for what is not known."""
        if streams is None:
            self._recent.clear()
        else:
            self._recent.extend([streams] * (self._frames if self._fill else 1))
            self._fill = False
        if len(self._recent) < self._frames:
            return np.full(self.model.spec.coordinates, np.nan)
        window = list(self._recent)[:: self.model.timing.stride]
        stacks = [torch.stack(frames, 1) for frames in zip(*window, strict=True)]
        return self.model.embed(stacks).numpy()[0, 0].astype(np.float64)
