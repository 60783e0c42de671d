"""The grouped product as a loop over tiles, which runs on any device."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jaxshard.grouped.tiles import Tiles


def product(rows: jax.Array, kernels: jax.Array, tiles: Tiles, *, transposed: bool) -> jax.Array:
    tiled = rows.reshape(len(tiles.owners), -1, rows.shape[-1])
    outputs = kernels.shape[1 if transposed else 2]

    def multiply(tile: jax.Array, results: jax.Array) -> jax.Array:
        equation = "ri,oi->ro" if transposed else "ri,io->ro"
        return results.at[tile].set(jnp.einsum(equation, tiled[tile], kernels[tiles.owners[tile]]))

    nothing = jnp.zeros((*tiled.shape[:2], outputs), rows.dtype)
    return jax.lax.fori_loop(0, tiles.used, multiply, nothing).reshape(-1, outputs)


def kernel_gradient(
    rows: jax.Array, cotangent: jax.Array, tiles: Tiles, *, groups: int
) -> jax.Array:
    left, right = (x.reshape(len(tiles.owners), -1, x.shape[-1]) for x in (rows, cotangent))

    def add(tile: jax.Array, sums: jax.Array) -> jax.Array:
        part = jnp.einsum("ri,ro->io", left[tile], right[tile], preferred_element_type=sums.dtype)
        return sums.at[tiles.owners[tile]].add(part)

    shape = (groups, rows.shape[-1], cotangent.shape[-1])
    nothing = jnp.zeros(shape, jnp.promote_types(rows.dtype, jnp.float32))
    return jax.lax.fori_loop(0, tiles.used, add, nothing).astype(rows.dtype)
