"""Forecast one stretch of a recording, and write it as a table, a dataset or a video."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from latent_ssm.data import films, splits
from latent_ssm.data.description import Description, Stream
from latent_ssm.data.matching import match
from latent_ssm.data.missing import without_silences
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.errors import DataError, LatentSSMError
from latent_ssm.evaluation import windows
from latent_ssm.evaluation.held_out import divide
from latent_ssm.evaluation.results import LEVEL
from latent_ssm.files import Purpose, StrPath, check_replaceable, replacing
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.arguments import lacks_readings
from latent_ssm.model.extrapolation import beyond_data
from latent_ssm.training.inputs import input_effects

DATASET_SUFFIXES = (".h5", ".hdf5")
SUFFIXES = (".csv", *DATASET_SUFFIXES, *films.SUFFIXES)
CAMERA_STEPS = 200
MOST_NOTES = 4  # on inputs
MOST_FRAME_VALUES = 1 << 28
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class Forecast:
    """An open-loop forecast of H steps, beside what was recorded at the same times."""

    model: LatentSSM
    data: Trajectories
    rows: np.ndarray  # [H + 1] of `data`, from the last observation that the model saw
    states: np.ndarray  # [H, D]
    notes: list[str]
    codes: Tensor = field(repr=False)  # [H, Q]
    history: np.ndarray = field(repr=False)  # [n] rows

    @property
    def times(self) -> np.ndarray:
        return self.data.time[self.rows[1:]]

    def observations(self, kind: str) -> dict[str, np.ndarray]:
        """The forecast [H, ...] of each "image" or "vector" stream that can be decoded."""
        streams = self.model.description.streams
        indices = self.model.decodable(kind)
        size = len(self.states) * sum(int(np.prod(streams[i].shape)) for i in indices)
        if kind == "image" and size > MOST_FRAME_VALUES:
            raise DataError(
                f"{len(self.states):,} frames are too many to hold. Give --steps "
                f"{len(self.states) * MOST_FRAME_VALUES // size} or fewer."
            )
        scenes = {i: windows.scene(self.model, self.data, i, self.history[None]) for i in indices}
        with torch.no_grad():
            return {
                streams[i].name: self.model.restore(self.codes[None], i, scene)[0].cpu().numpy()
                for i, scene in scenes.items()
            }

    def labels(self) -> dict[str, np.ndarray]:
        return {} if self.model.readout is None else self.model.read_labels(self.states)

    def table(self) -> pd.DataFrame:
        """Time, the forecasts under their own names, the recorded values, the inputs and bands."""
        description, rows = self.model.description, self.rows[1:]
        predicted: list[tuple[str, np.ndarray]] = []
        recorded: list[tuple[str, np.ndarray]] = []
        sensors = self.observations("vector")
        for stream in description.streams:
            if stream.name in sensors:
                predicted += zip(stream.column_names, sensors[stream.name].T, strict=True)
                recorded += zip(stream.column_names, self._recorded(stream).T, strict=True)
        labels = self.labels()
        predicted += labels.items()
        recorded += [
            (label.name, self.data.labels[rows, i])
            for i, label in enumerate(self.data.description.labels)
            if label.name in labels
        ]
        applied = self.data.actions[rows].reshape(len(rows), description.actions.width)
        if rows[-1] + 1 in self.data.spans[:, 1]:
            applied = applied[:-1]  # an episode's last action is padding
        columns = [
            ("time", self.times),
            *(predicted or [(f"state{i}", values) for i, values in enumerate(self.states.T)]),
            *((f"{name} (measured)", values) for name, values in recorded),
            *zip(description.actions.column_names, applied.T, strict=True),
            *self._bands(predicted),
        ]
        return pd.concat([pd.Series(values, name=name) for name, values in columns], axis=1)

    def _bands(self, predicted: list[tuple[str, np.ndarray]]) -> list[tuple[str, np.ndarray]]:
        """The ends of the band of each sensor, and then each label, in `predicted`."""
        widths = self.model.band_widths(self.times - self.data.time[self.rows[0]], LEVEL)
        keys = [*map(str, self.model.decodable("vector")), "labels"]
        halves = [half for key in keys if key in widths for half in widths[key].T]
        return [
            (f"{name} ({end})", (mean + sign * half).astype(mean.dtype))
            for (name, mean), half in zip(predicted, halves, strict=False)
            for end, sign in (("low", -1), ("high", 1))
        ]

    def save(self, path: StrPath) -> None:
        """Write a .csv, .h5, .gif or .mp4 file."""
        suffix = check_output(path, [*self.model.spec.data_files, *self.data.files])
        if suffix == ".csv":
            table = self.table().rename(columns=_as_text)
            marked = not all(name.isascii() for name in table.columns)  # Excel needs the mark
            with replacing(path, Purpose.FORECAST) as scratch:
                table.to_csv(scratch, index=False, encoding="utf-8-sig" if marked else "utf-8")
        elif suffix in DATASET_SUFFIXES:
            self._dataset().save(path, Purpose.FORECAST)
        else:
            fps = 1 / np.diff(self.data.time[self.rows]).mean()
            films.write_video(path, self._film(path), fps, Purpose.FORECAST)

    def _recorded(self, stream: Stream) -> np.ndarray:
        return self.data.stream_at(stream, self.rows[None, 1:])[0]

    def _dataset(self) -> Trajectories:
        own, rows = self.model.description, self.rows[1:]
        values = self.observations("vector") | self.observations("image")
        streams = tuple(
            stream.model_copy(update={"dtype": str(values[stream.name].dtype)})
            for stream in own.streams
            if stream.name in values
        )
        if not streams:
            streams = (Stream(name="state", kind="vector", shape=self.states.shape[1:]),)
            values = {"state": self.states}
        labels = self.labels()
        description = Description(
            streams=streams, named=own.named, actions=own.actions, labels=own.labels * bool(labels)
        )
        label_rows = np.array(list(labels.values()), float).reshape(len(labels), len(rows)).T
        spans = np.array([[0, len(rows)]])
        return Trajectories(
            description, spans, values, self.data.actions[rows], self.times, label_rows
        )

    def _film(self, path: StrPath) -> np.ndarray:
        """Recorded frames on the left and the forecast on the right, one camera above another."""
        frames = self.observations("image")
        if not frames:
            raise LatentSSMError(
                f"Cannot write {path}: this run has no camera, or was trained without a decoder. "
                "Write a .csv or .h5 file."
            )
        pairs = [
            films.side_by_side(self._recorded(stream), frames[stream.name])
            for stream in self.model.description.streams
            if stream.name in frames
        ]
        width = max(pair.shape[2] for pair in pairs)
        padded = [np.pad(p, ((0, 0), (0, 0), (0, width - p.shape[2]), (0, 0))) for p in pairs]
        return np.concatenate(padded, axis=1)


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{name}" if name.lstrip(" ").startswith(FORMULA_STARTS) else name


def check_output(path: StrPath, sources: Sequence[StrPath]) -> str:
    """The suffix of `path`, once it is known to be a format, and free for a forecast."""
    target = Path(path)
    if target.suffix.lower() not in SUFFIXES:
        raise LatentSSMError(f"{path}: expected a name that ends in one of {', '.join(SUFFIXES)}.")
    check_replaceable(path, Purpose.FORECAST, sources)
    return target.suffix.lower()


@torch.no_grad()
def forecast(
    model: LatentSSM,
    data: Trajectories,
    *,
    episode: int = 0,
    start: int | None = None,
    steps: int | None = None,
) -> Forecast:
    """Fix the state at observation `start` of an episode, then follow the recorded inputs alone.

    By default it starts after one history and goes to the end, or for 200 steps with a camera.
    """
    data = match(model.description, data)
    if not 0 <= episode < len(data):
        raise DataError(f"episode is {episode}; expected 0 to {len(data) - 1}.")
    first, end = data.spans[episode].tolist()
    timing, lag_stride = model.timing, int(windows.strides(model, data[[episode]])[0])
    history = (timing.lags - 1) * lag_stride + 1
    if end - first <= history:
        raise DataError(
            f"Episode {episode} has {end - first} observations; a forecast needs {history + 1}."
        )
    read = without_silences(data[[episode]], model.longest_silence).spans - first
    read = read[read[:, 1] - read[:, 0] > history]
    start = int(read[:1, 0].sum()) + history - 1 if start is None else start
    if not history - 1 <= start < end - first - 1:
        raise DataError(
            f"start is {start}; expected {history - 1} to {end - first - 2}, since the model reads "
            f"{history} observations up to it and episode {episode} has {end - first}."
        )
    now, notes = first + start, []
    for gap in (first + splits.find_gaps(data.time[first:end])).tolist():
        if now - history + 1 < gap <= now + 1:
            raise DataError(
                f"Episode {episode} has a gap in time before observation {gap - first}. "
                f"Give a start of {gap - first + history - 1} or more."
            )
        if now < gap < end:
            end = gap
            notes.append(f"A gap in time ends this stretch after observation {gap - first - 1}.")
    # The discrete predictor knows one step length only.
    stride = lag_stride if model.spec.solver == "discrete" else 1
    most = (end - 1 - now) // stride
    if steps is None:
        filmed = any(stream.kind == "image" for stream in model.description.streams)
        steps = min(most, CAMERA_STEPS * lag_stride // stride) if filmed else most
    if not 1 <= steps <= most:
        raise DataError(f"steps is {steps}; the recorded inputs allow 1 to {most} from there.")

    lags = np.arange(now - history + 1, now + 1, lag_stride)
    shown = data.observations_at(np.arange(lags[0], now + 1)[None]).values()
    lacks_readings(data.description, list(map(torch.from_numpy, shown)), model.longest_silence > 0)
    state = windows.encode(model, data, lags[None]).states[:, 0]
    rows = now + stride * np.arange(steps + 1)
    recorded = windows.recorded_steps(model, data, rows[:1], rows[-1:], stride)
    path = windows.follow(model, state, recorded)
    states = path.states[0].numpy()
    if not (finite := np.isfinite(states).all(1)).all():
        raise LatentSSMError(
            f"The forecast diverges at step {finite.argmin() + 1}. Give fewer steps, or train for "
            "longer."
        )
    seen = divide(model, data[[episode]]).seen
    if ((seen.spans[:, 0] <= rows[-1]) & (seen.spans[:, 1] > rows[1])).any():
        notes.append("The run trained on this stretch, so the forecast is no test of it.")
    notes += filter(None, [beyond_data(model, path.codes, recorded.actions)])
    notes += [effect.sentence for effect in input_effects(model) if not effect.reliable][
        :MOST_NOTES
    ]
    return Forecast(model, data, rows, states, notes, path.codes[0], np.arange(lags[0], now + 1))
