"""Running a layer stack over a cache, layer by layer.

On a pipeline mesh the weights stay where they are stored, and all stages share each product.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool

from jaxshard.core.annotations import Hidden
from jaxshard.core.platforms import host_memory, memory_of
from jaxshard.core.trees import jit_arrays
from jaxshard.kernels.attention.backends import target_device
from jaxshard.kernels.attention.masks import HIDDEN
from jaxshard.layers import dropout
from jaxshard.layers.attention import Attention
from jaxshard.layers.cache import KVCache, LayerCache
from jaxshard.layers.contract import Sums
from jaxshard.layers.embedding import VocabParallelEmbedding
from jaxshard.layers.linear import Projection, own_layers
from jaxshard.stack.layer_stack import LayerStack
from jaxshard.stack.slots import RunConfig, run_slots


@jit_arrays
def empty_cache(stack: LayerStack, batch_size: int, capacity: int) -> KVCache:
    if min(batch_size, capacity) < 1:
        raise ValueError(f"A cache of {batch_size} rows and {capacity} tokens holds nothing.")
    check_cache_fits(stack, batch_size, capacity, "Ask for fewer rows, or a smaller capacity.")
    shapes = [_entries(layer, batch_size, capacity) for layer in stack]
    keys, values = (tuple(jnp.zeros(*each) for each in shapes) for _ in "kv")
    order = jnp.full((batch_size, capacity), HIDDEN, jnp.int32)
    return KVCache(keys, values, order, jnp.zeros((), jnp.int32)).pinned(stack.layout)


def _entries(layer: nnx.Module, rows: int, capacity: int) -> tuple[tuple[int, ...], Any]:
    """The shape and type of a layer's keys, and of its values."""
    if not isinstance(attention := getattr(layer, "attention", None), Attention):
        raise ValueError(
            f"A cache serves layers that hold a js.layers.Attention as `attention`, and "
            f"{type(layer).__name__} does not."
        )
    heads = attention.head_plan.padded_kv_heads * attention.head_plan.copies
    return (rows, heads, capacity, attention.head_dim), jnp.dtype(attention.dtype)


def check_cache_fits(stack: LayerStack, rows: int, capacity: int, cure: str) -> None:
    """Refuses a cache that is larger than the memory, even if split as well as the mesh allows."""
    layout, device = stack.layout, target_device(stack.layout)
    shapes = (_entries(layer, rows, capacity) for layer in stack)
    needed = sum(2 * math.prod(shape) * dtype.itemsize for shape, dtype in shapes)
    if device.platform == "cpu":
        room = host_memory() * jax.process_count()
    else:
        shards = layout.count(layout.dividing("batch", rows)) * layout.size("heads")
        room = memory_of(device) * shards * layout.size("layers")
    if needed > room:
        raise ValueError(
            f"A cache for {rows} rows of {capacity:,} tokens takes {needed / 1e9:,.0f} GB, which "
            f"does not fit in {room / 1e9:,.0f} GB of memory. {cure}"
        )


def cast_once(model: Any) -> Any:
    """Puts a copy's matrices in the compute type, so that no token pays for the cast."""
    for part in own_layers(model):
        if isinstance(part, Projection | VocabParallelEmbedding):
            matrix = part.kernel if isinstance(part, Projection) else part.embedding
            if matrix.dtype.itemsize > jnp.dtype(part.dtype).itemsize:
                matrix.set_value(matrix.get_value().astype(part.dtype))
    return model


def run_cached(
    stack: LayerStack,
    hidden: Hidden,
    cache: KVCache,
    real: Bool[Array, "batch length"],
    **arguments: Any,
) -> tuple[Hidden, KVCache, Sums]:
    """Runs new tokens through the layers and into the cache. `real` is false for padding."""
    order, memory, slots = cache.order_of(real), cache.memory, stack.each_slot()
    written = jnp.where(real, order, HIDDEN)
    all_order = lax.dynamic_update_slice_in_dim(cache.order, written, cache.length, 1)
    for index, (slot, held) in enumerate(zip(slots, cache.layers, strict=True)):
        slot.arguments["cache"] = LayerCache(*held, cache.length, all_order, order)
        if memory is not None:
            slot.arguments["cached"] = (memory.keys[index], memory.values[index])
    run_config = RunConfig(stack.layout, policy=None, scanned=False)
    hidden, sums, gathered = run_slots([slots], hidden, ((), arguments), run_config)
    stack.keep_states([each.state for each in gathered])
    dropout.advance(stack)
    keys, values = zip(*(each.extra[:2] for each in gathered), strict=True)
    length = cache.length + real.shape[1]
    hidden = jnp.where(length > cache.capacity, jnp.nan, hidden)  # under jit nothing can raise
    return hidden, KVCache(keys, values, all_order, length, memory).pinned(stack.layout), sums
