"""cuDNN's attention, through JAX. Any mask but the plain causal one reaches it as a dense bias."""

import jax
import jax.numpy as jnp

from jaxshard.attention.terms import Settings, Terms, apply_terms, pad_terms
from jaxshard.attention.tiles import LOWEST, unpad
from jaxshard.padding import pad_axis, round_up

_HIDDEN = -(2.0**15)  # finite in float16, and no score can make up for it


def attend(q: jax.Array, k: jax.Array, v: jax.Array, terms: Terms, settings: Settings) -> jax.Array:
    """One shard's output. JAX differentiates it."""
    lengths, dense, sees_a_key = (q.shape[1], k.shape[1]), None, jnp.array(True)
    has_bias = bool(jax.tree.leaves(terms.biases))
    causal = terms.triangle is not None and not has_bias
    if jax.tree.leaves(terms) and not causal:
        lengths = (round_up(lengths[0], 2), round_up(lengths[1], 2))  # for a gradient with a bias
        dense, sees_a_key = _as_bias(terms, q, k, lengths)
    depth = round_up(q.shape[3], 8)

    def padded(array: jax.Array, side: int) -> jax.Array:
        return pad_axis(pad_axis(array, 1, lengths[side]), 3, depth)

    out = jax.nn.dot_product_attention(
        padded(q, 0),
        padded(k, 1),
        padded(v, 1),
        bias=dense if has_bias else None,
        # As a mask it gets no gradient. A row that sees nothing is zeroed below.
        mask=None if has_bias or dense is None else (dense == 0) | ~sees_a_key.swapaxes(1, 2),
        scale=settings.scale,
        is_causal=causal,
        implementation="xla" if settings.interpret else "cudnn",
    )
    return unpad(jnp.where(sees_a_key, out, 0), q)


def _as_bias(
    terms: Terms, q: jax.Array, k: jax.Array, lengths: tuple[int, int]
) -> tuple[jax.Array, jax.Array]:
    if terms.factors is not None:
        own = apply_terms(jnp.zeros((), jnp.float32), terms.biases)
        terms = terms._replace(bias=own, factors=None)
    terms = pad_terms(terms, (q.shape[1], k.shape[1]), lengths)
    dense = apply_terms(jnp.zeros((len(q), 1, *lengths), jnp.float32), terms)
    # Each row's largest entry moves to zero, where 16 bits are finest.
    top = jax.lax.stop_gradient(dense.max(3, keepdims=True))
    bias = jnp.maximum(dense - jnp.maximum(top, LOWEST), _HIDDEN)
    return bias.astype(q.dtype), (top > LOWEST).swapaxes(1, 2)
