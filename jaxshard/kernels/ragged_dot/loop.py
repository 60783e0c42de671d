"""The experts' MLP as an XLA loop over tiles, for devices that have no ragged-dot kernel.

A tile is gathered, taken through both products and added to its tokens while it is in the
processor's cache. Only the first product's result is ever stored for all the rows.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import sequential_vmap

from jaxshard.core.platforms import zeros_after
from jaxshard.kernels.pallas import Index
from jaxshard.kernels.ragged_dot.sorting import Sorting

_MAX_ROWS = 512

# The MLP of one group: `hidden = first(rows, kernels)`, then `second(hidden, weights, kernels)`.
Halves = tuple[Callable[..., jax.Array], Callable[..., jax.Array]]
# The tokens, a router weight for each row, and the kernels of each half.
Operands = tuple[jax.Array, jax.Array, tuple[jax.Array, ...], tuple[jax.Array, ...]]


def tile_rows(rows_per_group: int) -> int:
    """Sizes tiles so that most groups just fit in two: a CPU repacks the kernels for each tile."""
    return min(_MAX_ROWS, max(1, rows_per_group * 9 // 16))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def tile_by_tile(halves: Halves, sorting: Sorting, operands: Operands) -> jax.Array:
    """Returns, for each token, the sum of the MLP's results for its rows."""
    return _forward(halves, sorting, operands)[0]


def _forward(halves: Halves, sorting: Sorting, operands: Operands) -> tuple[jax.Array, tuple]:
    y, hidden = sequential_vmap(functools.partial(_forward_loop, halves))(sorting, operands)
    return y, (sorting, operands, checkpoint_name(hidden, "mlp_hidden"))


def _backward(halves: Halves, saved: tuple, cotangent: jax.Array) -> tuple[None, Operands]:
    return None, sequential_vmap(functools.partial(_backward_loop, halves))(*saved, cotangent)


tile_by_tile.defvjp(_forward, _backward)


def _forward_loop(
    halves: Halves, sorting: Sorting, operands: Operands
) -> tuple[jax.Array, jax.Array]:
    def through(number: Index) -> tuple[jax.Array, ...]:
        tokens, (rows, weights, first, second) = _tile(sorting, operands, number)
        hidden = halves[0](rows, first)
        return tokens, hidden, halves[1](hidden, weights, second)

    def step(number: jax.Array, carry: tuple) -> tuple:
        tokens, hidden, y = through(number)
        return _add_rows(carry[0], tokens, y), carry[1].at[number].set(hidden)

    x, like, (owners, used) = operands[0], jax.eval_shape(through, 0)[1], sorting.tiles
    start = _accumulator(x, x), zeros_after(x, (len(owners), *like.shape), like.dtype)
    y, hidden = lax.fori_loop(0, used, step, start)
    return y.astype(x.dtype), hidden


def _backward_loop(
    halves: Halves, sorting: Sorting, operands: Operands, hidden: jax.Array, cotangent: jax.Array
) -> Operands:
    owners, used = sorting.tiles

    def step(number: jax.Array, sums: tuple) -> tuple:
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

    start = jax.tree.map(functools.partial(_accumulator, cotangent), operands)
    sums = lax.fori_loop(0, used, step, start)
    return jax.tree.map(lambda total, like: total.astype(like.dtype), sums, operands)


def _tile(sorting: Sorting, operands: Operands, number: Index) -> tuple[jax.Array, tuple]:
    """Returns the token of each of a tile's rows, and the tile's part of the operands."""
    (x, weights, *kernels), owners = operands, sorting.tiles.owners
    tokens, weights = (a.reshape(len(owners), -1, 1)[number] for a in (sorting.tokens, weights))
    # Without the barrier, JAX 0.10 on a CPU casts all groups' 16-bit kernels before the loop.
    kernels, group = lax.optimization_barrier((kernels, owners[number]))
    of_group = jax.tree.map(lambda kernel: kernel[group], kernels)
    return tokens[:, 0], (_rows(x, tokens[:, 0]), weights, *of_group)


def _rows(array: jax.Array, tokens: jax.Array) -> jax.Array:
    return array.at[tokens].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _add_rows(total: jax.Array, tokens: jax.Array, rows: jax.Array) -> jax.Array:
    return total.at[tokens].add(rows.astype(total.dtype), mode="drop", wrap_negative_indices=False)


def _add_at(group: jax.Array, total: jax.Array, part: jax.Array) -> jax.Array:
    return lax.dynamic_update_index_in_dim(total, total[group] + part, group, 0)


def _accumulator(ready: jax.Array, like: jax.Array) -> jax.Array:
    return zeros_after(ready, like.shape, jnp.promote_types(like.dtype, jnp.float32))
