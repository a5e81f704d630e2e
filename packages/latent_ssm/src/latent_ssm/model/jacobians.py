"""Jacobians of a batched function, from one backward pass."""

from collections.abc import Callable

import torch
from torch import Tensor


def with_jacobians(
    function: Callable[..., Tensor], states: Tensor, *others: Tensor, wanted: int
) -> tuple[Tensor, ...]:
    """`function` [B, D] of `states` [B, D] and `others` [B, ...], then `wanted` Jacobians.

    They are those of the first arguments. Row i of each [B, D, ...] comes from copy i of the batch.
    `torch.func` would do the same, but takes most of a second to load.
    """
    count, size = states.shape
    with torch.inference_mode(False), torch.enable_grad():
        copies = [
            values.detach().repeat_interleave(size, 0) for values in (states.float(), *others)
        ]
        varied = [copy.requires_grad_() for copy in copies[:wanted]]
        values = function(*copies).view(count, size, size)
        rows = torch.autograd.grad(values.diagonal(0, 1, 2).sum(), varied, materialize_grads=True)
    return values[:, 0].detach(), *(row.unflatten(0, (count, size)) for row in rows)
