"""A block's warpgroups: how they are launched, and how tiles pass between them."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxshard.kernels.mosaic.engine import Launch, Sum, buffer, call, is_operand, store

ROWS, CONSUMERS = 64, 2  # a consumer's rows of scores are one wgmma's
BLOCK = ROWS * CONSUMERS
_REGISTERS = {"consumer": 240, "producer": 24}  # a thread; together a multiprocessor's 65,536


class Feed(NamedTuple):
    """Slots in shared memory that the producer fills in turn, and every consumer reads."""

    buffers: tuple[Any, ...]  # each [slots, ...]; None for an array that this call lacks
    filled: Any
    freed: Any

    @classmethod
    def of(cls, slots: int, *tiles: Any, readers: int = CONSUMERS) -> "Feed":
        """The scratch memory for tiles of these shapes and types."""
        buffers = jax.tree.map(lambda tile: buffer(slots, tile), tiles)
        filled = plgpu.Barrier(num_arrivals=len(jax.tree.leaves(tiles)), num_barriers=slots)
        return cls(buffers, filled, plgpu.Barrier(num_arrivals=readers, num_barriers=slots))

    @property
    def slots(self) -> int:
        return self.filled.shape[0]

    def _slot(self, step: Any) -> Any:
        return lax.rem(jnp.int32(step), jnp.int32(self.slots))

    def fill(self, slot: Any, *sources: Any) -> None:
        for source, slots in zip(sources, self.buffers, strict=True):
            if slots is not None:
                plgpu.copy_gmem_to_smem(source, slots.at[slot], self.filled.at[slot])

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
        return [None if slots is None else slots.at[slot] for slots in self.buffers]

    def release(self, step: Any) -> None:
        plgpu.barrier_arrive(self.freed.at[self._slot(step)])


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


def multiply(*sums: Sum, issued: Any = None) -> list[jax.Array]:
    """All products are issued, then awaited."""

    def issue(accumulators: Any) -> None:
        for accumulator, (_, pairs) in zip(accumulators, sums, strict=True):
            for left, right in pairs:
                plgpu.wgmma(accumulator, left, right)
        if issued is not None:
            issued()

    return pl.run_state(issue)([plgpu.ACC.init(start) for start, _ in sums])


@dataclasses.dataclass(frozen=True)
class Warpgroups:
    """The engine: a producer that fetches tiles with TMA, and consumers that run `wgmma`."""

    interpret: bool
    consumers: int = CONSUMERS
    slots: int = 2  # for the passing tiles

    def multiply(self, *sums: Sum) -> list[jax.Array]:
        return multiply(*sums)

    def as_left(self, value: jax.Array, dtype: Any) -> jax.Array:
        return value.astype(dtype)

    def write_out(self, *parts: tuple[jax.Array, Any, Any]) -> None:
        if any(spare.dtype != target.dtype for _, spare, target in parts):
            for value, _, target in parts:
                store(target, value)
            return
        for value, spare, _ in parts:
            spare[...] = value.astype(spare.dtype)
        plgpu.commit_smem()
        for _, spare, target in parts:
            plgpu.copy_smem_to_gmem(spare, target)
        plgpu.wait_smem_to_gmem(0)

    def run(self, launch: Launch) -> Any:
        def roles(place: Any, inputs: Any, results: Any, scratch: Any) -> Any:
            sweep, (held, feed, spares) = launch.kernel(place, inputs, results), scratch

            def produce() -> None:
                if held is not None:
                    held.fill(0, *sweep.held)
                pl.loop(0, sweep.steps)(lambda step: feed.send(step, *sweep.passing(step)))
                feed.drain(sweep.steps)

            def loop(body: Any, carry: Any) -> Any:
                def step(number: Any, carry: Any) -> Any:
                    carry = body(number, feed.receive(number), carry)
                    if not all(map(is_operand, jax.tree.leaves(launch.passing))):
                        plgpu.commit_smem()  # orders plain reads before the next copy over them
                    feed.release(number)
                    return carry

                return lax.fori_loop(0, sweep.steps, step, carry)

            def consume(consumer: Any) -> None:
                own = [] if held is None else held.receive(0)
                spare = [] if spares is None else [spares.at[consumer]]
                sweep.compute(consumer, own + spare, loop)

            return produce, consume

        scratch = (
            Feed.of(1, *launch.held, readers=self.consumers) if launch.held else None,
            Feed.of(self.slots, *launch.passing, readers=self.consumers),
            None if launch.spare is None else buffer(self.consumers, launch.spare),
        )
        return self.launch(roles, launch.name, launch.grid, launch.inputs, launch.results, scratch)

    def launch(
        self, roles: Any, name: str, grid: Any, inputs: Any, results: Any, scratch: Any
    ) -> Any:
        """`roles(place, inputs, results, scratch)` gives the producer's and consumers' code."""

        def body(*references: Any) -> None:
            group = lax.axis_index("group")

            @pl.when(group < self.consumers)
            def _consume() -> None:
                if self.consumers == CONSUMERS:  # a smaller block has registers enough
                    plgpu.set_max_registers(_REGISTERS["consumer"], action="increase")
                roles(*references)[1](group)

            @pl.when(group == self.consumers)
            def _produce() -> None:
                if self.consumers == CONSUMERS:
                    plgpu.set_max_registers(_REGISTERS["producer"], action="decrease")
                roles(*references)[0]()

        threads: Any = {"num_threads": self.consumers + 1, "thread_name": "group"}
        return call(
            body, f"hopper_{name}", grid, inputs, results, scratch, self.interpret, **threads
        )
