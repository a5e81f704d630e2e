"""Learn a camera's points, keep those on the machine, and reduce them to its few freedoms."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from scipy.linalg import eigh
from torch import Tensor

from latent_ssm.config import Config
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.errors import DataError
from latent_ssm.identification.painting import PaintingTask
from latent_ssm.identification.quick_forecasts import LEAST_GAIN, Misses, QuickForecasts
from latent_ssm.model.encoders.base import Survey
from latent_ssm.model.encoders.coordinates import SAMPLE, Coordinates, unexplained
from latent_ssm.model.encoders.keypoints import POINTS, KeypointEncoder
from latent_ssm.model.encoders.stabiliser import Stabiliser
from latent_ssm.model.reading import map_rows, pick_rows, random_rows
from latent_ssm.model.spec import Guess
from latent_ssm.model.strides import Strides

FIRST_SHARE, TURNED_SHARE, UPRIGHT_SHARE = 0.08, 0.24, 0.08  # of the budget, round by round
LEARNING_RATE = 5e-3
MOST_COORDINATES = 16
STEADIER = 0.85  # of a typical pixel's change, which alignment may leave
EXPLAINED = 0.7  # of holding still's error, in a forecast from the machine's other points alone
WORTH_A_COORDINATE = 1.25  # the size of a new motion, over that of its forecasts' error


Descend = Callable[[PaintingTask, float, float], None]  # a share of the budget, a learning rate


class Choice(NamedTuple):
    kept: Tensor  # the numbers of the points on the machine
    foreign: Tensor  # and of those that move in ways of which the machine tells nothing
    reason: str


def lengths(misses: Tensor) -> Tensor:
    """[N, 2 K] -> [N, K], in pixels."""
    return misses.unflatten(1, (-1, 2)).norm(dim=2)


def machine_points(points: Tensor, errors: Misses, forecast: QuickForecasts) -> Choice:
    """`errors` are the mean ones, in pixels, of `forecast` from and of `points` [N, K, 2]."""
    moving = errors.holding_still > 0.05 * errors.holding_still.max()
    gain, share = errors.gain * moving, errors.share.where(moving, math.inf)
    if gain.max() > LEAST_GAIN:
        kept, reason = gain > gain.max() / 2, "that the inputs move"
        # A part that is only pushed now and then gains little. So does a point that hops between
        # the machine and a passer-by, but that one misses by far more.
        kept |= (gain > LEAST_GAIN) & (errors.informed < 2 * errors.informed[kept].median())
    else:
        kept, reason = share <= 1.5 * share.min(), "that their own past forecasts best"
    foreign = moving & ~kept
    if foreign.any():
        others = forecast(points[:, kept].flatten(1), points.flatten(1)).mean(lengths)
        kept |= moving & (others.share < EXPLAINED)
        foreign &= others.share > 1 - LEAST_GAIN
    return Choice(
        kept.nonzero()[:, 0], foreign.nonzero()[:, 0], f"{reason}, or that move with those"
    )


def find_freedoms(
    features: Tensor, misses: Tensor, foreign: Tensor, count: int | None
) -> Coordinates:
    """Linear coordinates of `features` [N, K], whose held-out forecasts miss by `misses` [n, K].

    Each is the best-forecast direction in what no smooth function of the earlier ones explains. So
    a swing's height, which follows from its sideways place, gets none. Nor does the pull of a
    passer-by, whose places are `foreign` [N, F]. `count` overrides how many there are.
    """
    features, misses = (features - features.mean(0)).double(), misses.double()
    noise = misses.T @ misses / len(misses)
    noise += 0.3 * noise.diag().mean() * torch.eye(len(noise))
    rows = torch.randperm(len(features))[:SAMPLE]
    passing = (foreign - foreign.mean(0))[rows].double()
    passing = torch.linalg.svd(passing, full_matrices=False)[0][:, :2] * len(rows) ** 0.5
    known, left, found = features[:, :0], features[rows], None
    while known.shape[1] < min(count or MOST_COORDINATES, features.shape[1]):
        direction = torch.from_numpy(eigh(left.T @ left, noise)[1][:, -1])
        new, missed = ((values @ direction).abs().mean() for values in (left, misses))
        if known.shape[1] and new < WORTH_A_COORDINATE * missed:
            found = found or known.shape[1]
            if count is None:
                break
        guess = features @ direction
        guess = guess - known @ (known.T @ guess / len(guess))
        known = torch.column_stack([known, guess / guess.std().clamp(min=1e-12)])
        left = unexplained(features[rows], known[rows], torch.arange(len(rows)))
        if passing.numel():
            left = unexplained(left, torch.cat([known[rows], passing], 1), torch.arange(len(rows)))
    return Coordinates(known.float(), known.float(), torch.tensor(True), found or known.shape[1])


class KeypointSearch:
    """Learns in rounds, so that it can be given up after the first."""

    def __init__(self, sample: Trajectories, config: Config, descend: Descend) -> None:
        self.sample, self.config, self.descend = sample, config, descend
        (self.stream,) = sample.description.streams
        self.encoder = encoder = self._encoder(list(range(POINTS + 1)), stabilised=False)
        rows = random_rows(len(sample.rows), math.prod(encoder.frames.shape), most=256)
        stabiliser = Stabiliser(encoder.frames.shape)
        self.left = stabiliser.fit(pick_rows(sample, sample.rows[rows], encoder.frames))
        if self.left < STEADIER if config.stabilise is None else config.stabilise:
            encoder.stabiliser = stabiliser

        def steadied(observations: list[Tensor]) -> list[Tensor]:
            frames, offsets = encoder.steady(*observations)
            return [(255 * frames.clamp(0, 1)).round().byte(), offsets]

        self.frames, self.offsets = map_rows(sample, steadied)
        shown = self.frames[rows] / 255
        encoder.detector.background = shown.median(0).values
        encoder.detector.contrast = 2 * (shown - encoder.detector.background).std() + 1e-6
        self.task = PaintingTask(encoder.detector, self.frames, Strides(sample, 1.0, 1))
        descend(self.task, FIRST_SHARE, LEARNING_RATE)

    def _encoder(self, kept: list[int], stabilised: bool) -> KeypointEncoder:
        return KeypointEncoder(self.stream, coordinates=1, kept=kept, stabilised=stabilised)

    def points(self) -> Tensor:
        """Every point in every frame of the sample, [N, POINTS + 1, 2]."""
        pairs = zip(self.frames.split(64), self.offsets.split(64), strict=True)
        return torch.cat([self.encoder.points(frames / 255, shift) for frames, shift in pairs])

    def refine(self) -> None:
        self.task.fresh, self.task.turning = False, True
        self.descend(self.task, TURNED_SHARE, LEARNING_RATE)
        self.task.turning = False
        self.descend(self.task, UPRIGHT_SHARE, LEARNING_RATE / 2)

    def survey(self) -> Survey:
        points = self.points()
        if not points.std(0).max() > 1e-3:
            raise DataError(f"Nothing moves in stream {self.stream.name!r}: no point finds a part.")
        forecast = QuickForecasts(self.sample, points.flatten(1))
        errors = forecast(points.flatten(1), points.flatten(1)).mean(lengths)
        kept, foreign, why = machine_points(points, errors, forecast)
        features = points[:, kept].flatten(1)
        misses = QuickForecasts(self.sample, features)(features, features).informed
        freedoms = find_freedoms(
            features, misses, points[:, foreign].flatten(1), self.config.coordinates
        )

        stabilised = self.encoder.stabiliser is not None
        encoder = self._encoder(kept.tolist(), stabilised)
        encoder.detector, encoder.stabiliser = self.encoder.detector, self.encoder.stabiliser
        found = encoder.start_from_any(features, self.sample, self.config, True, freedoms)
        found.settings = {"kept": kept.tolist(), "stabilised": stabilised}
        found.guesses = [
            Guess(
                setting="stabilise",
                choice="yes" if stabilised else "no",
                reason=f"Aligning the frames leaves {self.left:.0%} of a typical pixel's change.",
            ),
            Guess(
                setting="coordinates",
                choice=str(found.coordinates),
                reason=f"They place the {len(kept)} points {why}, as closely as forecasts can.",
            ),
        ]
        return found
