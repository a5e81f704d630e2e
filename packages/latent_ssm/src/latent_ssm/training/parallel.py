"""Training in several processes under torchrun. With one process, all of this does nothing.

Every process draws the same batch and works on its own rows of it. The rows' results are joined
before any statistic is taken, so the loss, and the summed gradient, are those of one process.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Join the group that torchrun's variables describe, unless the caller has done so."""
    joins = int(os.environ.get("WORLD_SIZE", "1")) > 1 and size() == 1
    if joins:
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        if joins:
            dist.destroy_process_group()


def size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if size() > 1 else 0


def own_rows(rows: Tensor) -> Tensor:
    """This process's equal part of a batch."""
    count = max(1, len(rows) // size())
    return rows.roll(-rank() * count)[:count] if size() > 1 else rows


def joined(rows: Tensor) -> Tensor:
    """Every process's rows in order. The gradient flows to this one's alone."""
    if size() == 1:
        return rows
    parts = [torch.empty_like(rows, memory_format=torch.contiguous_format) for _ in range(size())]
    dist.all_gather(parts, rows.detach().contiguous())
    parts[rank()] = rows
    return torch.cat(parts)


def summed(gradients: Sequence[Tensor]) -> Sequence[Tensor]:
    if size() == 1:
        return gradients
    flat = torch.cat([gradient.flatten() for gradient in gradients])
    dist.all_reduce(flat)
    parts = flat.split([gradient.numel() for gradient in gradients])
    return [part.view(g.shape) for part, g in zip(parts, gradients, strict=True)]


def largest(*values: float) -> list[float]:
    """The largest of each value over the processes: one clock, and one verdict, for them all."""
    if size() == 1:
        return list(values)
    shared = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return list(shared.tolist())


def copy_from_first(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors if size() > 1 else ():
        shared = tensor.detach().contiguous()
        dist.broadcast(shared, 0)
        tensor.detach().copy_(shared)
