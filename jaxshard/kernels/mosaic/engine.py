"""The contract between a Mosaic GPU kernel and the engine that runs it.

A kernel says what each thread block reads and computes. An engine copies those tiles to shared
memory and multiplies them, with the instructions of one generation of GPUs.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxshard.kernels.pallas import Index, Ref, present

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class TileShape:
    """A tile in shared memory. `wgmma` needs the same `swizzle` on both sides of a product."""

    shape: tuple[int, ...]
    dtype: jnp.dtype
    swizzle: int | None = None  # in bytes; by default the widest that fits
    pieces: int = 1  # `mma` only: with more, its source is a list of this many equal runs of rows

    @property
    def is_operand(self) -> bool:
        """False for float32 statistics, which enter no product."""
        return self.dtype.itemsize <= 2


# In these, None stands for an array that this call lacks.
Tiles: TypeAlias = Sequence[Ref | None]
TileShapes: TypeAlias = Sequence[TileShape | None]
Sources: TypeAlias = Sequence[Ref | list[Ref] | None]  # of tiles, in global memory
Place: TypeAlias = tuple[Index, Index, Index]  # a thread block's row, head and block in the grid
Sum: TypeAlias = tuple[jax.Array, Sequence[tuple[Ref | jax.Array, Ref]]]  # start + sum(a @ b)
Write: TypeAlias = tuple[jax.Array, Ref | None, Ref]  # a value, a staging tile and a target


class Loop(Protocol):
    def __call__(self, body: Callable[[Index, Tiles, T], T], carry: T, /) -> T:
        """Runs `body(step, streamed tiles, carry)` at each step, once those tiles have arrived."""


class BlockWork(NamedTuple):
    """One thread block's work: some tiles stay in shared memory while others stream through."""

    resident: Tiles  # in global memory
    steps: Index
    streamed: Callable[[Index], Sources]  # at a step
    compute: Callable[[Index, Tiles, Loop], None]  # gets a consumer's number and the resident tiles


class Launch(NamedTuple):
    """A kernel's grid and arrays, and the tiles that each thread block has in shared memory."""

    name: str
    grid: tuple[int, int, int]
    inputs: tuple
    results: Any  # arrays or their shapes
    resident: TileShapes
    streamed: TileShapes
    staging: TileShape | None = None  # for `write_out`; a consumer gets it after the resident tiles


class Engine(Protocol):
    @property
    def consumers(self) -> int:
        """The number of warpgroups that compute, each on its share of a block's rows."""

    def run(self, kernel: Callable[..., BlockWork], launch: Launch) -> Any:
        """Returns the results. `kernel(place, inputs, results)` gets the two pytrees as Refs."""

    def multiply(self, *sums: Sum) -> list[jax.Array]:
        """A right side is a tile in shared memory. A left side is one too, or from `as_left`."""

    def as_left(self, value: jax.Array, dtype: jnp.dtype) -> jax.Array:
        """Converts a float32 result to the left side of another product."""

    def write_out(self, *writes: Write) -> None:
        """Writes values to global memory. It may overwrite the staging tiles on the way."""


def zeros(height: int, width: int) -> jax.Array:
    # `wgmma` and `mma` lay out their sums alike.
    return plgpu.layout_cast(jnp.zeros((height, width), jnp.float32), plgpu.Layout.WGMMA)


def transposed_pairs(lefts: Tiles, rights: Tiles) -> list[tuple[Ref, Ref]]:
    pairs = zip(lefts, rights, strict=True)
    return [(a, present(b).transpose((1, 0))) for a, b in pairs if a is not None]


def widest_swizzle(shape: tuple[int, ...], itemsize: int = 2) -> int:
    """Returns the widest n for which four warps evenly share a tile's 8-row, n-byte pieces."""
    rows, row_bytes = shape[0], itemsize * shape[1]
    return next(n for n in (128, 64, 32) if row_bytes % n == rows * row_bytes % (32 * n) == 0)


def buffer(slots: int, tile: TileShape) -> Ref:
    """Declares shared memory for several tiles of one shape. The kernel gets it as a Ref."""
    if not tile.is_operand:
        return plgpu.SMEM((slots, *tile.shape), tile.dtype)
    itemsize = tile.dtype.itemsize
    swizzle = tile.swizzle or widest_swizzle(tile.shape, itemsize)
    transforms = (plgpu.TilingTransform((8, swizzle // itemsize)), plgpu.SwizzleTransform(swizzle))
    return plgpu.SMEM((slots, *tile.shape), tile.dtype, transforms=transforms)


def store(target: Ref, value: jax.Array) -> None:
    """Writes from registers straight to global memory."""
    if hasattr(plgpu, "store"):  # from JAX 0.12
        plgpu.store(target, value.astype(target.dtype), optimized=False)
    else:
        target[...] = value.astype(target.dtype)


def call(
    body: Callable[..., None],
    name: str,
    launch: Launch,
    scratch: tuple,
    interpret: bool,
    **threads: int | str,
) -> Any:
    """Runs `body(place, inputs, results, scratch)` as a kernel. The last three are pytrees."""
    arrays, input_tree = jax.tree.flatten(launch.inputs)
    shapes, result_tree = jax.tree.flatten(launch.results)
    axes = ("row", "head", "block")

    def flat_body(*refs: Ref) -> None:
        ins = jax.tree.unflatten(input_tree, refs[: len(arrays)])
        outs = jax.tree.unflatten(result_tree, refs[len(arrays) : -1])
        body(tuple(map(lax.axis_index, axes)), ins, outs, refs[-1])

    found = plgpu.kernel(
        flat_body,
        out_type=[jax.ShapeDtypeStruct(shape.shape, shape.dtype) for shape in shapes],
        scratch_types=[scratch],
        grid=launch.grid,
        grid_names=axes,
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=plgpu.InterpretGPUParams() if interpret else None,
        **threads,
    )(*arrays)
    return jax.tree.unflatten(result_tree, found)
