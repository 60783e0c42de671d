"""Attention with the whole score matrix: the definition that the other back ends are tested on."""

import jax
import jax.numpy as jnp

from jaxshard.attention.terms import Settings, Terms, apply_dropout, apply_terms
from jaxshard.attention.tiles import LOWEST, Softmax


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, terms: Terms, settings: Settings
) -> tuple[jax.Array, jax.Array]:
    """The output, and the `[batch, heads, queries, keys]` weights after dropout."""
    k, v = (jnp.repeat(array, q.shape[2] // k.shape[2], axis=2) for array in (k, v))
    wide = jnp.promote_types(q.dtype, jnp.float32)
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=wide)
    scores = apply_terms(scores * settings.scale, terms)
    top = jax.lax.stop_gradient(jnp.maximum(scores.max(-1, keepdims=True), LOWEST))
    weights = jnp.exp(scores - top)
    weights *= Softmax(top, weights.sum(-1, keepdims=True)).scale
    weights = apply_dropout(weights, terms, settings.dropout_rate).astype(v.dtype)
    out = jnp.einsum("bhqk,bkhd->bqhd", weights, v, preferred_element_type=wide)
    return out.astype(q.dtype), weights
