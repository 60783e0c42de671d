"""The ragged dot as JAX's megablox kernels, for TPUs."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, tgmm

from jaxshard.kernels.ragged_dot.tiles import Matrices, Products, Rows, Tiles
from jaxshard.kernels.requirements import Target
from jaxshard.kernels.tpu import block_side, launch

# With 512 rows, blocks this large take under half of the 16 MB that XLA allows a kernel.
_INPUT_BYTES, _OUTPUT_BYTES = 1024, 2048  # of one row
_TALLER = 4  # than a GPU's tiles, since a TPU reads a group's matrix from memory for each tile


@dataclasses.dataclass(frozen=True)
class _Products:
    interpret: bool

    def product(self, rows: Rows, kernels: Matrices, tiles: Tiles, *, transposed: bool) -> Rows:
        blocks = _blocks(rows, kernels.shape[1 if transposed else 2], tiles)
        # With no tile in use, the kernel's grid would be empty.
        sizes = _sizes(tiles._replace(used=jnp.maximum(tiles.used, 1)), len(kernels), blocks[0])
        result = self._run(gmm, rows, kernels, sizes, tiling=blocks, transpose_rhs=transposed)
        is_written = jnp.arange(len(rows))[:, None] < tiles.used * blocks[0]
        return jnp.where(is_written, result, 0)

    def kernel_gradient(
        self, rows: Rows, cotangent: Rows, tiles: Tiles, *, groups: int
    ) -> Matrices:
        blocks = _blocks(rows, cotangent.shape[1], tiles)
        return self._run(tgmm, rows.T, cotangent, _sizes(tiles, groups, blocks[0]), tiling=blocks)

    def _run(
        self, kernel: Callable[..., jax.Array], *arrays: jax.Array, **static: object
    ) -> jax.Array:
        dtype = arrays[0].dtype
        static |= {"preferred_element_type": dtype, "interpret": self.interpret}
        return launch(functools.partial(kernel, **static), dtype, *arrays)


def _blocks(rows: Rows, outputs: int, tiles: Tiles) -> tuple[int, int, int]:
    """Returns the rows, inputs and outputs in a block."""
    depth = block_side(rows.shape[1], _INPUT_BYTES // rows.dtype.itemsize)
    width = block_side(outputs, _OUTPUT_BYTES // rows.dtype.itemsize)
    return len(rows) // len(tiles.owners), depth, width


def _sizes(tiles: Tiles, groups: int, height: int) -> jax.Array:
    """Returns the rows of each group, padding included."""
    return jnp.diff(tiles.boundaries(groups)) * height


def megablox(target: Target, rows: int) -> tuple[Products, int]:
    return _Products(target.interpret), _TALLER * rows
