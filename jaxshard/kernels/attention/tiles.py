"""What the tiled back ends share: which tiles to visit, and the softmax on one tile."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxshard.core.padding import pad_axis
from jaxshard.kernels.attention.masks import Masks, apply_dropout
from jaxshard.kernels.gpu_info import GpuInfo
from jaxshard.kernels.mosaic.arithmetic import divide

# A row's running maximum starts here. Being finite, it makes a row that sees no key sum to zero.
LOWEST = -1e30
_INT_MAX = 2**31 - 1
_KEYS_FOR_A_CORE = 256  # two rounds of blocks, which evens out a causal mask's long and short ones


class Softmax(NamedTuple):
    """Each query's largest score, and its sum of exponentials relative to that.

    They stay apart because their log-sum-exp would round the sum away under a bias like -1e9.
    """

    top: jax.Array
    total: jax.Array

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Softmax":
        return cls(jnp.full(shape, LOWEST, jnp.float32), jnp.zeros(shape, jnp.float32))

    @property
    def scale(self) -> jax.Array:
        return 1 / jnp.where(self.total == 0, 1.0, self.total)


def _exp(value: jax.Array, on_gpu: bool) -> jax.Array:
    return jnp.exp2(value * math.log2(math.e)) if on_gpu else jnp.exp(value)


def absorb(
    softmax: Softmax, scores: jax.Array, on_gpu: bool = False
) -> tuple[Softmax, jax.Array, jax.Array]:
    """Takes in a tile. Also returns its unscaled weights, and the factor for earlier tiles'."""
    top = jnp.maximum(softmax.top, scores.max(-1)[..., None])
    weights, decay = _exp(scores - top, on_gpu), _exp(softmax.top - top, on_gpu)
    return Softmax(top, softmax.total * decay + weights.sum(-1)[..., None]), weights, decay


def tile_gradient(
    scores: jax.Array,
    d_weights: jax.Array,
    softmax: Softmax,
    delta: jax.Array,
    masks: Masks,
    dropout_rate: float,
    on_gpu: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """A tile's weights after dropout and its scores' gradient. `delta` is `sum(out * d_out)`."""
    weights = _exp(scores - softmax.top, on_gpu) * softmax.scale
    d_scores = weights * (apply_dropout(d_weights, masks, dropout_rate) - delta)
    return apply_dropout(weights, masks, dropout_rate), d_scores


def _by_tile(masks: Masks, counts: tuple[int, int]) -> Masks:
    """The masks as `[batch, query tiles, key tiles, entries]`, each broadcasting."""

    def of_queries(mask: jax.Array) -> jax.Array:
        return mask.reshape(len(mask), min(counts[0], mask.shape[2]), 1, -1)

    def of_keys(mask: jax.Array) -> jax.Array:
        return mask.reshape(len(mask), 1, min(counts[1], mask.shape[3]), -1)

    queries = jax.tree.map(of_queries, masks.only(("first_key", "last_key", "query_segment")))
    return queries.updated(jax.tree.map(of_keys, masks.only(("key_index", "key_segment"))))


def live_tiles(masks: Masks, batch: int, counts: tuple[int, int]) -> jax.Array:
    """`[batch, query tiles, key tiles]`: false where no query of a tile can see any of its keys."""
    masks, live = _by_tile(masks, counts), jnp.ones((batch, *counts), bool)
    if (index := masks.key_index) is not None:
        live &= index.max(-1) >= (0 if masks.first_key is None else masks.first_key.min(-1))
        if masks.last_key is not None:
            live &= jnp.where(index < 0, _INT_MAX, index).min(-1) <= masks.last_key.max(-1)
    if masks.key_segment is not None:
        queries, keys = masks.query_segment, masks.key_segment
        live &= (keys.max(-1) >= queries.min(-1)) & (keys.min(-1) <= queries.max(-1))
    return live


def unmasked_tiles(masks: Masks, batch: int, counts: tuple[int, int]) -> jax.Array:
    """`[batch, query tiles, key tiles]`: true where every query of a tile sees all of its keys."""
    masks, clear = _by_tile(masks, counts), jnp.ones((batch, *counts), bool)
    if (index := masks.key_index) is not None:
        clear &= index.min(-1) >= (0 if masks.first_key is None else masks.first_key.max(-1))
        if masks.last_key is not None:
            clear &= index.max(-1) <= masks.last_key.min(-1)
    if masks.key_segment is not None:
        queries, keys = masks.query_segment, masks.key_segment
        clear &= (keys.max(-1) <= queries.min(-1)) & (keys.min(-1) >= queries.max(-1))
    return clear


def unmasked_range(clear: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Start and stop of the first run of true tiles along the last axis."""
    index, count = jnp.arange(clear.shape[-1], dtype=jnp.int32)[None, None], clear.shape[-1]
    start = jnp.where(clear, index, count).min(-1)
    return start, jnp.where(~clear & (index > start[..., None]), index, count).min(-1)


def live_range(live: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Start and stop of the shortest run along the last axis that covers the live tiles."""
    index = jnp.arange(live.shape[-1], dtype=jnp.int32)
    stop = jnp.where(live, index + 1, 0).max(-1)
    return jnp.minimum(jnp.where(live, index, _INT_MAX).min(-1), stop), stop


def group_parts(q: Any, k: Any, card: GpuInfo) -> int:
    """How many blocks share a key head's query heads, so that its gradient fills the card."""
    group, keys = q.shape[2] // k.shape[2], math.prod(k.shape[:3])
    divisors = (parts for parts in range(1, group) if group % parts == 0)
    return next((n for n in divisors if n * keys >= _KEYS_FOR_A_CORE * card.cores), group)


def in_parts(k: Any, parts: int) -> jax.ShapeDtypeStruct:
    """A key gradient with `parts` terms for each head, which `sum_parts` adds up."""
    batch, length, heads, depth = k.shape
    dtype = k.dtype if parts == 1 else jnp.float32
    return jax.ShapeDtypeStruct((batch, length, heads * parts, depth), dtype)


def sum_parts(grad: jax.Array, parts: int) -> jax.Array:
    return grad if parts == 1 else grad.reshape(*grad.shape[:2], -1, parts, grad.shape[3]).sum(3)


class BiasTiles(NamedTuple):
    """A dense bias's gradient in tiles, each the sum over the tiles of scores that share it."""

    shape: tuple[int, ...]  # of the bias
    counts: tuple[int, int, int, int]  # of the scores' tiles, along batch, heads, queries and keys

    @property
    def own(self) -> tuple[int, ...]:
        return tuple(n if size > 1 else 1 for n, size in zip(self.counts, self.shape, strict=True))

    @property
    def sharers(self) -> int:
        return math.prod(self.counts) // math.prod(self.own)

    def result(self, height: int, width: int) -> jax.ShapeDtypeStruct:
        batch, heads, down, across = self.own
        return jax.ShapeDtypeStruct((batch, heads, down * height, across * width), jnp.float32)

    def sharer(self, place: tuple[Any, ...], number: Any) -> list[Any]:
        """Row, head, query tile and key tile of one of the sharers of the tile at `place`."""
        found = []
        for index, own, count in zip(place, self.own, self.counts, strict=True):
            if own < count:
                number, index = divide(number, count)
            found.append(index)
        return found

    def summed(self, result: jax.Array) -> jax.Array:
        return result.sum([axis for axis in (2, 3) if self.shape[axis] == 1], keepdims=True)


def unpad(tree: Any, like: Any) -> Any:
    """Cuts and casts each array back to its counterpart in `like`."""
    return jax.tree.map(
        lambda a, true: a[tuple(map(slice, true.shape))].astype(true.dtype), tree, like
    )


def pad_statistics(softmax: Softmax, delta: jax.Array, queries: int) -> tuple[Softmax, jax.Array]:
    """Pads the backward pass's inputs so that the new queries' weights come out as zero."""
    top = pad_axis(softmax.top, 2, queries, constant_values=-LOWEST)
    return Softmax(top, pad_axis(softmax.total, 2, queries)), pad_axis(delta, 2, queries)
