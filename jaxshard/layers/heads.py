"""Spreading any number of attention heads over any number of devices."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxshard.core.padding import pad_axis


@dataclasses.dataclass(frozen=True)
class HeadPlan:
    """Pads query heads and copies or pads key heads until the key heads divide among the shards.

    It is applied to the weights inside the forward pass. So parameters keep their true shapes,
    and autodiff sums the copies' gradients and drops the padding's.
    """

    heads: int
    kv_heads: int
    padded_kv_heads: int
    copies: int  # of each key head
    group: int  # query heads for each copy

    @classmethod
    @functools.cache
    def of(cls, heads: int, kv_heads: int, shards: int) -> "HeadPlan":
        """The plan that computes the fewest query heads."""
        plans = (
            cls(heads, kv_heads, padded, copies, -(-heads // kv_heads // copies))
            for padded in range(kv_heads, kv_heads + shards)
            for copies in range(1, shards + 1)
            if padded * copies % shards == 0
        )
        return min(plans, key=lambda p: (p.padded_kv_heads * p.copies * p.group, p.copies))

    @property
    def is_identity(self) -> bool:
        return self.copies == 1 and self.padded_kv_heads == self.kv_heads

    def spread_queries(self, array: jax.Array, axis: int) -> jax.Array:
        """Rearranges an axis that runs over the query heads, each with any number of features."""
        grouped = _unflatten(array, axis, self.kv_heads, self.heads // self.kv_heads)
        grouped = pad_axis(grouped, axis + 1, self.copies * self.group)
        return _flatten(pad_axis(grouped, axis, self.padded_kv_heads), axis)

    def spread_keys(self, array: jax.Array, axis: int) -> jax.Array:
        copied = jnp.repeat(_unflatten(array, axis, self.kv_heads, 1), self.copies, axis + 1)
        return _flatten(pad_axis(copied, axis, self.padded_kv_heads), axis)

    def true_heads(self, array: jax.Array) -> jax.Array:
        """Undoes `spread_queries` on the second axis."""
        grouped = _unflatten(array, 1, self.padded_kv_heads, self.copies * self.group)
        return _flatten(grouped[:, : self.kv_heads, : self.heads // self.kv_heads], 1)


def _unflatten(array: jax.Array, axis: int, first: int, second: int) -> jax.Array:
    return array.reshape(*array.shape[:axis], first, second, -1, *array.shape[axis + 1 :])


def _flatten(array: jax.Array, axis: int) -> jax.Array:
    return array.reshape(*array.shape[:axis], -1, *array.shape[axis + 3 :])
