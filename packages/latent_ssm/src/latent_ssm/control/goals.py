"""What a controller is to bring about, as numbers that a state can be compared with."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from scipy.spatial import distance
from torch import Tensor

from latent_ssm.control.linear import LinearModel
from latent_ssm.errors import ControlError, DataError
from latent_ssm.estimation.dynamics import Dynamics, held_out
from latent_ssm.estimation.outputs import Outputs, spreads
from latent_ssm.model import arguments
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.arguments import Values

FAR_OUTSIDE = 1.0  # widths of the recorded range: a goal further beyond it is refused
EMBED_ROWS = 256


class Goal:
    """An observation, an equilibrium, or values by name. A `sequence` has a leading axis of time.

    `values` [T, n] are those of `names` in the user's units, or else coordinates. `targets` [T, k]
    are what `features` should become. An angle takes two features, its cosine and sine.
    """

    @torch.no_grad()
    def __init__(self, dynamics: Dynamics, given: Values, sequence: bool = False) -> None:
        model, self.argument = dynamics.model, "reference" if sequence else "goal"
        self.outputs, self._spread, self._sensors = None, dynamics.code_spread, model.sensors()
        if _is_by_name(model, given, sequence):
            self.outputs = Outputs(model, given, self.argument)
            self.names, self.values = self.outputs.names, self._by_name(given, sequence)
            self.periods = [output.period for output in self.outputs.each]
            recorded = self.outputs.recorded()
            self._centre, self._scale = recorded.mean(0), spreads(recorded)
            self.owners = [*self.names, *(o.name for o in self.outputs.each if o.period)]
            self.curved = any(self.periods) or bool(model.learned_streams)
        else:
            self.values = coordinates(model, given, sequence, self.argument).double()
            sensors, recorded = self._sensors, torch.from_numpy(dynamics.codes)
            self.names = []
            self.owners = [sensors[i].name if i in sensors else "" for i in range(len(recorded.T))]
            self.curved = not all(self.owners)  # a straight way to it may leave the possible
        self.targets = self.encode(self.values).numpy()
        self._refuse_absurd(model, recorded)

    def encode(self, values: Tensor) -> Tensor:
        """`values` [..., n] as features [..., k], in which each spreads by about one."""
        if self.outputs is None:
            return values / self._spread
        plain = (values - self._centre) / self._scale
        if not any(self.periods):
            return plain
        first, sines = list(plain.unbind(-1)), []
        for index, period in enumerate(self.periods):
            if period:
                phase = values[..., index] * (2 * math.pi / period)
                spread = min(1.0, float(self._scale[index]) * 2 * math.pi / period)
                first[index] = phase.cos() / spread
                sines.append(phase.sin() / spread)
        return torch.stack(first + sines, -1)

    def features(self, states: Tensor, codes: Tensor) -> Tensor:
        """[..., k] in float64, of states [..., D] and their coordinates [..., Q]."""
        return self.encode(codes.double() if self.outputs is None else self.outputs(states, codes))

    def by_name(self) -> dict[str, np.ndarray]:
        """The values [T] that it asks of sensors and labels, in the user's units."""
        values = self.values.numpy().T
        if self.names:
            return dict(zip(self.names, values, strict=True))
        return {s.name: values[i] * s.scale + s.mean for i, s in self._sensors.items()}

    def slopes(self) -> np.ndarray:
        """[k, n]: the Jacobian of `encode` at the last values."""
        return torch.autograd.functional.jacobian(self.encode, self.values[-1]).numpy()

    def weights(self, given: Mapping[str, float] | None) -> np.ndarray:
        """[k]: 1 for each feature, unless its name is `given` another."""
        weights = dict(given or {})
        for name, weight in weights.items():
            if not name or name not in self.owners:
                known = ", ".join(map(repr, dict.fromkeys(filter(None, self.owners)))) or "no names"
                raise ControlError(f"weights names {name!r}, but the {self.argument} has {known}.")
            if not (isinstance(weight, int | float | np.number) and 0 <= weight < np.inf):
                raise ControlError(f"weights[{name!r}] is {weight!r}; expected 0 or more.")
        found = np.array([float(weights.get(name, 1)) for name in self.owners])
        if not found.any():
            raise ControlError("Every weight is 0, so nothing is asked for. Raise one.")
        return found

    def _by_name(self, given: Mapping[str, Values], sequence: bool) -> Tensor:
        """A reference that is shorter than the others holds its last value."""
        columns = []
        for name, values in given.items():
            where = f"{self.argument}[{name!r}]"
            column = torch.atleast_1d(arguments.as_tensor(where, values).detach().cpu().double())
            arguments.check_shape(where, column.shape, ("T",) if sequence else (1,))
            columns.append(column)
        rows = torch.arange(max(map(len, columns)))
        return torch.stack([column[rows.clamp(max=len(column) - 1)] for column in columns], 1)

    def _refuse_absurd(self, model: LatentSSM, recorded: Tensor) -> None:
        sensors, fix = self._sensors, "Check its units, or record the machine near it."
        unbound = {sensors[i].name for i in model.layout.integrators if i in sensors}
        low, high = recorded.aminmax(dim=0)
        beyond, rows = ((low - self.values).maximum(self.values - high) - 1e-6).max(0)
        for index in (beyond > FAR_OUTSIDE * (high - low)).nonzero()[:, 0].tolist():
            name, ends = self.owners[index], torch.stack([self.values[rows[index]], low, high])
            if not name or name in unbound or (self.names and self.periods[index]):
                continue
            numbers = ends[:, index]
            if not self.names:
                numbers = numbers * sensors[index].scale + sensors[index].mean
            raise ControlError(
                f"The {self.argument} is far outside the training data: {name} is "
                "{:.7g}, where the data has {:.7g} to {:.7g}. ".format(*numbers.tolist())
                + fix
            )
        learned = [i for i, name in enumerate(self.owners) if not name]
        if learned:
            unseen = held_out(model)[0][:, -1].double()
            asked, usual = (
                distance.cdist(codes[:: 1 + len(codes) // 500, learned], recorded[:, learned])
                .min(1)
                .max()
                for codes in (self.values, unseen)
            )
            if not asked < max(0.5 * self._spread, 3 * usual):
                raise ControlError(
                    f"The {self.argument} is far outside the training data: no recorded "
                    "observation looks like it. Give one of this machine, or record it there."
                )


def _is_by_name(model: LatentSSM, given: Values, sequence: bool) -> bool:
    """Whether it names sensors and labels, rather than giving every stream."""
    if not isinstance(given, Mapping) or not given:
        return False
    streams = model.description.streams
    return not all(s.name in given and np.ndim(given[s.name]) > sequence for s in streams)


@torch.no_grad()
def coordinates(model: LatentSSM, given: Values, sequence: bool, argument: str) -> Tensor:
    """[T, Q]. An encoder of several frames sees the first as standing still before."""
    if isinstance(given, LinearModel) and not sequence:
        state = arguments.as_tensor("goal.state", given.state, (model.state_size,))
        return model.output(state.float(), torch.from_numpy(given.action))[None]
    leading = ("T",) if sequence else ()
    streams = arguments.observation_tensors(model.description, given, leading, argument)
    if any(values.isnan().any() for values in streams):
        raise DataError(f"{argument} holds NaN. To leave a sensor free, give the others by name.")
    streams = [values.cpu() if sequence else values.cpu()[None] for values in streams]
    back = torch.arange(model.span - 1, -1, -1) * model.timing.stride
    windows = (torch.arange(len(streams[0]))[:, None] - back).clamp(min=0)
    parts = [model.embed([s[rows] for s in streams]) for rows in windows.split(EMBED_ROWS)]
    return torch.cat(parts)[:, 0]
