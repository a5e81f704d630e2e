"""Learn a camera's points, keep those on the machine, and start an encoder from them."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from latent_ssm.config import Config
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.errors import DataError
from latent_ssm.identification.freedoms import (
    MOST_COORDINATES,
    episodes_of,
    find_freedoms,
    further_freedoms,
    one_more_if_it_helps,
)
from latent_ssm.identification.painting import PaintingTask
from latent_ssm.identification.quick_forecasts import LEAST_GAIN, Misses, QuickForecasts
from latent_ssm.model.encoders.base import Survey
from latent_ssm.model.encoders.coordinates import Coordinates
from latent_ssm.model.encoders.keypoints import MOMENT_PIXELS, POINTS, KeypointEncoder
from latent_ssm.model.encoders.moments import Moments
from latent_ssm.model.encoders.stabiliser import Stabiliser
from latent_ssm.model.reading import map_rows, pick_rows, random_rows
from latent_ssm.model.spec import Guess
from latent_ssm.model.strides import Strides

FIRST_SHARE, TURNED_SHARE, UPRIGHT_SHARE = 0.08, 0.2, 0.06  # of the budget, round by round
LEARNING_RATE = 5e-3
STEADIER = 0.85  # of a typical pixel's change, which alignment may leave
EXPLAINED = 0.7  # of holding still's error, in a forecast from the machine's other points alone
MOST_MOMENTS = 96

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
        passer_by = (moving & (gain < LEAST_GAIN / 2)).any()
        hops = passer_by & (errors.informed > 2 * errors.informed[kept].median())
        kept |= (gain > LEAST_GAIN) & ~hops
    else:
        kept, reason = share <= 1.5 * share.min(), "that their own past forecasts best"
    foreign = moving & ~kept
    if foreign.any():
        others = forecast(points[:, kept].flatten(1), points.flatten(1)).mean(lengths)
        kept |= moving & (others.share < EXPLAINED)
        foreign &= others.share > 1 - LEAST_GAIN
        foreign &= errors.holding_still > errors.holding_still[kept].median() / 4  # not idle
    return Choice(
        kept.nonzero()[:, 0], foreign.nonzero()[:, 0], f"{reason}, or that move with those"
    )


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

    def _encoder(self, kept: list[int], stabilised: bool, moments: int = 0) -> KeypointEncoder:
        return KeypointEncoder(
            self.stream, coordinates=1, kept=kept, stabilised=stabilised, moments=moments
        )

    def points(self) -> Tensor:
        """Every point in every frame of the sample, [N, POINTS + 1, 2]."""
        return self._of_frames(self.encoder.points, POINTS + 1, 2)

    def _of_frames(self, work: Callable[[Tensor, Tensor], Tensor], *shape: int) -> Tensor:
        """[N, *shape]: `work` on every steadied frame and its shift."""
        # Small results kept in a list would stop the heap from reusing the space between them.
        results = torch.empty(len(self.frames), *shape)
        for rows in torch.arange(len(results)).split(64):
            results[rows] = work(self.frames[rows] / 255, self.offsets[rows])
        return results

    def refine(self) -> None:
        self.task.fresh = False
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
        from_kept = partial(QuickForecasts(self.sample, features), features)
        count, size = self.config.coordinates, min(MOST_MOMENTS, len(points) // 16)
        passing = points[:, foreign].flatten(1)
        find = partial(find_freedoms, features, from_kept, passing, episodes_of(self.sample))
        freedoms = find(count)
        if self.sample.description.actions.size and not (count or len(foreign)):
            freedoms = one_more_if_it_helps(self.sample, freedoms, find)
        reason = f"They place the {len(kept)} points {why}, as closely as forecasts can."

        moments = Moments(self.encoder.frames.shape, size)
        moments.fit(self.frames[random_rows(len(points), self.frames[0].numel())] / 255)
        values = self._of_frames(lambda frames, _: moments(frames), size)
        most = 0 if count or len(foreign) else MOST_COORDINATES  # a passer-by is in every moment
        patterns = values * moments.strength
        guess, cluttered = further_freedoms(self.sample, freedoms.guess, patterns, most)
        if further := guess.shape[1] - freedoms.guess.shape[1]:
            freedoms = Coordinates(guess, guess, freedoms.trusted, guess.shape[1])
            reason += f" Patterns in the picture that improve those forecasts add {further}."

        stabilised = self.encoder.stabiliser is not None
        size = size if further or not cluttered else 0
        encoder = self._encoder(kept.tolist(), stabilised, size)
        encoder.detector, encoder.stabiliser = self.encoder.detector, self.encoder.stabiliser
        if size:
            encoder.moments, features = moments, torch.cat([features, MOMENT_PIXELS * values], 1)
        found = encoder.start_from_any(features, self.sample, self.config, True, freedoms)
        found.settings = {"kept": kept.tolist(), "stabilised": stabilised, "moments": size}
        found.guesses = [
            Guess(
                setting="stabilise",
                choice="yes" if stabilised else "no",
                reason=f"Aligning the frames leaves {self.left:.0%} of a typical pixel's change.",
            ),
            Guess(setting="coordinates", choice=str(found.coordinates), reason=reason),
        ]
        return found
