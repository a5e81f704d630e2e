"""Turn observations that arrive one at a time into states."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from latent_ssm.control.checks import on_cpu, positive, resting_action
from latent_ssm.data.arrays import as_numbers
from latent_ssm.errors import ControlError
from latent_ssm.model import arguments
from latent_ssm.model.api import LatentSSM

PAUSE = 10  # after this many usual steps, older observations say nothing of the present speed


def one_observation(model: LatentSSM, observation: Any) -> list[Tensor]:
    """A checked observation, as one tensor [1, ...] for each stream."""
    streams = arguments.observation_tensors(model.description, observation, (), "observation")
    return [values.detach().cpu()[None] for values in streams]


def one_action(model: LatentSSM, action: Any, name: str = "action") -> Tensor:
    """A checked action [m], one-hot if discrete. A single input may be a plain number."""
    if not model.description.actions.size and (action is None or not np.size(action)):
        return torch.zeros(0)
    if action is not None:
        action = np.atleast_1d(as_numbers(name, action))
    return arguments.action_tensor(model.description.actions, action, (), name)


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


class History:
    """The last `model.history` observations. Before the first, the machine is taken to be still."""

    def __init__(self, model: LatentSSM) -> None:
        self.model, self.rest = model, resting_action(model)
        self.prepared: list[Tensor] = []  # each [1, n, ...]

    def clear(self) -> None:
        self.prepared = []

    def push(self, observation: list[Tensor], action: Tensor, seconds: float) -> None:
        """Add an observation, which followed the last after `seconds` of `action` [m]."""
        timing = self.model.timing
        newest = [values[None] for values in self.model.prepare(observation)]
        if not self.prepared or seconds > PAUSE * timing.stride_dt:
            self.prepared = [rows.repeat_interleave(timing.history, 1) for rows in newest]
            self.actions = self.rest.repeat(1, timing.history - 1, 1)
            self.dts = torch.full((1, timing.history - 1), timing.dt)
            return
        pairs = zip(self.prepared, newest, strict=True)
        self.prepared = [torch.cat([old[:, 1:], new], 1) for old, new in pairs]
        self.actions = torch.cat([self.actions[:, 1:], action[None, None]], 1)
        self.dts = torch.cat([self.dts[:, 1:], torch.tensor([[seconds]])], 1)

    def state(self) -> Tensor:
        """[D], as `model.encode` gives it, though no frame is prepared twice."""
        prepared, actions, dts = self.model.thin(self.prepared, self.actions, self.dts)
        return self.model.observe(self.model.embed_prepared(prepared), actions, dts)[0]


class Controller:
    """What the planner and the regulator share: observations in, actions out, every `dt`."""

    def __init__(self, model: LatentSSM, dt: float | None) -> None:
        self.model = on_cpu(model)
        self._clock = Clock(model.dt if dt is None else dt)
        self._history = History(self.model)
        self._last = self._history.rest
        self.dt = self._clock.dt

    def reset(self) -> None:
        """Forget the past. Call it before each episode."""
        self._history.clear()
        self._clock.now, self._last = None, self._history.rest

    @torch.inference_mode()
    def act(self, observation: Any, time: float | None = None, applied_action: Any = None) -> Any:
        """The action to apply now: float32 [m], or an index if actions are discrete.

        `time` is the observation's stamp in seconds. Give `applied_action` if the machine got
        something other than what the last call returned.
        """
        streams, seconds = one_observation(self.model, observation), self._clock.until(time)
        if applied_action is not None:
            self._last = one_action(self.model, applied_action, "applied_action")
        elapsed = seconds if self._history.prepared else 0.0
        self._clock.move(time)
        self._history.push(streams, self._last, seconds)
        self._last = self._choose(self._history.state(), elapsed)
        if self.model.description.actions.discrete:
            return int(self._last.argmax())
        return self._last.numpy().copy()

    def _choose(self, state: Tensor, elapsed: float) -> Tensor:
        raise NotImplementedError
