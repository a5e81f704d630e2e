"""Choose a camera's encoder: moments, which cost nothing, or keypoints, which must be learned."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from latent_ssm.config import Config
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.errors import DataError
from latent_ssm.identification.freedoms import episodes_of, find_freedoms
from latent_ssm.identification.keypoints import (
    EXPLAINED,
    TURNED_SHARE,
    UPRIGHT_SHARE,
    Descend,
    KeypointSearch,
    lengths,
    machine_points,
)
from latent_ssm.identification.quick_forecasts import (
    FEWEST_WINDOWS,
    HORIZON,
    LAGS,
    LEAST_GAIN,
    QuickForecasts,
    has_enough_windows,
)
from latent_ssm.model.encoders.base import Anchors, Survey
from latent_ssm.model.encoders.coordinates import SAMPLE, unexplained
from latent_ssm.model.encoders.keypoints import CELL
from latent_ssm.model.encoders.moments import MomentEncoder
from latent_ssm.model.images import ENCODER_PIXELS, Frames
from latent_ssm.model.spec import Guess

LEAST_STEPS, LEAST_MINUTES = 4000, 1.0  # in the budget, for points to find anything in a round
MOST_CHANNELS = 4
WELL_FORECAST = 0.2  # of holding still's error, by a quick forecast
# Errors within this factor are a tie. The rest of the points' training would take as much from the
# time of the dynamics, whose error falls about in proportion to it.
TIE = 1 / (1 - TURNED_SHARE - UPRIGHT_SHARE)


class Comparison(NamedTuple):
    by_points: float  # the error, as a share of holding still's
    by_moments: float
    stray: Tensor  # [Q]: which of the moments' coordinates are not on the machine
    missed: bool  # whether moments forecast poorly, and for want of seeing what points see

    @property
    def favours_points(self) -> bool:
        """A tie goes to moments, the plainer encoder, unless they miss something."""
        return self.by_points < self.by_moments * (TIE if self.missed else 1 / TIE)


def survey_camera(sample: Trajectories, config: Config, descend: Descend) -> tuple[str, Survey]:
    """The kind of encoder for `sample`'s one stream, and its survey."""
    unfit = _why_no_keypoints(sample)
    if config.encoder == "keypoints":
        if unfit:
            raise DataError(f"{unfit} Use the encoder 'moments'.")
        search = KeypointSearch(sample, config, descend)
        search.refine()
        return "keypoints", search.survey()
    found = MomentEncoder.survey(sample, config)
    kind, reason = "moments", unfit or _why_not_try(sample, config, found.codes)
    if not reason:
        search = KeypointSearch(sample, config, descend)
        result = _compare(sample, search.points(), found.codes)
        reason = (
            f"Quick held-out forecasts of the machine's motion keep {result.by_points:.0%} of "
            f"holding still's error from keypoints, and {result.by_moments:.0%} from moments."
        )
        if 1 / TIE < result.by_points / result.by_moments < TIE:
            missed = "some" if result.missed else "little"
            reason += f" That is a tie, and moments miss {missed} of the motion that points show."
        if result.favours_points:
            search.refine()
            kind, found = "keypoints", search.survey()
        elif config.coordinates is None and result.stray.any() and not result.stray.all():
            found = _only(found, ~result.stray)
    found.guesses.insert(0, Guess(setting="encoder", choice=kind, reason=reason))
    return kind, found


def _only(found: Survey, kept: Tensor) -> Survey:
    """The survey of moments, with only the `kept` coordinates."""
    assert found.anchors is not None
    prepared, guess, residuals, trusted = found.anchors
    count = int(kept.sum())
    reason = f"Moments found {len(kept)}. The others follow nothing that the machine explains."
    fewer = Guess(setting="coordinates", choice=str(count), reason=reason)
    return replace(
        found,
        coordinates=count,
        coordinates_found=count,
        codes=found.codes[:, kept],
        calibration=found.calibration | {"head.linear": found.calibration["head.linear"][kept]},
        anchors=Anchors(prepared, guess[:, kept], residuals[:, kept], trusted),
        guesses=[fewer if g.setting == "coordinates" else g for g in found.guesses],
    )


def _why_no_keypoints(sample: Trajectories) -> str:
    channels, *sides = Frames(sample.description.streams[0], ENCODER_PIXELS).shape
    if min(sides) < 4 * CELL or channels > MOST_CHANNELS:
        return f"Keypoints need sides of {4 * CELL} pixels, and at most {MOST_CHANNELS} channels."
    if not has_enough_windows(sample):
        return f"Keypoints need {FEWEST_WINDOWS} stretches of {LAGS + HORIZON} frames to train on."
    return ""


def _why_not_try(sample: Trajectories, config: Config, codes: Tensor) -> str:
    if (config.steps or math.inf) < LEAST_STEPS or (config.minutes or math.inf) < LEAST_MINUTES:
        return f"Keypoints are tried in budgets from {LEAST_MINUTES:g} min and {LEAST_STEPS} steps."
    errors = QuickForecasts(sample, codes)(codes, codes).mean()
    reached = errors.gain > LEAST_GAIN
    if errors.share.max() < WELL_FORECAST and reached.all() == reached.any():
        return (
            f"Quick held-out forecasts of every coordinate keep at most {errors.share.max():.0%} "
            "of holding still's error, so keypoints were not tried."
        )
    return ""


def _compare(sample: Trajectories, points: Tensor, codes: Tensor) -> Comparison:
    """Forecast from `points` [N, K, 2], and from the `codes` [N, Q] of moments.

    Each forecasts what either sees of the machine, so neither is judged on its own ground alone,
    and a passer-by counts for nothing.
    """
    every = points.flatten(1)
    forecast = QuickForecasts(sample, every)
    kept, foreign, _ = machine_points(points, forecast(every, every).mean(lengths), forecast)
    places, passing = points[:, kept].flatten(1), points[:, foreign].flatten(1)
    from_kept = partial(forecast, places)
    freedoms = find_freedoms(places, from_kept, passing, episodes_of(sample), None).guess
    # The clearest freedom sets the horizon. The jitter of a faint one would cut it to a few frames.
    forecast, cut = QuickForecasts(sample, freedoms[:, :1]), freedoms.shape[1]
    targets = torch.cat([freedoms, codes], 1)
    by_points, own = (forecast(signals, targets).mean() for signals in (freedoms, codes))
    unreached = own.gain < LEAST_GAIN / 2
    stray = (by_points.share > EXPLAINED) & unreached & (own.share > WELL_FORECAST)
    logs = torch.stack([by_points.share, own.share]).log()
    grounds = [logs[:, :cut], logs[:, cut:][:, ~stray[cut:]]]
    first, second = torch.stack([x.mean(1) for x in grounds if x.numel()]).mean(0).exp().tolist()
    # Poor forecasts may be the fault of the dynamics, which no other encoder would mend.
    # The points' own jitter in a faint freedom passes for up to a forecast's error.
    unseen = _misplaced(freedoms, codes) / by_points.informed[:cut]
    missed = own.share[:cut].max() > WELL_FORECAST and (unseen[0] > 0.5 or unseen.max() > 1)
    return Comparison(first, second, stray[cut:], bool(missed))


def _misplaced(freedoms: Tensor, codes: Tensor) -> Tensor:
    """[F]: the mean error of `freedoms` [N, F] as a smooth function of `codes` [N, Q]."""
    rows = torch.randperm(len(codes))[:SAMPLE]
    left = unexplained(freedoms[rows].double(), codes[rows].double(), torch.arange(len(rows)))
    return left.abs().mean(0)
