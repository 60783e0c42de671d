"""Flash attention as Mosaic GPU kernels for Hopper GPUs.

The forward kernel schedules its own copies and products, so that one consumer's softmax overlaps
the other's `wgmma`.
"""

import functools

import jax
from jax import lax
from jax.experimental import pallas as pl

from jaxshard.core.annotations import Heads
from jaxshard.kernels.attention import sharded
from jaxshard.kernels.attention.cost import costing_forward
from jaxshard.kernels.attention.masks import Masks
from jaxshard.kernels.attention.mosaic import gradients, softmax
from jaxshard.kernels.attention.mosaic.tiling import (
    KernelConfig,
    Tile,
    Tiling,
    along_rows,
    read_range,
)
from jaxshard.kernels.attention.ring import Passes
from jaxshard.kernels.attention.spec import AttentionSpec, Settings
from jaxshard.kernels.attention.tiles import Softmax
from jaxshard.kernels.mosaic.engine import Place, Sum, transposed_pairs
from jaxshard.kernels.mosaic.wgmma import ROWS, RingBuffer, Roles, Turns, WgmmaEngine, multiply
from jaxshard.kernels.pallas import Index, divide, present
from jaxshard.kernels.requirements import Target

_MAX_GRID = 128  # the rows plus columns of a factored bias
_WIDE = 128  # a larger head takes half of the registers for its output, and gets narrower tiles


def unsupported(target: Target, spec: AttentionSpec) -> str | None:
    if spec.grid and spec.bias:
        return "it takes a dense bias or a factored one, not both"
    if sum(spec.grid) > _MAX_GRID:
        return f"it takes a grid of up to {_MAX_GRID} rows plus columns, not {sum(spec.grid)}"
    if spec.grid and spec.head_dim > _WIDE:
        return f"it takes a factored bias at head sizes up to {_WIDE}, not {spec.head_dim}"
    return spec.transforms_scores() or spec.head_dim_above(256)


def _forward(
    tiling: Tiling, place: Place, inputs: softmax.Inputs, results: softmax.Results, scratch: tuple
) -> Roles:
    (row, head, block), (queries, keys, masks, ranges) = place, inputs
    query_buffer, key_buffer, value_buffer, turns = scratch
    block = ranges.shape[1] - 1 - block  # under a causal mask the longest rows go first
    start, stop = read_range(ranges, row, block)

    def produce() -> None:
        query_buffer.fill(0, *queries.at(row, head, block * tiling.block, tiling.block)[:2])
        kv_head = divide(head, tiling.group)[0]

        @pl.loop(0, stop - start)
        def _(step: Index) -> None:
            tile = keys.at(row, kv_head, (start + step) * tiling.width, tiling.width)
            key_buffer.send(step, *tile[:2])
            value_buffer.send(step, tile[2])

        key_buffer.drain(stop - start)
        value_buffer.drain(stop - start)

    def consume(consumer: Index) -> None:
        top, unmasked = tiling.first_row(block, consumer), read_range(ranges, row, block, consumer)
        rows = tiling.consumer_rows(query_buffer.receive(0), consumer)
        q = present(rows[0])

        def in_turn(*sums: Sum) -> list[jax.Array]:
            turns.wait(consumer)
            return multiply(*sums, issued=lambda: turns.pass_on(consumer))

        def with_keys(step: Index) -> Sum:
            return tiling.zeros(), transposed_pairs(rows, key_buffer.receive(step))

        def with_values(step: Index, out: jax.Array, weights: jax.Array) -> Sum:
            return out, [(weights, present(value_buffer.receive(step)[0]))]

        def absorb(
            step: Index, products: jax.Array, state: Softmax
        ) -> tuple[Softmax, jax.Array, jax.Array]:
            key_buffer.release(step)
            tile = Tile(tiling, masks, row, head, top, start + step)
            state, weights, decay = softmax.absorb(state, tile, products, unmasked)
            return state, weights.astype(q.dtype), decay

        def step(number: Index, carry: tuple) -> tuple:
            """Multiplies this tile's keys and the previous tile's values in one turn."""
            out, weights, state = carry
            products, out = in_turn(with_keys(number), with_values(number - 1, out, weights))
            value_buffer.release(number - 1)
            state, weights, decay = absorb(number, products, state)
            return out * along_rows(decay, out), weights, state

        with turns.taken_by(consumer):
            state, weights, _ = absorb(0, in_turn(with_keys(0))[0], softmax.empty(tiling))
            first, last = (tiling.zeros(q.shape[1]), weights, state), stop - start - 1
            out, weights, state = lax.fori_loop(1, last + 1, step, first)
            (out,) = in_turn(with_values(last, out, weights))
            value_buffer.release(last)
        softmax.finish(tiling, results, (row, head, top), out, state, q)

    return produce, consume


def forward(
    q: Heads, k: Heads, v: Heads, masks: Masks, settings: Settings
) -> tuple[Heads, Softmax]:
    # A bias, dropout and the factors each take registers or shared memory from the tile.
    plain = not (jax.tree.leaves(masks.biases) or settings.dropout_rate)
    width, slots = (128, 2) if plain else (64, 3)
    if q.shape[3] > _WIDE:
        width //= 2
    engine = WgmmaEngine(settings.interpret)
    config = KernelConfig(engine, ROWS, width)
    tiling, launch = softmax.forward_launch(config, q, k, v, masks, settings)
    scratch = (
        RingBuffer.of(1, *launch.resident[:2]),
        RingBuffer.of(slots, *launch.streamed[:2]),
        RingBuffer.of(slots, launch.streamed[2]),
        Turns.scratch(),
    )
    with costing_forward(q, k, masks):
        found = engine.run_roles(functools.partial(_forward, tiling), launch, scratch)
    return softmax.unpadded(found, q)


def _backward_configs(spec: AttentionSpec, settings: Settings) -> gradients.Configs:
    engine = WgmmaEngine(settings.interpret)
    if spec.head_dim <= _WIDE:
        return gradients.Configs(*[KernelConfig(engine, ROWS, 64)] * 3)
    config = KernelConfig(engine, ROWS, 32)
    # The bias's kernel streams the queries too, so shared memory holds one step's tiles.
    one_slot = config._replace(engine=WgmmaEngine(settings.interpret, slots=1))
    return gradients.Configs(config, config._replace(two_launches=True), one_slot)


attend = sharded.tiled(Passes(forward, functools.partial(gradients.backward, _backward_configs)))
