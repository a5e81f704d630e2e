"""What the planner and the regulator share: observations in, safe actions out."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from latent_ssm.control import checks
from latent_ssm.control.constraints import Limits, OutputLimits
from latent_ssm.control.goals import Goal
from latent_ssm.errors import ControlWarning, ExtrapolationWarning
from latent_ssm.estimation import readings
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.arguments import Values


@dataclass(frozen=True)
class Status:
    """What the last call of `act` has to report. Each field is false or empty if all is well."""

    ignored: bool = False  # the reading was wild, and was left out
    failure: str = ""  # why no new plan was found
    exceeded: tuple[str, ...] = ()  # outputs that the plan cannot keep within their limits
    beyond_data: str = ""  # where the plan leaves the recorded inputs or states


class Controller:
    aim: Goal | None = None  # None for a cost of the user's own

    def __init__(self, model: LatentSSM, limits: Limits, dt: float | None) -> None:
        self.model, self.limits = model, limits
        self.output_limits = OutputLimits(model, None, None)
        self._clock = readings.Clock(model.dt if dt is None else dt)
        self.dt = self._clock.dt
        self.action_low, self.action_high = np.array([limits.low, limits.high], limits.dtype)
        self.disturbances = [
            model.description.actions.column_names[i] for i in np.flatnonzero(~limits.commanded)
        ]

    def reset(self) -> None:
        """Forget the past. Call it before each episode."""
        self._last = readings.resting_action(self.model)
        self._clock.now, self.status = None, Status()
        self._forecast: np.ndarray | None = None  # [T, d], `dt` apart from now on
        self._said: set[str] = set()

    def act(
        self,
        observation: Values,
        time: float | None = None,
        applied_action: Values = None,
        disturbances: Mapping[str, Values] | None = None,
    ) -> Values:
        """The action to apply now: all inputs [m] in the data's order, or the index of a choice.

        `observation` is None where it is missing, and a missing sensor is NaN. `time` is its stamp
        in seconds. Give `applied_action` if the machine got something other than the last answer.
        Each of `disturbances` is its present value, or a forecast of it in steps of `dt`.
        """
        model, limits, seconds = self.model, self.limits, self._clock.until(time)
        streams = None if observation is None else readings.one_observation(model, observation)
        last = self._forecast
        if last is not None:
            last = last[min(round(seconds / self.dt), len(last) - 1) :]
        given = {} if disturbances is None else disturbances
        forecast = checks.disturbance_forecast(model, ~limits.commanded, given, last)
        if applied_action is not None:
            self._last = readings.one_action(model, applied_action, "applied_action")
        elif last is None:
            self._last[~limits.commanded] = forecast[0]
        self._clock.move(time)
        self._forecast = forecast
        action, self.status = self._choose(streams, 0.0 if last is None else seconds, forecast)
        if limits.discrete:
            self._last = np.eye(len(action))[action.argmax()]
        else:
            action = limits.final(action, self._last, min(seconds, self.dt))
            self._last = action.astype(np.float64)
        self._report()
        return int(action.argmax()) if limits.discrete else action

    def _choose(
        self, streams: list[Tensor] | None, elapsed: float, forecast: np.ndarray
    ) -> tuple[np.ndarray, Status]:
        """`elapsed` is the seconds since the last call, and 0 at the first."""
        raise NotImplementedError

    def _report(self) -> None:
        """Each kind of trouble is warned of once in an episode. `status` has it at every step."""
        status, names = self.status, ", ".join(self.status.exceeded)
        notes = {
            "failure": status.failure and f"{status.failure} The last plan is followed instead.",
            "exceeded": names and f"The limits on {names} cannot be met; the excess is minimised.",
            "beyond_data": status.beyond_data,
        }
        for kind, note in notes.items():
            if note and kind not in self._said:
                self._said.add(kind)
                category = ExtrapolationWarning if kind == "beyond_data" else ControlWarning
                warnings.warn(note, category, stacklevel=3)
