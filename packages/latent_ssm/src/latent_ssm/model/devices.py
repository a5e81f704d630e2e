"""Choose where tensors live. A device that was asked for is never swapped for another."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from latent_ssm.errors import ConfigError


def pick_device(name: str, float64: bool = False) -> torch.device:
    """`name` is "auto" (CUDA, then MPS, then the CPU) or a torch device such as "cuda:1".

    Under torchrun, each process of a machine takes the GPU of its local rank.
    """
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    counts = {"cuda": torch.cuda.device_count(), "mps": torch.mps.device_count(), "cpu": 1}
    suits_mps = not float64 and int(os.environ.get("WORLD_SIZE", "1")) == 1
    if name.lower() == "auto":
        name = next(
            kind for kind, count in counts.items() if count and (suits_mps or kind != "mps")
        )
    kind, _, number = name.lower().partition(":")
    if kind not in counts or not (number or "0").isdecimal():
        raise ConfigError(f"Unknown device {name!r}; expected auto, cpu, cuda, cuda:N or mps.")
    if kind == "cuda" and processes > 1 and (number or 0 < counts[kind] < processes):
        raise ConfigError(
            f"Each of the {processes} processes needs a GPU of its own, and this machine has "
            f"{counts[kind]}. Give the device cuda with no number, and start no more than that."
        )
    index = int(number or (os.environ.get("LOCAL_RANK", "0") if kind == "cuda" else 0))
    if index >= counts[kind]:
        raise ConfigError(f"Device {name!r} is not available to this PyTorch. Use cpu or auto.")
    if kind == "mps" and not suits_mps:
        raise ConfigError(
            "MPS has neither float64, which values far from zero need, nor several processes. "
            "Use cpu or auto."
        )
    return torch.device(kind, index) if kind == "cuda" else torch.device(kind)


def fast_precision(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it. Emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if native else torch.float32


@contextmanager
def full_precision() -> Iterator[None]:
    """No TF32 on CUDA. It keeps three digits, and is PyTorch's default for convolutions."""
    backends = torch.backends.cuda.matmul, torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the CPU's generator and the device's, and give the caller's states back afterwards."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(seed)
        yield
