"""The cross-entropy and its gradients in one loop, over chunks of tokens.

While a chunk's logits exist, one more product gives each token's gradient, and another the table's.
The compiler drops those that a step does not use.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxshard.core.padding import pad_axis, round_up
from jaxshard.layers.products import traits
from jaxshard.losses.chunks import MIN_CHUNKS, Tiling
from jaxshard.losses.strips import STRIP, by_strips
from jaxshard.sharding.layout import psum

_MOST_BYTES = 2**30  # of a chunk's logits, or of any other temporary array
_LOWEST = np.finfo(np.float32).min


class TokenLosses(NamedTuple):
    """Each token's loss and its gradient, both 0 without a target."""

    losses: Float[Array, "batch length"]
    normalizer: Float[Array, "batch length"]  # the logits' log-sum-exp
    d_hidden: Float[Array, "batch length features"]
    d_table: Float[Array, "token_shards rows features"]  # of the losses' sum


def token_losses(
    tiling: Tiling, hidden: Array, table: Array, targets: Array, *, wide: bool
) -> TokenLosses:
    """The losses of logits with no transform. `wide` holds those in float32."""
    axes = tiling.layout.axes("vocab")
    # `_with_ones` copies the table, which for a large one takes more memory than the logits.
    wide |= table.nbytes > tiling.layout.count(axes) * _MOST_BYTES
    logit_type = jnp.promote_types(table.dtype, jnp.float32) if wide else table.dtype
    # In float16, a gradient stays wide until the loss's scale has multiplied it.
    kept_type = jnp.bfloat16 if table.dtype == jnp.bfloat16 else jnp.float32
    # The odds of a whole vocabulary must add up to a finite number, also in float16.
    headroom = math.log(max(2 * tiling.vocab_size / float(jnp.finfo(table.dtype).max), 1))

    def on_shard(hidden: Array, table: Array, targets: Array) -> TokenLosses:
        first_id, tokens = lax.axis_index(axes) * len(table) if axes else 0, targets.size
        columns, features = jnp.arange(len(table))[None], table.shape[1]
        rows, local_id = hidden.reshape(tokens, -1), targets.reshape(-1, 1) - first_id
        right = table if logit_type.itemsize > 2 else _with_ones(table)
        # An accelerator has time for a second exponential, and saves reading the logits again.
        in_one_pass = right is table and not traits(tiling.layout).slow_to_allocate
        count = _chunk_count(tokens, len(table) * logit_type.itemsize)
        total_type = kept_type if count <= MIN_CHUNKS else jnp.float32  # each chunk rounds it once

        def chunk(d_table: Array, part: tuple[Array, ...]) -> tuple[Array, tuple[Array, ...]]:
            rows, local_id, weight = part
            is_local = (local_id >= 0) & (local_id < len(table))
            place = jnp.where(is_local, local_id, len(table))[:, 0]
            # The target's logit is computed apart, in float32, so the others are read only twice.
            target_rows = right.at[place, :features].get(mode="fill", fill_value=0)
            target_rows = target_rows.astype(jnp.float32)
            picked = psum((rows * target_rows).sum(1, keepdims=True), axes)
            left, centre = (rows, 0) if right is table else _centred(rows, picked)
            logits = jnp.einsum("te,ve->tv", left, right, preferred_element_type=logit_type)
            is_other = (columns != local_id) & (first_id + columns < tiling.vocab_size)
            logits = jnp.where(is_other, logits.astype(jnp.float32), _LOWEST)
            picked -= centre
            own_top, own_mass = (
                _top_and_mass(logits) if in_one_pass else (logits.max(1)[:, None], 0)
            )
            top = jnp.maximum(own_top, picked)
            top = (lax.pmax(top, axes) if axes else top) + headroom
            odds = jnp.exp(logits - top).astype(left.dtype)
            d_rows = jnp.einsum("tv,ve->te", odds, right, preferred_element_type=jnp.float32)
            if in_one_pass:
                other_mass = own_mass * jnp.exp(own_top - top)
            elif right is table:
                other_mass = jnp.exp(logits - top).sum(1, keepdims=True)
            else:
                other_mass = d_rows[:, -1:]  # that product has summed the odds
            other_mass = psum(other_mass, axes)
            mass = other_mass + jnp.exp(picked - top)
            share, log_mass = weight / mass, jnp.log(mass)
            d_rows = psum((d_rows[:, :features] - other_mass * target_rows) * share, axes)
            of_target = -other_mass[:, 0].astype(odds.dtype)
            errors = odds.at[jnp.arange(len(odds)), place].set(of_target, mode="drop")
            weighted = (rows * share).astype(rows.dtype)
            d_table += jnp.einsum("tv,te->ve", errors, weighted, preferred_element_type=total_type)
            losses = jnp.where(weight == 0, 0, weight * (top - picked + log_mass))
            return d_table, (losses, top + centre + log_mass, d_rows.astype(kept_type))

        padded, weights = round_up(tokens, count), tiling.weights(targets).reshape(-1, 1)
        parts = tuple(
            pad_axis(x, 0, padded).reshape(count, padded // count, -1)
            for x in (rows, local_id, weights)
        )
        is_large = table.dtype == jnp.float32 and len(table) > STRIP
        in_strips = is_large and traits(tiling.layout).slow_to_allocate
        is_real = first_id + columns[0] < tiling.vocab_size
        step = functools.partial(by_strips, table, is_real, axes) if in_strips else chunk
        d_table, results = lax.scan(step, jnp.zeros(table.shape, total_type), parts)
        losses, normalizer, d_hidden = (x.reshape(padded, -1)[:tokens] for x in results)
        losses, normalizer = losses.reshape(targets.shape), normalizer.reshape(targets.shape)
        return TokenLosses(losses, normalizer, d_hidden.reshape(hidden.shape), d_table[None])

    tokens, rows = tiling.specs
    results = TokenLosses._make((tokens, tokens, tokens, tiling.table_gradient_spec))
    run = tiling.layout.per_shard(on_shard, (tokens, rows, tokens), results)
    return run(hidden, table, targets)


def _chunk_count(tokens: int, bytes_each: int) -> int:
    count = min(tokens, MIN_CHUNKS)
    while count < tokens and tokens * bytes_each > count * _MOST_BYTES:
        count *= 2
    return count


def _top_and_mass(logits: Array) -> tuple[Array, Array]:
    """Each row's maximum, and its sum of odds against that, in one pass."""

    def merged(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
        top = lax.max(first[0], second[0])
        return top, first[1] * lax.exp(first[0] - top) + second[1] * lax.exp(second[0] - top)

    top, mass = lax.reduce((logits, jnp.ones_like(logits)), (_LOWEST, np.float32(0)), merged, (1,))
    return top[:, None], mass[:, None]


def _with_ones(table: Array) -> Array:
    return jnp.pad(table, ((0, 0), (0, 8)), constant_values=1)  # tensor cores read rows of 16 bytes


def _centred(rows: Array, picked: Array) -> tuple[Array, Array]:
    """Widens 16-bit rows, so that their product with `_with_ones` subtracts the second result.

    That is the target's logit, rounded. The likely tokens' logits then lie near zero, where 16 bits
    hold them well.
    """
    bits = jnp.finfo(rows.dtype)
    centre = lax.reduce_precision(picked, bits.nexp, bits.nmant)
    return jnp.concatenate([rows, jnp.pad(-centre.astype(rows.dtype), ((0, 0), (0, 7)))], 1), centre
