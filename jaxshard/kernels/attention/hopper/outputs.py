"""The forward kernel."""

import functools
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl

from jaxshard.kernels.attention.masks import Masks, Settings
from jaxshard.kernels.attention.mosaic import outputs
from jaxshard.kernels.attention.mosaic.tiling import Tile, Tiling, along_rows, prepared, read_ranges
from jaxshard.kernels.attention.tiles import Softmax
from jaxshard.kernels.mosaic.arithmetic import divide
from jaxshard.kernels.mosaic.engine import transposed_pairs
from jaxshard.kernels.mosaic.warpgroups import BLOCK, ROWS, Feed, Turns, Warpgroups, multiply


def _forward(tiling: Tiling, place: Any, inputs: Any, results: Any, scratch: Any) -> Any:
    (row, head, block), (queries, keys, masks, ranges) = place, inputs
    held, key_feed, value_feed, turns = scratch
    block = ranges.shape[1] - 1 - block  # under a causal mask the longest rows go first
    start, stop = read_ranges(ranges, row, block)

    def produce() -> None:
        held.fill(0, *queries.at(row, head, block * BLOCK, BLOCK)[:2])
        kv_head = divide(head, tiling.group)[0]

        @pl.loop(0, stop - start)
        def _(step: Any) -> None:
            tile = keys.at(row, kv_head, (start + step) * tiling.width, tiling.width)
            key_feed.send(step, *tile[:2])
            value_feed.send(step, tile.partner)

        key_feed.drain(stop - start)
        value_feed.drain(stop - start)

    def consume(consumer: Any) -> None:
        top, unmasked = block * BLOCK + consumer * ROWS, read_ranges(ranges, row, block, consumer)
        own = tiling.own_rows(held.receive(0), consumer)

        def in_turn(*sums: Any) -> list[jax.Array]:
            turns.wait(consumer)
            return multiply(*sums, issued=lambda: turns.pass_on(consumer))

        def with_keys(step: Any) -> Any:
            return tiling.zeros(), transposed_pairs(own, key_feed.receive(step))

        def with_values(step: Any, out: jax.Array, weights: jax.Array) -> Any:
            return out, [(weights, *value_feed.receive(step))]

        def absorb(step: Any, products: jax.Array, softmax: Softmax) -> Any:
            key_feed.release(step)
            tile = Tile(tiling, masks, row, head, top, start + step)
            softmax, weights, decay = outputs.absorb(softmax, tile, products, unmasked)
            return softmax, weights.astype(own[0].dtype), decay

        def step(number: Any, carry: Any) -> Any:
            """Multiplies this tile's keys and the last one's values in one turn."""
            out, weights, softmax = carry
            products, out = in_turn(with_keys(number), with_values(number - 1, out, weights))
            value_feed.release(number - 1)
            softmax, weights, decay = absorb(number, products, softmax)
            return out * along_rows(decay, out), weights, softmax

        with turns.taken_by(consumer):
            softmax, weights, _ = absorb(0, in_turn(with_keys(0))[0], outputs.no_keys(tiling))
            first, last = (tiling.zeros(own[0].shape[1]), weights, softmax), stop - start - 1
            out, weights, softmax = lax.fori_loop(1, last + 1, step, first)
            (out,) = in_turn(with_values(last, out, weights))
            value_feed.release(last)
        outputs.finish(tiling, results, (row, head, top), out, softmax, own[0])

    return produce, consume


def forward(
    q: jax.Array, k: jax.Array, v: jax.Array, masks: Masks, settings: Settings
) -> tuple[jax.Array, Softmax]:
    queries, keys, masks = prepared(q, k, v, masks, settings.scale)
    batch, length, heads, _ = queries.features.shape
    # A bias, dropout and the factors each take registers or shared memory from the tile.
    has_bias = masks.bias is not None or keys.factors is not None
    plain, engine = not (has_bias or settings.dropout_rate), Warpgroups(settings.interpret)
    tiling = Tiling(settings, engine, ROWS, 128 if plain else 64, heads // k.shape[2], has_bias)
    tiles, slots = keys.tiles(tiling.width), 2 if plain else 3
    found = engine.launch(
        functools.partial(_forward, tiling),
        "forward",
        (batch, heads, length // BLOCK),
        (queries, keys, masks, tiling.ranges(masks, batch, (length, keys.features.shape[1]))),
        outputs.results(queries),
        (
            Feed.of(1, *queries.tiles(BLOCK)[:2]),
            Feed.of(slots, *tiles[:2]),
            Feed.of(slots, tiles.partner),
            Turns.scratch(),
        ),
    )
    return outputs.unpadded(found, q)
