"""The ragged dot with a copy of a matrix for each tile, for tests and for counting FLOPs."""

import jax
import jax.numpy as jnp

from jaxshard.kernels.ragged_dot.tiles import Matrices, Rows, Tiles


def product(rows: Rows, kernels: Matrices, tiles: Tiles, *, transposed: bool) -> Rows:
    copies = kernels[tiles.owners]
    return jax.lax.collapse(_tiled(rows, tiles) @ (copies.mT if transposed else copies), 0, 2)


def kernel_gradient(rows: Rows, cotangent: Rows, tiles: Tiles, *, groups: int) -> Matrices:
    by_tile = _tiled(rows, tiles).mT @ _tiled(cotangent, tiles)
    return jax.ops.segment_sum(by_tile, tiles.owners, groups)


def _tiled(rows: jax.Array, tiles: Tiles) -> jax.Array:
    used = jnp.arange(len(tiles.owners)) < tiles.used
    return jnp.where(used[:, None, None], rows.reshape(len(used), -1, rows.shape[-1]), 0)
