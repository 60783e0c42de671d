"""The grouped product with its gradients, on whichever back end."""

import functools

import jax
from jax.custom_batching import sequential_vmap

from jaxshard.kernels.ragged_dot.tiles import Backend, Tiles


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def grouped_product(
    backend: Backend, rows: jax.Array, kernels: jax.Array, tiles: Tiles
) -> jax.Array:
    """`[rows, inputs]` times `[groups, inputs, outputs]`, each tile with its owner's kernel."""
    return _forward(backend, rows, kernels, tiles)[0]


# A device's share of the stages or replicas is one. Batched, a loop would copy its whole result at
# every tile.
def _forward(backend: Backend, rows: jax.Array, kernels: jax.Array, tiles: Tiles) -> tuple:
    product = sequential_vmap(functools.partial(backend.product, transposed=False))
    return product(rows, kernels, tiles), (rows, kernels, tiles)


def _backward(backend: Backend, saved: tuple, cotangent: jax.Array) -> tuple:
    rows, kernels, tiles = saved
    of_rows = sequential_vmap(functools.partial(backend.product, transposed=True))
    of_kernels = sequential_vmap(functools.partial(backend.kernel_gradient, groups=len(kernels)))
    return of_rows(cotangent, kernels, tiles), of_kernels(rows, cotangent, tiles), None


grouped_product.defvjp(_forward, _backward)
