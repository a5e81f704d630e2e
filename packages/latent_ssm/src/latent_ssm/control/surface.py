"""The surface on which the states of the data lie.

A state may have more numbers than the machine has freedoms: a pendulum's angle takes two. Off the
surface the field is untrained, so its Jacobian means something only along it.
"""

from dataclasses import dataclass

import numpy as np

from latent_ssm.estimation.dynamics import Dynamics

THIN = 0.1  # a direction is dropped if this share of the neighbourhood's width covers it
NEIGHBOURS = 200
CLOSE_NEIGHBOURS = 60
PROBES = 16
ROWS_PER_TERM = 4


@dataclass(frozen=True)
class Patch:
    """The surface near one state."""

    point: np.ndarray  # [D], that state moved onto the surface
    tangents: np.ndarray  # [D, k], orthonormal
    thickness: float  # what the fit leaves over, as a share of the width
    surrounded: bool  # whether the data lies around the state, rather than far to one side


class Surface:
    """Local quadratic fits to `states` [N, D], in as few dimensions as explain them."""

    def __init__(self, states: np.ndarray) -> None:
        self.states = states.astype(np.float64)
        count, size = states.shape
        self.neighbours = min(count, max(NEIGHBOURS, 2 * ROWS_PER_TERM * size))
        probes = self.states[:: -(-count // PROBES)]
        thin = (
            dimensions
            for dimensions in range(1, size)
            if np.median([self._fit(probe, dimensions).thickness for probe in probes]) < THIN
        )
        self.dimensions = next(thin, size)
        # Telling noise from width took a wide view. Following a bend takes a narrow one.
        terms = (self.dimensions + 1) * (self.dimensions + 2) // 2
        self.neighbours = min(self.neighbours, max(CLOSE_NEIGHBOURS, 2 * ROWS_PER_TERM * terms))

    def near(self, state: np.ndarray) -> Patch:
        return self._fit(state, self.dimensions)

    def _fit(self, state: np.ndarray, dimensions: int) -> Patch:
        offsets = self.states - state
        offsets = offsets[np.square(offsets).sum(1).argsort()[: self.neighbours]]
        centre = offsets.mean(0)
        variances, axes = np.linalg.eigh((offsets - centre).T @ (offsets - centre) / len(offsets))
        width = np.sqrt(variances[-1]) + 1e-12
        along = offsets @ axes[:, -dimensions:] / width
        terms = [np.ones((len(along), 1)), along]
        rows, columns = np.triu_indices(dimensions)
        if ROWS_PER_TERM * (1 + dimensions + len(rows)) <= len(along):
            terms.append(along[:, rows] * along[:, columns])
        design = np.hstack(terms)
        weights = np.linalg.lstsq(design, offsets, rcond=None)[0]
        left_over = offsets - design @ weights
        return Patch(
            point=state + weights[0],
            tangents=np.linalg.qr(weights[1 : 1 + dimensions].T)[0],
            thickness=float(np.linalg.norm(left_over, 2) / np.sqrt(len(along)) / width),
            surrounded=bool(np.linalg.norm(offsets[0]) < 2 * width),
        )


class Volume(Surface):
    """For a state with no numbers to spare. Every direction counts, however little it moved."""

    def __init__(self, states: np.ndarray) -> None:
        self.states, self.dimensions = states, states.shape[1]

    def near(self, state: np.ndarray) -> Patch:
        low, high = self.states.min(0), self.states.max(0)
        inside = np.abs(state - (low + high) / 2) <= high - low + 1e-3
        return Patch(state, np.eye(len(state)), 0.0, bool(inside.all()))


def surface_of(dynamics: Dynamics) -> Surface:
    """A state has numbers to spare if it is made of a camera's coordinates or of their speeds."""
    model = dynamics.model
    spare = model.layout.velocities or model.learned_streams
    return (Surface if spare else Volume)(dynamics.states)
