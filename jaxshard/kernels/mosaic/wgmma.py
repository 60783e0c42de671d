"""Hopper's engine: a producer warpgroup fetches tiles with TMA, and consumers run `wgmma`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxshard.kernels.mosaic.engine import (
    BlockWork,
    Launch,
    Place,
    Sum,
    Tiles,
    TileShape,
    Write,
    buffer,
    call,
    store,
)
from jaxshard.kernels.pallas import Index, Ref, present

T = TypeVar("T")
Roles = tuple[Callable[[], None], Callable[[Index], None]]  # the producer's code and a consumer's
ROWS, CONSUMERS = 64, 2  # a consumer has the rows of one wgmma
_REGISTERS = {"consumer": 240, "producer": 24}  # per thread; 65,536 in all, as a core has


class RingBuffer(NamedTuple):
    """Slots in shared memory that the producer fills in turn, and every consumer reads."""

    buffers: Tiles  # each is `[slots, ...]`
    filled: Ref  # a barrier for each slot
    freed: Ref

    @classmethod
    def of(cls, slots: int, *tiles: TileShape | None, readers: int = CONSUMERS) -> "RingBuffer":
        """Declares the scratch memory for these tiles."""
        buffers = jax.tree.map(lambda tile: buffer(slots, tile), tiles)
        filled = plgpu.Barrier(num_arrivals=len(jax.tree.leaves(tiles)), num_barriers=slots)
        return cls(buffers, filled, plgpu.Barrier(num_arrivals=readers, num_barriers=slots))

    @property
    def slots(self) -> int:
        return self.filled.shape[0]

    def _slot(self, step: Index) -> Index:
        return lax.rem(jnp.int32(step), jnp.int32(self.slots))

    def fill(self, slot: Index, *sources: Ref | None) -> None:
        for source, slots in zip(sources, self.buffers, strict=True):
            if slots is not None:
                plgpu.copy_gmem_to_smem(source, slots.at[slot], self.filled.at[slot])

    def send(self, step: Index, *sources: Ref | None) -> None:
        slot = self._slot(step)
        pl.when(step >= self.slots)(lambda: plgpu.barrier_wait(self.freed.at[slot]))
        self.fill(slot, *sources)

    def drain(self, steps: Index) -> None:
        """Awaits the last releases, as a barrier must be idle before another block reuses it."""

        @pl.loop(jnp.maximum(steps - self.slots, 0), steps)
        def _(step: Index) -> None:
            plgpu.barrier_wait(self.freed.at[self._slot(step)])

    def receive(self, step: Index) -> list[Ref | None]:
        slot = self._slot(step)
        plgpu.barrier_wait(self.filled.at[slot])
        return [None if slots is None else slots.at[slot] for slots in self.buffers]

    def release(self, step: Index) -> None:
        plgpu.barrier_arrive(self.freed.at[self._slot(step)])


class Turns(NamedTuple):
    """The consumers share the tensor cores in turns: one multiplies during the other's softmax."""

    barriers: Ref

    @classmethod
    def scratch(cls) -> "Turns":
        return cls(plgpu.Barrier(num_barriers=CONSUMERS))

    @contextlib.contextmanager
    def taken_by(self, consumer: Index) -> Iterator[None]:
        pl.when(consumer == 1)(lambda: self.pass_on(consumer))
        yield
        pl.when(consumer == 0)(lambda: self.wait(consumer))

    def wait(self, consumer: Index) -> None:
        plgpu.barrier_wait(self.barriers.at[consumer])

    def pass_on(self, consumer: Index) -> None:
        plgpu.barrier_arrive(self.barriers.at[1 - consumer])


def multiply(*sums: Sum, issued: Callable[[], None] | None = None) -> list[jax.Array]:
    """Issues all the products, calls `issued`, and then waits for them."""

    def issue(accumulators: list[Ref]) -> None:
        for accumulator, (_, pairs) in zip(accumulators, sums, strict=True):
            for left, right in pairs:
                plgpu.wgmma(accumulator, left, right)
        if issued is not None:
            issued()

    return pl.run_state(issue)([plgpu.ACC.init(start) for start, _ in sums])


@dataclasses.dataclass(frozen=True)
class WgmmaEngine:
    interpret: bool
    consumers: int = CONSUMERS
    slots: int = 2  # for the streamed tiles

    def multiply(self, *sums: Sum) -> list[jax.Array]:
        return multiply(*sums)

    def as_left(self, value: jax.Array, dtype: jnp.dtype) -> jax.Array:
        return value.astype(dtype)

    def write_out(self, *writes: Write) -> None:
        parts = [(value, present(staging), target) for value, staging, target in writes]
        if any(staging.dtype != target.dtype for _, staging, target in parts):
            for value, _, target in parts:
                store(target, value)
            return
        for value, staging, _ in parts:
            staging[...] = value.astype(staging.dtype)
        plgpu.commit_smem()
        for _, staging, target in parts:
            plgpu.copy_smem_to_gmem(staging, target)
        plgpu.wait_smem_to_gmem(0)

    def run(self, kernel: Callable[..., BlockWork], launch: Launch) -> Any:
        def roles(place: Place, inputs: tuple, results: Any, scratch: tuple) -> Roles:
            work, (resident, stream, staging_tiles) = kernel(place, inputs, results), scratch

            def produce() -> None:
                if resident is not None:
                    resident.fill(0, *work.resident)
                pl.loop(0, work.steps)(lambda step: stream.send(step, *work.streamed(step)))
                stream.drain(work.steps)

            def loop(body: Callable[[Index, Tiles, T], T], carry: T) -> T:
                def step(number: Index, carry: T) -> T:
                    carry = body(number, stream.receive(number), carry)
                    if not all(tile.is_operand for tile in launch.streamed if tile):
                        plgpu.commit_smem()  # orders plain reads before the next copy over them
                    stream.release(number)
                    return carry

                return lax.fori_loop(0, work.steps, step, carry)

            def consume(consumer: Index) -> None:
                tiles = [] if resident is None else resident.receive(0)
                staging = [] if staging_tiles is None else [staging_tiles.at[consumer]]
                work.compute(consumer, tiles + staging, loop)

            return produce, consume

        scratch = (
            RingBuffer.of(1, *launch.resident, readers=self.consumers) if launch.resident else None,
            RingBuffer.of(self.slots, *launch.streamed, readers=self.consumers),
            None if launch.staging is None else buffer(self.consumers, launch.staging),
        )
        return self.run_roles(roles, launch, scratch)

    def run_roles(self, roles: Callable[..., Roles], launch: Launch, scratch: tuple) -> Any:
        """Runs a kernel that schedules its own copies: `roles(place, inputs, results, scratch)`."""

        def body(*refs: Any) -> None:
            group = lax.axis_index("group")

            @pl.when(group < self.consumers)
            def _consume() -> None:
                if self.consumers == CONSUMERS:  # a smaller block has enough registers
                    plgpu.set_max_registers(_REGISTERS["consumer"], action="increase")
                roles(*refs)[1](group)

            @pl.when(group == self.consumers)
            def _produce() -> None:
                if self.consumers == CONSUMERS:
                    plgpu.set_max_registers(_REGISTERS["producer"], action="decrease")
                roles(*refs)[0]()

        arguments = (body, f"hopper_{launch.name}", launch, scratch, self.interpret)
        return call(*arguments, num_threads=self.consumers + 1, thread_name="group")
