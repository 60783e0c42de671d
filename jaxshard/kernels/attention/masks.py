"""Masks, biases and dropout, defined once for all back ends.

Each is a small array that broadcasts against the `[batch, heads, queries, keys]` scores. These are
padded, sharded, tiled and sent round a ring together with the queries and keys that they describe,
so no back end needs to know the offset of its tile.
"""

import dataclasses
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Integer

from jaxshard.core.padding import pad_axis
from jaxshard.core.rng import keeps
from jaxshard.core.trees import is_traced
from jaxshard.kernels.attention.factored import FactoredBias

HIDDEN = -1  # the index of a key that no query sees
PerQuery: TypeAlias = Integer[Array, "#batch #heads queries 1"]
PerKey: TypeAlias = Integer[Array, "#batch #heads 1 keys"]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Pattern:
    """A mask that is known at trace time. A causal one has as many queries as keys."""

    causal: bool
    window: int | None  # only with `causal`


class Masks(NamedTuple):
    """A call's masks, biases and dropout. Absent parts are None. A kernel gets them as Refs."""

    first_key: PerQuery | None = None  # a query sees the keys with `key_index` from first to last
    last_key: PerQuery | None = None
    query_segment: PerQuery | None = None
    query_hash: PerQuery | None = None  # with `key_hash`, decides which weights dropout keeps
    key_index: PerKey | None = None
    key_segment: PerKey | None = None
    key_hash: PerKey | None = None
    bias: Float[Array, "#batch #heads #queries #keys"] | None = None
    factors: FactoredBias | None = None
    # One more score for each head, of a key whose value is zero. No kernel sees it.
    sinks: Float[Array, "1 heads 1 1"] | None = None
    pattern: Pattern | None = None  # set if it says all that the arrays above mask

    @property
    def biases(self) -> "Masks":
        """The parts that have gradients."""
        return Masks(bias=self.bias, factors=self.factors, sinks=self.sinks)

    def with_dropout(self, query_hash: jax.Array, key_hash: jax.Array) -> "Masks":
        return self._replace(query_hash=query_hash, key_hash=key_hash)

    def looking_ahead(self, tokens: Integer[Array, "batch queries"]) -> "Masks":
        """Lets each query see this many keys past its last one."""
        if self.last_key is None:
            return self
        last_key = self.last_key + tokens.astype(jnp.int32).reshape(len(tokens), 1, -1, 1)
        return self._replace(last_key=last_key, pattern=None)

    def only(self, names: tuple[str, ...]) -> "Masks":
        return Masks(**{name: getattr(self, name) for name in names})

    def updated(self, other: "Masks") -> "Masks":
        """Returns these masks, with each part that `other` has taken from there."""
        pairs = zip(self, other, strict=True)
        return Masks._make(old if new is None else new for old, new in pairs)


QUERY_MASKS = ("first_key", "last_key", "query_segment", "query_hash")
KEY_MASKS = ("key_index", "key_segment", "key_hash")
VISIBILITY = ("first_key", "last_key", "query_segment", "key_index", "key_segment")


def make_masks(
    queries: int,
    keys: int,
    causal: bool = False,
    window: ArrayLike | None = None,
    key_mask: jax.Array | None = None,
    segment_ids: tuple[jax.Array, jax.Array] | None = None,
    order: tuple[jax.Array, jax.Array] | None = None,
) -> Masks:
    """Builds the masks of a call.

    The last query is aligned with the last key, unless `order` gives the positions of each row's
    queries and keys, with `HIDDEN` for a key that is not seen. The other keys' must rise.
    """
    position, index = order or (jnp.arange(keys - queries, keys)[None], jnp.arange(keys)[None])
    position, masks = position.astype(jnp.int32)[:, None, :, None], Masks()
    if causal or window is not None or key_mask is not None or order:
        index = index if key_mask is None else jnp.where(key_mask, index, HIDDEN)
        masks = masks._replace(key_index=index.astype(jnp.int32)[:, None, None])
    if window is not None:
        reach = jnp.minimum(window, queries + keys).astype(jnp.int32) - 1
        masks = masks._replace(
            first_key=jnp.maximum(position - reach, 0), last_key=position + reach
        )
    if causal:
        masks = masks._replace(last_key=position)
    if segment_ids is not None:
        query_ids, key_ids = (ids.astype(jnp.int32) for ids in segment_ids)
        masks = masks._replace(
            query_segment=query_ids[:, None, :, None], key_segment=key_ids[:, None, None]
        )
    known_window = window is None or (causal and not is_traced(window))
    same_in_every_row = key_mask is None and segment_ids is None and order is None
    if known_window and same_in_every_row and (queries == keys or not causal):
        size = keys if window is None else int(np.asarray(window))
        masks = masks._replace(pattern=Pattern(bool(causal), size if size < keys else None))
    return masks


def apply_masks(scores: jax.Array, masks: Masks) -> jax.Array:
    """Adds the bias, and sets the scores of keys that are not seen to minus infinity."""
    if masks.factors is not None:
        scores += masks.factors.dense()
    if masks.bias is not None:
        scores += masks.bias.astype(scores.dtype)
    visible = None
    if masks.key_index is not None:
        visible = masks.key_index >= (0 if masks.first_key is None else masks.first_key)
        if masks.last_key is not None:
            visible &= masks.key_index <= masks.last_key
    if masks.query_segment is not None and masks.key_segment is not None:
        same = masks.query_segment == masks.key_segment
        visible = same if visible is None else visible & same
    return scores if visible is None else jnp.where(visible, scores, -jnp.inf)


def apply_dropout(weights: jax.Array, masks: Masks, rate: float) -> jax.Array:
    if not rate:
        return weights
    assert masks.query_hash is not None and masks.key_hash is not None
    return jnp.where(keeps(masks.query_hash, masks.key_hash, rate), weights / (1 - rate), 0.0)


def pad_masks(masks: Masks, lengths: tuple[int, int], padded: tuple[int, int]) -> Masks:
    """Extends the masks from (queries, keys) `lengths` to `padded`, hiding the new keys."""
    index = masks.key_index
    if padded[1] > lengths[1]:
        if index is None:
            index = jnp.arange(lengths[1], dtype=jnp.int32).reshape(1, 1, 1, -1)
        index = pad_axis(index, 3, padded[1], constant_values=HIDDEN)

    def extend(mask: jax.Array) -> jax.Array:
        for axis, size in enumerate(padded, start=2):
            # Repeating the edge keeps the padding from widening the range of tiles in use.
            mask = mask if mask.shape[axis] == 1 else pad_axis(mask, axis, size, mode="edge")
        return mask

    factors = jax.tree.map(lambda factor: pad_axis(factor, 2, padded[0]), masks.factors)
    extended = jax.tree.map(extend, masks._replace(key_index=None, factors=None))
    return extended._replace(key_index=index, factors=factors)
