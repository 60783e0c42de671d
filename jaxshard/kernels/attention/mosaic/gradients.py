"""The backward kernels: for the queries, for the keys and values, and for a dense bias."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxshard.kernels.attention.factored import FactoredBias
from jaxshard.kernels.attention.masks import Masks, Settings
from jaxshard.kernels.attention.mosaic.tiling import (
    LOG2E,
    Heads,
    Side,
    Tile,
    Tiling,
    prepared,
    read_ranges,
    relative,
)
from jaxshard.kernels.attention.tiles import (
    LOWEST,
    BiasTiles,
    Softmax,
    group_parts,
    in_parts,
    pad_statistics,
    sum_parts,
    unpad,
)
from jaxshard.kernels.mosaic.arithmetic import divide
from jaxshard.kernels.mosaic.engine import (
    Engine,
    Launch,
    Loop,
    Sweep,
    Tiles,
    store,
    transposed_pairs,
)


class Shape(NamedTuple):
    """How a back end wants one kernel run."""

    engine: Engine
    height: int
    width: int
    apart: bool = False  # a launch for each result, as the registers cannot hold both


class Shapes(NamedTuple):
    queries: Shape
    keys: Shape
    bias: Shape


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

    def tiles(self, count: int) -> "_Statistics":
        return jax.tree.map(lambda array: jax.ShapeDtypeStruct((count,), array.dtype), self)


def _tile_gradient(
    tile: Tile, own: Tiles, other: Tiles, statistics: Callable[[], _Statistics], unmasked: Any
) -> tuple[jax.Array, jax.Array]:
    """The weights after dropout and the scores' gradient, from both sides' tiles."""
    tiling, pairs = tile.tiling, transposed_pairs(own, other)

    def statistic(name: str) -> jax.Array:
        vector = getattr(statistics(), name)
        return lax.broadcast_in_dim(vector, (tiling.height, tiling.width), [int(tiling.keys_down)])

    # Two wide gradients and more than a causal mask leave no registers for both products at once.
    in_turn = tiling.keys_down and own[0].shape[1] > 96 and len(jax.tree.leaves(tile.masks)) > 2
    sums = [(tiling.zeros(), pairs[:-1]), (tiling.zeros(), pairs[-1:])]
    products, *together = tiling.engine.multiply(*sums[: 1 if in_turn else 2])
    scores = tile.scores(products, unmasked)
    if tiling.has_bias:
        weights = relative(scores, statistic("shift")) * statistic("scale")
    else:
        weights = jnp.exp2(scores * (tiling.gain * LOG2E) - statistic("shift"))
    (d_weights,), drop = together or tiling.engine.multiply(sums[1]), tile.dropout()
    return drop(weights), weights * (drop(d_weights) - statistic("delta"))


def _sum_gradients(
    tiling: Tiling, targets: Side, own: Tiles, loop: Loop, on_tile: Callable[..., Any]
) -> None:
    """Adds up and writes the gradients of the held side, or those of them that have a target."""
    engine, wanted = tiling.engine, [n for n, target in enumerate(targets) if target is not None]

    def step(number: Any, other: Tiles, grads: Any) -> Any:
        weights, d_scores = on_tile(number, other)
        lefts = [engine.as_left((d_scores, d_scores, weights)[n], own[0].dtype) for n in wanted]
        sums = zip(grads, lefts, wanted, strict=True)
        return engine.multiply(*((grad, [(left, other[n])]) for grad, left, n in sums))

    grads = loop(step, [tiling.zeros(targets[n].shape[1]) for n in wanted])
    if targets.features is not None:  # the factors' scale is cancelled by their own
        grads[0] *= tiling.settings.scale
    engine.write_out(*((g, own[n], targets[n]) for g, n in zip(grads, wanted, strict=True)))


def _query_gradient(tiling: Tiling, place: Any, inputs: Any, results: Side) -> Sweep:
    (row, head, block), (queries, keys, masks, statistics, ranges) = place, inputs
    block = ranges.shape[1] - 1 - block  # under a causal mask the longest rows go first
    start, stop = read_ranges(ranges, row, block)

    def passing(step: Any) -> Tiles:
        kv_head, _ = divide(head, tiling.group)
        return keys.at(row, kv_head, (start + step) * tiling.width, tiling.width)

    def compute(consumer: Any, held: Tiles, loop: Loop) -> None:
        top, own = block * tiling.block + consumer * tiling.height, tiling.own_rows(held, consumer)
        unmasked = read_ranges(ranges, row, block, consumer)
        by_row = statistics.at(row, head, top, tiling.height).loaded(along=0)

        def on_tile(step: Any, other: Tiles) -> Any:
            tile = Tile(tiling, masks, row, head, top, start + step)
            return _tile_gradient(tile, own, other, lambda: by_row, unmasked)

        _sum_gradients(tiling, results.at(row, head, top, tiling.height), own, loop, on_tile)

    held = queries.at(row, head, block * tiling.block, tiling.block)
    return Sweep(held, stop - start, passing, compute)


def _key_gradient(parts: int, tiling: Tiling, place: Any, inputs: Any, results: Side) -> Sweep:
    """The share of one of the `parts` into which a key head's query heads are split."""
    (row, part, block), (queries, keys, masks, statistics, ranges) = place, inputs
    (start, stop), heads = read_ranges(ranges, row, block), tiling.group // parts

    def head_and_tile(step: Any) -> tuple[Any, Any]:
        number, head = divide(step, heads)
        return part * heads + head, start + number

    def passing(step: Any) -> Tiles:
        head, number = head_and_tile(step)
        where = (row, head, number * tiling.width, tiling.width)
        return *queries.at(*where), *statistics.at(*where)

    def compute(consumer: Any, held: Tiles, loop: Loop) -> None:
        top, own = block * tiling.block + consumer * tiling.height, tiling.own_rows(held, consumer)
        unmasked = read_ranges(ranges, row, block, consumer)

        def on_tile(step: Any, other: Tiles) -> Any:
            (head, number), by_column = head_and_tile(step), _Statistics(*other[3:])
            tile = Tile(tiling, masks, row, head, top, number)
            return _tile_gradient(tile, own, other[:3], lambda: by_column.loaded(1), unmasked)

        _sum_gradients(tiling, results.at(row, part, top, tiling.height), own, loop, on_tile)

    held = keys.at(row, divide(part, parts)[0], block * tiling.block, tiling.block)
    return Sweep(held, (stop - start) * heads, passing, compute)


def _bias_gradient(tiles: BiasTiles, tiling: Tiling, place: Any, inputs: Any, result: Any) -> Sweep:
    queries, keys, masks, statistics = inputs
    place = (*place[:2], *divide(place[2], tiles.own[3]))

    def passing(step: Any) -> Tiles:
        row, head, block, number = tiles.sharer(place, step)
        other = keys.at(row, divide(head, tiling.group)[0], number * tiling.width, tiling.width)
        return *queries.at(row, head, block * tiling.block, tiling.block), *other

    def compute(consumer: Any, _: Tiles, loop: Loop) -> None:
        def step(step: Any, received: Tiles, total: jax.Array) -> jax.Array:
            row, head, block, number = tiles.sharer(place, step)
            top = block * tiling.block + consumer * tiling.height
            tile = Tile(tiling, masks, row, head, top, number)
            own = tiling.own_rows(received[:3], consumer)
            by_row = functools.partial(statistics.at(row, head, top, tiling.height).loaded, 0)
            return total + _tile_gradient(tile, own, received[3:], by_row, None)[1]

        row, head, block, number = place
        rows = pl.ds(block * tiling.block + consumer * tiling.height, tiling.height)
        target = result.at[row, head, rows, pl.ds(number * tiling.width, tiling.width)]
        store(target, loop(step, tiling.zeros()))

    return Sweep((), tiles.sharers, passing, compute)


class _Backward(NamedTuple):
    """A call's padded arrays, and the launches on them."""

    queries: Side
    keys: Side
    masks: Masks
    statistics: _Statistics
    settings: Settings

    @property
    def lengths(self) -> tuple[int, int]:
        return self.queries.features.shape[1], self.keys.features.shape[1]

    def tiling(self, shape: Shape, keys_down: bool = False) -> Tiling:
        group = self.queries.features.shape[2] // self.keys.features.shape[2]
        return Tiling(
            self.settings, *shape[:3], group, self.statistics.scale is not None, keys_down
        )

    def of_side(self, name: str, kernel: Any, shape: Shape, results: Side, keys_down: bool) -> Side:
        tiling, (batch, length, heads, _) = self.tiling(shape, keys_down), results.features.shape
        held, other = (self.keys, self.queries) if keys_down else (self.queries, self.keys)
        ranges = tiling.ranges(self.masks, batch, self.lengths)
        launch = Launch(
            name,
            functools.partial(kernel, tiling),
            (batch, heads, length // tiling.block),
            (self.queries, self.keys, tiling.laid_out(self.masks), self.statistics, ranges),
            results,
            held.tiles(tiling.block),
            (*other.tiles(tiling.width), *self.statistics.tiles(tiling.width) * keys_down),
        )
        if not shape.apart or len(jax.tree.leaves(results)) == 1:
            return shape.engine.run(launch)
        first = shape.engine.run(launch._replace(results=Side(results.features, None, None)))
        rest = shape.engine.run(launch._replace(results=results._replace(features=None)))
        return rest._replace(features=first.features)

    def of_bias(self, shape: Shape, bias: jax.Array) -> jax.Array:
        tiling, (batch, queries, heads, _) = self.tiling(shape), self.queries.features.shape
        counts = (batch, heads, queries // tiling.block, self.lengths[1] // tiling.width)
        tiles = BiasTiles(bias.shape, counts)
        launch = Launch(
            "bias_gradient",
            functools.partial(_bias_gradient, tiles, tiling),
            (tiles.own[0], tiles.own[1], tiles.own[2] * tiles.own[3]),
            (self.queries, self.keys, self.masks, self.statistics),
            tiles.result(tiling.block, tiling.width),
            (),
            (*self.queries.tiles(tiling.block), *self.keys.tiles(tiling.width)),
        )
        return tiles.summed(shape.engine.run(launch))


def backward(
    choose: Callable[[Any, Masks, Settings], Shapes],
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    masks: Masks,
    settings: Settings,
    softmax: Softmax,
    delta: jax.Array,
    d_out: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array, Masks]:
    biases, shapes = masks.biases, choose(q, masks, settings)
    queries, keys, masks = prepared(q, k, v, masks, settings.scale)
    softmax, delta = pad_statistics(softmax, delta, queries.features.shape[1])
    statistics = _Statistics.of(softmax, delta, bool(jax.tree.leaves(biases)))
    call = _Backward(
        queries._replace(partner=Heads.padded(d_out)), keys, masks, statistics, settings
    )
    dq, joined, _ = call.of_side("query_gradient", _query_gradient, shapes.queries, queries, False)
    parts = group_parts(q, keys.features, settings.card)
    kernel, result = (
        functools.partial(_key_gradient, parts),
        Heads.like(in_parts(keys.features, parts)),
    )
    dk, _, dv = call.of_side("key_gradient", kernel, shapes.keys, Side(result, None, result), True)
    d_bias = d_factors = None
    if biases.bias is not None:  # a launch that the compiler drops for a constant mask
        d_bias = call.of_bias(shapes.bias, biases.bias)
    if biases.factors is not None:
        rows = biases.factors.rows.shape[3]
        d_factors = FactoredBias(*jnp.split(joined.array().swapaxes(1, 2), [rows], 3))
    dk, dv = (sum_parts(grad.array(), parts) for grad in (dk, dv))
    return unpad((dq.array(), dk, dv, Masks(bias=d_bias, factors=d_factors)), (q, k, v, biases))
