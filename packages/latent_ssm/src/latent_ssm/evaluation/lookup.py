"""Judge coordinates by the observations that share them, which needs no decoder."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from latent_ssm.data.trajectories import Trajectories
from latent_ssm.evaluation import windows
from latent_ssm.evaluation.curves import thumbnails, unit_range, vector_curve
from latent_ssm.evaluation.results import ErrorCurve
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.calibration import Columns
from latent_ssm.model.gaps import bridged

ENTRIES = 2048
FEWEST_MATCHES = 50


@dataclass(frozen=True)
class LookupTable:
    """The observations of a sample, shrunk, beside their coordinates."""

    rows: np.ndarray  # [B, H + 1]
    codes: Tensor  # [B, H + 1, Q]
    thumbnails: Tensor  # [B, H + 1, F]


def make_table(model: LatentSSM, data: Trajectories, sample: windows.Encoded) -> LookupTable:
    """Of the streams whose coordinates were learned."""
    columns = []
    for index in model.learned_streams:
        stream, parts = model.description.streams[index], []
        for chunk in windows.chunks(model, sample.rows):
            given = unit_range(data.stream_at(stream, sample.rows[chunk]))
            if stream.kind == "image":
                values = thumbnails(given).flatten(2).flatten(0, 1)
                parts.append(values - values.mean(1, keepdim=True))  # lighting is no state
            else:
                readings = torch.from_numpy(given).flatten(0, 1).to(model.device)
                parts.append(_scaling_of(model, index)(readings).cpu())
        columns.append(torch.cat(parts))
    return LookupTable(
        sample.rows, bridged(sample.codes), torch.cat(columns, 1).unflatten(0, sample.rows.shape)
    )


def _scaling_of(model: LatentSSM, stream: int) -> Columns:
    """The encoder's own, so that samples of different data compare."""
    scalings = [part for part in model.encoders.modules() if isinstance(part, Columns)]
    return scalings[sum(other.kind == "vector" for other in model.description.streams[:stream])]


def _nearest(
    table: LookupTable,
    codes: Tensor,
    low: np.ndarray,
    high: np.ndarray,
    within: np.ndarray | None = None,
) -> tuple[Tensor, Tensor]:
    """The distance [B, n] and thumbnail [B, n, F] of the entry nearest to each of `codes`.

    Window b may not use the rows `low[b]` to `high[b]`, nor any outside `within[b]`.
    """
    rows, firsts = np.unique(table.rows, return_index=True)
    kept = slice(None, None, -(-len(rows) // ENTRIES))
    rows, firsts = rows[kept], firsts[kept].copy()
    barred = (rows >= low[:, None]) & (rows <= high[:, None])
    if within is not None:
        barred |= (rows < within[:, :1]) | (rows >= within[:, 1:])
    entries = table.codes.flatten(0, 1)[firsts]
    found = [
        torch.cdist(queries, entries).masked_fill(mask, torch.inf).min(1)
        for queries, mask in zip(codes.nan_to_num(1e6), torch.from_numpy(barred), strict=True)
    ]
    distances, places = (torch.stack(parts) for parts in zip(*found, strict=True))
    return distances, table.thumbnails.flatten(0, 1)[firsts][places]


def lookup_curve(
    scored: LookupTable, reference: LookupTable, forecast_codes: Tensor
) -> ErrorCurve | None:
    """The error when each forecast is shown by the nearest observation from outside its window."""
    distances, found = _nearest(reference, forecast_codes, scored.rows[:, 0], scored.rows[:, -1])
    if not distances.isfinite().all():
        return None
    return vector_curve("nearest observation", "lookup", scored.thumbnails.numpy(), found.numpy())


def unexplained_share(model: LatentSSM, data: Trajectories, table: LookupTable) -> float | None:
    """The share of the observations' variance that is left between those of equal coordinates."""
    within = None
    if any(encoder.masks_background for encoder in model.each_encoder):
        spans = data.spans[np.argsort(data.spans[:, 0])]  # backgrounds differ between stretches
        within = spans[np.searchsorted(spans[:, 0], table.rows[:, 0], side="right") - 1]
    length = table.rows[:, -1] - table.rows[:, 0]
    low, high = table.rows[:, 0] - length, table.rows[:, -1] + length
    distances, found = _nearest(table, table.codes, low, high, within)
    close = distances <= 0.1 * table.codes.var((0, 1), correction=0).sum().sqrt()
    variance = float(table.thumbnails.var((0, 1), correction=0).mean())
    if close.sum() < FEWEST_MATCHES or not variance > 0:
        return None
    return float((found[close] - table.thumbnails[close]).square().mean() / (2 * variance))
