"""How the platforms differ, for code that picks the faster of two equal forms."""

import dataclasses
import math
import os
import sys
import types
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

_H100_BYTES = 80e9


class Traits(NamedTuple):
    """A platform's performance traits. The defaults are an accelerator's."""

    # Matrix products repack their right operand at every call, and are slow with a transposed left.
    repacks_operands: bool = False
    has_16_bit_products: bool = True
    # Fresh memory costs more than elementwise work, since each page of it faults.
    slow_to_allocate: bool = False
    copies_to_update: bool = False  # updating a KV cache and then reading it copies the cache
    overlaps_collectives: bool = True  # the scheduler starts one just early enough to hide it
    transposes_to_gather: bool = False  # collectives run along the outermost axis in memory
    takes_layout_hints: bool = True  # a TPU's compiler orders the axes in memory to fit its tiles
    sums_together: bool = True  # several sums over the same rows cost about as much as one
    autotunes: bool = True  # the compiler may run kernels on the device, to choose among them
    attention_side: int = 1024  # the longest side of a tile in blockwise attention
    shortest_causal_side: int = 1024  # a causal tile on the diagonal is half wasted
    attention_scores: int = 2**25  # the most scores in one tile
    paged_rows: int = 2**30  # how many rows of a paged cache XLA attends for at a time
    page_size: int = 32  # tokens
    # The engine compiles a program for each of these: the rows of a shard that decode together,
    # and the pages of prompts that it reads together.
    decode_rows: tuple[int, ...] = (8, 32, 128, 256)
    prompt_pages: tuple[int, ...] = (8, 32, 128)


_CPU = Traits(
    repacks_operands=True,
    has_16_bit_products=False,
    slow_to_allocate=True,
    copies_to_update=True,
    overlaps_collectives=False,
    sums_together=False,
    autotunes=False,
    shortest_causal_side=128,
    attention_scores=2**20,  # they stay in the cache, and XLA shares their products among cores
    paged_rows=4,
    page_size=16,
    decode_rows=(1, 8, 16, 32, 64),
    prompt_pages=(4, 24),
)
_GPU, _TPU = Traits(transposes_to_gather=True), Traits(takes_layout_hints=False)


@dataclasses.dataclass(frozen=True)
class AbsentTpu:
    """Stands in for the device of an `AbstractMesh` that describes a TPU, where there is none."""

    device_kind: str
    platform = "tpu"
    client = types.SimpleNamespace(runtime_type="compile_only")


def traits_of(platform: str) -> Traits:
    return {"cpu": _CPU, "gpu": _GPU, "tpu": _TPU}.get(platform, Traits())


def zeros_after(
    ready: jax.Array, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32
) -> jax.Array:
    """Zeros that depend on the float array `ready`, for a loop's initial value.

    XLA's CPU runtime makes plain zeros when the program starts, so it would hold those of all
    layers at once.
    """
    return jnp.full(shape, (ready.ravel()[:1] > jnp.inf).any(), dtype)


def host_memory() -> float:
    """This machine's memory in bytes. It counts as unlimited on Windows, which has no `sysconf`."""
    if sys.platform == "win32":
        return math.inf
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def memory_of(device: jax.Device | None) -> float:
    """A device's memory in bytes. A simulated or compile-only device counts as an H100."""
    if isinstance(device, jax.Device) and device in jax.local_devices():
        return (device.memory_stats() or {}).get("bytes_limit", _H100_BYTES)
    return _H100_BYTES


def free_memory(device: jax.Device) -> float:
    """The bytes that a device has left. A CPU's devices share a quarter of the host's memory."""
    if device.platform == "cpu":
        return min(host_memory(), _H100_BYTES) / 4 / jax.local_device_count("cpu")
    stats = (device.memory_stats() if device in jax.local_devices() else None) or {}
    return memory_of(device) - stats.get("bytes_in_use", 0)
