"""The engine: four warps that fetch their own tiles, and multiply them with `mma`."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxshard.kernels.mosaic.arithmetic import divide
from jaxshard.kernels.mosaic.engine import Launch, Sum, Tiles, buffer, call, is_operand, store


@dataclasses.dataclass(frozen=True)
class Warps:
    slots: int  # with two, the next tiles arrive during a step's products
    has_tma: bool  # older GPUs copy with `cp.async`, which has no barriers
    interpret: bool
    consumers = 1

    def multiply(self, *sums: Sum) -> list[jax.Array]:
        totals = []
        for total, pairs in sums:
            for left, right in pairs:
                total = self._add_product(total, left, right)
            totals.append(total)
        return totals

    def _add_product(self, total: jax.Array, left: Any, right: Any) -> jax.Array:
        if not isinstance(left, jax.Array):
            left = plgpu.load(left, layout=plgpu.Layout.MMA_LHS(left.dtype))
        right = plgpu.load(right, layout=plgpu.Layout.MMA_RHS(right.dtype))
        if self.interpret:  # which has no rule for `mma`
            return total + jnp.dot(left, right, preferred_element_type=jnp.float32)
        return plgpu.mma(total, left, right)

    def as_left(self, value: jax.Array, dtype: Any) -> jax.Array:
        if self.interpret:
            return value.astype(dtype)
        layout = plgpu.Layout.MMA_LHS(dtype)

        # `layout_cast` lacks this change, though each thread already has its entries in order.
        @plgpu.inline_mgpu(
            arg_types=(plgpu.Layout.WGMMA,),
            return_type=plgpu.ShapeDtypeStruct(value.shape, dtype, layout=layout),
        )
        def regroup(_: Any, array: Any) -> Any:
            narrow, wanted = array.astype(mgpu.utils.dtype_to_ir_type(dtype)), layout.to_mgpu()
            registers = narrow.registers.reshape(wanted.registers_shape(array.shape))
            return mgpu.FragmentedArray(_registers=registers, _layout=wanted, _is_signed=None)

        return regroup(value)

    def write_out(self, *parts: tuple[jax.Array, Any, Any]) -> None:
        for value, _, target in parts:
            store(target, value)

    def run(self, launch: Launch) -> Any:
        def body(place: Any, inputs: Any, results: Any, scratch: Any) -> None:
            sweep, (held, passing) = launch.kernel(place, inputs, results), scratch
            held.fill(0, sweep.held)
            pl.when(sweep.steps > 0)(lambda: passing.fill(0, sweep.passing(jnp.int32(0))))

            def loop(on_tiles: Any, carry: Any) -> Any:
                def step(number: Any, carry: Any) -> Any:
                    def fetch_next() -> None:
                        slot = divide(number + 1, self.slots)[1]
                        passing.fill(slot, sweep.passing(number + 1))

                    tiles = passing.receive(divide(number, self.slots)[1], sweep.passing(number))
                    if self.slots > 1:
                        pl.when(number + 1 < sweep.steps)(fetch_next)
                    carry = on_tiles(number, tiles, carry)
                    if self.slots == 1:
                        pl.when(number + 1 < sweep.steps)(fetch_next)
                    return carry

                return lax.fori_loop(0, sweep.steps, step, carry)

            spare = [None] * (launch.spare is not None)  # results leave from the registers
            sweep.compute(0, [*held.receive(0, sweep.held), *spare], loop)

        scratch = (
            _Slots.of(1, launch.held, self.has_tma),
            _Slots.of(self.slots, launch.passing, self.has_tma),
        )
        arguments = (launch.grid, launch.inputs, launch.results, scratch)
        return call(body, f"mma_{launch.name}", *arguments, self.interpret)


class _Slots(NamedTuple):
    """Shared memory for the products' operands. Statistics are read where they lie."""

    buffers: Tiles
    filled: Any  # TMA's barriers

    @classmethod
    def of(cls, count: int, tiles: Tiles, has_tma: bool) -> "_Slots":
        buffers = [buffer(count, tile) if is_operand(tile) else None for tile in tiles]
        copies = sum(map(is_operand, tiles))
        barriers = has_tma and copies and plgpu.Barrier(num_arrivals=copies, num_barriers=count)
        return cls(buffers, barriers or None)

    def fill(self, slot: Any, sources: Tiles) -> None:
        how: Any = {"oob_mode": plgpu.OOBFillMode.PROMISE_IN_BOUNDS}
        if self.filled is not None:
            plgpu.commit_smem()  # orders the last reads of this slot before the copy over it
            how = {"barrier": self.filled.at[slot]}
        for source, slots in zip(sources, self.buffers, strict=True):
            if slots is not None:
                plgpu.copy_gmem_to_smem(source, slots.at[slot], **how)

    def receive(self, slot: Any, sources: Tiles) -> Tiles:
        if self.filled is not None:
            plgpu.barrier_wait(self.filled.at[slot])
        elif any(slots is not None for slots in self.buffers):
            plgpu.wait_gmem_to_smem(0)
        pairs = zip(sources, self.buffers, strict=True)
        return [source if slots is None else slots.at[slot] for source, slots in pairs]
