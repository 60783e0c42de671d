"""Compares a back end of the ragged dot with NumPy on a small call."""

import functools

import jax
import numpy as np

from jaxshard.kernels.ragged_dot.tiles import Build, Matrices, Products, RaggedDotSpec, Rows, Tiles
from jaxshard.kernels.requirements import Target
from jaxshard.kernels.selection import largest_error

# The second of the groups owns no tile, the third owns several, and the last tile is unused.
_GROUPS, _OWNERS, _USED = 4, (0, 2, 2, 2, 3, 3), 5


def products(
    backend: Products, rows: Rows, cotangent: Rows, kernels: Matrices, tiles: Tiles
) -> list[jax.Array]:
    """Returns the product, and the gradients of its rows and kernels."""
    return [
        backend.product(rows, kernels, tiles, transposed=False),
        backend.product(cotangent, kernels, tiles, transposed=True),
        backend.kernel_gradient(rows, cotangent, tiles, groups=len(kernels)),
    ]


def error(build: Build, target: Target, spec: RaggedDotSpec) -> float:
    """Returns the largest relative error of the product and its two gradients, or NaN."""
    backend, height = build(target, spec.rows)
    random, owners = np.random.default_rng(0), np.array(_OWNERS, np.int32)
    shapes = [(len(owners), height, width) for width in (spec.inputs, spec.outputs)]
    shapes.append((_GROUPS, spec.inputs, spec.outputs))
    arrays = [random.normal(size=shape).astype(spec.dtype) for shape in shapes]
    flat = [array.reshape(-1, array.shape[2]) for array in arrays[:2]]
    tiles = Tiles._make((owners, np.int32(_USED)))
    inputs = jax.device_put([*flat, arrays[2], tiles], target.device)
    found = jax.jit(functools.partial(products, backend))(*inputs)
    rows, cotangent, kernels = (array.astype(np.float64) for array in arrays)
    rows[_USED:] = cotangent[_USED:] = 0
    gradient = np.zeros_like(kernels)
    np.add.at(gradient, owners, rows.mT @ cotangent)
    expected = [rows @ kernels[owners], cotangent @ kernels[owners].mT, gradient]
    return largest_error(
        (np.asarray(array, np.float64).ravel() for array in found), map(np.ravel, expected)
    )


def megablox_error(build: Build, target: Target, spec: RaggedDotSpec) -> float:
    """`error` on the largest blocks, which must fit in the TPU's vector memory."""
    return error(build, target, spec._replace(inputs=1000, outputs=900))
