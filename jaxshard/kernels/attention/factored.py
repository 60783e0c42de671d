"""A bias over keys that lie on a grid, given as its two factors so that it is never built."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxshard.kernels.pallas import Index


class FactoredBias(NamedTuple):
    """The bias `rows[..., q, i] + columns[..., q, j]` for the key at `(i, j)` of a row-major grid.

    Batch, heads and queries broadcast.
    """

    rows: Float[Array, "batch heads queries grid_height"]
    columns: Float[Array, "batch heads queries grid_width"]

    def dense(self) -> jax.Array:
        """Builds the `[batch, heads, queries, keys]` bias, in float32 or wider."""
        rows, columns = (factor.astype(jnp.promote_types(factor.dtype, "f")) for factor in self)
        return lax.collapse(rows[..., :, None] + columns[..., None, :], rows.ndim - 1)

    def finite(self, dtype: DTypeLike) -> "FactoredBias":
        """Casts, and clips minus infinity, whose product with a selector's zero would be NaN."""
        lowest = jnp.finfo(dtype).min / 4
        return FactoredBias(*(jnp.maximum(factor.astype(dtype), lowest) for factor in self))


def selectors(first_key: Index, keys: int, grid_width: int, like: FactoredBias) -> FactoredBias:
    """Returns one-hot `[keys, size]` matrices of the row and column of each key from `first_key`.

    A kernel cannot gather, so it multiplies each factor by its matrix.
    """

    def one_hot(coordinate: jax.Array, size: int) -> jax.Array:
        return coordinate == lax.broadcasted_iota(jnp.int32, (keys, size), 1)

    key, width = first_key + lax.broadcasted_iota(jnp.int32, (keys, 1), 0), jnp.int32(grid_width)
    row_count, column_count = (factor.shape[-1] for factor in like)
    return FactoredBias(
        one_hot(lax.div(key, width), row_count), one_hot(lax.rem(key, width), column_count)
    )
