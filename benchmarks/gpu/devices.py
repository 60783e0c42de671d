"""Finds the device for JAX and PyTorch. Call these only in a contender's own process."""

import os
from collections.abc import Callable
from types import ModuleType

import jax

import jaxshard as js
from benchmarks.contest import UnavailableError


def identify() -> Callable[[], tuple[str, str, float | None]]:
    """Returns a function that gives the platform, the device's kind and its nominal FLOP/s."""
    return lambda: (jax.devices()[0].platform, jax.devices()[0].device_kind, js.peak_flops())


def pytorch() -> tuple[ModuleType, str, Callable[[], None]]:
    """Returns `torch`, its device, and a function that waits for that device."""
    try:
        import torch
    except ImportError:
        raise UnavailableError("PyTorch is not installed") from None
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return torch, "cpu", lambda: None
    if not torch.cuda.is_available():
        raise UnavailableError("this PyTorch has no CUDA")
    return torch, "cuda", torch.cuda.synchronize
