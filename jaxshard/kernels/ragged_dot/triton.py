"""The ragged dot as Pallas Triton kernels, for NVIDIA GPUs from Ampere on.

A program computes one block of the result, and masks what lies past a matrix's edge. No kernel uses
atomics, so gradients repeat bit for bit.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pl_triton

from jaxshard.core.padding import round_up
from jaxshard.kernels.float8 import FLOAT8, result_type
from jaxshard.kernels.gpu_info import GpuInfo
from jaxshard.kernels.latency import costing
from jaxshard.kernels.pallas import MIN_TILE, Index, Ref, block_at, divide, dot
from jaxshard.kernels.ragged_dot.tiles import Matrices, Products, Rows, Tiles
from jaxshard.kernels.requirements import Target

_STEP_BYTES = 128  # of each row, in one step of a sum
_MAX_STAGES = 4


def _side(size: int, most: int) -> int:
    """Returns the largest power of two whose last block adds at most an eighth to `size`."""
    while most > MIN_TILE and 8 * round_up(size, most) > 9 * size:
        most //= 2
    return most


def _inside(ref: Ref, place: tuple[Index, Index], shape: tuple[int, ...]) -> jax.Array | None:
    """Returns which entries of a block lie inside the matrix, or None if all blocks are full."""
    mask = None
    for axis, (number, side, size) in enumerate(zip(place, shape, ref.shape[-2:], strict=True)):
        if size % side:
            inside = number * side + lax.broadcasted_iota(jnp.int32, shape, axis) < size
            mask = inside if mask is None else mask & inside
    return mask


def _load(ref: Ref, place: tuple[Index, Index], shape: tuple[int, ...], *group: Index) -> jax.Array:
    block, mask = block_at(ref, place, shape, *group), _inside(ref, place, shape)
    other = None if mask is None else 0.0
    return pl_triton.load(block, mask=mask, other=other)  # type: ignore[arg-type]


def _store(ref: Ref, place: tuple[Index, Index], value: jax.Array, *group: Index) -> None:
    block, mask = block_at(ref, place, value.shape, *group), _inside(ref, place, value.shape)
    pl_triton.store(block, value.astype(ref.dtype), mask=mask)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class _Products:
    gpu: GpuInfo
    interpret: bool

    def product(self, rows: Rows, kernels: Matrices, tiles: Tiles, *, transposed: bool) -> Rows:
        if rows.dtype == FLOAT8 and not transposed:  # tensor cores read those only along the sum
            kernels, transposed = kernels.mT, True
        inputs, outputs = rows.shape[1], kernels.shape[1 if transposed else 2]
        height, width = len(rows) // len(tiles.owners), _side(outputs, self._widest(rows))
        depth, across = _side(inputs, _STEP_BYTES // rows.dtype.itemsize), pl.cdiv(outputs, width)

        def body(rows: Ref, kernels: Ref, owners: Ref, used: Ref, out: Ref) -> None:
            tile, column = divide(pl.program_id(0), across)
            owner = owners[tile]

            def add(step: Index, total: jax.Array) -> jax.Array:
                left = _load(rows, (tile, step), (height, depth))
                if transposed:
                    right = _load(kernels, (column, step), (width, depth), owner).T
                else:
                    right = _load(kernels, (step, column), (depth, width), owner)
                return total + dot(left, right)

            steps = jnp.where(tile < used[0], jnp.int32(pl.cdiv(inputs, depth)), jnp.int32(0))
            zeros = jnp.zeros((height, width), jnp.float32)
            _store(out, (tile, column), lax.fori_loop(jnp.int32(0), steps, add, zeros))

        programs, block = len(tiles.owners) * across, (height, width, depth)
        launch = self._launch(body, "product", programs, block, (len(rows), outputs), rows)
        arrays = (rows, kernels, tiles.owners, tiles.used[None])
        with costing(2 * rows.size * outputs):
            return launch(*arrays)

    def kernel_gradient(
        self, rows: Rows, cotangent: Rows, tiles: Tiles, *, groups: int
    ) -> Matrices:
        inputs, outputs, tile = rows.shape[1], cotangent.shape[1], len(rows) // len(tiles.owners)
        height, width = _side(inputs, 128), _side(outputs, self._widest(rows))
        depth = min(tile, _STEP_BYTES // rows.dtype.itemsize)
        down, across = pl.cdiv(inputs, height), pl.cdiv(outputs, width)

        def body(rows: Ref, cotangent: Ref, bounds: Ref, out: Ref) -> None:
            group, block = divide(pl.program_id(0), down * across)
            row, column = divide(block, across)

            def add(step: Index, total: jax.Array) -> jax.Array:
                left = _load(rows, (step, row), (depth, height))
                return total + dot(left.T, _load(cotangent, (step, column), (depth, width)))

            zeros = jnp.zeros((height, width), jnp.float32)
            total = lax.fori_loop(bounds[group], bounds[group + 1], add, zeros)
            _store(out, (row, column), total, group)

        programs, block = groups * down * across, (height, width, depth)
        launch = self._launch(body, "gradient", programs, block, (groups, inputs, outputs), rows)
        bounds = tiles.boundaries(groups) * (tile // depth)
        with costing(2 * rows.size * outputs):
            return launch(rows, cotangent, bounds)

    def _widest(self, rows: jax.Array) -> int:
        """Exact float32 products run outside the tensor cores, and need more registers."""
        return 64 if rows.dtype == jnp.float32 else 128

    def _launch(
        self,
        body: Callable,
        name: str,
        programs: int,
        block: tuple[int, int, int],
        shape: tuple[int, ...],
        rows: Rows,
    ) -> Callable[..., jax.Array]:
        height, width, depth = block
        stage_bytes = (height + width) * depth * rows.dtype.itemsize
        # Two programs share a core, so that one multiplies while the other stores its result.
        stages = min(max(self.gpu.shared_memory // 2 // stage_bytes, 2), _MAX_STAGES)
        warps = 8 if height * width >= 128 * 128 else 4
        return pl.pallas_call(
            body,
            out_shape=jax.ShapeDtypeStruct(shape, result_type(rows.dtype)),
            grid=(programs,),  # the blocks that read the same rows run together
            compiler_params=pl_triton.CompilerParams(num_warps=warps, num_stages=stages),
            interpret=self.interpret,
            name=f"triton_grouped_{name}",
        )


def triton(target: Target, rows: int) -> tuple[Products, int]:
    return _Products(target.gpu, target.interpret), rows
