"""A linear regulator with fixed gains: an observer, a load estimate, feedback and limits."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

from latent_ssm.control.constraints import Limits
from latent_ssm.control.controller import Controller, Status
from latent_ssm.control.equilibria import resting_at
from latent_ssm.control.goals import Goal
from latent_ssm.control.linear import LinearModel
from latent_ssm.errors import ControlError
from latent_ssm.estimation import kalman, observer
from latent_ssm.estimation.dynamics import Dynamics
from latent_ssm.estimation.noise import FLOOR, fitted_noise
from latent_ssm.estimation.readings import Embedder, on_cpu, resting_action
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.arguments import Values

WEAKEST_GRIP = 1e-3  # the inputs' hold on a mode that does not decay, beside the system's speed
# Of the data's spread: how far curved coordinates lie off their tangent, at first and later.
FIRST_BEND, BEND = 0.1, 0.005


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

    `Q` weighs the errors of the coordinates, or of the goal's names in the user's units. `R`
    weighs the commanded inputs. Each is a number, a diagonal or a matrix, and is by default one
    over the variances in the data. `weights` multiplies the default `Q`, by name.
    """

    aim: Goal

    def __init__(
        self,
        model: LatentSSM,
        goal: Values,
        action_low: Values = None,
        action_high: Values = None,
        *,
        Q: Values = None,
        R: Values = None,
        weights: Mapping[str, float] | None = None,
        disturbances: Iterable[str] = (),
        rate_limit: Values = None,
        load_seconds: float | None = None,
        dt: float | None = None,
    ) -> None:
        model = on_cpu(model)
        limits = Limits(model, action_low, action_high, rate_limit, disturbances)
        super().__init__(model, limits, dt)
        if Q is not None and weights is not None:
            raise ControlError("Give Q or weights, not both.")
        dynamics, commanded = Dynamics(model), limits.commanded
        self.aim = aim = Goal(dynamics, goal)
        self.goal_names, self.goal = aim.names, aim.values[-1]
        usual = dynamics.points[:, dynamics.size :].mean(0)[~commanded]
        self.linear = resting_at(dynamics, aim, dict(zip(self.disturbances, usual, strict=True)))
        held, scales = self.linear.action, dynamics.input_scales
        if (np.abs(held.clip(limits.low, limits.high) - held) > 0.01 * scales)[commanded].any():
            raise ControlError(
                f"Holding the goal takes the input {held.round(4).tolist()}, outside the "
                "limits. Widen action_low and action_high, or choose another goal."
            )
        slopes = aim.slopes()  # [k, n]
        Q = slopes.T * aim.weights(weights) @ slopes if Q is None else Q
        R = scales[commanded] ** -2 if R is None else R
        self.Q = kalman.as_covariance("Q", Q, len(self.goal))
        self.R = kalman.as_covariance("R", R, int(commanded.sum()), definite=True)
        seconds = observer.load_seconds(model, self.dt, load_seconds)
        self._load_share = -math.expm1(-self.dt / seconds)
        self._settling = model.timing.lags * model.timing.stride_dt / self.dt
        self._design_observer(dynamics)
        self._design_feedback(dynamics, np.linalg.pinv(slopes))
        self._sizes = [len(self.linear.A), len(self.linear.C), len(held), 1, 1, 1]
        self.last_action = slice(sum(self._sizes[:2]), sum(self._sizes[:3]))  # in the memory
        self.reset()

    def _design_observer(self, dynamics: Dynamics) -> None:
        """The steady state of the planner's filter, at the goal."""
        model, linear, noise = self.model, self.linear, fitted_noise(self.model)
        (a, b), c, project = linear.sampled(self.dt), linear.C, linear.projection
        process = project @ noise.process.numpy() @ project.T * self.dt / model.dt
        process += observer.input_noise(dynamics, b, self.dt) + FLOOR * np.eye(len(a))
        bend = self.aim.curved * dynamics.code_spread**2 * np.eye(len(c))
        first, later = (noise.measurement.numpy() + x**2 * bend for x in (FIRST_BEND, BEND))
        try:
            prior = scipy.linalg.solve_discrete_are(a.T, c.T, (process + process.T) / 2, later)
        except ValueError:
            raise ControlError(
                "The system cannot be stabilised here: no sensor shows a mode that fails to decay."
            ) from None
        steady = kalman.update(prior, c, np.zeros(len(c)), later)
        spread = np.atleast_2d(np.cov(project @ dynamics.states.T))
        self._transition = torch.tensor(np.hstack([a, b]))
        self._shown = torch.tensor(np.hstack([c, linear.D]))
        self._first_gain = torch.tensor(kalman.update(spread, c, np.zeros(len(c)), first).gain)
        self._observer_gain = torch.tensor(steady.gain)
        self._precision = torch.tensor(np.linalg.inv(steady.innovation_covariance) / len(c))

    def _design_feedback(self, dynamics: Dynamics, to_values: np.ndarray) -> None:
        """u = u* - K (x - x*), where (x*, u*) is the rest that is nearest the goal under the load.

        The change of the commanded inputs is then linear in the state, the mean innovation, the
        goal's features and the disturbances.
        """
        model, linear, commanded = self.model, self.linear, self.limits.commanded
        size, scales = dynamics.size, dynamics.input_scales[commanded]
        point, bias = np.append(linear.state, linear.action), torch.zeros(len(linear.C))

        def features(states: Tensor, actions: Tensor) -> Tensor:
            return self.aim.features(states, model.output(states, actions) + bias)

        at_rest, slopes = dynamics.linearise(features, point)
        by_bias = []
        for nudge in 0.01 * torch.eye(len(bias)):
            bias = nudge
            by_bias.append((dynamics.evaluate(features, point) - at_rest) / 0.01)
        c, d = slopes[:, :size] @ linear.basis, slopes[:, size:]
        weight = to_values.T @ self.Q @ to_values
        driven = replace(linear, B=linear.B[:, commanded], D=linear.D[:, commanded])
        self.gain = lqr_gain(driven, self.dt, c.T @ weight @ c, self.R)

        (a, b), gain = linear.sampled(self.dt), self._observer_gain.numpy()
        resting = np.hstack([np.eye(len(a)) - a, -b[:, commanded] * scales])
        shown = np.hstack([c, d[:, commanded] * scales])
        pushes = np.hstack([gain, np.zeros((len(a), len(c))), b[:, ~commanded]])
        left_over = np.transpose(by_bias) @ (np.eye(len(linear.C)) - linear.C @ gain)
        wanted = np.hstack([-left_over, np.eye(len(c)), -d[:, ~commanded]])
        rest, free = np.linalg.pinv(resting) @ pushes, scipy.linalg.null_space(resting)
        root = kalman.spread_axes(weight)
        rest += free @ np.linalg.lstsq(root @ shown @ free, root @ (wanted - shown @ rest), 1e-6)[0]
        targets = np.hstack([self.gain, np.diag(scales)]) @ rest
        inputs = np.eye(len(commanded))
        feedback = inputs[:, commanded] @ np.hstack([-self.gain, targets])
        feedback[:, len(a) + len(linear.C) + len(c) :] += inputs[:, ~commanded]
        self._feedback, self._at_rest = torch.tensor(feedback), torch.tensor(at_rest)
        self._held, self._output = torch.tensor(linear.action), torch.tensor(linear.output)
        self._usual = torch.tensor(linear.action[~commanded])
        limits = self.limits
        self._range = torch.tensor(
            np.where(commanded, [limits.low, limits.high], [[-1e30], [1e30]])
        )
        self._moves = torch.tensor(
            np.where(commanded, limits.rate * self.dt, np.inf).clip(max=1e30)
        )

    def start(self) -> Tensor:
        """The memory [K] before the first step, in float64.

        It holds the state, the mean innovation, the last action, the readings since the state was
        first fixed, the last surprise, and whether the last reading was left out.
        """
        parts = [torch.zeros(size, dtype=torch.float64) for size in self._sizes]
        parts[2] = torch.tensor(resting_action(self.model))
        return torch.cat(parts)

    def step(
        self, memory: Tensor, codes: Tensor, goal: Tensor, disturbances: Tensor
    ) -> tuple[Tensor, Tensor]:
        """One step of `dt` as a pure function: the action [m] and the next memory, in float64.

        `codes` [Q] is what `model.embed` makes of the observation, with NaN where it is missing.
        `goal` is like `self.goal`, and `disturbances` [d] are in the order of `self.disturbances`.
        """
        state, load, last, readings, before, doubted = memory.split(self._sizes)
        change, started = last - self._held, readings > 0
        state = self._transition @ torch.cat([state, change])
        error = codes.double() - self._output
        known = error.abs() < 1e6
        first = self._first_gain @ error.where(known, 0.0)
        innovation = (error - self._shown @ torch.cat([state, change]) - load).where(known, 0.0)
        surprise = (innovation * (self._precision @ innovation)).sum(0, keepdim=True)
        wild = started & (doubted == 0) & (surprise > observer.WILD * before.clamp(min=1))
        innovation = innovation.where(~wild, 0.0)
        state = (state + self._observer_gain @ (load + innovation)).where(started, first)
        load = load + self._load_share * innovation.where(readings >= self._settling, 0.0)

        measured = (disturbances - self._usual).where(
            disturbances.abs() < 1e30, change[np.flatnonzero(~self.limits.commanded).tolist()]
        )
        asked = self.aim.encode(goal) - self._at_rest
        action = self._held + self._feedback @ torch.cat([state, load, asked, measured])
        seen = known.double().sum(0, keepdim=True) > 0
        action = action.where((started | seen) & action.isfinite(), last)
        action = action.clamp(last - self._moves, last + self._moves).clamp(*self._range)
        readings = (readings + seen.double()).clamp(max=self._settling + 1)
        before = surprise.where(started & seen, before)
        return action, torch.cat([state, load, action, readings, before, wild.double()])

    def reset(self) -> None:
        super().reset()
        self._memory, self._embed = self.start(), Embedder(self.model, starts_still=True)

    @torch.inference_mode()
    def _choose(
        self, streams: list[Tensor] | None, elapsed: float, forecast: np.ndarray
    ) -> tuple[np.ndarray, Status]:
        codes, measured = torch.from_numpy(self._embed(streams)), torch.from_numpy(forecast[0])
        skipped = max(0, round(elapsed / self.dt) - 1)
        if skipped > observer.PAUSE:
            self._memory, skipped = self.start(), 0
        for reading in (*[codes * math.nan] * skipped, codes):
            parts = list(self._memory.split(self._sizes))
            parts[2] = torch.from_numpy(self._last)
            action, self._memory = self.step(torch.cat(parts), reading, self.goal, measured)
        chosen = action.numpy().copy()
        chosen[~self.limits.commanded] = forecast[0]
        return chosen, Status(ignored=bool(self._memory[-1]))
