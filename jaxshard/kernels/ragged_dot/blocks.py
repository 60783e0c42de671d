"""Where a kernel finds its operands."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxshard.kernels.ragged_dot.tiles import Tiles


def block_at(ref: Any, place: tuple[Any, Any], shape: tuple[int, int], *group: Any) -> Any:
    """A block of a matrix, or of one group's matrix. `place` counts blocks."""
    return ref.at[*group, *(pl.ds(n * side, side) for n, side in zip(place, shape, strict=True))]


def boundaries(tiles: Tiles, groups: int) -> jax.Array:
    """`[groups + 1]`: a group's used tiles run from its entry to the next."""
    before = tiles.owners[None] < jnp.arange(groups + 1, dtype=jnp.int32)[:, None]
    return jnp.minimum(before.sum(1, dtype=jnp.int32), tiles.used)
