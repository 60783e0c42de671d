"""A chunk of tokens' cross-entropy and gradients, a strip of the vocabulary at a time.

This is how a CPU does it. A strip's logits stay in the cache from one product to the next, and only
their exponentials go to memory, for the table's gradient.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from jaxshard.sharding.layout import MeshAxes, psum

STRIP = 1024  # rows of the table


def by_strips(
    table: Float[Array, "rows features"],
    is_real: Bool[Array, " rows"],
    axes: MeshAxes,
    d_table: Float[Array, "rows features"],
    part: tuple[Array, ...],
) -> tuple[Array, tuple[Array, ...]]:
    """Adds to `d_table`, and returns it with the tokens' losses, normalizers and gradients.

    Args:
        table: This device's shard, which has at least `STRIP` rows. `axes` split the whole.
        is_real: False for the rows that pad the vocabulary.
        part: The hidden states, and `[tokens, 1]` arrays of their targets' rows and their weights.
    """
    hidden, local_id, weight = part
    firsts = np.arange(0, len(table), STRIP)
    starts = np.minimum(firsts, len(table) - STRIP)  # the last may overlap the one before

    def absorb(sums: PyTree, strip: PyTree) -> PyTree:
        (old_top, mass, mean_row), (first, start) = sums, strip
        rows, counts = (lax.dynamic_slice_in_dim(a, start, STRIP) for a in (table, is_real))
        counts &= start + jnp.arange(STRIP) >= first
        logits = jnp.where(counts[:, None], rows @ hidden.T, -jnp.inf)
        top = jnp.maximum(old_top, logits.max(0)[:, None])
        odds, decay = jnp.exp(logits - top.T), jnp.exp(old_top - top)
        sums = top, mass * decay + odds.sum(0)[:, None], mean_row * decay + odds.T @ rows
        return sums, (odds, top)

    lowest = jnp.full_like(weight, jnp.finfo(weight.dtype).min)
    empty = lowest, jnp.zeros_like(weight), jnp.zeros_like(hidden)
    (own_top, mass, mean_row), kept = lax.scan(absorb, empty, (firsts, starts))
    top = lax.pmax(own_top, axes) if axes else own_top
    mass, mean_row = (psum(total * jnp.exp(own_top - top), axes) for total in (mass, mean_row))

    def add(d_table: Array, strip: PyTree) -> tuple[Array, None]:
        start, (odds, strip_top) = strip
        d_rows = odds @ (hidden * (weight * jnp.exp(strip_top - top) / mass))
        d_rows += lax.dynamic_slice_in_dim(d_table, start, STRIP)
        return lax.dynamic_update_slice_in_dim(d_table, d_rows, start, 0), None

    place = jnp.where(local_id >= 0, local_id, len(table))[:, 0]
    d_table = lax.scan(add, d_table, (starts, kept))[0].at[place].add(-weight * hidden, mode="drop")
    target_row = psum(table.at[place].get(mode="fill", fill_value=0), axes)
    losses = top - (hidden * target_row).sum(1, keepdims=True) + jnp.log(mass)
    losses = jnp.where(weight == 0, 0, weight * losses)
    return d_table, (losses, top + jnp.log(mass), weight * (mean_row / mass - target_row))
