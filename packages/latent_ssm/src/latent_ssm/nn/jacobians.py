"""Jacobians of a batched function, from one backward pass."""

from collections.abc import Callable

import torch
from torch import Tensor


def with_jacobians(
    function: Callable[..., Tensor], states: Tensor, *others: Tensor
) -> tuple[Tensor, ...]:
    """`function` [B, D] of `states` [B, D] and `others` [B, ...], then each one's Jacobian.

    Row i of a Jacobian [B, D, ...] comes from copy i of the batch. `torch.func` would do the same,
    but takes most of a second to load.
    """
    count, size = states.shape
    with torch.inference_mode(False), torch.enable_grad():
        copies = [
            values.detach().float().repeat_interleave(size, 0).requires_grad_()
            for values in (states, *others)
        ]
        values = function(*copies).view(count, size, size)
        rows = torch.autograd.grad(values.diagonal(0, 1, 2).sum(), copies, materialize_grads=True)
    return values[:, 0].detach(), *(row.unflatten(0, (count, size)) for row in rows)
