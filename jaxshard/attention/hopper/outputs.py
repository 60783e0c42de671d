"""The forward kernel."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxshard.attention.hopper import warpgroups
from jaxshard.attention.hopper.tiling import (
    LOG2E,
    Tile,
    Tiling,
    along_rows,
    prepared,
    read_ranges,
    relative,
)
from jaxshard.attention.hopper.warpgroups import BLOCK, ROWS, Feed, Turns, multiply, zeros
from jaxshard.attention.terms import Settings, Terms
from jaxshard.attention.tiles import LOWEST, Softmax, unpad


def _forward(tiling: Tiling, place: Any, inputs: Any, results: Any, scratch: Any) -> Any:
    (row, head, block), (queries, keys, terms, ranges) = place, inputs
    held, key_feed, value_feed, turns = scratch
    block = ranges.shape[1] - 1 - block  # under a causal mask the longest rows go first
    start, stop = read_ranges(ranges, row, block)

    def produce() -> None:
        held.fill(0, *queries.at(row, head, block * BLOCK, BLOCK)[:2])
        kv_head = lax.div(head, jnp.int32(tiling.group))

        @pl.loop(0, stop - start)
        def _(step: Any) -> None:
            tile = keys.at(row, kv_head, (start + step) * tiling.width, tiling.width)
            key_feed.send(step, *tile[:2])
            value_feed.send(step, tile.partner)

        key_feed.drain(stop - start)
        value_feed.drain(stop - start)

    def consume(consumer: Any) -> None:
        top, unmasked = block * BLOCK + consumer * ROWS, read_ranges(ranges, row, block, consumer)
        own = warpgroups.own_rows(held.receive(0), consumer)

        def in_turn(*sums: Any) -> list[jax.Array]:
            turns.wait(consumer)
            return multiply(*sums, issued=lambda: turns.pass_on(consumer))

        def with_keys(step: Any) -> Any:
            return zeros(tiling.width), warpgroups.transposed_pairs(own, key_feed.receive(step))

        def with_values(step: Any, out: jax.Array, weights: jax.Array) -> Any:
            return out, [(weights, *value_feed.receive(step))]

        def absorb(step: Any, products: jax.Array, softmax: Softmax) -> Any:
            key_feed.release(step)
            tile = Tile(tiling, terms, row, head, top, start + step)
            softmax, weights, decay = _absorb(softmax, tile.scores(products, unmasked), tiling)
            return softmax, tile.dropout()(weights).astype(own[0].dtype), decay

        def step(number: Any, carry: Any) -> Any:
            """Multiplies this tile's keys and the last one's values in one turn."""
            out, weights, softmax = carry
            products, out = in_turn(with_keys(number), with_values(number - 1, out, weights))
            value_feed.release(number - 1)
            softmax, weights, decay = absorb(number, products, softmax)
            return out * along_rows(decay, out), weights, softmax

        by_row = functools.partial(plgpu.layout_cast, new_layout=plgpu.Layout.WGMMA.reduce(1))
        with turns.taken_by(consumer):
            softmax = jax.tree.map(by_row, Softmax.empty((ROWS,)))
            softmax, weights, _ = absorb(0, in_turn(with_keys(0))[0], softmax)
            first, last = (zeros(own[0].shape[1]), weights, softmax), stop - start - 1
            out, weights, softmax = lax.fori_loop(1, last + 1, step, first)
            (out,) = in_turn(with_values(last, out, weights))
            value_feed.release(last)
        out_ref, softmax_refs = results
        rows = pl.ds(top, ROWS)
        for ref, value in zip(
            softmax_refs, (softmax.top * tiling.gain, softmax.total), strict=True
        ):
            warpgroups.store(ref.at[row, head, rows], value)
        out *= along_rows(softmax.scale, out)
        warpgroups.write_out((out, own[0], out_ref.at[row, rows, head]))

    return produce, consume


def _absorb(softmax: Softmax, scores: jax.Array, tiling: Tiling) -> Any:
    """`tiles.absorb`, with the scale folded into the exponent: one fused multiply-add a score."""
    top, factor = jnp.maximum(softmax.top, scores.max(1)), tiling.gain * LOG2E
    if tiling.has_bias:  # which may be so large that scaling first would round the score away
        weights = relative(scores, along_rows(top, scores))
    else:
        weights = jnp.exp2(scores * factor - along_rows(top * factor, scores))
    decay = jnp.exp2((softmax.top - top) * factor)
    return Softmax(top, softmax.total * decay + weights.sum(1)), weights, decay


def forward(
    q: jax.Array, k: jax.Array, v: jax.Array, terms: Terms, settings: Settings
) -> tuple[jax.Array, Softmax]:
    queries, keys, terms = prepared(q, k, v, terms, settings.scale)
    batch, length, heads, _ = queries.features.shape
    # A bias, dropout and the factors each take registers or shared memory from the tile.
    has_bias = terms.bias is not None or keys.factors is not None
    plain = not (has_bias or settings.dropout_rate)
    tiling = Tiling(settings, 128 if plain else 64, heads // k.shape[2], has_bias)
    tiles, slots = keys.tiles(tiling.width), 2 if plain else 3
    statistic: Any = jax.ShapeDtypeStruct((batch, heads, length), jnp.float32)
    out, softmax = warpgroups.launch(
        functools.partial(_forward, tiling),
        (batch, heads, length // BLOCK),
        (queries, keys, terms, tiling.ranges(terms, batch, (length, keys.features.shape[1]))),
        (queries.features, Softmax(statistic, statistic)),
        (
            Feed.of(1, *queries.tiles(BLOCK)[:2]),
            Feed.of(slots, *tiles[:2]),
            Feed.of(slots, tiles.partner),
            Turns.scratch(),
        ),
        settings.interpret,
    )
    softmax = softmax._replace(top=jnp.where(softmax.total == 0, LOWEST, softmax.top))
    return unpad(out, q), jax.tree.map(lambda array: array[:, :, : q.shape[1], None], softmax)
