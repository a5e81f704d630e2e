"""The model near an equilibrium, in the machine's own freedoms."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import scipy.linalg
import scipy.signal
from torch import Tensor

from latent_ssm.data.angles import wrap
from latent_ssm.errors import ControlError, import_extra
from latent_ssm.estimation.dynamics import Dynamics
from latent_ssm.estimation.outputs import Outputs
from latent_ssm.model.api import LatentSSM

SILENT = 0.01  # of a mode's size, the least that must show in the coordinates
WEAK = 0.003  # of the coordinates' spread, the least that the usual inputs must move a mode by


@dataclass(frozen=True)
class Mode:
    """A real pole, or the upper one of a pair."""

    pole: complex  # per second

    @property
    def natural_frequency(self) -> float:
        """In rad/s."""
        return abs(self.pole)

    @property
    def damping(self) -> float:
        """The damping ratio: 1 for a plain decay, 0 for a lasting swing, below 0 for growth."""
        return -self.pole.real / abs(self.pole) if self.pole else 0.0


@dataclass(frozen=True)
class LinearModel:
    """x' = A x + B (u - action) and y - output = C x + D (u - action).

    x = projection (s - state). y is the coordinates, or after `in_units`, sensors and labels.
    """

    state: np.ndarray  # [D], the equilibrium
    action: np.ndarray  # [m], the input that holds it
    output: np.ndarray  # [Q], what it shows there
    A: np.ndarray  # [k, k], per second
    B: np.ndarray  # [k, m]
    C: np.ndarray  # [Q, k]
    D: np.ndarray  # [Q, m]
    projection: np.ndarray  # [k, D]
    basis: np.ndarray  # [D, k]: s - state = basis x
    input_names: tuple[str, ...] = ()
    output_names: tuple[str, ...] = ()  # after `in_units`
    _named: Self | None = field(default=None, repr=False)

    @property
    def poles(self) -> np.ndarray:
        """Complex [k], per second, the least stable first."""
        return np.sort_complex(np.linalg.eigvals(self.A))[::-1]

    @property
    def modes(self) -> tuple[Mode, ...]:
        return tuple(Mode(complex(pole)) for pole in self.poles if pole.imag >= 0)

    def in_units(self) -> Self:
        """The same system, with the sensors and labels as its outputs, in the user's units."""
        if not self.output_names and self._named is None:
            raise ControlError("This model has no sensors or labels, so its outputs have no units.")
        return self._named or self

    def sampled(self, dt: float) -> tuple[np.ndarray, np.ndarray]:
        """A and B of one step, with the input held for `dt` seconds."""
        return scipy.signal.cont2discrete((self.A, self.B, self.C, self.D), dt)[:2]

    def to_control(self) -> Any:
        """A continuous-time `control.StateSpace` from u - action to y - output."""
        control = import_extra("control", "control")
        named = {"inputs": self.input_names, "outputs": self.output_names}
        # python-control reads a dot as the end of a system's name.
        names = {key: [x.replace(".", "_") for x in each] for key, each in named.items() if each}
        return control.ss(self.A, self.B, self.C, self.D, **names)


def jacobians(
    model: LatentSSM, state: np.ndarray, action: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`model.linearize`. For discrete actions, `action` holds the share of each choice."""
    if not model.description.actions.discrete:
        a, b = model.linearize(state, action)
        return a.astype(np.float64), b.astype(np.float64)
    each, _ = model.linearize(np.tile(state, (len(action), 1)), np.arange(len(action)))
    return np.tensordot(action, each.astype(np.float64), 1), np.zeros((len(state), 0))


def reduce(
    dynamics: Dynamics, state: np.ndarray, action: np.ndarray, tangents: np.ndarray
) -> LinearModel:
    """Linearise along `tangents` [D, k], and drop the decaying modes that do not matter."""
    model, size, point = dynamics.model, dynamics.size, np.append(state, action)
    full_a, full_b = jacobians(model, state, action)
    inputs = full_b.shape[1]
    codes, shown = dynamics.linearise(model.output, point)
    a = tangents.T @ full_a @ tangents
    poles, shapes = np.linalg.eig(a)
    sizes = np.linalg.norm(shown[:, :size] @ tangents @ shapes, axis=0)
    dropped = sizes < SILENT * bool(model.layout.velocities)  # its states are of one scale
    if inputs and not model.layout.velocities and not model.learned_streams:
        pushes = np.linalg.lstsq(shapes, tangents.T @ full_b * dynamics.input_scales, rcond=None)[0]
        dropped = sizes * np.linalg.norm(pushes, axis=1) < WEAK * -poles.real
    right, left = _mode_bases(a, poles, ~(dropped & (poles.real < 0)))
    basis, projection = tangents @ right, left @ tangents.T
    linear = LinearModel(
        state=state,
        action=action,
        output=codes,
        A=projection @ full_a @ basis,
        B=projection @ full_b,
        C=shown[:, :size] @ basis,
        D=shown[:, size : size + inputs],
        projection=projection,
        basis=basis,
        input_names=model.description.actions.column_names[:inputs],
    )
    outputs = Outputs(model)
    if not outputs.names:
        return linear

    def read(states: Tensor, actions: Tensor) -> Tensor:
        values = outputs(states, model.output(states, actions))
        for column, output in zip(values.T, outputs.each, strict=True):
            if output.period:  # the first row is the equilibrium
                column.copy_(column[0] + wrap(column - column[0], output.period))
        return values

    values, slopes = dynamics.linearise(read, point)
    c, d = slopes[:, :size] @ basis, slopes[:, size : size + inputs]
    named = replace(linear, output=values, C=c, D=d, output_names=tuple(outputs.names))
    return replace(linear, _named=named)


def _mode_bases(a: np.ndarray, poles: np.ndarray, kept: np.ndarray) -> tuple[np.ndarray, ...]:
    """A basis [n, k] of the `kept` modes, and the projection [k, n] along the others."""
    if kept.all() or not kept.any():
        return np.eye(len(a)), np.eye(len(a))

    def is_kept(real: float, imaginary: float) -> bool:
        return bool(kept[np.abs(poles - complex(real, imaginary)).argmin()])

    right, left = (scipy.linalg.schur(x, sort=is_kept)[1][:, : kept.sum()] for x in (a, a.T))
    return right, np.linalg.solve(left.T @ right, left.T)
