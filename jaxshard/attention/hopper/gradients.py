"""The backward kernels: for the queries, for the keys and values, and for a dense bias."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxshard.attention.factored import FactoredBias
from jaxshard.attention.hopper import warpgroups
from jaxshard.attention.hopper.tiling import (
    LOG2E,
    Side,
    Tile,
    Tiling,
    padded,
    prepared,
    read_ranges,
    relative,
)
from jaxshard.attention.hopper.warpgroups import BLOCK, ROWS, Feed, multiply, zeros
from jaxshard.attention.terms import Settings, Terms
from jaxshard.attention.tiles import LOWEST, Softmax, pad_statistics, unpad

_WIDTH, _SLOTS = 64, 2


class _Statistics(NamedTuple):
    """`[batch, heads, queries]`. With no bias, `shift` holds the normaliser too."""

    shift: Any
    scale: Any
    delta: Any

    @classmethod
    def of(cls, softmax: Softmax, delta: jax.Array, has_bias: bool) -> "_Statistics":
        whole = jnp.where(softmax.total == 0, -LOWEST, softmax.top + jnp.log(softmax.total))
        own = (softmax.top, softmax.scale) if has_bias else (whole * LOG2E, None)
        return jax.tree.map(lambda array: array[..., 0], cls(own[0], own[1], delta))

    def loaded(self, along: int) -> "_Statistics":
        """From references to vectors, for the tile's rows (0) or columns (1)."""
        layout = plgpu.Layout.WGMMA.reduce(1 - along)
        return jax.tree.map(lambda ref: plgpu.load(ref, layout=layout, optimized=False), self)

    def at(self, row: Any, head: Any, first: Any, count: int) -> "_Statistics":
        return jax.tree.map(lambda ref: ref.at[row, head, pl.ds(first, count)], self)


def _tile_gradient(tile: Tile, own: Any, other: Any, statistics: Any, unmasked: Any) -> Any:
    """The weights after dropout and the scores' gradient, from both sides' tiles."""
    tiling, pairs = tile.tiling, warpgroups.transposed_pairs(own, other)

    def statistic(name: str) -> jax.Array:
        vector = getattr(statistics(), name)
        return lax.broadcast_in_dim(vector, (ROWS, _WIDTH), [int(tiling.keys_down)])

    # Two wide gradients and more than a causal mask leave no registers for both products at once.
    in_turn = tiling.keys_down and own[0].shape[1] > 96 and len(jax.tree.leaves(tile.terms)) > 2
    sums = [(zeros(_WIDTH), pairs[:-1]), (zeros(_WIDTH), pairs[-1:])]
    products, *together = multiply(*sums[: 1 if in_turn else 2])
    scores = tile.scores(products, unmasked)
    if tiling.has_bias:
        weights = relative(scores, statistic("shift")) * statistic("scale")
    else:
        weights = jnp.exp2(scores * (tiling.gain * LOG2E) - statistic("shift"))
    (d_weights,), drop = together or multiply(sums[1]), tile.dropout()
    return drop(weights), weights * (drop(d_weights) - statistic("delta"))


def _query_gradient(tiling: Tiling, place: Any, inputs: Any, results: Any, scratch: Any) -> Any:
    (row, head, block), (queries, keys, terms, statistics, ranges) = place, inputs
    held, feed = scratch
    block = ranges.shape[1] - 1 - block
    start, stop = read_ranges(ranges, row, block)

    def produce() -> None:
        held.fill(0, *queries.at(row, head, block * BLOCK, BLOCK))
        kv_head = lax.div(head, jnp.int32(tiling.group))

        @pl.loop(0, stop - start)
        def _(step: Any) -> None:
            feed.send(step, *keys.at(row, kv_head, (start + step) * _WIDTH, _WIDTH))

        feed.drain(stop - start)

    def consume(consumer: Any) -> None:
        top, unmasked = block * BLOCK + consumer * ROWS, read_ranges(ranges, row, block, consumer)
        by_row = statistics.at(row, head, top, ROWS).loaded(along=0)
        own = warpgroups.own_rows(held.receive(0), consumer)

        def step(number: Any, grads: Any) -> Any:
            tile, other = Tile(tiling, terms, row, head, top, start + number), feed.receive(number)
            _, d_scores = _tile_gradient(tile, own, other, lambda: by_row, unmasked)
            d_scores = d_scores.astype(own[0].dtype)
            grads = multiply(*((g, [(d_scores, k)]) for g, k in zip(grads, other, strict=False)))
            feed.release(number)
            return grads

        targets = jax.tree.leaves(results.at(row, head, top, ROWS), is_leaf=_is_reference)
        grads = lax.fori_loop(0, stop - start, step, [zeros(ref.shape[1]) for ref in targets])
        grads[0] *= tiling.settings.scale  # the factors' is cancelled by their own
        warpgroups.write_out(*zip(grads, own, targets, strict=False))

    return produce, consume


def _is_reference(node: Any) -> bool:
    return hasattr(node, "shape")


def _key_gradient(tiling: Tiling, place: Any, inputs: Any, results: Any, scratch: Any) -> Any:
    (row, kv_head, block), (queries, keys, terms, statistics, ranges) = place, inputs
    held, feed = scratch
    start, stop = read_ranges(ranges, row, block)
    steps = (stop - start) * tiling.group

    def head_and_tile(step: Any) -> tuple[Any, Any]:
        group = jnp.int32(tiling.group)
        return kv_head * group + lax.rem(step, group), start + lax.div(step, group)

    def produce() -> None:
        held.fill(0, *keys.at(row, kv_head, block * BLOCK, BLOCK))

        @pl.loop(0, steps)
        def _(step: Any) -> None:
            head, number = head_and_tile(step)
            where = (row, head, number * _WIDTH, _WIDTH)
            feed.send(step, *queries.at(*where), *statistics.at(*where))

        feed.drain(steps)

    def consume(consumer: Any) -> None:
        top, unmasked = block * BLOCK + consumer * ROWS, read_ranges(ranges, row, block, consumer)
        own = warpgroups.own_rows(held.receive(0), consumer)

        def step(step: Any, grads: Any) -> Any:
            (head, number), received = head_and_tile(step), feed.receive(step)
            other, by_column = Side(*received[:3]), _Statistics(*received[3:])
            tile = Tile(tiling, terms, row, head, top, number)
            found = _tile_gradient(tile, own, other, lambda: by_column.loaded(along=1), unmasked)
            weights, d_scores = (array.astype(own[0].dtype) for array in found)
            grads = multiply(
                (grads[0], [(d_scores, other.features)]), (grads[1], [(weights, other.partner)])
            )
            plgpu.commit_smem()  # orders the statistics' reads before the next copy over them
            feed.release(step)
            return grads

        dk, dv = lax.fori_loop(0, steps, step, [zeros(own[0].shape[1]) for _ in "kv"])
        targets = results.at(row, kv_head, top, ROWS)
        warpgroups.write_out(
            (dk * tiling.settings.scale, own[0], targets.features), (dv, own[2], targets.partner)
        )

    return produce, consume


def _bias_gradient(tiling: Tiling, place: Any, inputs: Any, result: Any, feed: Feed) -> Any:
    """One tile of a dense bias's gradient, summed over the rows and heads that share it."""
    (bias_row, bias_head, number), (queries, keys, terms, statistics) = place, inputs
    across = jnp.int32(result.shape[3] // _WIDTH)
    block, number = lax.div(number, across), lax.rem(number, across)
    batch, _, heads, _ = queries.features.shape
    sharing_heads = heads // result.shape[1]
    steps = batch // result.shape[0] * sharing_heads

    def sharer(step: Any) -> tuple[Any, Any]:
        count = jnp.int32(sharing_heads)
        return bias_row + lax.div(step, count), bias_head + lax.rem(step, count)

    def produce() -> None:
        @pl.loop(0, steps)
        def _(step: Any) -> None:
            row, head = sharer(step)
            other = keys.at(row, lax.div(head, jnp.int32(tiling.group)), number * _WIDTH, _WIDTH)
            feed.send(step, *queries.at(row, head, block * BLOCK, BLOCK), *other)

        feed.drain(steps)

    def consume(consumer: Any) -> None:
        top = block * BLOCK + consumer * ROWS

        def step(step: Any, total: jax.Array) -> jax.Array:
            (row, head), received = sharer(step), feed.receive(step)
            own, by_row = (
                warpgroups.own_rows(received[:3], consumer),
                statistics.at(row, head, top, ROWS),
            )
            tile = Tile(tiling, terms, row, head, top, number)
            _, d_scores = _tile_gradient(tile, own, received[3:], lambda: by_row.loaded(0), None)
            feed.release(step)
            return total + d_scores

        target = result.at[bias_row, bias_head, pl.ds(top, ROWS), pl.ds(number * _WIDTH, _WIDTH)]
        warpgroups.store(target, lax.fori_loop(0, steps, step, zeros(_WIDTH)))

    return produce, consume


def backward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    terms: Terms,
    settings: Settings,
    softmax: Softmax,
    delta: jax.Array,
    d_out: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array, Terms]:
    biases, (queries, keys, terms) = terms.biases, prepared(q, k, v, terms, settings.scale)
    queries, (batch, _, heads, _) = queries._replace(partner=padded(d_out)), q.shape
    lengths = (queries.features.shape[1], keys.features.shape[1])
    tiling = Tiling(settings, _WIDTH, heads // k.shape[2], bool(jax.tree.leaves(biases)))
    statistics = _Statistics.of(*pad_statistics(softmax, delta, lengths[0]), tiling.has_bias)

    def launch(kernel: Any, tiling: Tiling, grid: Any, results: Any, scratch: Any) -> Any:
        inputs: list[Any] = [queries, keys, tiling.laid_out(terms), statistics]
        inputs += [] if kernel is _bias_gradient else [tiling.ranges(terms, batch, lengths)]
        kernel = functools.partial(kernel, tiling)
        return warpgroups.launch(kernel, grid, inputs, results, scratch, settings.interpret)

    scratch = (Feed.of(1, *queries.tiles(BLOCK)), Feed.of(_SLOTS, *keys.tiles(_WIDTH)))
    grid = (batch, heads, lengths[0] // BLOCK)
    dq, d_joined, _ = launch(_query_gradient, tiling, grid, queries._replace(partner=None), scratch)
    turned = dataclasses.replace(tiling, keys_down=True)
    vectors = jax.tree.map(lambda a: jax.ShapeDtypeStruct((_WIDTH,), a.dtype), statistics)
    feed = Feed.of(_SLOTS, *queries.tiles(_WIDTH), *vectors)
    scratch, grid = (Feed.of(1, *keys.tiles(BLOCK)), feed), (batch, k.shape[2], lengths[1] // BLOCK)
    dk, _, dv = launch(_key_gradient, turned, grid, keys._replace(factors=None), scratch)
    d_bias = d_factors = None
    if (bias := biases.bias) is not None:  # a launch that the compiler drops for a constant mask
        grid = (*bias.shape[:2], lengths[0] // BLOCK * (lengths[1] // _WIDTH))
        whole = jax.ShapeDtypeStruct((*bias.shape[:2], *lengths), jnp.float32)
        feed = Feed.of(_SLOTS, *queries.tiles(BLOCK), *keys.tiles(_WIDTH))
        shared = tuple(axis for axis in (2, 3) if bias.shape[axis] == 1)
        d_bias = launch(_bias_gradient, tiling, grid, whole, feed).sum(shared, keepdims=True)
    if biases.factors is not None:
        d_factors = FactoredBias(
            *jnp.split(d_joined.swapaxes(1, 2), [biases.factors.rows.shape[3]], 3)
        )
    return unpad((dq, dk, dv, Terms(bias=d_bias, factors=d_factors)), (q, k, v, biases))
