"""deepSI's subspace encoders: `SUBNET_CT` on images, and that or `SUBNET` on sensors.

Its encoder usually stops one sample before the state that it estimates. Here it also sees the
newest observation, as every other method does.
"""

from typing import Any

import deepSI
import torch
from deepSI.networks import CNN_encoder, CNN_vec_to_image
from torch import Tensor

from benchmarks.peers.common import Peer, inference
from latent_ssm.data.description import Description
from latent_ssm.model.readout import Columns


class Subnet(Peer):
    """What both forms share. Data is scaled before it reaches deepSI, whose `Norm` does nothing."""

    net: Any

    def __init__(self, description: Description, settings: dict[str, Any], past: int) -> None:
        super().__init__(description, settings)
        self.history = past + 1
        self.window = past + settings["horizon"]
        self.norm = deepSI.Norm(0.0, 1.0, 0.0, 1.0)

    def scaled(self, observations: Tensor) -> Tensor:
        raise NotImplementedError

    def step(self, state: Tensor, action: Tensor) -> Tensor:
        raise NotImplementedError

    def _states(self, state: Tensor, inputs: Tensor) -> Tensor:
        """[B, 1 + H, D], starting with `state`."""
        states = [state]
        for action in inputs.unbind(1):
            states.append(self.step(states[-1], action))
        return torch.stack(states, 1)

    def _start(self, outputs: Tensor, inputs: Tensor) -> Tensor:
        n = self.history
        return self.net.encoder(inputs[:, : n - 1].contiguous(), outputs[:, 1:n].contiguous())

    def loss(self, observations: Tensor, actions: Tensor) -> Tensor:
        outputs, inputs = self.scaled(observations), self.scaled_actions(actions)
        states = self._states(self._start(outputs, inputs), inputs[:, self.history - 1 :])
        misses = (
            self.outputs(states, inputs[:, self.history - 1 :]) - outputs[:, self.history - 1 :]
        )
        return misses[:, : -1 if self.settings.get("feedthrough") else None].square().mean()

    def outputs(self, states: Tensor, inputs: Tensor) -> Tensor:
        """[B, H, ...] from states [B, H, D] and the inputs [B, H - 1, m] between them."""
        given = [states]
        if self.settings.get("feedthrough"):
            given.append(torch.cat([inputs, inputs[:, -1:]], 1))
        return self.net.h(*(rows.flatten(0, 1) for rows in given)).unflatten(0, states.shape[:2])

    @inference
    def encode(self, observations: Tensor, actions: Tensor) -> Tensor:
        return self._start(self.scaled(observations), self.scaled_actions(actions))

    @inference
    def rollout(self, state: Tensor, future_actions: Tensor) -> Tensor:
        return self._states(state, self.scaled_actions(future_actions))[:, 1:]


class ImageSubnet(Subnet):
    def __init__(self, description: Description, settings: dict[str, Any]) -> None:
        past, order = 4, settings["order"]
        super().__init__(description, settings, past)
        height, width, channels = self.stream.shape
        shape = (channels, height // settings["pooling"], width // settings["pooling"])
        field = deepSI.MLP_res_net([order, self.inputs], order)
        self.net = deepSI.SUBNET_CT(
            self.inputs,
            shape,
            self.norm,
            nx=order,
            na=past,
            nb=past,
            f_CT=self.norm.f_CT(field, tau=settings["tau_steps"]),
            encoder=CNN_encoder(past, self.inputs, past, shape, order),
            h=CNN_vec_to_image(order, shape),
            validate=False,
        )

    def scaled(self, observations: Tensor) -> Tensor:
        frames = self.scaled_frames(observations.flatten(0, 1))
        pooled = torch.nn.functional.avg_pool2d(frames, self.settings["pooling"])
        return pooled.unflatten(0, observations.shape[:2])

    def step(self, state: Tensor, action: Tensor) -> Tensor:
        return self.net.integrator(self.net.f_CT, state, action, torch.ones(len(state)))


class SensorSubnet(Subnet):
    """An angle that wraps reaches deepSI as its cosine and sine."""

    validates = True

    def __init__(self, description: Description, settings: dict[str, Any]) -> None:
        past, order = settings.get("past", 20), settings["order"]
        super().__init__(description, settings, past)
        self.columns = Columns(self.stream.column_periods)
        sizes = self.inputs, self.columns.size, self.norm, order, past, past
        options = {"feedthrough": settings.get("feedthrough", False)}
        if "tau_steps" in settings:
            field = deepSI.MLP_res_net([order, self.inputs], order)
            options["f_CT"] = self.norm.f_CT(field, tau=settings["tau_steps"])
        self.net = (deepSI.SUBNET_CT if "f_CT" in options else deepSI.SUBNET)(*sizes, **options)

    def fit_scales(self, observations: Tensor, actions: Tensor) -> None:
        super().fit_scales(observations, actions)
        self.columns.fit(observations.float())

    def scaled(self, observations: Tensor) -> Tensor:
        return self.columns(observations.float())

    def step(self, state: Tensor, action: Tensor) -> Tensor:
        if "tau_steps" in self.settings:
            return self.net.integrator(self.net.f_CT, state, action, torch.ones(len(state)))
        return self.net.f(state, action)

    @inference
    def predict(self, observations: Tensor, actions: Tensor, future_actions: Tensor) -> Tensor:
        states = self.rollout(self.encode(observations, actions), future_actions)
        return self.columns.inverse(
            self.outputs(states, self.scaled_actions(future_actions)[:, 1:])
        )
