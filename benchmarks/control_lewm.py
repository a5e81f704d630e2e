"""LeWM in the shape that `latent_ssm.Planner` takes, so that both models get the same planner."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from benchmarks.peers.lewm import LeWM
from latent_ssm import Trajectories
from latent_ssm.model.calibration import Standardise

WINDOWS, WINDOW = 512, 10


class Plannable:
    """Its state is the newest embedding, which goals are compared with, then LeWM's own state."""

    device = torch.device("cpu")

    def __init__(self, lewm: LeWM, data: Trajectories) -> None:
        self.lewm, self.description, self.dt = lewm, data.description, data.dt
        lags = lewm.history
        self.architecture = SimpleNamespace(
            coordinates=lewm.size,
            state_size=lewm.size,  # as much of the state as the checks on the data read
            hidden_states=0,
            lags=lags,
            history=lags,
            stride=1,
            substeps=1,
            dt=self.dt,
            stride_dt=self.dt,
        )
        self.encoder = torch.nn.Identity()
        self.span, self.encoder.forward = 1, lambda prepared: prepared[0]
        starts = data.window_starts(WINDOW)
        rows = starts[:: 1 + len(starts) // WINDOWS, None] + torch.arange(WINDOW).numpy()
        codes = lewm.embed(torch.as_tensor(data.streams[lewm.stream.name][:][rows]))
        actions = torch.as_tensor(data.actions)
        self.actions = Standardise(lewm.inputs)
        self.actions.fit(actions)
        self.action_low, self.action_high = actions.amin(0), actions.amax(0)
        self.samples = {
            "states": codes[:, 0],
            "actions": actions[rows[:, 0]],
            "validation_codes": codes,
            "validation_actions": actions[rows[:, :-1]],
            "validation_dts": torch.full((len(rows), WINDOW - 1), self.dt),
        }

    def substeps_for(self, seconds: float) -> int:
        return 1

    def thin(self, *history: Any) -> tuple[Any, ...]:
        return history

    def prepare(self, observations: list[Tensor]) -> list[Tensor]:
        return [self.lewm.embed(observations[0])]

    def embed(self, observations: list[Tensor]) -> Tensor:
        return self.lewm.embed(observations[0])

    def observe(self, codes: Tensor, actions: Tensor, dts: Tensor) -> Tensor:
        parts = codes[:, -1:], codes, self.lewm.scaled_actions(actions)
        return torch.cat([part.flatten(1) for part in parts], 1)

    def unroll(self, state: Tensor, actions: Tensor, *_: Any) -> Tensor:
        states = self.lewm.rollout(state[:, self.lewm.size :], actions)
        return torch.cat([self.lewm.newest(states), states], -1)
