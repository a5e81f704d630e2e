"""The model near an equilibrium, in the machine's own freedoms."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.linalg

from latent_ssm.errors import import_extra
from latent_ssm.model.api import LatentSSM

SILENT = 0.01  # of a mode's size, the least that must show in the coordinates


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
    """x' = A x + B (u - action) and q - q* = C x, where x = projection (s - state)."""

    state: np.ndarray  # [D], the equilibrium
    action: np.ndarray  # [m], the input that holds it
    A: np.ndarray  # [k, k], per second
    B: np.ndarray  # [k, m]
    C: np.ndarray  # [Q, k]
    projection: np.ndarray  # [k, D]

    @property
    def poles(self) -> np.ndarray:
        """Complex [k], per second, the least stable first."""
        return np.sort_complex(np.linalg.eigvals(self.A))[::-1]

    @property
    def modes(self) -> tuple[Mode, ...]:
        return tuple(Mode(complex(pole)) for pole in self.poles if pole.imag >= 0)

    def sampled(self, dt: float) -> tuple[np.ndarray, np.ndarray]:
        """The matrices of one step, with the input held for `dt` seconds."""
        size, inputs = self.B.shape
        joint = np.block([[self.A, self.B], [np.zeros((inputs, size + inputs))]])
        step = scipy.linalg.expm(joint * dt)
        return step[:size, :size], step[:size, size:]

    def to_control(self) -> Any:
        """A continuous-time `control.StateSpace` from u - action to q - q*."""
        control = import_extra("control", "control")
        return control.ss(self.A, self.B, self.C, np.zeros((len(self.C), self.B.shape[1])))


def jacobians(model: LatentSSM, state: np.ndarray, action: np.ndarray) -> tuple[Any, Any]:
    """`model.linearize`. For discrete actions, `action` holds the share of each choice."""
    if not model.description.actions.discrete:
        a, b = model.linearize(state, action)
        return a.astype(np.float64), b.astype(np.float64)
    each, _ = model.linearize(np.tile(state, (len(action), 1)), np.arange(len(action)))
    return np.tensordot(action, each.astype(np.float64), 1), np.zeros((len(state), 0))


def reduce(
    model: LatentSSM, state: np.ndarray, action: np.ndarray, tangents: np.ndarray
) -> LinearModel:
    """Linearise along `tangents` [D, k], and drop the decaying modes that no observation shows."""
    full_a, full_b = jacobians(model, state, action)
    a, shown = tangents.T @ full_a @ tangents, tangents[: model.spec.coordinates]
    poles, shapes = np.linalg.eig(a)
    silent = (np.linalg.norm(shown @ shapes, axis=0) < SILENT) & (poles.real < 0)
    # Silent modes go first in the Schur form, so leaving them out moves no other pole.
    _, basis, count = scipy.linalg.schur(
        a, sort=lambda real, imaginary: silent[np.abs(poles - complex(real, imaginary)).argmin()]
    )
    kept = tangents @ basis[:, count:] if 0 < count < len(a) else tangents
    return LinearModel(
        state=state,
        action=action,
        A=kept.T @ full_a @ kept,
        B=kept.T @ full_b,
        C=kept[: len(shown)],
        projection=kept.T,
    )
