"""The device as JAX and as PyTorch find it. Only a contender's process may ask."""

import os
from collections.abc import Callable
from typing import Any

import jax

from benchmarks.contest import UnavailableError


def platform_and_kind() -> Callable[[], tuple[str, str]]:
    return lambda: (jax.devices()[0].platform, jax.devices()[0].device_kind)


def pytorch() -> tuple[Any, str, Callable[[], None]]:
    """The module, its device, and a function that waits for that device."""
    try:
        import torch
    except ImportError:
        raise UnavailableError("PyTorch is not installed") from None
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return torch, "cpu", lambda: None
    if not torch.cuda.is_available():
        raise UnavailableError("this PyTorch has no CUDA")
    return torch, "cuda", torch.cuda.synchronize
