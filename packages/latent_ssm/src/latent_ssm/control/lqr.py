"""Linear design: the equilibrium for a goal, and a regulator that holds it."""

from typing import Any

import numpy as np
import scipy.linalg
import scipy.optimize
import torch
from torch import Tensor

from latent_ssm.control import checks
from latent_ssm.control.history import Controller
from latent_ssm.control.linear import LinearModel, reduce
from latent_ssm.control.surface import Surface
from latent_ssm.errors import ControlError
from latent_ssm.estimation.kalman import as_covariance
from latent_ssm.model.api import LatentSSM

STILL = 0.05  # of the data's usual motion, the most that a held goal may drift
WEAKEST_GRIP = 1e-3  # the inputs' hold on a mode that does not decay, beside the system's speed


@torch.no_grad()
def equilibrium(model: LatentSSM, goal: Any) -> LinearModel:
    """The state and constant input at which the machine rests looking like `goal`, linearised."""
    model = checks.on_cpu(model)
    checks.require_learned_inputs(model)
    if model.description.actions.discrete:
        raise ControlError("Linear design needs continuous actions. Use Planner for discrete ones.")
    timing, code = model.timing, checks.goal_coordinates(model, goal)
    count, usual = model.code_lags, model.actions
    dts = torch.full((1, timing.lags), timing.stride_dt)

    def resting(action: Tensor) -> Tensor:
        held = action.expand(1, count - 1, -1)
        return model.observe(code.expand(1, count, -1), held, dts[:, : count - 1])

    def drift(standardised: np.ndarray) -> np.ndarray:
        action = usual.inverse(torch.from_numpy(standardised).float())
        states = model.unroll(resting(action), action.expand(1, timing.lags, -1), dts)
        return (
            (model.output(states[0], action.expand(timing.lags, -1)) - code)
            .flatten()
            .double()
            .numpy()
        )

    start = usual(checks.resting_action(model)).double().numpy()
    nudges = 0.01 * np.eye(len(start))  # far above float32's round-off
    fit = scipy.optimize.least_squares(
        drift,
        start,
        lambda at: np.stack([drift(at + d) - drift(at - d) for d in nudges], 1) / 0.02,
        max_nfev=50,
    )
    action = usual.inverse(torch.from_numpy(fit.x).float())
    action = action.clamp(model.action_low, model.action_high)
    codes = checks.validation(model)[0]
    motion = float(codes.diff(dim=1).norm(dim=-1).mean()) * (timing.lags + 1) / 2
    left = np.linalg.norm(drift(usual(action).numpy()).reshape(timing.lags, -1), axis=1).mean()
    state = resting(action)[0].double().numpy()
    patch = Surface(model.samples["states"].numpy()).near(state)
    if not left < STILL * motion:
        raise ControlError(
            f"The goal is no equilibrium: under the best constant input within the range seen, "
            f"{action.double().numpy().round(4).tolist()}, the model leaves it at "
            f"{left / motion:.0%} of the data's usual speed. Give an observation of the machine at "
            "rest where the inputs can hold it, or use Planner."
        )
    if not patch.surrounded:
        raise ControlError("The goal lies far from the training data. Record the machine near it.")
    return reduce(model, state, action.double().numpy(), patch.tangents)


def lqr_gain(linear: LinearModel, dt: float, Q: np.ndarray, R: np.ndarray) -> np.ndarray:
    """K [m, k] such that u = -K x, held for `dt`, minimises the sum of xᵀ Q x + uᵀ R u."""
    a, b = linear.sampled(dt)
    identity = np.eye(len(a))
    # The Hautus test. A learned B is never exactly zero, so the solver alone would not object.
    reach = b @ np.linalg.inv(np.linalg.cholesky(R)).T
    reach *= np.linalg.norm(a - identity, 2) / (np.linalg.norm(reach, 2) + 1e-300)
    for pole in linear.poles[linear.poles.real >= 0]:
        sizes = scipy.linalg.svdvals(np.hstack([a - np.exp(pole * dt) * identity, reach]))
        if sizes[-1] < WEAKEST_GRIP * sizes[0]:
            raise ControlError(
                f"The system cannot be stabilised here: the inputs do not reach its pole at "
                f"{pole:.3g} per second. Choose another goal, or add an actuator."
            )
    try:
        cost = scipy.linalg.solve_discrete_are(a, b, Q, R)
    except ValueError as error:
        raise ControlError(f"The system cannot be stabilised with these weights: {error}") from None
    gain: np.ndarray = np.linalg.solve(R + b.T @ cost @ b, b.T @ cost @ a)
    if np.abs(np.linalg.eigvals(a - b @ gain)).max() >= 1:
        raise ControlError("The system cannot be stabilised with these weights. Raise Q.")
    return gain


class LQR(Controller):
    """Holds `goal` by linear feedback. It is meant for states near the goal.

    `Q` weighs the coordinates' error and `R` the input's change in the user's units. Each is a
    number, a diagonal or a matrix. By default both are one over the variances in the data.
    """

    def __init__(
        self,
        model: LatentSSM,
        goal: Any,
        action_low: Any = None,
        action_high: Any = None,
        *,
        Q: Any = None,
        R: Any = None,
        dt: float | None = None,
    ) -> None:
        super().__init__(model, dt)
        model = self.model
        self.linear = linear = equilibrium(model, goal)
        self._low, self._high = checks.action_limits(model, action_low, action_high)
        self._held = torch.from_numpy(linear.action).float()
        self._within = self._held.clamp(self._low, self._high)
        if ((self._within - self._held).abs() > 0.01 * model.actions.scale).any():
            raise ControlError(
                f"Holding the goal takes the input {linear.action.round(4).tolist()}, outside the "
                "limits. Widen action_low and action_high, or choose another goal."
            )
        Q = checks.coordinate_spread(model) ** -2 if Q is None else Q
        R = model.actions.scale**-2 if R is None else R
        self.Q = as_covariance("Q", Q, len(linear.C)).numpy()
        self.R = as_covariance("R", R, len(linear.action), definite=True).numpy()
        self.gain = lqr_gain(linear, self.dt, linear.C.T @ self.Q @ linear.C, self.R)
        self._feedback = torch.from_numpy(self.gain @ linear.projection).float()
        self._state = torch.from_numpy(linear.state).float()

    def _choose(self, state: Tensor, elapsed: float) -> Tensor:
        action = self._held - self._feedback @ (state - self._state)
        return action.where(action.isfinite(), self._within).clamp(self._low, self._high)
