"""The contract between a kernel, which says what to compute, and the engine that runs it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

Tiles = Sequence[Any]  # references, or their shapes; None for an array that this call lacks
Sum = tuple[jax.Array, Sequence[tuple[Any, Any]]]  # a start, and pairs whose products add to it
Loop = Callable[[Callable[[Any, Tiles, Any], Any], Any], Any]  # (body(step, tiles, carry), carry)


class Sweep(NamedTuple):
    """One block's work. It holds some tiles in shared memory while others pass through."""

    held: Tiles
    steps: Any
    passing: Callable[[Any], Tiles]  # at a step
    compute: Callable[[Any, Tiles, Loop], None]  # given a consumer's number and the held tiles


class Launch(NamedTuple):
    """`kernel(place, inputs, results)` returns the `Sweep` at a row, head and block of the grid."""

    name: str
    kernel: Callable[[Any, Any, Any], Sweep]
    grid: tuple[int, int, int]
    inputs: Any
    results: Any
    held: Tiles
    passing: Tiles
    spare: Any = None  # a tile for each consumer's `write_out`, which it gets after the held ones


class Engine(Protocol):
    @property
    def consumers(self) -> int:
        """The warpgroups that share a block's rows."""

    def run(self, launch: Launch) -> Any: ...

    def multiply(self, *sums: Sum) -> list[jax.Array]:
        """A right side is a tile in shared memory. A left side is one too, or from `as_left`."""

    def as_left(self, value: jax.Array, dtype: Any) -> jax.Array:
        """A float32 result, as the left side of another product."""

    def write_out(self, *parts: tuple[jax.Array, Any, Any]) -> None:
        """Writes each `(value, spare, target)`. `spare` is a tile that it may pass through."""


def zeros(height: int, width: int) -> jax.Array:
    # `wgmma` and `mma` lay out their sums alike.
    return plgpu.layout_cast(jnp.zeros((height, width), jnp.float32), plgpu.Layout.WGMMA)


def transposed_pairs(lefts: Tiles, rights: Tiles) -> list[tuple[Any, Any]]:
    pairs = zip(lefts, rights, strict=True)
    return [(left, right.transpose((1, 0))) for left, right in pairs if left is not None]


def is_operand(tile: Any) -> bool:
    """False for the statistics, which enter no product."""
    return tile is not None and tile.dtype.itemsize == 2


@dataclasses.dataclass(frozen=True)
class Operand:
    """A tile whose swizzle is given, because `wgmma` wants the same on both sides."""

    shape: tuple[int, ...]
    dtype: Any
    swizzle: int


def widest_swizzle(shape: tuple[int, ...]) -> int:
    """A tile is cut into pieces of 8 rows by so many bytes, which four warps share evenly."""
    rows, row_bytes = shape[0], 2 * shape[1]
    return next(n for n in (128, 64, 32) if row_bytes % n == rows * row_bytes % (32 * n) == 0)


def buffer(slots: int, tile: Any) -> Any:
    """Shared memory for several tiles of one shape."""
    if not is_operand(tile):
        return plgpu.SMEM((slots, *tile.shape), tile.dtype)
    swizzle = tile.swizzle if isinstance(tile, Operand) else widest_swizzle(tile.shape)
    transforms = (plgpu.TilingTransform((8, swizzle // 2)), plgpu.SwizzleTransform(swizzle))
    return plgpu.SMEM((slots, *tile.shape), tile.dtype, transforms=transforms)


def store(target: Any, value: jax.Array) -> None:
    """From registers straight to global memory."""
    if hasattr(plgpu, "store"):  # from JAX 0.12
        plgpu.store(target, value.astype(target.dtype), optimized=False)
    else:
        target[...] = value.astype(target.dtype)


def call(
    body: Callable[[Any, Any, Any, Any], None],
    name: str,
    grid: tuple[int, int, int],
    inputs: Any,
    results: Any,
    scratch: Any,
    interpret: bool,
    **threads: Any,
) -> Any:
    """`plgpu.kernel` for `body(place, inputs, results, scratch)`, each of them a pytree."""
    arrays, input_tree = jax.tree.flatten(inputs)
    shapes, result_tree = jax.tree.flatten(results)
    axes = ("row", "head", "block")

    def flat_body(*refs: Any) -> None:
        ins = jax.tree.unflatten(input_tree, refs[: len(arrays)])
        outs = jax.tree.unflatten(result_tree, refs[len(arrays) : -1])
        body(tuple(map(lax.axis_index, axes)), ins, outs, refs[-1])

    found = plgpu.kernel(
        flat_body,
        out_type=[jax.ShapeDtypeStruct(shape.shape, shape.dtype) for shape in shapes],
        scratch_types=[scratch],
        grid=grid,
        grid_names=axes,
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=plgpu.InterpretGPUParams() if interpret else None,
        **threads,
    )(*arrays)
    return jax.tree.unflatten(result_tree, found)
