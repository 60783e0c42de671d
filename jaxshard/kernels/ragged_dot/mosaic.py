"""The ragged dot as Pallas Mosaic GPU kernels: with `wgmma` on Hopper, or with `mma`.

A block computes one piece of the result. Widths are padded to whole pieces before the call. No
kernel uses atomics, so gradients repeat bit for bit. `wgmma` takes 8-bit floats too, but only
with the axis of the sum last in memory.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxshard.core.padding import pad_axis, round_up
from jaxshard.kernels.float8 import FLOAT8, result_type
from jaxshard.kernels.gpu_info import GpuInfo
from jaxshard.kernels.latency import costing
from jaxshard.kernels.mosaic.engine import (
    BlockWork,
    Engine,
    Launch,
    Loop,
    Place,
    TileShape,
    widest_swizzle,
    zeros,
)
from jaxshard.kernels.mosaic.engine import Tiles as Refs
from jaxshard.kernels.mosaic.mma import MmaEngine
from jaxshard.kernels.mosaic.wgmma import ROWS, WgmmaEngine
from jaxshard.kernels.pallas import Index, Ref, block_at, divide, present
from jaxshard.kernels.ragged_dot.tiles import Matrices, Products, Rows, Tiles
from jaxshard.kernels.requirements import Target

T = TypeVar("T")
_STEP_BYTES = 128  # of a row, in one step of the contraction: the widest swizzle


def _padded(size: int) -> int:
    """Pads a narrow matrix as little as possible, and a wide one to have a large divisor."""
    return round_up(size, 16 if size <= 512 else 64)


def _side(size: int, most: int) -> int:
    """Returns the longest side that divides `size`. Multiples of 64 are the fastest to fetch."""
    step = 64 if size % 64 == 0 else 16
    return max(side for side in range(step, most + 1, step) if size % side == 0)


class _Piece(NamedTuple):
    """One block's share of the result."""

    steps: Index
    operands: Callable[[Index], tuple[Ref, Ref]]  # at a step, not yet transposed
    target: Callable[[Index], Ref]  # for a consumer


@dataclasses.dataclass(frozen=True)
class _Products:
    gpu: GpuInfo
    interpret: bool
    wgmma: bool

    def product(self, rows: Rows, kernels: Matrices, tiles: Tiles, *, transposed: bool) -> Rows:
        if (narrow := rows.dtype == FLOAT8) and not transposed:
            kernels, transposed = kernels.mT, True
        summed, kept = (2, 1) if transposed else (1, 2)
        true_outputs, tile = kernels.shape[kept], len(rows) // len(tiles.owners)
        step = _STEP_BYTES // rows.dtype.itemsize
        inputs = round_up(rows.shape[1], step) if narrow else _padded(rows.shape[1])
        outputs, rows = _padded(true_outputs), pad_axis(rows, 1, inputs)
        kernels = pad_axis(pad_axis(kernels, summed, inputs), kept, outputs)
        engine, height, width = self._shape(tile, outputs, narrow)
        depth, across = _side(inputs, step), outputs // width
        left, right = (height, depth), (width, depth) if transposed else (depth, width)

        def piece(
            block: Index, rows: Ref, kernels: Ref, owners: Ref, used: Ref, out: Ref
        ) -> _Piece:
            row, column = divide(block, across)
            number = divide(row, tile // height)[0]
            owner = owners[number]

            def operands(step: Index) -> tuple[Ref, Ref]:
                place = (column, step) if transposed else (step, column)
                return block_at(rows, (row, step), left), block_at(kernels, place, right, owner)

            def target(consumer: Index) -> Ref:
                return block_at(out, (row * engine.consumers + consumer, column), (ROWS, width))

            steps = jnp.where(number < used[0], jnp.int32(inputs // depth), jnp.int32(0))
            return _Piece(steps, operands, target)

        arrays = (rows, kernels, tiles.owners, tiles.used[None])
        shapes = (left, right, (len(rows), outputs))
        return _run(engine, "product", piece, arrays, shapes, (False, transposed))[:, :true_outputs]

    def kernel_gradient(
        self, rows: Rows, cotangent: Rows, tiles: Tiles, *, groups: int
    ) -> Matrices:
        true, tile = (rows.shape[1], cotangent.shape[1]), len(rows) // len(tiles.owners)
        inputs, outputs = round_up(true[0], ROWS), _padded(true[1])
        narrow, depth = rows.dtype == FLOAT8, min(tile, _STEP_BYTES // rows.dtype.itemsize)
        engine, height, width = self._shape(inputs, outputs, narrow)
        down, across = inputs // height, outputs // width

        def ordered(summed: T, kept: T) -> tuple[T, T]:
            return (kept, summed) if narrow else (summed, kept)

        left, right = ordered(depth, height), ordered(depth, width)

        def piece(block: Index, rows: Ref, cotangent: Ref, bounds: Ref, out: Ref) -> _Piece:
            group, block = divide(block, down * across)
            (row, column), first = divide(block, across), bounds[group]

            def operands(step: Index) -> tuple[Ref, Ref]:
                step += first
                of_rows = block_at(rows, ordered(step, row), left)
                return of_rows, block_at(cotangent, ordered(step, column), right)

            def target(consumer: Index) -> Ref:
                place = (row * engine.consumers + consumer, column)
                return block_at(out, place, (ROWS, width), group)

            return _Piece(bounds[group + 1] - first, operands, target)

        bounds = tiles.boundaries(groups) * (tile // depth)
        rows, cotangent = pad_axis(rows, 1, inputs), pad_axis(cotangent, 1, outputs)
        arrays = (rows.T, cotangent.T, bounds) if narrow else (rows, cotangent, bounds)
        shapes = (left, right, (groups, inputs, outputs))
        found = _run(engine, "gradient", piece, arrays, shapes, (not narrow, narrow))
        return found[:, : true[0], : true[1]]

    def _shape(self, down: int, across: int, narrow: bool) -> tuple[Engine, int, int]:
        """Returns the engine, and a piece's height and width, which divide `down` and `across`."""
        # A width such as 176 has no divisor of a useful size, and is taken whole.
        widest = 128 if across % 64 == 0 else 176
        if not self.wgmma:
            engine = MmaEngine(2, self.gpu.capability >= (9, 0), self.interpret)
            return engine, ROWS, _side(across, widest)
        # A lone consumer takes half the width, so that two blocks fit in a core and take turns.
        consumers = 1 if down % (2 * ROWS) else 2
        width = _side(across, widest if consumers == 1 or narrow else 256)
        return WgmmaEngine(self.interpret, consumers, slots=3), ROWS * consumers, width


def _run(
    engine: Engine,
    name: str,
    piece: Callable[..., _Piece],
    arrays: tuple[jax.Array, ...],
    shapes: tuple[tuple[int, ...], ...],
    transpose: tuple[bool, bool],
) -> jax.Array:
    """Launches a kernel. `shapes` are those of a step's two operands and of the result."""
    dtype = arrays[0].dtype
    swizzle = min(widest_swizzle(shape, dtype.itemsize) for shape in shapes[:2])
    left, right = (TileShape(shape, dtype, swizzle) for shape in shapes[:2])
    result = jax.ShapeDtypeStruct(shapes[2], result_type(dtype))
    width = right.shape[0 if transpose[1] else 1]

    def kernel(place: Place, inputs: tuple, out: Ref) -> BlockWork:
        steps, operands, target = piece(place[2], *inputs, out)

        def compute(consumer: Index, staging: Refs, loop: Loop) -> None:
            def add(_: Index, tiles: Refs, total: jax.Array) -> jax.Array:
                left, right = map(present, tiles)
                if engine.consumers > 1:
                    rows = pl.ds(consumer * ROWS, ROWS)
                    left = left.at[:, rows] if transpose[0] else left.at[rows]
                left = left.transpose((1, 0)) if transpose[0] else left
                right = right.transpose((1, 0)) if transpose[1] else right
                if dtype == FLOAT8:  # the tensor cores would keep only 14 bits of a running total
                    return total + engine.multiply((zeros(ROWS, width), [(left, right)]))[0]
                return engine.multiply((total, [(left, right)]))[0]

            engine.write_out((loop(add, zeros(ROWS, width)), staging[0], target(consumer)))

        return BlockWork((), steps, operands, compute)

    grid = (1, 1, result.size // (engine.consumers * ROWS * width))
    staging = TileShape((ROWS, width), result.dtype)
    launch = Launch(f"grouped_{name}", grid, arrays, result, (), (left, right), staging)
    with costing(2 * arrays[0].size * result.shape[-1]):
        return engine.run(kernel, launch)


def hopper(target: Target, rows: int) -> tuple[Products, int]:
    return _Products(target.gpu, target.interpret, wgmma=True), max(rows, ROWS)


def mma(target: Target, rows: int) -> tuple[Products, int]:
    return _Products(target.gpu, target.interpret, wgmma=False), max(rows, ROWS)
