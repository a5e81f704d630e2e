"""Error bands around a forecast, from a table of its errors by level and by time ahead."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy.interpolate import make_interp_spline
from scipy.special import erfinv
from torch import Tensor

from latent_ssm.errors import DataError
from latent_ssm.model.arguments import Values
from latent_ssm.model.network import Network

LEVELS = (0.0, 0.25, 0.5, 0.68, 0.8, 0.9, 0.95, 0.99)  # of the table's quantiles
HORIZONS = 16
STEEPEST = 1.5  # the power of time at which the error of a twice integrated noise grows


@dataclass(frozen=True)
class Band:
    """A forecast and the ends of its band, each as `predict` gives it. Labels' are [B, H]."""

    mean: Values
    low: Values
    high: Values
    labels: dict[str, "Band"] = field(default_factory=dict)


def half_widths(
    table: np.ndarray, horizons: np.ndarray, seconds: np.ndarray, level: float
) -> np.ndarray:
    """[..., n] at `seconds` [...] ahead, from a `table` [LEVELS, HORIZONS, n] at `horizons`."""
    if not 0 < level < 1:
        raise DataError(f"level is {level}; expected a share between 0 and 1, such as 0.9.")
    # On this axis Gaussian quantiles lie on a line, which so continues beyond the table.
    widths = make_interp_spline(erfinv(LEVELS), table, k=1)(erfinv(level))
    earlier = min(np.searchsorted(horizons, horizons[-1] / 3), np.argmax(horizons) - 1)
    powers = np.zeros(table.shape[2])
    if earlier >= 0:
        growth = np.log((widths[-1] + 1e-30) / (widths[earlier] + 1e-30))
        powers = (growth / np.log(horizons[-1] / horizons[earlier])).clip(0, STEEPEST)
    within = np.stack([np.interp(seconds, horizons, column) for column in widths.T], -1)
    return np.asarray(within * np.maximum(seconds / horizons[-1], 1)[..., None] ** powers)


def around(mean: Tensor, widths: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
    half = torch.from_numpy(widths).to(mean)
    return mean, mean - half, mean + half


def of_streams(
    model: Network, codes: Tensor, widths: dict[str, np.ndarray], decode: Callable[[Tensor], Values]
) -> dict[str, tuple[Tensor, Tensor, Tensor]]:
    """The mean, low and high of each stream, for coordinates [B, H, Q].

    A camera's band is the envelope of its frames with each coordinate at either end of its own.
    """

    def decoded(values: Tensor, name: str) -> Tensor:
        found = decode(values)
        return torch.as_tensor(found[name] if model.description.named else found)

    ends = {}
    for index, stream in enumerate(model.description.streams):
        mean = low = high = decoded(codes, stream.name)
        if stream.kind == "vector":
            ends[stream.name] = around(mean, widths[str(index)])
            continue
        axes = torch.eye(codes.shape[-1]).to(codes)[model.coordinates_of(index)]
        for axis, half in zip(axes, torch.from_numpy(widths[str(index)]).unbind(-1), strict=True):
            for sign in (-1, 1):
                frames = decoded(codes + sign * half.to(codes)[..., None] * axis, stream.name)
                low, high = low.minimum(frames), high.maximum(frames)
        ends[stream.name] = mean, low, high
    return ends
