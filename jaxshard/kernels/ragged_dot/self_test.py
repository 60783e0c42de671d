"""Comparing a back end with NumPy on a small call, before it is trusted with real ones."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxshard.kernels.ragged_dot import routes
from jaxshard.kernels.ragged_dot.tiles import Backend, Tiles
from jaxshard.kernels.selection import largest_error

# The second of the groups owns no tile, the third owns several, and the last tile is unused.
_GROUPS, _OWNERS, _USED = 4, (0, 2, 2, 2, 3, 3), 5


class Kind(NamedTuple):
    dtype: str
    rows: int  # in a tile
    inputs: int = 512  # several of the largest blocks
    outputs: int = 176  # no whole number of blocks


def products(
    backend: Backend, rows: jax.Array, cotangent: jax.Array, kernels: jax.Array, tiles: Tiles
) -> list[jax.Array]:
    """The product, and the gradients of its rows and kernels."""
    return [
        backend.product(rows, kernels, tiles, transposed=False),
        backend.product(cotangent, kernels, tiles, transposed=True),
        backend.kernel_gradient(rows, cotangent, tiles, groups=len(kernels)),
    ]


def error(name: str, device: Any, kind: Kind) -> float:
    """The largest relative error over the product and its two gradients. NaN stays NaN."""
    backend, height = routes.route(name, device, kind.rows)
    random, owners = np.random.default_rng(0), np.array(_OWNERS, np.int32)
    shapes = [(len(owners), height, width) for width in (kind.inputs, kind.outputs)]
    shapes.append((_GROUPS, kind.inputs, kind.outputs))
    arrays = [random.normal(size=shape).astype(kind.dtype) for shape in shapes]
    flat = [array.reshape(-1, array.shape[2]) for array in arrays[:2]]
    tiles = Tiles(*jax.device_put((owners, np.int32(_USED)), device))
    inputs = (*jax.device_put([*flat, arrays[2]], device), tiles)
    found = jax.jit(functools.partial(products, backend))(*inputs)
    rows, cotangent, kernels = (array.astype(np.float64) for array in arrays)
    rows[_USED:] = cotangent[_USED:] = 0
    gradient = np.zeros_like(kernels)
    np.add.at(gradient, owners, rows.mT @ cotangent)
    expected = [rows @ kernels[owners], cotangent @ kernels[owners].mT, gradient]
    return largest_error(
        (np.asarray(array, np.float64).ravel() for array in found), map(np.ravel, expected)
    )
