"""Reduce what a camera sees of a machine to its few freedoms, by held-out forecasts."""

from collections.abc import Callable

import torch
from scipy.linalg import eigh
from torch import Tensor

from latent_ssm.data.trajectories import Trajectories
from latent_ssm.identification.quick_forecasts import (
    LEAST_GAIN,
    Misses,
    QuickForecasts,
    standardised,
)
from latent_ssm.model.encoders.coordinates import FEATURES, SAMPLE, Coordinates, unexplained

MOST_COORDINATES = 16
WORTH_A_COORDINATE = 1.1  # the size of a new motion over its forecasts' error; noise gives 1
FAINT = 0.05  # of the largest motion
MOVING = 0.25  # of the first coordinate's share of motion within episodes; less is scenery
MOST_REFUSALS = 3
CANDIDATES, TRIED = 12, 4  # patterns, and those mixes of them that the inputs reach most
CLUTTER = 0.1  # of the patterns' variance
NEW = 0.4  # of a pattern's spread, that the known coordinates must leave unexplained
HELPS = 0.98  # of the known coordinates' error; two quick forecasts differ by a hundredth

Forecast = Callable[[Tensor], Misses]  # of targets [N, T]


def _joined(known: Tensor, new: Tensor) -> Tensor:
    """[N, Q + 1], of unit covariance."""
    new = new - known @ (known.T @ new / len(new))
    return torch.column_stack([known, new / new.std().clamp(min=1e-12)])


def episodes_of(sample: Trajectories) -> Tensor:
    """[N]: the number of each row's."""
    return torch.repeat_interleave(torch.from_numpy(sample.lengths))


def _moving(values: Tensor, episodes: Tensor) -> Tensor:
    """`values` [n, K] less each episode's mean. What differs only between episodes is scenery."""
    sums = values.new_zeros(int(episodes.max()) + 1, values.shape[1]).index_add(0, episodes, values)
    return values - sums[episodes] / episodes.bincount()[episodes, None]


def _left(values: Tensor, known: Tensor, passing: Tensor) -> Tensor:
    """What neither the coordinates nor other things explain of `values` [n, K]."""
    some = torch.randperm(len(values))[:SAMPLE]
    left = unexplained(values, known, some)
    return unexplained(left, torch.cat([known, passing], 1), some) if passing.numel() else left


def _foreseen(misses: Misses) -> Tensor:
    """[T]: how much of each target's mean move a forecast accounts for."""
    mean = misses.mean()
    return mean.holding_still - mean.informed


def find_freedoms(
    features: Tensor, forecast: Forecast, foreign: Tensor, episodes: Tensor, count: int | None
) -> Coordinates:
    """Linear coordinates of `features` [N, K], from which `forecast` forecasts any targets.

    Each is the best-forecast direction in what no smooth function of the earlier ones explains. So
    a swing's height, which follows from its sideways place, gets none. Nor does the pull of a
    passer-by, whose places are `foreign` [N, F]. `count` overrides how many there are.
    """
    errors = forecast(features)
    driven = bool(errors.mean().gain.max() > 2 * LEAST_GAIN)
    features, misses = (features - features.mean(0)).double(), errors.informed.double()
    noise = misses.T @ misses / len(misses)
    noise += 0.3 * noise.diag().mean() * torch.eye(len(noise))
    rows = torch.randperm(len(features))[:SAMPLE]
    passing = torch.linalg.svd((foreign - foreign.mean(0)).double(), full_matrices=False)[0]
    passing = passing[:, :2] * len(features) ** 0.5
    known, left, found = features[:, :0], features[rows], None
    largest, farthest, refusals = 0.0, 0.0, 0
    while known.shape[1] < min(count or MOST_COORDINATES, features.shape[1]):
        direction = torch.from_numpy(eigh(left.T @ left, noise)[1][:, -1])
        direction = direction / direction.norm()
        new, missed = (float((values @ direction).abs().mean()) for values in (left, misses))
        guess, largest = features @ direction, max(largest, new)
        # Shadows and blur bend the paths of points a little, and a passer-by may pull them far.
        # Only the inputs tell either from a part of the machine.
        faint, noisy = new < FAINT * largest, new < WORTH_A_COORDINATE * missed
        if known.shape[1] and (noisy or (faint and not driven) or refusals == MOST_REFUSALS):
            found = found or known.shape[1]
            if count is None:
                break
        elif known.shape[1]:
            first, last = (
                _moving(x, episodes[rows]).std() / x.std()
                for x in (known[rows, :1], left @ direction[:, None])
            )
            scenery = last < MOVING * first
            if scenery or not driven or faint or foreign.numel():
                own = _left(guess[:, None], known, passing)
                if driven:
                    least = LEAST_GAIN if faint else LEAST_GAIN / 2
                    refused = forecast(standardised(own)).mean().gain < least
                else:  # a drift of the light is large only in the long run
                    refused = scenery or _foreseen(forecast(own.float())) < FAINT * farthest
                if refused:
                    passing, refusals = torch.cat([passing, standardised(own)], 1), refusals + 1
                    left = _left(features[rows], known[rows], passing[rows])
                    continue
        else:
            farthest = float((errors.holding_still.double() @ direction).abs().mean())
        known = _joined(known, guess)
        left = _left(features[rows], known[rows], passing[rows])
    return Coordinates(known.float(), known.float(), torch.tensor(True), found or known.shape[1])


def one_more_if_it_helps(
    sample: Trajectories, found: Coordinates, find: Callable[[int], Coordinates]
) -> Coordinates:
    """A link that seldom goes over the top has a second coordinate that is small on average.

    Without it, the first is ambiguous. `find` gives a number of coordinates.
    """
    if found.found >= MOST_COORDINATES:
        return found
    more, forecast = find(found.found + 1), QuickForecasts(sample, found.guess)
    without, with_ = (forecast(x.guess, found.guess).mean().typical_share for x in (found, more))
    return more._replace(found=more.guess.shape[1]) if with_ < (1 - LEAST_GAIN) * without else found


def further_freedoms(
    sample: Trajectories, known: Tensor, patterns: Tensor, most: int = MOST_COORDINATES
) -> tuple[Tensor, bool]:
    """The coordinates `known` [N, Q], and then any of the picture's `patterns` [N, K] that help.

    Such is the horizon, where the camera rides on the machine: no point can be put on it.
    Also tells whether the patterns show much that `known` does not explain.
    """
    patterns = (patterns - patterns.mean(0))[:, :FEATURES].double()
    rows = torch.randperm(len(known))[:SAMPLE]
    left = unexplained(patterns[rows], known[rows].double(), torch.arange(len(rows)))
    cluttered = bool(left.var(0).sum() > CLUTTER * patterns.var(0).sum())
    left, room = _moving(left, episodes_of(sample)[rows]), most - known.shape[1]
    directions = torch.linalg.eigh(left.T @ left)[1].flip(1)[:, :CANDIDATES]
    directions = directions[:, (left @ directions).std(0) > NEW * (patterns @ directions).std(0)]
    if not (cluttered and directions.numel() and room > 0 and sample.description.actions.size):
        return known, cluttered
    forecast, candidates = QuickForecasts(sample, known), standardised(patterns @ directions)
    informed, blind, _ = forecast(torch.cat([known, candidates], 1), candidates)
    floor = 0.01 * blind.square().sum(0).diag() + 1e-6 * torch.eye(blind.shape[1])
    left_over, mixes = eigh(informed.T @ informed + floor, blind.T @ blind + floor)
    reached = (candidates @ torch.from_numpy(mixes[:, left_over < 1 - LEAST_GAIN])).T
    found, best = known, forecast(known, known).mean().typical_share
    for candidate in reached[: min(TRIED, room)]:
        more = _joined(found, candidate)
        if (error := forecast(more, known).mean().typical_share) < HELPS * best:
            found, best = more, error
    return found, cluttered
