"""The keys and values that decoding keeps."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxshard.attention.terms import HIDDEN
from jaxshard.parallel.layout import Layout
from jaxshard.trees import is_traced

_AXES = ("layers", "batch", "heads")


class Memory(NamedTuple):
    """What each decoder layer reads of an encoder's output, laid out like a cache's entries."""

    keys: Any
    values: Any
    mask: jax.Array  # [batch, encoder length]


class KVCache(NamedTuple):
    """A decoder's past, from `model.init_cache`. Donate it to a jitted step to update it in place.

    `keys` and `values` are `[layer slots, batch, key heads, capacity, head_dim]`, split over the
    mesh like the layers, rows and heads.
    """

    keys: Any
    values: Any
    order: jax.Array  # [batch, capacity]: how many real tokens precede each entry; -1 if it is none
    length: jax.Array  # entries written so far, padding included
    memory: Memory | None = None  # of an encoder-decoder model

    @classmethod
    def empty(cls, stack: Any, batch_size: int, capacity: int) -> "KVCache":
        attention, layout = stack.layers.attention, stack.layout
        heads = attention.head_plan.padded_kv_heads * attention.head_plan.copies
        shape = (len(stack.slots), batch_size, heads, capacity, attention.head_dim)
        keys, values = (layout.constrain(jnp.zeros(shape, attention.dtype), *_AXES) for _ in "kv")
        order = layout.constrain(jnp.full((batch_size, capacity), HIDDEN, jnp.int32), "batch")
        return cls(keys, values, order, layout.constrain(jnp.zeros((), jnp.int32)))

    @property
    def capacity(self) -> int:
        return self.order.shape[1]

    def check_room(self, batch_size: int, length: int) -> None:
        if batch_size != len(self.order):
            raise ValueError(f"The cache is for {len(self.order)} rows, but got {batch_size}.")
        used = 0 if is_traced(self.length) else int(self.length)
        if used + length > self.capacity:
            raise ValueError(
                f"The cache holds {used} of {self.capacity} tokens, so {length} more do not fit. "
                "Give init_cache a larger capacity."
            )

    def order_of(self, real: jax.Array) -> jax.Array:
        """`order` for `[batch, length]` new tokens. Padding gets that of the token before it."""
        return self.order.max(1, keepdims=True) + jnp.cumsum(real, 1, dtype=jnp.int32)

    def pinned(self, layout: Layout) -> "KVCache":
        def pin(array: jax.Array) -> jax.Array:
            return layout.constrain(array, *(_AXES if _by_layer(array) else ("batch",)))

        return jax.tree.map(pin, self)

    def select_rows(self, rows: jax.Array) -> "KVCache":
        """A cache of the given rows, which may repeat."""

        def select(array: jax.Array) -> jax.Array:
            return array[:, rows] if _by_layer(array) else array[rows] if array.ndim else array

        return jax.tree.map(select, self)

    def unstacked(self, layers: int) -> "KVCache":
        """The same cache with each stacked array as a tuple by layer."""
        return jax.tree.map(lambda a: tuple(jnp.split(a, layers)) if _by_layer(a) else a, self)


def _by_layer(array: jax.Array) -> bool:
    return array.ndim == 5


class LayerCache(NamedTuple):
    """One layer's view of the cache, for one call."""

    keys: jax.Array
    values: jax.Array
    slot: Any
    start: jax.Array
    key_order: jax.Array  # with the new tokens in it
    query_order: jax.Array
    writes: Any = None  # false on a pipeline stage that waits for its turn

    def extended(self, k: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array, "LayerCache"]:
        """Writes `[batch, length, heads, head_dim]` keys and values, and returns all of them."""

        def write(held: jax.Array, new: jax.Array) -> jax.Array:
            new, place = new.swapaxes(1, 2)[None], (self.slot, 0, 0, self.start, 0)
            if isinstance(self.slot, int) and k.shape[1] == 1:
                # An unstacked cache, on a CPU. XLA would fuse an update into its reader and copy
                # the cache for that; a scatter of the same entry twice stays in place.
                twice = jnp.full(2, self.start)
                return held.at[:, :, :, twice].set(jnp.repeat(new, 2, 3), mode="clip")
            if self.writes is not None:
                new = jnp.where(self.writes, new, lax.dynamic_slice(held, place, new.shape))
            return lax.dynamic_update_slice(held, new, place)

        keys, values = write(self.keys, k), write(self.values, v)
        whole = (
            lax.dynamic_index_in_dim(held, self.slot, keepdims=False) for held in (keys, values)
        )
        k, v = (array.swapaxes(1, 2) for array in whole)
        return k, v, self._replace(keys=keys, values=values)
