"""A block's three warpgroups: how they are launched, and how tiles pass between them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

ROWS, CONSUMERS = 64, 2  # a consumer's rows of scores are one wgmma's
BLOCK = ROWS * CONSUMERS
_REGISTERS = {"consumer": 240, "producer": 24}  # a thread; together a multiprocessor's 65,536


class Feed(NamedTuple):
    """Slots in shared memory that the producer fills in turn, and both consumers read."""

    buffers: tuple[Any, ...]  # each [slots, ...]; None for an array that this call lacks
    filled: Any
    freed: Any

    @classmethod
    def of(cls, slots: int, *tiles: Any) -> "Feed":
        """The scratch memory for tiles of these shapes and types."""
        buffers = jax.tree.map(lambda tile: _buffer(slots, tile), tiles)
        filled = plgpu.Barrier(num_arrivals=len(jax.tree.leaves(tiles)), num_barriers=slots)
        return cls(buffers, filled, plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=slots))

    @property
    def slots(self) -> int:
        return self.filled.shape[0]

    def _slot(self, step: Any) -> Any:
        return lax.rem(jnp.int32(step), jnp.int32(self.slots))

    def fill(self, slot: Any, *sources: Any) -> None:
        for source, buffer in zip(sources, self.buffers, strict=True):
            if buffer is not None:
                plgpu.copy_gmem_to_smem(source, buffer.at[slot], self.filled.at[slot])

    def send(self, step: Any, *sources: Any) -> None:
        slot = self._slot(step)
        pl.when(step >= self.slots)(lambda: plgpu.barrier_wait(self.freed.at[slot]))
        self.fill(slot, *sources)

    def drain(self, steps: Any) -> None:
        """A barrier's every completion must be awaited before its memory goes to another block."""

        @pl.loop(jnp.maximum(steps - self.slots, 0), steps)
        def _(step: Any) -> None:
            plgpu.barrier_wait(self.freed.at[self._slot(step)])

    def receive(self, step: Any) -> list[Any]:
        slot = self._slot(step)
        plgpu.barrier_wait(self.filled.at[slot])
        return [None if buffer is None else buffer.at[slot] for buffer in self.buffers]

    def release(self, step: Any) -> None:
        plgpu.barrier_arrive(self.freed.at[self._slot(step)])


def _buffer(slots: int, tile: Any) -> Any:
    if tile.dtype.itemsize != 2:  # statistics, which are no operand of a product
        return plgpu.SMEM((slots, *tile.shape), tile.dtype)
    swizzle = next(size for size in (128, 64, 32) if 2 * tile.shape[-1] % size == 0)
    transforms = (plgpu.TilingTransform((8, swizzle // 2)), plgpu.SwizzleTransform(swizzle))
    return plgpu.SMEM((slots, *tile.shape), tile.dtype, transforms=transforms)


def own_rows(tiles: Sequence[Any], consumer: Any) -> list[Any]:
    """A consumer's half of tiles that are a block high."""
    return [None if tile is None else tile.at[pl.ds(consumer * ROWS, ROWS)] for tile in tiles]


class Turns(NamedTuple):
    """The consumers share the tensor cores in turns: one multiplies during the other's softmax."""

    barriers: Any

    @classmethod
    def scratch(cls) -> "Turns":
        return cls(plgpu.Barrier(num_barriers=CONSUMERS))

    @contextlib.contextmanager
    def taken_by(self, consumer: Any) -> Iterator[None]:
        pl.when(consumer == 1)(lambda: self.pass_on(consumer))
        yield
        pl.when(consumer == 0)(lambda: self.wait(consumer))

    def wait(self, consumer: Any) -> None:
        plgpu.barrier_wait(self.barriers.at[consumer])

    def pass_on(self, consumer: Any) -> None:
        plgpu.barrier_arrive(self.barriers.at[1 - consumer])


def zeros(width: int) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros((ROWS, width), jnp.float32), plgpu.Layout.WGMMA)


def multiply(*sums: tuple[Any, Sequence[tuple[Any, Any]]], issued: Any = None) -> list[jax.Array]:
    """For each `(start, pairs)`, `start` plus the pairs' products. All are issued, then awaited."""

    def issue(accumulators: Any) -> None:
        for accumulator, (_, pairs) in zip(accumulators, sums, strict=True):
            for left, right in pairs:
                plgpu.wgmma(accumulator, left, right)
        if issued is not None:
            issued()

    return pl.run_state(issue)([plgpu.ACC.init(start) for start, _ in sums])


def transposed_pairs(lefts: Sequence[Any], rights: Sequence[Any]) -> list[tuple[Any, Any]]:
    pairs = zip(lefts, rights, strict=True)
    return [(left, right.transpose((1, 0))) for left, right in pairs if left is not None]


def store(target: Any, value: jax.Array) -> None:
    """From registers straight to global memory."""
    if hasattr(plgpu, "store"):  # from JAX 0.12
        plgpu.store(target, value, optimized=False)
    else:
        target[...] = value


def write_out(*parts: tuple[jax.Array, Any, Any]) -> None:
    """Sends each `(value, buffer, target)` through shared memory that is no longer needed."""
    for value, buffer, _ in parts:
        buffer[...] = value.astype(buffer.dtype)
    plgpu.commit_smem()
    for _, buffer, target in parts:
        plgpu.copy_smem_to_gmem(buffer, target)
    plgpu.wait_smem_to_gmem(0)


def launch(
    kernel: Callable[..., Any], grid: Any, inputs: Any, results: Any, scratch: Any, interpret: bool
) -> Any:
    """`kernel(place, inputs, results, scratch)` returns the producer's and a consumer's program."""
    arrays, input_tree = jax.tree.flatten(inputs)
    shapes, result_tree = jax.tree.flatten(results)
    axes = ("row", "head", "block")

    def body(*refs: Any) -> None:
        ins, outs = refs[: len(arrays)], refs[len(arrays) : -1]
        group = lax.axis_index("group")

        def programs() -> Any:
            place = tuple(map(lax.axis_index, axes))
            trees = jax.tree.unflatten(input_tree, ins), jax.tree.unflatten(result_tree, outs)
            return kernel(place, *trees, refs[-1])

        @pl.when(group < CONSUMERS)
        def _consume() -> None:
            plgpu.set_max_registers(_REGISTERS["consumer"], action="increase")
            programs()[1](group)

        @pl.when(group == CONSUMERS)
        def _produce() -> None:
            plgpu.set_max_registers(_REGISTERS["producer"], action="decrease")
            programs()[0]()

    found = plgpu.kernel(
        body,
        out_type=[jax.ShapeDtypeStruct(shape.shape, shape.dtype) for shape in shapes],
        scratch_types=[scratch],
        grid=grid,
        grid_names=axes,
        num_threads=CONSUMERS + 1,
        thread_name="group",
        kernel_name=f"hopper{getattr(kernel, 'func', kernel).__name__}",
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=plgpu.InterpretGPUParams() if interpret else None,
    )(*arrays)
    return jax.tree.unflatten(result_tree, found)
