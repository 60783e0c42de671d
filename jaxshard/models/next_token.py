"""Which position predicts each label of a causal language model.

The loss pairs position `t` with the label at `t + 1`. So the label that follows a gap in the mask
moves back to the gap's start, and its log-probability returns afterwards. Hidden states stay put.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxshard.core.annotations import Ids, KeyMask
from jaxshard.layers.embedding import IGNORED
from jaxshard.layers.positions import outside_gaps


@jax.jit
def targets_from(labels: Ids, key_mask: KeyMask | None, segment_ids: Ids | None) -> jax.Array:
    """The labels, each just after the token of its document that predicts it, if there is one."""
    predictable, own_segments = jnp.ones(labels.shape, bool), segment_ids
    if key_mask is not None:
        kept, length = outside_gaps(key_mask), labels.shape[1]
        index = jnp.arange(length)[None]
        following = lax.cummin(jnp.where(kept, index, length), axis=1, reverse=True)
        labels, own_segments = jax.tree.map(lambda a: _at(a, following), (labels, segment_ids))
        predictable &= _one_later(kept) & key_mask.any(1, keepdims=True)
    if segment_ids is not None and own_segments is not None:
        predictable &= (own_segments == _one_later(segment_ids)) & (own_segments != 0)
    return jnp.where(predictable, labels, IGNORED)


@jax.jit
def at_labels(by_target: jax.Array, key_mask: KeyMask) -> jax.Array:
    """Takes values from the places that `targets_from` gave the labels, back to the labels' own."""
    kept = outside_gaps(key_mask)
    after_kept = jnp.where(kept, jnp.arange(kept.shape[1])[None] + 1, 0)
    return jnp.where(kept, _at(by_target, _one_later(lax.cummax(after_kept, axis=1))), 0)


def _at(array: jax.Array, places: jax.Array) -> jax.Array:
    return jnp.take_along_axis(array, places, 1, mode="promise_in_bounds")


def _one_later(array: jax.Array) -> jax.Array:
    return jnp.pad(array[:, :-1], ((0, 0), (1, 0)))
