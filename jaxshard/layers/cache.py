"""The keys and values that decoding keeps."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxshard.core.padding import pad_axis
from jaxshard.core.trees import is_traced, jit_arrays
from jaxshard.kernels.attention.masks import HIDDEN
from jaxshard.layers.products import traits
from jaxshard.sharding.layout import Layout

Entries = Float[Array, "batch kv_heads capacity head_dim"]


class Memory(NamedTuple):
    """What each decoder layer reads of an encoder's output."""

    keys: tuple[Entries, ...]
    values: tuple[Entries, ...]
    mask: Bool[Array, "batch encoder_length"]


class _Held(NamedTuple):
    keys: tuple[Entries, ...]
    values: tuple[Entries, ...]
    order: Int[Array, "batch capacity"]  # how many real tokens precede each entry; -1 if it is none
    length: Int[Array, ""]  # entries written so far, padding included
    memory: Memory | None = None  # of an encoder-decoder model


class KVCache(_Held):
    """A decoder's past, from `model.init_cache`. Donate it to a jitted step to update it in place.

    `layers[k]` is layer k's keys and values, each `[batch, key heads, capacity, head_dim]`. Reading
    `keys` or `values` stacks a copy of all layers'.
    """

    __slots__ = ()
    keys = property(lambda self: _stacked(self[0]))
    values = property(lambda self: _stacked(self[1]))

    @property
    def layers(self) -> list[tuple[Entries, Entries]]:
        return list(zip(self[0], self[1], strict=True))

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

    def order_of(self, real: Bool[Array, "batch length"]) -> Int[Array, "batch length"]:
        """`order` for new tokens. Padding gets that of the token before it."""
        return self.order.max(1, keepdims=True) + jnp.cumsum(real, 1, dtype=jnp.int32)

    def pinned(self, layout: Layout) -> Self:
        return jax.tree.map(
            lambda a: _pin(a, layout) if a.ndim == 4 else layout.constrain(a, "batch"), self
        )

    def grown(self, capacity: int, layout: Layout) -> Self:
        """The same with more room. Each old array is freed as soon as it has been copied."""

        def moved(entries: Entries) -> Entries:
            wider = _with_room(entries, capacity, layout)
            entries.delete()
            return wider

        more = ((0, 0), (0, capacity - self.capacity))
        return self._replace(
            keys=tuple(map(moved, self[0])),
            values=tuple(map(moved, self[1])),
            order=jnp.pad(self.order, more, constant_values=HIDDEN),
        )

    def select_rows(self, rows: Int[Array, " batch"]) -> Self:
        """A cache of the given rows, which may repeat."""
        listed = self._replace(keys=tuple(self[0]), values=tuple(self[1]))
        return jax.tree.map(lambda array: array[rows] if array.ndim else array, listed)


def _stacked(by_layer: tuple[Entries, ...]) -> jax.Array:
    donated = not is_traced(by_layer[0]) and by_layer[0].is_deleted()
    return by_layer[0] if donated else jnp.stack(list(by_layer))


def _pin(entries: Entries, layout: Layout) -> Entries:
    """By rows and heads, and over a pipeline's stages wherever that divides, by token last."""
    split = [
        layout.dividing("batch", len(entries)),
        layout.dividing("heads", entries.shape[1]),
        (),
        (),
    ]
    return layout.pin(entries, *layout.over_stages(entries.shape, split, (1, 0, 3, 2)))


@jit_arrays
def _with_room(entries: Entries, capacity: int, layout: Layout) -> Entries:
    return _pin(pad_axis(entries, 2, capacity), layout)


class LayerCache(NamedTuple):
    """One layer's view of the cache, for one call."""

    keys: Entries
    values: Entries
    start: Int[Array, ""]
    key_order: Int[Array, "batch capacity"]  # with the new tokens in it
    query_order: Int[Array, "batch length"]

    def extended(
        self, k: Float[Array, "batch length kv_heads head_dim"], v: jax.Array, layout: Layout
    ) -> tuple[jax.Array, jax.Array, "LayerCache"]:
        """Writes new keys and values, and returns all of them, laid out like the new ones."""

        def write(held: Entries, new: jax.Array) -> Entries:
            if traits(layout).copies_to_update and k.shape[1] == 1:
                # Scattering the same entry twice is not fused into the reader, so stays in place.
                twice = jnp.full(2, self.start)
                held = held.at[:, :, twice].set(jnp.repeat(new.swapaxes(1, 2), 2, 2), mode="clip")
            else:
                held = lax.dynamic_update_slice_in_dim(held, new.swapaxes(1, 2), self.start, 2)
            return _pin(held, layout)

        keys, values = write(self.keys, k), write(self.values, v)
        return keys.swapaxes(1, 2), values.swapaxes(1, 2), self._replace(keys=keys, values=values)
