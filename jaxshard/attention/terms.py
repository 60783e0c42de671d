"""Masks, biases and dropout, defined once for all back ends.

Each is held as small arrays that broadcast against `[batch, heads, queries, keys]` scores. They
are padded, sharded, tiled and sent round a ring just as the queries and keys they describe, so no
back end needs to know where its tile lies.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxshard.attention.card import Card
from jaxshard.noise import keeps
from jaxshard.padding import pad_axis
from jaxshard.trees import is_traced

HIDDEN = -1  # the index of a key that no query sees


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Pattern:
    """Says, even under jit, that a mask is made of these alone. A causal one is on a square."""

    causal: bool
    window: int | None  # only with `causal`
    key_mask: bool


class Terms(NamedTuple):
    """Everything but `q @ k` that decides the attention weights. Absent parts are None."""

    first_key: Any = None  # a query sees the keys whose index lies from first to last
    last_key: Any = None
    query_segment: Any = None
    query_noise: Any = None
    key_index: Any = None
    key_segment: Any = None
    key_noise: Any = None
    bias: Any = None
    factors: Any = None  # a FactoredBias, whose last axes are not the keys
    pattern: Any = None

    @property
    def biases(self) -> "Terms":
        """The terms that have gradients."""
        return Terms(bias=self.bias, factors=self.factors)

    def with_noise(self, query_noise: jax.Array, key_noise: jax.Array) -> "Terms":
        return self._replace(query_noise=query_noise, key_noise=key_noise)

    def only(self, names: tuple[str, ...]) -> "Terms":
        return Terms(**{name: getattr(self, name) for name in names})

    def updated(self, other: "Terms") -> "Terms":
        return Terms(*(old if new is None else new for old, new in zip(self, other, strict=True)))


QUERY_TERMS = ("first_key", "last_key", "query_segment", "query_noise")
KEY_TERMS = ("key_index", "key_segment", "key_noise")


class Settings(NamedTuple):
    """The static arguments of a back end."""

    scale: float
    dropout_rate: float = 0.0
    platform: str = "cpu"
    interpret: bool = False
    card: Card = Card()


def mask_terms(
    queries: int,
    keys: int,
    *,
    causal: bool,
    window: Any,
    key_mask: jax.Array | None,
    segment_ids: tuple[jax.Array, jax.Array] | None,
    order: tuple[jax.Array, jax.Array] | None = None,
) -> Terms:
    """The terms of a mask.

    The last query is aligned with the last key, unless `order` gives each row's queries and keys
    their places, with `HIDDEN` for a key that is not seen.
    """
    own, index = order or (jnp.arange(keys - queries, keys)[None], jnp.arange(keys)[None])
    own, terms = own.astype(jnp.int32)[:, None, :, None], Terms()
    if causal or window is not None or key_mask is not None or order:
        index = index if key_mask is None else jnp.where(key_mask, index, HIDDEN)
        terms = terms._replace(key_index=index.astype(jnp.int32)[:, None, None])
    if window is not None:
        reach = jnp.minimum(window, queries + keys).astype(jnp.int32) - 1
        terms = terms._replace(first_key=jnp.maximum(own - reach, 0), last_key=own + reach)
    if causal:
        terms = terms._replace(last_key=own)
    if segment_ids is not None:
        of_queries, of_keys = (ids.astype(jnp.int32) for ids in segment_ids)
        terms = terms._replace(
            query_segment=of_queries[:, None, :, None], key_segment=of_keys[:, None, None]
        )
    known_window = window is None or (causal and not is_traced(window))
    if known_window and segment_ids is None and order is None and (queries == keys or not causal):
        cuts = None if window is None or int(window) >= keys else int(window)
        terms = terms._replace(pattern=Pattern(bool(causal), cuts, key_mask is not None))
    return terms


def apply_terms(scores: jax.Array, terms: Terms) -> jax.Array:
    """Adds the bias, and sets the scores of keys that are not seen to minus infinity."""
    if terms.factors is not None:
        scores += terms.factors.dense()
    if terms.bias is not None:
        scores += terms.bias.astype(scores.dtype)
    visible = None
    if terms.key_index is not None:
        visible = terms.key_index >= (0 if terms.first_key is None else terms.first_key)
    if terms.last_key is not None:
        visible &= terms.key_index <= terms.last_key
    if terms.key_segment is not None:
        same = terms.query_segment == terms.key_segment
        visible = same if visible is None else visible & same
    return scores if visible is None else jnp.where(visible, scores, -jnp.inf)


def apply_dropout(weights: jax.Array, terms: Terms, rate: float) -> jax.Array:
    if not rate:
        return weights
    return jnp.where(keeps(terms.query_noise, terms.key_noise, rate), weights / (1 - rate), 0.0)


def pad_terms(terms: Terms, lengths: tuple[int, int], padded: tuple[int, int]) -> Terms:
    """Extends the terms from (queries, keys) `lengths` to `padded`, hiding the new keys."""
    index = terms.key_index
    if padded[1] > lengths[1]:
        if index is None:
            index = jnp.arange(lengths[1], dtype=jnp.int32).reshape(1, 1, 1, -1)
        index = pad_axis(index, 3, padded[1], constant_values=HIDDEN)

    def extend(term: jax.Array) -> jax.Array:
        for axis, size in enumerate(padded, start=2):
            # Repeating the edge keeps the padding from widening the range of tiles in use.
            term = term if term.shape[axis] == 1 else pad_axis(term, axis, size, mode="edge")
        return term

    factors = jax.tree.map(lambda factor: pad_axis(factor, 2, padded[0]), terms.factors)
    extended = jax.tree.map(extend, terms._replace(key_index=None, factors=None))
    return extended._replace(key_index=index, factors=factors)
