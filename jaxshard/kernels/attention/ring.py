"""Ring attention: queries stay on their shard of the length while the keys go round.

It wraps any tiled back end, has the same two functions, and runs inside `shard_map`.
"""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxshard.core.annotations import Heads
from jaxshard.kernels.attention.masks import KEY_MASKS, QUERY_MASKS, Masks, Settings
from jaxshard.kernels.attention.tiles import Softmax

T = TypeVar("T")
_UNROLLED = 4  # steps, whose sums the compiler can then join, and whose exchanges it can hide


@dataclasses.dataclass(frozen=True)
class Ring:
    """A back end spread over mesh axes. Each shard's length must be even.

    Under a causal mask late queries have the most keys to see. So with `balanced`, the length is
    cut into twice as many pieces as shards, and shard `i` trades its two for the `i`-th from the
    front and the `i`-th from the back. Every shard then has equal work at every step.
    """

    backend: Any
    axes: tuple[str, ...]
    size: int
    balanced: bool

    def forward(
        self, q: Heads, k: Heads, v: Heads, masks: Masks, settings: Settings
    ) -> tuple[jax.Array, Softmax]:
        q, staying, travelling = self._start(q, k, v, masks)

        def step(carry: Any, _: None) -> tuple[Any, None]:
            (k, v, key_masks), out, before = carry
            part, own = self.backend.forward(q, k, v, staying.updated(key_masks), settings)
            top = jnp.maximum(before.top, own.top)
            shares = [side.total * jnp.exp(side.top - top) for side in (before, own)]
            merged = Softmax(top, shares[0] + shares[1])
            old, new = ((share * merged.scale).swapaxes(1, 2) for share in shares)
            return (self._pass_on(carry[0]), out * old + part * new, merged), None

        softmax = Softmax.empty((q.shape[0], q.shape[2], q.shape[1], 1))
        start = (travelling, jnp.zeros(q.shape, jnp.float32), softmax)
        (_, out, softmax), _ = lax.scan(step, start, length=self.size, unroll=_UNROLLED)
        return self._gather(out.astype(q.dtype), 1), self._gather(softmax, 2)

    def backward(
        self,
        q: Heads,
        k: Heads,
        v: Heads,
        masks: Masks,
        settings: Settings,
        softmax: Softmax,
        delta: jax.Array,
        d_out: jax.Array,
    ) -> tuple[jax.Array, jax.Array, jax.Array, Masks]:
        q, staying, travelling = self._start(q, k, v, masks)
        rest = (settings, *self._deal((softmax, delta), 2), self._deal(d_out, 1))

        def step(carry: Any, _: None) -> tuple[Any, None]:
            (k, v, key_masks), *totals = carry
            *parts, _ = self.backend.backward(q, k, v, staying.updated(key_masks), *rest)
            dq, dk, dv = map(jnp.add, totals, parts)
            # The keys' gradients travel with them, and so are home after a full turn.
            return (self._pass_on(carry[0]), dq, *self._pass_on((dk, dv))), None

        zeros = (jnp.zeros(array.shape, jnp.float32) for array in (q, k, v))
        (_, *grads), _ = lax.scan(step, (travelling, *zeros), length=self.size, unroll=_UNROLLED)
        dq, dk, dv = (self._gather(grad.astype(q.dtype), 1) for grad in grads)
        return dq, dk, dv, Masks()

    def _start(self, q: Heads, k: Heads, v: Heads, masks: Masks) -> tuple[jax.Array, Masks, Any]:
        q, k, v = self._deal((q, k, v), 1)
        key_masks = self._deal(masks.only(KEY_MASKS), 3)
        return q, self._deal(masks.only(QUERY_MASKS), 2), (k, v, key_masks)

    def _pass_on(self, tree: T) -> T:
        return lax.ppermute(tree, self.axes, [(i, (i + 1) % self.size) for i in range(self.size)])

    def _routes(self, half: int) -> list[tuple[int, int]]:
        """Where each shard's first or second piece goes. Every shard receives one of each."""
        pieces = range(half, 2 * self.size, 2)
        return [(piece // 2, min(piece, 2 * self.size - 1 - piece)) for piece in pieces]

    def _swap_on_odd_shards(self, halves: list[jax.Array]) -> list[jax.Array]:
        # Keeps a shard's keys in rising order, so that the tiles a query sees are adjacent.
        odd = lax.axis_index(self.axes) % 2 == 1
        return [jnp.where(odd, halves[1], halves[0]), jnp.where(odd, halves[0], halves[1])]

    def _deal(self, tree: T, axis: int) -> T:
        def deal(array: jax.Array) -> jax.Array:
            halves = jnp.split(array, 2, axis)
            halves = [lax.ppermute(halves[i], self.axes, self._routes(i)) for i in range(2)]
            return jnp.concatenate(self._swap_on_odd_shards(halves), axis)

        return jax.tree.map(deal, tree) if self.balanced else tree

    def _gather(self, tree: T, axis: int) -> T:
        def gather(array: jax.Array) -> jax.Array:
            halves = self._swap_on_odd_shards(jnp.split(array, 2, axis))
            back = [[(to, source) for source, to in self._routes(i)] for i in range(2)]
            halves = [lax.ppermute(halves[i], self.axes, back[i]) for i in range(2)]
            return jnp.concatenate(halves, axis)

        return jax.tree.map(gather, tree) if self.balanced else tree
