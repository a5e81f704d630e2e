"""One score for every method: the error of the labels that a probe reads from a rollout."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.systems import PENDULUM
from latent_ssm import Trajectories
from latent_ssm.data.angles import wrap
from latent_ssm.model.readout import Readout
from pendulum_env import Physics

HORIZONS = (4, 20)
PENDULUM_STARTS = (4, 8, 12, 16, 20)
READING_ERROR = np.radians(0.06)
SUBSTEPS = 4
BATCH = 256

# From a dataset and the rows [B] of the last observations given, to labels [B, 20, L].
Forecaster = Callable[[Trajectories, np.ndarray], np.ndarray]


def is_pendulum(data: Trajectories) -> bool:
    return data.description.source is not None and data.description.source.env_id == PENDULUM


def start_rows(data: Trajectories) -> np.ndarray:
    """Steps 4 to 20 of the pendulum's episodes, and every tenth step from 20 on elsewhere."""
    steps = PENDULUM_STARTS if is_pendulum(data) else range(20, data.lengths.max(), 10)
    rows = data.spans[:, :1] + np.array(steps)
    return rows[rows + max(HORIZONS) < data.spans[:, 1:]]


def following(rows: np.ndarray, steps: int = max(HORIZONS)) -> np.ndarray:
    """[B, steps]: the rows of the actions applied from `rows` on."""
    return rows[:, None] + np.arange(steps)


def history(data: Trajectories, rows: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The `length` observations that end at `rows`, and the actions between them."""
    if not np.isin(rows - length + 1, data.window_starts(length)).all():
        raise ValueError(
            f"The model needs {length} observations, and some forecasts start with fewer."
        )
    windows = data.windows(rows - length + 1, length)
    return data.description.as_given(windows.observations), windows.actions


def encode(model: Any, data: Trajectories, rows: np.ndarray) -> np.ndarray:
    batches = np.split(rows, range(BATCH, len(rows), BATCH))
    return np.concatenate([model.encode(*history(data, batch, model.history)) for batch in batches])


class Probed:
    """A frozen model, and a probe from its states to the labels of the training episodes."""

    def __init__(self, model: Any, training: Trajectories, probe_steps: int = 2000) -> None:
        rows = training.window_starts(model.history) + model.history - 1
        states = torch.as_tensor(encode(model, training, rows))
        labels = torch.as_tensor(training.labels[rows], dtype=torch.float32)
        periods = [label.period for label in training.description.labels]
        self.model = model
        self.probe = Readout(states.shape[1], periods).fit(states, labels, probe_steps)

    def __call__(self, data: Trajectories, rows: np.ndarray, substeps: int = 1) -> np.ndarray:
        actions = data.actions[following(rows)].repeat(substeps, axis=1)
        finer = {"dt": data.dt / substeps} if substeps > 1 else {}
        states = self.model.rollout(encode(self.model, data, rows), actions, **finer)
        return self.probe(torch.as_tensor(states)).numpy()


def errors(data: Trajectories, forecast: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """The mean error at each step [H] of labels [B, H, L]. A diverged forecast makes it infinite.

    On the pendulum it is the angle's, in degrees. Elsewhere it is the mean over the labels, each
    in units of its standard deviation in `data`.
    """
    miss = forecast - truth
    with np.errstate(invalid="ignore"):
        for column, label in enumerate(data.description.labels):
            if label.period:
                miss[..., column] = wrap(miss[..., column], label.period)
    miss = np.where(np.isfinite(miss), np.abs(miss), np.inf)
    if is_pendulum(data):
        return np.degrees(miss[..., 0]).mean(0)
    return (miss / data.labels[data.rows].std(0)).mean((0, 2))


def score(forecaster: Forecaster, tests: dict[str, Trajectories]) -> dict[str, float]:
    scores = {}
    for name, data in tests.items():
        rows = start_rows(data)
        by_step = errors(data, forecaster(data, rows), data.labels[following(rows) + 1])
        scores |= {f"{name}, {steps} steps": float(by_step[steps - 1]) for steps in HORIZONS}
    return scores


def hold_still(data: Trajectories, rows: np.ndarray) -> np.ndarray:
    """The true labels of the last observation, unchanged."""
    return data.labels[rows, None].repeat(max(HORIZONS), axis=1)


def simulate(
    data: Trajectories, states: np.ndarray, actions: np.ndarray, substeps: int = 1
) -> np.ndarray:
    """The pendulum's path [B, H * substeps, 2] from `states` [B, 2] under `actions` [B, H, 1]."""
    assert data.description.source is not None
    arguments = data.description.source.env_args
    physics = Physics(**{name: arguments[name] for name in Physics.__dataclass_fields__})
    path = [states.T]
    for torque in arguments["max_torque"] * actions[..., 0].astype(float).repeat(substeps, 1).T:
        path.append(np.array(physics.step(*path[-1], torque, physics.dt / substeps)))
    return np.array(path[1:]).transpose(2, 0, 1)


def true_equations(
    data: Trajectories, rows: np.ndarray, reading_error: float = READING_ERROR
) -> np.ndarray:
    """The simulator, from the state that best fits the last four angles, read with an error."""
    read = np.unwrap(data.labels[following(rows - 3, 4), 0])
    read += np.random.default_rng(0).normal(0, reading_error, read.shape)
    actions = data.actions[following(rows - 3, 3 + max(HORIZONS))]

    def angles(first: np.ndarray) -> np.ndarray:
        return np.column_stack([first[:, 0], simulate(data, first, actions[:, :3])[..., 0]])

    first = np.column_stack([read[:, 0], (read[:, 1] - read[:, 0]) / data.dt])
    for _ in range(5):  # Gauss-Newton, for all forecasts at once
        fitted = angles(first)
        jacobian = np.stack([(angles(first + 1e-6 * e) - fitted) / 1e-6 for e in np.eye(2)], -1)
        first += (np.linalg.pinv(jacobian) @ (read - fitted)[..., None])[..., 0]
    return simulate(data, first, actions)[:, 3:]


def in_between(probed: Probed, data: Trajectories) -> dict[str, float]:
    """The mean error over four steps: at the sampled times, and at the quarters between them."""
    rows, steps = start_rows(data), min(HORIZONS)
    truth = simulate(data, data.labels[rows], data.actions[following(rows)], SUBSTEPS)
    fine = errors(data, probed(data, rows, SUBSTEPS), truth).reshape(-1, SUBSTEPS)
    sampled = errors(data, probed(data, rows), data.labels[following(rows) + 1])
    return {"sampled": float(sampled[:steps].mean()), "between": float(fine[:steps, :-1].mean())}
