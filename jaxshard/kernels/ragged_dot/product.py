"""The differentiable ragged dot, on any back end."""

import functools

import jax
from jax.custom_batching import sequential_vmap

from jaxshard.kernels.ragged_dot.tiles import Matrices, Products, Rows, Tiles


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def ragged_dot(backend: Products, rows: Rows, kernels: Matrices, tiles: Tiles) -> Rows:
    """Multiplies each tile of `rows` by its group's matrix."""
    return _forward(backend, rows, kernels, tiles)[0]


# Stages and replicas run under `vmap`, with one of them on each device, so mapping in sequence
# costs nothing. A batched loop would copy its whole result at every tile.
def _forward(backend: Products, rows: Rows, kernels: Matrices, tiles: Tiles) -> tuple:
    product = sequential_vmap(functools.partial(backend.product, transposed=False))
    return product(rows, kernels, tiles), (rows, kernels, tiles)


def _backward(backend: Products, saved: tuple, cotangent: Rows) -> tuple:
    rows, kernels, tiles = saved
    of_rows = sequential_vmap(functools.partial(backend.product, transposed=True))
    of_kernels = sequential_vmap(functools.partial(backend.kernel_gradient, groups=len(kernels)))
    return of_rows(cotangent, kernels, tiles), of_kernels(rows, cotangent, tiles), None


ragged_dot.defvjp(_forward, _backward)
