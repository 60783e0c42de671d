"""The activation and its adapters as Pallas Triton kernels, for NVIDIA GPUs from Ampere on.

A program walks down a strip of columns, whose part of the adapters it reads once. Each writes its
own share of a sum, so gradients repeat bit for bit.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pl_triton

from jaxshard.kernels.lora_activation.spec import TILE_ROWS, ActivationSpec, Operands, Results
from jaxshard.kernels.pallas import Index, Ref, dot

T = TypeVar("T")
_STEPS = 16  # the tiles of one program


class _Program:
    """A kernel's program: its place in the grid, and its strip of the adapters' factors."""

    def __init__(self, spec: ActivationSpec, refs: Operands) -> None:
        self.refs, self.strip, self.group = refs, pl.program_id(0), pl.program_id(1)
        self.columns = pl.ds(self.strip * spec.strip, spec.strip)
        self.ups, self.down = [ref[:, self.columns] for ref in refs.ups], refs.down[self.columns, :]

    def walk(self, step: Callable[["_Tile", T], T], carry: T) -> T:
        """Folds `step` over the program's tiles."""
        first = self.group * _STEPS
        last = jnp.minimum(first + _STEPS, pl.cdiv(self.refs.frozen[0].shape[0], TILE_ROWS))
        return lax.fori_loop(first, last, lambda n, carry: step(_Tile(self, n), carry), carry)


class _Tile:
    """Some rows of a program's strip. Those past the end read as zeros."""

    def __init__(self, program: _Program, number: Index) -> None:
        refs, self.columns, self._strip = program.refs, program.columns, program.strip
        self._rows, tokens = pl.ds(number * TILE_ROWS, TILE_ROWS), refs.frozen[0].shape[0]
        self._real_rows = tokens - number * TILE_ROWS if tokens % TILE_ROWS else None
        self.low_ranks = [self.load(ref) for ref in refs.low_ranks]
        self.inputs = [  # of the activation
            self.load(ref, self.columns).astype(jnp.float32) + dot(low_rank, up)
            for ref, low_rank, up in zip(refs.frozen, self.low_ranks, program.ups, strict=True)
        ]
        self.hashes = refs.hashes and (self.load(refs.hashes[0]), refs.hashes[1][:, self.columns])

    def _mask(self, block: Ref) -> jax.Array | None:
        if self._real_rows is None:
            return None
        return lax.broadcasted_iota(jnp.int32, block.shape, 0) < self._real_rows

    def load(self, ref: Any, columns: pl.Slice | slice = slice(None)) -> jax.Array:
        mask = self._mask(block := ref.at[self._rows, columns])
        return pl_triton.load(block, mask=mask, other=None if mask is None else 0)

    def store(self, ref: Any, value: jax.Array) -> None:
        """Writes the tile itself, or this strip's share of a `[strips, tokens, rank]` sum."""
        wide = len(ref.shape) == 2
        block = ref.at[self._rows, self.columns] if wide else ref.at[self._strip, self._rows, :]
        pl_triton.store(block, value.astype(ref.dtype), mask=self._mask(block))


@dataclasses.dataclass(frozen=True)
class Triton:
    spec: ActivationSpec
    interpret: bool

    def forward(self, operands: Operands) -> Results:
        spec = self.spec

        def kernel(refs: Operands, hidden_ref: Ref, low_rank_ref: Ref) -> None:
            program = _Program(spec, refs)

            def step(tile: _Tile, _: None) -> None:
                hidden = spec.activate(*tile.inputs)
                tile.store(hidden_ref, hidden)
                tile.store(low_rank_ref, dot(spec.drop(hidden, tile.hashes), program.down))

            program.walk(step, None)

        strips = self._grid(operands)[0]
        results = _shaped(operands.frozen[0]), _shaped(operands.low_ranks[0], strips)
        return self._launch(kernel, "forward", results, {}, operands)

    def backward(self, operands: Operands, cotangent: Results) -> Operands:
        spec = self.spec

        def kernel(refs: Operands, cotangent: tuple[Ref, Ref], out: list[Any]) -> None:
            program = _Program(spec, refs)
            ups, down = program.ups, program.down
            d_frozen_refs, d_low_rank_refs, d_up_refs, d_down_ref = out

            def step(tile: _Tile, sums: list[jax.Array]) -> list[jax.Array]:
                d_hidden = tile.load(cotangent[0], tile.columns).astype(jnp.float32)
                d_low_rank = tile.load(cotangent[1])
                hidden, pull_back = jax.vjp(spec.activate, *tile.inputs)
                d_inputs = pull_back(d_hidden + spec.drop(dot(d_low_rank, down.T), tile.hashes))
                wide = [d.astype(down.dtype) for d in (*d_inputs, spec.drop(hidden, tile.hashes))]
                for n, up in enumerate(ups):
                    tile.store(d_frozen_refs[n], wide[n])
                    tile.store(d_low_rank_refs[n], dot(wide[n], up.T))
                terms = zip(sums, (*tile.low_ranks, d_low_rank), wide, strict=True)
                return [total + dot(left.T, right) for total, left, right in terms]

            zeros = [jnp.zeros(ups[0].shape, jnp.float32)] * (len(ups) + 1)
            for ref, total in zip((*d_up_refs, d_down_ref), program.walk(step, zeros), strict=True):
                ref[program.group, :, program.columns] = total.astype(ref.dtype)

        (strips, groups), count = self._grid(operands), len(operands.ups)
        by_strip, by_group = (
            _shaped(operands.low_ranks[0], strips),
            _shaped(operands.ups[0], groups),
        )
        results = [[_shaped(operands.frozen[0])] * count, [by_strip] * count, [by_group] * count]
        in_place = {n: n for n in range(count)}  # each input's gradient takes its memory
        (found,) = self._launch(
            kernel, "backward", ([*results, by_group],), in_place, operands, cotangent
        )
        d_frozen, d_low_ranks, d_ups, d_down = found
        return Operands(d_frozen, d_low_ranks, d_ups, d_down.mT)

    def _grid(self, operands: Operands) -> tuple[int, int]:
        tokens, width = operands.frozen[0].shape
        return width // self.spec.strip, pl.cdiv(tokens, TILE_ROWS * _STEPS)

    def _launch(
        self, kernel: Callable, name: str, results: tuple, in_place: dict[int, int], *inputs: Any
    ) -> Any:
        return pl.pallas_call(
            kernel,
            out_shape=results,
            grid=self._grid(inputs[0]),
            input_output_aliases=in_place,
            compiler_params=pl_triton.CompilerParams(num_warps=8, num_stages=2),
            interpret=self.interpret,
            name=f"triton_lora_{name}",
        )(*inputs)


def _shaped(like: jax.Array, *leading: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*leading, *like.shape), like.dtype)
