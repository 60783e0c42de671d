"""Running a layer stack over a cache: scanned, down a pipeline, or layer by layer."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jaxshard.attention.terms import HIDDEN
from jaxshard.layers import dropout
from jaxshard.layers.cache import KVCache, LayerCache
from jaxshard.layers.contract import LayerResult
from jaxshard.layers.stack import LayerStack
from jaxshard.trees import jit_arrays


class Unstacked(nnx.Module):
    """A stack with each layer's weights in arrays of their own, for decoding on a CPU.

    There, reading a layer out of stacked weights copies it at every token, which is two to three
    times slower. These arrays share the stack's memory. The cache has a tuple of arrays by layer.
    """

    def __init__(self, stack: LayerStack) -> None:
        self.layout, self.per_layer = stack.layout, stack.per_layer
        leaves, tree = jax.tree.flatten(stack.layers)
        by_layer = zip(*map(_views_by_layer, leaves), strict=True)
        self.layers = nnx.List([jax.tree.unflatten(tree, own) for own in by_layer])


def _views_by_layer(stacked: Any) -> list[jax.Array]:
    """By way of NumPy, which on a CPU copies nothing in either direction."""
    stacked = jnp.asarray(stacked)
    sharding, shards = stacked.sharding, stacked.addressable_shards
    if isinstance(sharding, jax.NamedSharding) and not any(sharding.spec[:1]):
        sharding = sharding.update(spec=jax.P(*sharding.spec[1:]))
    elif len(sharding.device_set) > 1:  # placed by the user, in a way of their own
        return list(stacked)
    parts = [jax.device_put(list(np.asarray(shard.data)), shard.device) for shard in shards]
    return [
        jax.make_array_from_single_device_arrays(stacked.shape[1:], sharding, own)
        for own in zip(*parts, strict=True)
    ]


def empty_cache(stack: LayerStack, batch_size: int, capacity: int) -> KVCache:
    if min(batch_size, capacity) < 1:
        raise ValueError(f"A cache of {batch_size} rows and {capacity} tokens holds nothing.")
    return _empty(stack, batch_size, capacity)


_empty = jit_arrays(KVCache.empty)


def run_cached(
    stack: LayerStack | Unstacked,
    hidden: jax.Array,
    cache: KVCache,
    real: jax.Array,
    **arguments: Any,
) -> tuple[jax.Array, KVCache]:
    """Runs new tokens through the layers and into the cache. `real` is false for padding."""
    order = cache.order_of(real)
    all_order = lax.dynamic_update_slice(
        cache.order, jnp.where(real, order, HIDDEN), (0, cache.length)
    )
    view = LayerCache(cache.keys, cache.values, 0, cache.length, all_order, order)
    memory = cache.memory
    if isinstance(stack, Unstacked):
        hidden, keys, values = _unrolled(stack, hidden, view, memory, arguments)
    else:
        run = _scanned if stack.stages == 1 else _pipelined
        layers, settings, filled = stack.scanned_inputs()
        own: Any = {name: values[:, 0] for name, values in settings.items()}
        own |= {} if memory is None else {"remembered": memory[:2]}
        hidden, keys, values = run(stack, (layers, own, filled), hidden, view, arguments)
        dropout.advance(stack)
    length = cache.length + real.shape[1]
    hidden = jnp.where(length > cache.capacity, jnp.nan, hidden)  # under jit nothing can raise
    return hidden, KVCache(keys, values, all_order, length, memory).pinned(stack.layout)


@jit_arrays
def _apply(layer: Any, hidden: jax.Array, view: LayerCache, arguments: Any) -> Any:
    return LayerResult.of(layer(hidden, cache=view, **arguments))[:2]


def _unrolled(
    stack: Unstacked, hidden: jax.Array, view: LayerCache, memory: Any, arguments: Any
) -> Any:
    keys, values = [], []
    for index, layer in enumerate(stack.layers):
        own: Any = {name: np.asarray(settings)[index] for name, settings in stack.per_layer}
        if memory is not None:
            own["remembered"] = (memory.keys[index][0], memory.values[index][0])
        held = view._replace(keys=view.keys[index], values=view.values[index])
        hidden, held = _apply(layer, hidden, held, arguments | own)
        keys.append(held.keys)
        values.append(held.values)
    return hidden, tuple(keys), tuple(values)


def _scanned(
    stack: LayerStack, stacked: Any, hidden: jax.Array, view: LayerCache, arguments: Any
) -> Any:
    def step(carry: Any, slot: Any) -> tuple[Any, None]:
        (hidden, keys, values, index), (layer, own, filled) = carry, slot
        held = view._replace(keys=keys, values=values, slot=index)
        result, held, _ = LayerResult.of(layer(hidden, cache=held, **arguments, **own))
        hidden = result if filled is None else jnp.where(filled, result, hidden)
        return (hidden, held.keys, held.values, index + 1), None

    return lax.scan(step, (hidden, view.keys, view.values, jnp.int32(view.slot)), stacked)[0][:3]


def _pipelined(
    stack: LayerStack, stacked: Any, hidden: jax.Array, view: LayerCache, arguments: Any
) -> Any:
    """The stages take turns. All compute at every tick, but only one writes to its cache."""
    layout, stages, chunks = stack.layout, stack.stages, stack.layout.pipeline_chunks
    stacked = jax.tree.map(lambda a: a.reshape(stages, chunks, -1, *a.shape[1:]), stacked)
    chunk_size = len(stack.slots) // stages // chunks

    def tick(number: Any, carry: Any) -> Any:
        chunk, turn = jnp.divmod(number, stages)

        def stage(stacked: Any, index: Any, hidden: Any, keys: Any, values: Any) -> Any:
            held = view._replace(
                keys=keys, values=values, slot=chunk * chunk_size, writes=index == turn
            )
            own = jax.tree.map(lambda array: array[chunk if chunks > 1 else 0], stacked)
            return _scanned(stack, own, hidden, held, arguments)

        on_stages = jax.vmap(stage, spmd_axis_name=layout.axes("layers"))
        hidden, *held = on_stages(stacked, jnp.arange(stages), *carry)
        held = [layout.constrain(array, "layers", None, "batch", "heads") for array in held]
        return layout.constrain(jnp.roll(hidden, 1, 0), "layers", "batch", "sequence"), *held

    by_stage = (array.reshape(stages, -1, *array.shape[1:]) for array in view[:2])
    start = (jnp.broadcast_to(hidden, (stages, *hidden.shape)), *by_stage)
    hidden, keys, values = lax.fori_loop(0, stages * chunks, tick, start)
    return hidden[0], lax.collapse(keys, 0, 2), lax.collapse(values, 0, 2)
