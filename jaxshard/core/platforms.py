"""What the same mathematics is written differently for, by the device that runs it."""

import math
import os
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Traits(NamedTuple):
    """The defaults are an accelerator's."""

    # Its products repack their right side at every call, and are slow with a transposed left.
    repacks_operands: bool = False
    has_16_bit_products: bool = True
    # Fresh memory costs more than elementwise work, since each page of it faults.
    slow_to_allocate: bool = False
    copies_to_update: bool = False  # it fuses a cache's update into the reader, and copies for that
    attention_side: int = 1024  # the longest of a blockwise tile
    shortest_causal_side: int = 1024  # a tile on the diagonal is half wasted
    attention_scores: int = 2**25  # in one tile


_CPU = Traits(
    repacks_operands=True,
    has_16_bit_products=False,
    slow_to_allocate=True,
    copies_to_update=True,
    attention_side=512,
    shortest_causal_side=128,
    attention_scores=2**19,  # so that they stay in the cache
)


def traits_of(platform: str) -> Traits:
    return _CPU if platform == "cpu" else Traits()


def zeros_after(ready: jax.Array, shape: tuple[int, ...], dtype: Any = jnp.float32) -> jax.Array:
    """Zeros to start a loop from, which cannot be made until the floats `ready` are there.

    A CPU makes plain zeros when the program starts, and so holds every layer's at once.
    """
    return jnp.full(shape, (ready.ravel()[:1] > jnp.inf).any(), dtype)


def host_memory() -> float:
    """The bytes that this machine's CPU devices share. Windows does not say."""
    if sys.platform == "win32":
        return math.inf
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def memory_of(device: Any) -> float:
    """Its bytes. A simulated device, or one that is only compiled for, counts as an H100."""
    stats = (
        device.memory_stats()
        if isinstance(device, jax.Device) and device in jax.local_devices()
        else None
    )
    return (stats or {}).get("bytes_limit", 80e9)
