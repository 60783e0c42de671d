"""The grouped product with a copy of a kernel for each tile. It is for counting and checking."""

import jax
import jax.numpy as jnp

from jaxshard.kernels.ragged_dot.tiles import Tiles


def product(rows: jax.Array, kernels: jax.Array, tiles: Tiles, *, transposed: bool) -> jax.Array:
    own = kernels[tiles.owners]
    return jax.lax.collapse(_tiled(rows, tiles) @ (own.mT if transposed else own), 0, 2)


def kernel_gradient(
    rows: jax.Array, cotangent: jax.Array, tiles: Tiles, *, groups: int
) -> jax.Array:
    by_tile = _tiled(rows, tiles).mT @ _tiled(cotangent, tiles)
    return jax.ops.segment_sum(by_tile, tiles.owners, groups)


def _tiled(rows: jax.Array, tiles: Tiles) -> jax.Array:
    used = jnp.arange(len(tiles.owners)) < tiles.used
    return jnp.where(used[:, None, None], rows.reshape(len(used), -1, rows.shape[-1]), 0)
