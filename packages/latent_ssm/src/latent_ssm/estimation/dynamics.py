"""The model's step and outputs on NumPy rows, and their derivatives.

A point is a state followed by an action, [D + m], in float64. Derivatives are central differences:
one batch forward is quicker than a backward pass at these sizes, and gives the curvature too.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from latent_ssm.model.api import LatentSSM
from latent_ssm.model.gaps import bridged
from latent_ssm.model.solvers import Flow

Function = Callable[[Tensor, Tensor], Tensor]  # states [N, D] and actions [N, m] -> [N, k]
NUDGE = 0.01  # of a number's spread: far above float32's round-off, and far below any bend


def held_out(model: LatentSSM) -> tuple[Tensor, Tensor, Tensor]:
    """Coordinates [W, L, Q], and the actions [W, L - 1, m] and seconds between them."""
    samples, skipped = model.samples, model.span - 1
    actions, dts = samples["validation_actions"], samples["validation_dts"]
    return bridged(samples["validation_codes"]), actions[:, skipped:], dts[:, skipped:]


class Dynamics:
    @torch.no_grad()
    def __init__(self, model: LatentSSM) -> None:
        self.model, self.size = model, model.state_size
        states, actions = model.samples["states"], model.samples["actions"]
        self.points = np.hstack([states.double().numpy(), actions.double().numpy()])  # of the data
        self.states = self.points[:, : self.size]
        self.codes = model.output(states, actions).double().numpy()
        self.code_spread = float(np.sqrt(self.codes.var(0).sum()))
        spreads = self.states.std(0)
        self.input_scales = model.actions.scale.double().numpy()
        self.scales = np.append(spreads.clip(min=0.01 * spreads.max()), self.input_scales)
        self.nudges = np.diag(NUDGE * self.scales)
        self.flows: dict[float, Flow] = {}  # by their seconds

    def step(self, seconds: float) -> Function:
        """The state after `seconds` of each action."""
        model = self.model
        if seconds not in self.flows:
            if len(self.flows) > 2:  # uneven time never repeats a step
                self.flows.clear()
            with torch.no_grad():
                counts = [model.substeps_for(seconds)]
                (self.flows[seconds],) = model.flows(torch.full((1, 1), seconds), counts, None)
        flow = self.flows[seconds]
        return lambda states, actions: flow(states.T, model.drive(actions)).T

    @torch.inference_mode()
    def evaluate(self, function: Function, points: np.ndarray) -> np.ndarray:
        """[..., k] at points [..., D + m]."""
        rows = points.reshape(-1, points.shape[-1])
        states = torch.from_numpy(rows[:, : self.size]).float()
        values = function(states, torch.from_numpy(rows[:, self.size :])).numpy()
        return values.reshape(*points.shape[:-1], -1).astype(np.float64)

    def differences(
        self, function: Function, points: np.ndarray, axes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The values [..., k], then first and second differences [..., A, k] along `axes`."""
        offsets = np.concatenate([np.zeros((1, axes.shape[1])), axes, -axes])
        values = self.evaluate(function, points[..., None, :] + offsets)
        centre, ahead, behind = np.split(values, [1, 1 + len(axes)], -2)
        return centre[..., 0, :], (ahead - behind) / 2, ahead + behind - 2 * centre

    def slopes(self, first_differences: np.ndarray) -> np.ndarray:
        """Jacobians [..., k, D + m], from differences along `nudges`."""
        return first_differences.swapaxes(-1, -2) / (NUDGE * self.scales)

    def linearise(self, function: Function, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values [..., k] and the Jacobians [..., k, D + m]."""
        values, first, _ = self.differences(function, points, self.nudges)
        return values, self.slopes(first)

    @torch.inference_mode()
    def still(self, codes: np.ndarray, action: np.ndarray) -> np.ndarray:
        """The state [D] of a machine that has long shown `codes` [Q] under `action` [m]."""
        model, steps = self.model, self.model.timing.lags - 1
        history = torch.from_numpy(codes).float().expand(1, model.code_lags, -1)
        dts = torch.full((1, steps), model.timing.stride_dt)
        state = model.observe(history, torch.from_numpy(action).expand(1, steps, -1), dts)
        return state[0].double().numpy()
