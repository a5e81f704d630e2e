"""Choose where tensors live. A device that was asked for is never swapped for another."""

import os

import torch

from latent_ssm.errors import ConfigError


def pick_device(name: str) -> torch.device:
    """`name` is "auto" (CUDA, then MPS, then the CPU) or a torch device such as "cuda:1"."""
    counts = {"cuda": torch.cuda.device_count(), "mps": torch.mps.device_count(), "cpu": 1}
    if name.lower() == "auto":
        name = next(kind for kind, count in counts.items() if count)
    kind, _, number = name.lower().partition(":")
    if kind not in counts or not (number or "0").isdecimal():
        raise ConfigError(f"Unknown device {name!r}; expected auto, cpu, cuda, cuda:N or mps.")
    index = int(number or (os.environ.get("LOCAL_RANK", "0") if kind == "cuda" else 0))
    if index >= counts[kind]:
        raise ConfigError(f"Device {name!r} is not available to this PyTorch. Use cpu or auto.")
    return torch.device(kind, index) if kind == "cuda" else torch.device(kind)
