"""Turn observations that arrive one at a time into the states that `model.encode` gives."""

import torch
from torch import Tensor

from latent_ssm.estimation.readings import resting_action
from latent_ssm.model.api import LatentSSM

PAUSE = 10  # after this many usual steps, older observations say nothing of the present speed


class History:
    """The last `model.history` observations. Before the first, the machine is taken to be still."""

    def __init__(self, model: LatentSSM) -> None:
        self.model, self.rest = model, torch.from_numpy(resting_action(model))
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
        model, gaps = self.model, any(x.ndim == 3 and x.isnan().any() for x in self.prepared)
        prepared, actions, dts = model.thin(self.prepared, self.actions, self.dts, gaps)
        return model.observe(model.embed_prepared(prepared), actions, dts, gaps)[0]
