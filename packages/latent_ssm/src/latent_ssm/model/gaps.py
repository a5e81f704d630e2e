"""Windows [B, n, Q] in which some readings are missing, as NaN."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def _or(values: Tensor, otherwise: Tensor | float) -> Tensor:
    return torch.where(values.isnan(), otherwise, values)


def _later(values: Tensor, rows: int) -> Tensor:
    return pad(values[..., :-rows, :], (0, 0, rows, 0), value=torch.nan)


def _held(values: Tensor) -> Tensor:
    """With each NaN replaced by the latest number before it, in operators that export."""
    for doubling in range((values.shape[-2] - 1).bit_length()):
        values = _or(values, _later(values, 2**doubling))
    return values


def _with_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    """[2, B, n, Q]: each reading and its row, or NaN. And all the rows, [n, 1]."""
    rows = torch.arange(values.shape[1], device=values.device, dtype=values.dtype)[:, None]
    return torch.stack([values, torch.where(values.isnan(), torch.nan, rows)]), rows


def latest(values: Tensor, reach: Tensor | int) -> Tensor:
    """Each row's latest readings, if they are under `reach` rows old.

    Rows that are a stride apart then show every reading of a slow sensor, once.
    """
    readings, rows = _with_rows(values)
    held, taken = _held(readings)
    return torch.where(rows - taken < reach, held, torch.nan)


def last_readings(values: Tensor) -> Tensor:
    """[B, 1, Q], or 0 for a sensor that has none."""
    return _or(_held(values)[:, -1:], 0)


def bridged(values: Tensor) -> Tensor:
    """With straight lines between readings, and one step of a sensor's own beyond its last."""
    readings, rows = _with_rows(values)
    before, after = _held(readings), _held(readings.flip(2)).flip(2)
    earlier = _held(torch.where(readings.isnan(), torch.nan, _later(before, 1)))
    end = _or(_or(after, before), 0)
    (first, start), (last, stop) = _or(torch.where(after.isnan(), earlier, before), end), end
    return first + ((rows - start) / (stop - start).clamp(min=1)).clamp(max=2) * (last - first)


def mean_of_known(values: Tensor, known: Tensor, dims: int | tuple[int, ...]) -> Tensor:
    """It is 0 where nothing is known."""
    return torch.where(known, values, 0).sum(dims) / known.sum(dims).clamp(min=1)


def variance_of_known(values: Tensor) -> Tensor:
    """[Q], of `values` [N, Q]."""
    known = ~values.isnan()
    centred = torch.where(known, values, 0) - mean_of_known(values, known, 0)
    return mean_of_known(centred.square(), known, 0)
