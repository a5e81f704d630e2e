"""What is allowed: hard limits on the inputs and their rates, and soft ones on the outputs."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from latent_ssm.control import checks
from latent_ssm.data.angles import wrap
from latent_ssm.errors import ControlError
from latent_ssm.estimation.outputs import Outputs, spreads
from latent_ssm.model import arguments
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.arguments import Values

EXCESS_PRICE = 300.0  # of a squared excess, where a squared error of the same size costs 1
NOTICEABLE = 0.04  # of an output's spread: about 1% of its range, and more than noise adds


class Limits:
    """`low`, `high` and `rate` are [m], in the user's units. They bind the `commanded` inputs."""

    def __init__(
        self,
        model: LatentSSM,
        low: Values = None,
        high: Values = None,
        rate: Values = None,
        disturbances: Iterable[str] = (),
    ) -> None:
        self.commanded = checks.commanded_inputs(model, disturbances)
        self.discrete, seen = model.description.actions.discrete, model.action_low.numpy()
        self.dtype = seen.dtype.type
        low = checks.per_input(model, "action_low", low, seen)
        high = checks.per_input(model, "action_high", high, model.action_high.numpy())
        if (low > high)[self.commanded].any():
            raise ControlError(
                f"action_low {low.tolist()} is above action_high {high.tolist()}. Swap them; a "
                "limit that is left out is the one seen in training."
            )
        self.low, self.high = (self._rounded(end, low, high).astype(float) for end in (low, high))
        self.low = np.minimum(self.low, self.high)
        self.rate = checks.per_input(model, "rate_limit", rate, np.full(len(seen), np.inf))
        if (self.rate <= 0).any():
            raise ControlError(f"rate_limit is {rate!r}; expected positive changes per second.")

    def _rounded(self, values: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """In the inputs' own type, without being rounded across `low` or `high`."""
        near = values.astype(self.dtype)
        near = np.where(near < low, np.nextafter(near, self.dtype(np.inf)), near)
        return np.where(near > high, np.nextafter(near, self.dtype(-np.inf)), near)

    def reach(self, last: np.ndarray, seconds: float) -> tuple[np.ndarray, np.ndarray]:
        """The range [..., m] that is open `seconds` after `last`. A limit overrules a rate."""
        change = self.rate * seconds
        return (last - change).clip(self.low, self.high), (last + change).clip(self.low, self.high)

    def clip(self, plans: np.ndarray, last: np.ndarray, seconds: np.ndarray) -> np.ndarray:
        """The plans [..., H, m] made allowed. Each action comes `seconds` [H] after the `last`."""
        if self.discrete:
            return np.eye(plans.shape[-1])[plans.argmax(-1)]
        allowed = plans.clip(self.low, self.high)
        for step, span in enumerate(seconds if np.isfinite(self.rate).any() else ()):
            last = allowed[..., step, :] = allowed[..., step, :].clip(*self.reach(last, span))
        return np.where(self.commanded, allowed, plans)

    def final(self, action: np.ndarray, last: np.ndarray, seconds: float) -> np.ndarray:
        """The action [m] as it is handed out: finite, within every limit, and of the right type."""
        low, high = self.reach(last, seconds)
        allowed = np.where(np.isfinite(action), action, last).clip(low, high)
        allowed = self._rounded(allowed, low, high).clip(self.low, self.high)
        return np.where(self.commanded, allowed, action).astype(self.dtype)


class OutputLimits:
    """`low` and `high` [n] are in spreads of the data, as `measure` gives the outputs."""

    def __init__(
        self, model: LatentSSM, low: Mapping[str, float] | None, high: Mapping[str, float] | None
    ) -> None:
        self.given = given = {"output_low": low or {}, "output_high": high or {}}
        for argument, limits in given.items():
            if not isinstance(limits, Mapping):
                raise ControlError(f"{argument} is {limits!r}; expected values by name, in a dict.")
            Outputs(model, limits, argument)
        self.outputs = Outputs(model, {**given["output_low"], **given["output_high"]})
        self.names, recorded = self.outputs.names, self.outputs.recorded()
        ends = torch.tensor([[-np.inf], [np.inf]], dtype=torch.float64).repeat(1, len(self.names))
        for row, (argument, limits) in zip(ends, given.items(), strict=True):
            for name, value in limits.items():
                row[self.names.index(name)] = arguments.as_tensor(
                    f"{argument}[{name!r}]", value, ()
                )
        for name, (least, most) in zip(self.names, ends.T.tolist(), strict=True):
            if least > most:
                raise ControlError(f"output_low {least} of {name!r} is above output_high {most}.")
        # An angle is read within half a turn of the middle of its limits.
        self._middle = ends.where(ends.isfinite(), recorded.mean(0)).mean(0)
        self._scale = spreads(recorded)
        self.low, self.high = ((ends - self._middle) / self._scale).numpy()

    def measure(self, states: Tensor, codes: Tensor) -> Tensor:
        """[..., n] in float64."""
        values = self.outputs(states, codes) - self._middle
        for index, output in enumerate(self.outputs.each):
            if output.period:
                values[..., index] = wrap(values[..., index], output.period)
        return values / self._scale

    def excess(self, measured: np.ndarray) -> np.ndarray:
        return np.abs(measured - measured.clip(self.low, self.high))

    def exceeded(self, measured: np.ndarray) -> tuple[str, ...]:
        """The outputs that pass their limits in a path [H, n]."""
        worst = self.excess(measured).max(0)
        return tuple(name for name, by in zip(self.names, worst, strict=True) if by > NOTICEABLE)
