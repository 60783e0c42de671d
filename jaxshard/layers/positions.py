"""What an attention mask and segment ids say about keys and positions."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxshard.core.annotations import IdsLike, KeyMask, MaskLike
from jaxshard.core.arrays import as_array
from jaxshard.core.trees import is_traced
from jaxshard.kernels.attention.flash import as_keep_mask
from jaxshard.kernels.attention.masks import HIDDEN
from jaxshard.layers.bad_inputs import zero_where_bad


def checked_mask(mask: Any, name: str) -> Any:
    """A mask of zeros and ones as booleans. Traced values are left to an `InputWatch`."""
    if is_traced(mask) and mask.dtype != bool:
        mask = zero_where_bad(mask, (mask != 0) & (mask != 1))
    return as_keep_mask(mask, name)


def split_mask(attention_mask: MaskLike | None) -> tuple[KeyMask | None, Array | None]:
    """A mask as `(key_mask, bias)`, one or both of them None."""
    if attention_mask is None:
        return None, None
    mask = as_array(attention_mask, "attention_mask")
    if mask.ndim == 2:
        return checked_mask(mask, "attention_mask"), None
    if mask.ndim != 4:
        raise ValueError(
            f"attention_mask has shape {mask.shape}. Give [batch, length] with 1 to keep, or "
            "[batch, 1 or heads, 1 or length, length] to add to the scores."
        )
    if jnp.issubdtype(mask.dtype, jnp.floating):
        return None, mask
    return None, jnp.where(checked_mask(mask, "attention_mask"), 0.0, -jnp.inf)


def positions_from(length: int, key_mask: KeyMask | None, segment_ids: IdsLike | None) -> jax.Array:
    """Each token's position: the number of real tokens before it in its document.

    Padding on the right counts on, as it does in transformers.
    """
    positions = jnp.arange(length, dtype=jnp.int32)[None]
    if key_mask is not None:
        kept = outside_gaps(key_mask)
        positions = jnp.cumsum(kept, 1, dtype=jnp.int32) - kept
    if segment_ids is not None:
        starts = jnp.where(document_starts(jnp.asarray(segment_ids)), positions, 0)
        positions -= jax.lax.cummax(starts, axis=1)
    return positions


def outside_gaps(key_mask: KeyMask) -> jax.Array:
    """True at real tokens, and at the padding after the last: transformers counts that on."""
    return key_mask | (jax.lax.cumsum(key_mask.astype(jnp.int32), axis=1, reverse=True) == 0)


def order_from(key_mask: KeyMask) -> tuple[jax.Array, jax.Array]:
    """The places of queries and of keys once the mask's gaps are closed, as a cache has them."""
    order = jnp.cumsum(outside_gaps(key_mask), 1, dtype=jnp.int32) - 1
    return order, jnp.where(key_mask, order, HIDDEN)


def document_starts(segment_ids: Array) -> jax.Array:
    """True at the first token of each run of equal ids."""
    return jnp.pad(
        segment_ids[:, 1:] != segment_ids[:, :-1], ((0, 0), (1, 0)), constant_values=True
    )
