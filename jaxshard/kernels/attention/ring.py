"""Ring attention: queries stay on their shard of the length while the keys go round.

It wraps the two passes of any tiled back end, and runs inside `shard_map`.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxshard.core.annotations import Heads
from jaxshard.kernels.attention.masks import KEY_MASKS, QUERY_MASKS, Masks
from jaxshard.kernels.attention.spec import Settings
from jaxshard.kernels.attention.tiles import Cotangent, Gradients, Softmax, merge

T = TypeVar("T")
_UNROLLED = 4  # steps, so that the compiler can fuse their sums and overlap their exchanges


@dataclasses.dataclass(frozen=True)
class Passes:
    """A tiled back end: its forward and backward pass on one device's arrays."""

    forward: Callable[[Heads, Heads, Heads, Masks, Settings], tuple[Heads, Softmax]]
    backward: Callable[[Heads, Heads, Heads, Masks, Settings, Cotangent], Gradients]


@dataclasses.dataclass(frozen=True)
class Ring:
    """The same two passes, with the length split over mesh axes. Each shard's length must be even.

    Under a causal mask late queries have the most keys to see. So with `balanced`, the length is
    cut into twice as many pieces as shards, and shard `i` trades its two for the `i`-th from the
    front and the `i`-th from the back. Every shard then has equal work at every step.
    """

    passes: Passes
    axes: tuple[str, ...]
    size: int
    balanced: bool

    def forward(
        self, q: Heads, k: Heads, v: Heads, masks: Masks, settings: Settings
    ) -> tuple[jax.Array, Softmax]:
        q, query_masks, rotating = self._start(q, k, v, masks)

        def step(carry: tuple, _: None) -> tuple[tuple, None]:
            (k, v, key_masks), out, before = carry
            part = self.passes.forward(q, k, v, query_masks.updated(key_masks), settings)
            return (self._rotate(carry[0]), *merge((out, before), part)), None

        softmax = Softmax.empty((q.shape[0], q.shape[2], q.shape[1], 1))
        start = (rotating, jnp.zeros((*q.shape[:3], v.shape[3]), jnp.float32), softmax)
        (_, out, softmax), _ = lax.scan(step, start, length=self.size, unroll=_UNROLLED)
        return self._unbalance(out.astype(q.dtype), 1), self._unbalance(softmax, 2)

    def backward(
        self, q: Heads, k: Heads, v: Heads, masks: Masks, settings: Settings, cotangent: Cotangent
    ) -> Gradients:
        q, query_masks, rotating = self._start(q, k, v, masks)
        softmax, delta = self._balance((cotangent.softmax, cotangent.delta), 2)
        rest = (settings, Cotangent(self._balance(cotangent.d_out, 1), softmax, delta))

        def step(carry: tuple, _: None) -> tuple[tuple, None]:
            (k, v, key_masks), *totals = carry
            parts = self.passes.backward(q, k, v, query_masks.updated(key_masks), *rest)[:3]
            dq, dk, dv = map(jnp.add, totals, parts)
            # The keys' gradients travel with them, and return to their shard after a full turn.
            return (self._rotate(carry[0]), dq, *self._rotate((dk, dv))), None

        zeros = (jnp.zeros(array.shape, jnp.float32) for array in (q, k, v))
        (_, *grads), _ = lax.scan(step, (rotating, *zeros), length=self.size, unroll=_UNROLLED)
        dq, dk, dv = (self._unbalance(grad.astype(q.dtype), 1) for grad in grads)
        return dq, dk, dv, Masks()

    def _start(self, q: Heads, k: Heads, v: Heads, masks: Masks) -> tuple[Heads, Masks, tuple]:
        """Returns q and the queries' masks, which stay, and what goes round the ring."""
        q, k, v = self._balance((q, k, v), 1)
        key_masks = self._balance(masks.only(KEY_MASKS), 3)
        return q, self._balance(masks.only(QUERY_MASKS), 2), (k, v, key_masks)

    def _rotate(self, tree: T) -> T:
        return lax.ppermute(tree, self.axes, [(i, (i + 1) % self.size) for i in range(self.size)])

    def _routes(self, half: int) -> list[tuple[int, int]]:
        """Returns (source, destination) for each shard's first or second half."""
        pieces = range(half, 2 * self.size, 2)
        return [(piece // 2, min(piece, 2 * self.size - 1 - piece)) for piece in pieces]

    def _swap_on_odd_shards(self, halves: list[jax.Array]) -> list[jax.Array]:
        # Keeps a shard's keys in rising order, so that the tiles a query sees are adjacent.
        odd = lax.axis_index(self.axes) % 2 == 1
        return [jnp.where(odd, halves[1], halves[0]), jnp.where(odd, halves[0], halves[1])]

    def _balance(self, tree: T, axis: int) -> T:
        def balance(array: jax.Array) -> jax.Array:
            halves = jnp.split(array, 2, axis)
            halves = [lax.ppermute(halves[i], self.axes, self._routes(i)) for i in range(2)]
            return jnp.concatenate(self._swap_on_odd_shards(halves), axis)

        return jax.tree.map(balance, tree) if self.balanced else tree

    def _unbalance(self, tree: T, axis: int) -> T:
        def unbalance(array: jax.Array) -> jax.Array:
            halves = self._swap_on_odd_shards(jnp.split(array, 2, axis))
            back = [[(to, source) for source, to in self._routes(i)] for i in range(2)]
            halves = [lax.ppermute(halves[i], self.axes, back[i]) for i in range(2)]
            return jnp.concatenate(halves, axis)

        return jax.tree.map(unbalance, tree) if self.balanced else tree
