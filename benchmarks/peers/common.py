"""What the neural peers share: scaling, batches, and a training loop that runs to a deadline."""

import copy
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from latent_ssm import Trajectories
from latent_ssm.data.description import Description
from latent_ssm.data.splits import split

VALIDATION_FRACTION = 0.15
VALIDATION_WINDOWS = 256
STEPS_BETWEEN_VALIDATIONS = 25


def inference(method: Callable[..., Tensor]) -> Callable[..., Any]:
    """Run without gradients, and answer NumPy arrays with one."""

    @functools.wraps(method)
    def wrapped(self: nn.Module, *arrays: Any) -> Any:
        with torch.no_grad():
            result = method(self, *map(torch.as_tensor, arrays))
        return result.numpy() if isinstance(arrays[0], np.ndarray) else result

    return wrapped


class Peer(nn.Module):
    """A model of one stream. Subclasses set `window`, the observations in a training example."""

    history: int
    window: int
    validates = False  # whether to keep the weights that did best on a held-out part
    action_mean: Tensor
    action_std: Tensor
    frame_mean: Tensor
    frame_std: Tensor

    def __init__(self, description: Description, settings: dict[str, Any]) -> None:
        super().__init__()
        self.description, self.settings = description, settings
        self.stream, self.inputs = description.streams[0], description.actions.size
        self.register_buffer("action_mean", torch.zeros(self.inputs))
        self.register_buffer("action_std", torch.ones(self.inputs))
        self.register_buffer("frame_mean", torch.zeros(self.stream.shape))
        self.register_buffer("frame_std", torch.ones(()))

    def fit_scales(self, observations: Tensor, actions: Tensor) -> None:
        codes = self.scaled_actions(actions)
        self.action_mean, self.action_std = codes.mean(0), codes.std(0)
        if self.stream.kind == "image":
            sample = observations[:: max(1, len(observations) // 1000)].float()
            self.frame_mean = sample.mean(0)
            self.frame_std = (sample - self.frame_mean).std()

    def scaled_actions(self, actions: Tensor) -> Tensor:
        if self.description.actions.discrete:
            actions = nn.functional.one_hot(actions.long(), self.inputs)
        return (actions.float() - self.action_mean) / self.action_std

    def scaled_frames(self, frames: Tensor) -> Tensor:
        """[..., H, W, C] to standardised [..., C, H, W]."""
        return torch.sub(frames, self.frame_mean).div_(self.frame_std).movedim(-1, -3)

    def loss(self, observations: Tensor, actions: Tensor) -> Tensor:
        """Of windows [B, window, ...] and their actions [B, window - 1, ...]."""
        raise NotImplementedError


def fit(
    kind: type[Peer],
    data: Trajectories,
    settings: dict[str, Any],
    seed: int,
    stops: Sequence[float],
    clock: Callable[[], float] = time.perf_counter,
) -> Iterator[Peer]:
    """Train for `stops[-1]` seconds, and yield a copy of the model at each of `stops`.

    The learning rate warms up, holds, and falls to zero over the second half.
    """
    began = clock()
    torch.manual_seed(seed)
    model = kind(data.description, settings)
    observations = torch.as_tensor(data.streams[model.stream.name][:])
    actions = torch.as_tensor(data.actions)
    held_out = None
    if model.validates:
        data, validation = split(data, VALIDATION_FRACTION, model.window)
        held_out = torch.as_tensor(validation.window_starts(model.window))
        held_out = held_out[:: 1 + len(held_out) // VALIDATION_WINDOWS]
    training_rows = data.rows if model.validates else slice(None)
    model.fit_scales(observations[training_rows], actions[training_rows])
    starts = torch.as_tensor(data.window_starts(model.window))

    def loss_at(first_rows: Tensor) -> Tensor:
        rows = first_rows[:, None] + torch.arange(model.window)
        return model.loss(observations[rows], actions[rows[:, :-1]])

    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=1e-3, fused=True)
    best, best_loss, step = model, np.inf, 0
    for stop in stops:
        while (elapsed := clock() - began) < stop:
            step += 1
            share = min(1, step / 30, 2 * (1 - elapsed / stops[-1]))
            optimiser.param_groups[0]["lr"] = settings["learning_rate"] * share
            optimiser.zero_grad()
            loss_at(starts[torch.randint(len(starts), (settings["batch"],))]).backward()
            if nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True).isfinite():
                optimiser.step()
            if held_out is not None and step % STEPS_BETWEEN_VALIDATIONS == 0:
                with torch.no_grad():
                    if (loss := loss_at(held_out).item()) < best_loss:
                        best, best_loss = copy.deepcopy(model), loss
        yield copy.deepcopy(best).eval()
