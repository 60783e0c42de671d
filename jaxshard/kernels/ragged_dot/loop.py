"""Two grouped products and what lies between them, a tile at a time, on any device.

A tile is gathered, multiplied and added to its tokens while it is in the cache. Only what the first
product gives is ever held for all the rows.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import sequential_vmap

from jaxshard.core.platforms import zeros_after
from jaxshard.kernels.ragged_dot.sorting import Sorting

_MOST_ROWS = 512

# `first(rows, kernels)` and `second(hidden, weights, kernels)`, on one group's kernels.
Halves = tuple[Callable[..., jax.Array], Callable[..., jax.Array]]


def tile_rows(rows_per_group: int) -> int:
    """Each tile repacks its group's kernels, so two should just hold most groups."""
    return min(_MOST_ROWS, max(1, rows_per_group * 9 // 16))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def tile_by_tile(halves: Halves, sorting: Sorting, operands: Any) -> jax.Array:
    """Each token's sum over its rows.

    `operands` are the tokens, a weight for each row, and the two halves' pytrees of kernels.
    """
    return _forward(halves, sorting, operands)[0]


def _forward(halves: Halves, sorting: Sorting, operands: Any) -> tuple[jax.Array, Any]:
    y, hidden = sequential_vmap(functools.partial(_forward_loop, halves))(sorting, operands)
    return y, (sorting, operands, checkpoint_name(hidden, "mlp_hidden"))


def _backward(halves: Halves, saved: Any, cotangent: jax.Array) -> tuple[None, Any]:
    return None, sequential_vmap(functools.partial(_backward_loop, halves))(*saved, cotangent)


tile_by_tile.defvjp(_forward, _backward)


def _forward_loop(halves: Halves, sorting: Sorting, operands: Any) -> tuple[jax.Array, jax.Array]:
    def through(number: Any) -> tuple[jax.Array, ...]:
        tokens, (rows, weights, first, second) = _tile(sorting, operands, number)
        hidden = halves[0](rows, first)
        return tokens, hidden, halves[1](hidden, weights, second)

    def step(number: jax.Array, carry: Any) -> Any:
        tokens, hidden, y = through(number)
        return _add_rows(carry[0], tokens, y), carry[1].at[number].set(hidden)

    x, like, (owners, used) = operands[0], jax.eval_shape(through, 0)[1], sorting.tiles
    start = _total(x, x), zeros_after(x, (len(owners), *like.shape), like.dtype)
    y, hidden = lax.fori_loop(0, used, step, start)
    return y.astype(x.dtype), hidden


def _backward_loop(
    halves: Halves, sorting: Sorting, operands: Any, hidden: jax.Array, cotangent: jax.Array
) -> Any:
    owners, used = sorting.tiles

    def step(number: jax.Array, sums: Any) -> Any:
        tokens, (rows, weights, first, second) = _tile(sorting, operands, number)
        pull_back = jax.vjp(halves[1], hidden[number], weights, second)[1]
        d_hidden, d_weights, d_second = pull_back(_rows(cotangent, tokens))
        d_rows, d_first = jax.vjp(halves[0], rows, first)[1](d_hidden)
        return (
            _add_rows(sums[0], tokens, d_rows),
            lax.dynamic_update_slice_in_dim(sums[1], d_weights, number * len(tokens), 0),
            *jax.tree.map(
                functools.partial(_add_at, owners[number]), sums[2:], (d_first, d_second)
            ),
        )

    start = jax.tree.map(functools.partial(_total, cotangent), operands)
    sums = lax.fori_loop(0, used, step, start)
    return jax.tree.map(lambda total, like: total.astype(like.dtype), sums, operands)


def _tile(sorting: Sorting, operands: Any, number: Any) -> tuple[jax.Array, Any]:
    """Its rows' tokens, and its part of the operands."""
    (x, weights, *kernels), owners = operands, sorting.tiles.owners
    tokens, weights = (a.reshape(len(owners), -1, 1)[number] for a in (sorting.tokens, weights))
    # Else JAX 0.10 on a CPU widens every group's 16-bit kernels before the loop.
    kernels, group = lax.optimization_barrier((kernels, owners[number]))
    own = jax.tree.map(lambda kernel: kernel[group], kernels)
    return tokens[:, 0], (_rows(x, tokens[:, 0]), weights, *own)


def _rows(array: jax.Array, tokens: jax.Array) -> jax.Array:
    return array.at[tokens].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _add_rows(total: jax.Array, tokens: jax.Array, rows: jax.Array) -> jax.Array:
    return total.at[tokens].add(rows.astype(total.dtype), mode="drop", wrap_negative_indices=False)


def _add_at(group: jax.Array, total: jax.Array, part: jax.Array) -> jax.Array:
    return lax.dynamic_update_index_in_dim(total, total[group] + part, group, 0)


def _total(ready: jax.Array, like: jax.Array) -> jax.Array:
    return zeros_after(ready, like.shape, jnp.promote_types(like.dtype, jnp.float32))
