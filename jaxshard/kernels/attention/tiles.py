"""What the tiled back ends share: which tiles to visit, and the online softmax."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp

from jaxshard.core.annotations import Heads
from jaxshard.core.padding import pad_axis
from jaxshard.kernels.attention.masks import Masks, apply_dropout
from jaxshard.kernels.gpu_info import GpuInfo
from jaxshard.kernels.pallas import Index, Shaped, divide

T = TypeVar("T")
Gradients: TypeAlias = tuple[Heads, Heads, Heads, Masks]  # of q, k, v and the biases

# A row's running maximum starts here. Being finite, it makes a row that sees no key sum to zero.
LOWEST = -1e30
_INT_MAX = 2**31 - 1
_KEYS_FOR_A_CORE = 256  # two rounds of blocks, which evens out a causal mask's long and short ones


class Softmax(NamedTuple):
    """An online softmax's state: each row's maximum, and its sum of `exp(score - top)`.

    They are kept apart because their log-sum-exp would round the sum away under a bias like -1e9.
    """

    top: jax.Array
    total: jax.Array

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Softmax":
        return cls(jnp.full(shape, LOWEST, jnp.float32), jnp.zeros(shape, jnp.float32))

    @property
    def scale(self) -> jax.Array:
        """The factor that normalises a row's weights."""
        return 1 / jnp.where(self.total == 0, 1.0, self.total)

    def with_sinks(self, sinks: jax.Array) -> tuple["Softmax", jax.Array]:
        """The state with one more score in each row, and the share that the other scores keep."""
        top = jnp.maximum(self.top, sinks)
        own = self.total * jnp.exp(self.top - top)
        joined = Softmax(top, own + jnp.exp(sinks - top))
        return joined, own * joined.scale


class Cotangent(NamedTuple):
    """What the backward pass needs besides the forward pass's inputs."""

    d_out: Heads
    softmax: Softmax  # `[batch, heads, queries, 1]`, from the forward pass
    delta: jax.Array  # `sum(out * d_out)` over each head, in the same shape

    def statistics(self, queries: int) -> tuple[Softmax, jax.Array]:
        """Returns `softmax` and `delta`, padded so that the added queries' weights are zero."""
        top = pad_axis(self.softmax.top, 2, queries, constant_values=-LOWEST)
        total, delta = (pad_axis(array, 2, queries) for array in (self.softmax.total, self.delta))
        return Softmax(top, total), delta


def _exp(value: jax.Array, on_gpu: bool) -> jax.Array:
    return jnp.exp2(value * math.log2(math.e)) if on_gpu else jnp.exp(value)


def absorb(
    softmax: Softmax, scores: jax.Array, on_gpu: bool = False
) -> tuple[Softmax, jax.Array, jax.Array]:
    """Adds a tile. Returns the new state, the tile's unnormalised weights, and the factor by which
    sums over earlier tiles must be rescaled."""
    top = jnp.maximum(softmax.top, scores.max(-1)[..., None])
    weights, decay = _exp(scores - top, on_gpu), _exp(softmax.top - top, on_gpu)
    return Softmax(top, softmax.total * decay + weights.sum(-1)[..., None]), weights, decay


def merge(first: tuple[Heads, Softmax], second: tuple[Heads, Softmax]) -> tuple[Heads, Softmax]:
    """Joins the outputs and states of attending to two sets of keys. The output is float32."""
    top = jnp.maximum(first[1].top, second[1].top)
    shares = [state.total * jnp.exp(state.top - top) for _, state in (first, second)]
    merged = Softmax(top, shares[0] + shares[1])
    old, new = ((share * merged.scale).swapaxes(1, 2) for share in shares)
    return first[0] * old + second[0] * new, merged


def tile_gradient(
    scores: jax.Array,
    d_weights: jax.Array,
    softmax: Softmax,
    delta: jax.Array,
    masks: Masks,
    dropout_rate: float,
    on_gpu: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Returns a tile's weights after dropout, and the gradient of its scores."""
    weights = _exp(scores - softmax.top, on_gpu) * softmax.scale
    d_scores = weights * (apply_dropout(d_weights, masks, dropout_rate) - delta)
    return apply_dropout(weights, masks, dropout_rate), d_scores


def _by_tile(masks: Masks, counts: tuple[int, int]) -> Masks:
    """Reshapes the masks to broadcast against `[batch, query tiles, key tiles, entries]`."""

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
    if masks.query_segment is not None and masks.key_segment is not None:
        queries, keys = masks.query_segment, masks.key_segment
        live &= (keys.max(-1) >= queries.min(-1)) & (keys.min(-1) <= queries.max(-1))
    return live


def unmasked_tiles(masks: Masks, batch: int, counts: tuple[int, int]) -> jax.Array:
    """`[batch, query tiles, key tiles]`: true where every query of a tile sees all of its keys."""
    masks, unmasked = _by_tile(masks, counts), jnp.ones((batch, *counts), bool)
    if (index := masks.key_index) is not None:
        unmasked &= index.min(-1) >= (0 if masks.first_key is None else masks.first_key.max(-1))
        if masks.last_key is not None:
            unmasked &= index.max(-1) <= masks.last_key.min(-1)
    if masks.query_segment is not None and masks.key_segment is not None:
        queries, keys = masks.query_segment, masks.key_segment
        unmasked &= (keys.max(-1) <= queries.min(-1)) & (keys.min(-1) >= queries.max(-1))
    return unmasked


def unmasked_range(unmasked: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the start and stop of the first run of true tiles along the last axis."""
    index, count = jnp.arange(unmasked.shape[-1], dtype=jnp.int32)[None, None], unmasked.shape[-1]
    start = jnp.where(unmasked, index, count).min(-1)
    return start, jnp.where(~unmasked & (index > start[..., None]), index, count).min(-1)


def live_range(live: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the start and stop of the shortest run on the last axis with all the live tiles."""
    index = jnp.arange(live.shape[-1], dtype=jnp.int32)
    stop = jnp.where(live, index + 1, 0).max(-1)
    return jnp.minimum(jnp.where(live, index, _INT_MAX).min(-1), stop), stop


def group_splits(q: Shaped, k_shape: tuple[int, ...], gpu: GpuInfo) -> int:
    """Returns how many blocks share a key head's query heads, so that dk's grid fills the GPU."""
    group, keys = q.shape[2] // k_shape[2], math.prod(k_shape[:3])
    divisors = (splits for splits in range(1, group) if group % splits == 0)
    return next((n for n in divisors if n * keys >= _KEYS_FOR_A_CORE * gpu.cores), group)


def split_gradient(k_shape: tuple[int, ...], dtype: jnp.dtype, splits: int) -> jax.ShapeDtypeStruct:
    """Returns the shape of a key gradient with `splits` partial sums for each head."""
    batch, length, heads, depth = k_shape
    shape = (batch, length, heads * splits, depth)
    return jax.ShapeDtypeStruct(shape, dtype if splits == 1 else jnp.float32)


def sum_splits(grad: jax.Array, splits: int) -> jax.Array:
    return grad if splits == 1 else grad.reshape(*grad.shape[:2], -1, splits, grad.shape[3]).sum(3)


class BiasTiles(NamedTuple):
    """Tiles a dense bias's gradient. Each tile sums the score tiles that it was broadcast to."""

    shape: tuple[int, ...]  # of the bias
    score_tiles: tuple[int, int, int, int]  # how many along batch, heads, queries and keys

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of bias tiles along each axis."""
        pairs = zip(self.score_tiles, self.shape, strict=True)
        return tuple(count if size > 1 else 1 for count, size in pairs)

    @property
    def terms(self) -> int:
        """The number of score tiles that each bias tile sums."""
        return math.prod(self.score_tiles) // math.prod(self.counts)

    def term(self, bias_tile: Sequence[Index], number: Index) -> list[Index]:
        """Returns the row, head, query tile and key tile of a bias tile's `number`th term."""
        score_tile = []
        for index, count, score_count in zip(bias_tile, self.counts, self.score_tiles, strict=True):
            if count < score_count:
                number, index = divide(number, score_count)
            score_tile.append(index)
        return score_tile

    def result(self, height: int, width: int) -> jax.ShapeDtypeStruct:
        batch, heads, down, across = self.counts
        return jax.ShapeDtypeStruct((batch, heads, down * height, across * width), jnp.float32)

    def summed(self, result: jax.Array) -> jax.Array:
        """Finishes the sum within the tiles, if the bias broadcasts over queries or keys."""
        return result.sum([axis for axis in (2, 3) if self.shape[axis] == 1], keepdims=True)


def unpad(tree: T, like: T) -> T:
    """Slices and casts each array back to its counterpart in `like`."""
    return jax.tree.map(
        lambda a, true: a[tuple(map(slice, true.shape))].astype(true.dtype), tree, like
    )
