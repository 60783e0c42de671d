"""The backward kernels: for the queries, for the keys and values, and for a dense bias."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxshard.core.annotations import Heads
from jaxshard.kernels.attention.factored import FactoredBias
from jaxshard.kernels.attention.masks import Masks
from jaxshard.kernels.attention.mosaic.tiling import (
    LOG2E,
    FlatHeads,
    KernelConfig,
    Range,
    Side,
    Tile,
    Tiling,
    exp_difference,
    flat_heads,
    prepare,
    read_range,
)
from jaxshard.kernels.attention.spec import AttentionSpec, Settings
from jaxshard.kernels.attention.tiles import (
    LOWEST,
    BiasTiles,
    Cotangent,
    Gradients,
    Softmax,
    group_splits,
    split_gradient,
    sum_splits,
    unpad,
)
from jaxshard.kernels.mosaic.engine import (
    BlockWork,
    Launch,
    Loop,
    Place,
    Tiles,
    TileShape,
    store,
    transposed_pairs,
)
from jaxshard.kernels.pallas import Index, Ref, divide, present


class Configs(NamedTuple):
    """A back end's choices for the three kernels."""

    queries: KernelConfig
    keys: KernelConfig
    bias: KernelConfig


class _Statistics(NamedTuple):
    """Arrays of `[batch, heads, queries]`, from which a weight is `exp(score - shift) * scale`."""

    shift: jax.Array  # with no bias, the log-sum-exp in base 2
    scale: jax.Array | None  # with no bias, None
    delta: jax.Array

    @classmethod
    def of(cls, softmax: Softmax, delta: jax.Array, has_bias: bool) -> "_Statistics":
        whole = jnp.where(softmax.total == 0, -LOWEST, softmax.top + jnp.log(softmax.total))
        shift, scale = (softmax.top, softmax.scale) if has_bias else (whole * LOG2E, None)
        return jax.tree.map(lambda array: array[..., 0], cls(shift, scale, delta))

    def at(self, row: Index, head: Index, first: Index, count: int) -> Tiles:
        return jax.tree.map(lambda ref: ref.at[row, head, pl.ds(first, count)], self)


Inputs = tuple[Side[Ref], Side[Ref], Masks, _Statistics, Ref]  # the last is `Tiling.ranges`


def _load(refs: Tiles, along: int) -> _Statistics:
    """Reads the statistics as vectors along a tile's rows (0) or columns (1)."""
    layout = plgpu.Layout.WGMMA.reduce(1 - along)
    load = functools.partial(plgpu.load, layout=layout, optimized=False)
    return _Statistics._make(jax.tree.map(load, refs))


def _tile_gradient(
    tile: Tile,
    rows: Tiles,
    columns: Tiles,
    load: Callable[[], _Statistics],
    unmasked: Range | None,
    only_weights: bool = False,
) -> tuple[jax.Array, jax.Array | None]:
    """Returns the weights after dropout and the scores' gradient, from both sides' tiles.

    `load` is called at each use, so that the statistics take no registers before then.
    """
    tiling, pairs = tile.tiling, transposed_pairs(rows, columns)

    def statistic(name: str) -> jax.Array:
        shape = (tiling.height, tiling.width)
        return lax.broadcast_in_dim(getattr(load(), name), shape, [int(tiling.transposed)])

    # Two wide gradients and more than a causal mask leave no registers for both products at once.
    is_wide = tiling.transposed and present(rows[0]).shape[1] > 96
    in_turn = is_wide and len(jax.tree.leaves(tile.masks)) > 2
    sums = [(tiling.zeros(), pairs[:-1]), (tiling.zeros(), pairs[-1:])]
    products, *together = tiling.engine.multiply(*sums[: 1 if in_turn or only_weights else 2])
    scores = tile.scores(products, unmasked)
    if tiling.has_bias:
        weights = exp_difference(scores, statistic("shift")) * statistic("scale")
    else:
        weights = jnp.exp2(scores * (tiling.late_scale * LOG2E) - statistic("shift"))
    if only_weights:  # the compiler would keep a `wgmma` whose result is not used
        return tile.dropout()(weights), None
    (d_weights,), drop = together or tiling.engine.multiply(sums[1]), tile.dropout()
    return drop(weights), weights * (drop(d_weights) - statistic("delta"))


def _sum_gradients(
    tiling: Tiling, targets: Tiles, rows: Tiles, loop: Loop, on_tile: Callable[..., tuple]
) -> None:
    """Accumulates and writes those gradients of the resident side that have a target."""
    engine, dtype = tiling.engine, present(rows[0]).dtype
    wanted = {n: target for n, target in enumerate(targets) if target is not None}

    def step(number: Index, other: Tiles, grads: list[jax.Array]) -> list[jax.Array]:
        weights, d_scores = on_tile(number, other)
        lefts = [engine.as_left((d_scores, d_scores, weights)[n], dtype) for n in wanted]
        sums = zip(grads, lefts, wanted, strict=True)
        return engine.multiply(*((grad, [(left, present(other[n]))]) for grad, left, n in sums))

    grads = loop(step, [tiling.zeros(target.shape[1]) for target in wanted.values()])
    if 0 in wanted:  # dq or dk. The factors were divided by the scale, which cancels theirs.
        grads[0] *= tiling.settings.scale
    engine.write_out(*((g, rows[n], wanted[n]) for g, n in zip(grads, wanted, strict=True)))


def _query_gradient(tiling: Tiling, place: Place, inputs: Inputs, results: Side[Ref]) -> BlockWork:
    (row, head, block), (queries, keys, masks, statistics, ranges) = place, inputs
    block = ranges.shape[1] - 1 - block  # under a causal mask the longest rows go first
    start, stop = read_range(ranges, row, block)

    def streamed(step: Index) -> Tiles:
        kv_head, _ = divide(head, tiling.group)
        return keys.at(row, kv_head, (start + step) * tiling.width, tiling.width)

    def compute(consumer: Index, resident: Tiles, loop: Loop) -> None:
        top, rows = tiling.first_row(block, consumer), tiling.consumer_rows(resident, consumer)
        unmasked = read_range(ranges, row, block, consumer)
        by_row = _load(statistics.at(row, head, top, tiling.height), along=0)

        def on_tile(step: Index, other: Tiles) -> tuple[jax.Array, jax.Array | None]:
            tile = Tile(tiling, masks, row, head, top, start + step)
            return _tile_gradient(tile, rows, other, lambda: by_row, unmasked)

        _sum_gradients(tiling, results.at(row, head, top, tiling.height), rows, loop, on_tile)

    resident = queries.at(row, head, block * tiling.block, tiling.block)
    return BlockWork(resident, stop - start, streamed, compute)


def _key_gradient(
    splits: int, tiling: Tiling, place: Place, inputs: Inputs, results: Side[Ref]
) -> BlockWork:
    """Computes dk and dv, summed over one of the `splits` of a key head's query heads."""
    (row, split, block), (queries, keys, masks, statistics, ranges) = place, inputs
    (start, stop), heads = read_range(ranges, row, block), tiling.group // splits

    def head_and_tile(step: Index) -> tuple[Index, Index]:
        number, head = divide(step, heads)
        return split * heads + head, start + number

    def streamed(step: Index) -> Tiles:
        head, number = head_and_tile(step)
        where = (row, head, number * tiling.width, tiling.width)
        return *queries.at(*where), *statistics.at(*where)

    def compute(consumer: Index, resident: Tiles, loop: Loop) -> None:
        top, rows = tiling.first_row(block, consumer), tiling.consumer_rows(resident, consumer)
        unmasked = read_range(ranges, row, block, consumer)

        def on_tile(step: Index, other: Tiles) -> tuple[jax.Array, jax.Array | None]:
            head, number = head_and_tile(step)
            tile = Tile(tiling, masks, row, head, top, number)
            load, only_dv = lambda: _load(other[3:], 1), results.features is None
            return _tile_gradient(tile, rows, other[:3], load, unmasked, only_dv)

        _sum_gradients(tiling, results.at(row, split, top, tiling.height), rows, loop, on_tile)

    resident = keys.at(row, divide(split, splits)[0], block * tiling.block, tiling.block)
    return BlockWork(resident, (stop - start) * heads, streamed, compute)


def _bias_gradient(
    tiles: BiasTiles, tiling: Tiling, place: Place, inputs: tuple, result: Ref
) -> BlockWork:
    queries, keys, masks, statistics = inputs
    bias_tile = (*place[:2], *divide(place[2], tiles.counts[3]))

    def streamed(step: Index) -> Tiles:
        row, head, block, number = tiles.term(bias_tile, step)
        other = keys.at(row, divide(head, tiling.group)[0], number * tiling.width, tiling.width)
        return *queries.at(row, head, block * tiling.block, tiling.block), *other

    def compute(consumer: Index, _: Tiles, loop: Loop) -> None:
        def step(step: Index, received: Tiles, total: jax.Array) -> jax.Array:
            row, head, block, number = tiles.term(bias_tile, step)
            top = tiling.first_row(block, consumer)
            tile = Tile(tiling, masks, row, head, top, number)
            rows = tiling.consumer_rows(received[:3], consumer)
            by_row = statistics.at(row, head, top, tiling.height)
            _, d_scores = _tile_gradient(tile, rows, received[3:], lambda: _load(by_row, 0), None)
            return total + present(d_scores)

        row, head, block, number = bias_tile
        down = pl.ds(tiling.first_row(block, consumer), tiling.height)
        target = result.at[row, head, down, pl.ds(number * tiling.width, tiling.width)]
        store(target, loop(step, tiling.zeros()))

    return BlockWork((), tiles.terms, streamed, compute)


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

    def tiling(self, config: KernelConfig, transposed: bool = False) -> Tiling:
        group = self.queries.features.shape[2] // self.keys.features.shape[2]
        has_bias = self.statistics.scale is not None
        return Tiling(self.settings, *config[:3], group, has_bias, transposed)

    def gradients(self, name: str, kernel: Callable, config: KernelConfig, results: Side) -> Side:
        """Returns the gradients of the queries' side or, if `results` has values, of the keys'."""
        transposed, (batch, length, heads, _) = results.values is not None, results.features.shape
        tiling = self.tiling(config, transposed)
        vectors = jax.tree.map(lambda a: TileShape((tiling.width,), a.dtype), self.statistics)
        resident, other = (self.keys, self.queries) if transposed else (self.queries, self.keys)
        ranges = tiling.ranges(self.masks, batch, self.lengths)
        masks = jax.tree.map(lambda t: t.swapaxes(2, 3), self.masks) if transposed else self.masks
        launch = Launch(
            name,
            (batch, heads, length // tiling.block),
            (self.queries, self.keys, masks, self.statistics, ranges),
            results,
            resident.tile_shapes(tiling.block, config.max_swizzle),
            (
                *other.tile_shapes(tiling.width, config.max_swizzle),
                *(vectors if transposed else ()),
            ),
        )
        run = functools.partial(config.engine.run, functools.partial(kernel, tiling))
        if not config.two_launches or len(jax.tree.leaves(results)) == 1:
            return run(launch)
        first = run(launch._replace(results=Side(results.features, None, None)))
        rest = run(launch._replace(results=Side._make([None, *results[1:]])))
        return rest._replace(features=first.features)

    def bias_gradient(self, config: KernelConfig, bias: jax.Array) -> jax.Array:
        tiling, (batch, queries, heads, _) = self.tiling(config), self.queries.features.shape
        counts = (batch, heads, queries // tiling.block, self.lengths[1] // tiling.width)
        tiles = BiasTiles(bias.shape, counts)
        launch = Launch(
            "bias_gradient",
            (tiles.counts[0], tiles.counts[1], tiles.counts[2] * tiles.counts[3]),
            (self.queries, self.keys, self.masks, self.statistics),
            tiles.result(tiling.block, tiling.width),
            (),
            (
                *self.queries.tile_shapes(tiling.block, config.max_swizzle),
                *self.keys.tile_shapes(tiling.width, config.max_swizzle),
            ),
        )
        kernel = functools.partial(_bias_gradient, tiles, tiling)
        return tiles.summed(config.engine.run(kernel, launch))


def backward(
    configure: Callable[[AttentionSpec, Settings], Configs],
    q: Heads,
    k: Heads,
    v: Heads,
    masks: Masks,
    settings: Settings,
    cotangent: Cotangent,
) -> Gradients:
    biases, configs = masks.biases, configure(AttentionSpec.of(q, k, masks, settings), settings)
    queries, keys, masks = prepare(q, k, v, masks, settings.scale)
    softmax, delta = cotangent.statistics(queries.features.shape[1])
    statistics = _Statistics.of(softmax, delta, bool(jax.tree.leaves(biases)))
    with_d_out = queries._replace(values=flat_heads(cotangent.d_out))
    call = _Backward(with_d_out, keys, masks, statistics, settings)
    dq, joined, _ = call.gradients("query_gradient", _query_gradient, configs.queries, queries)
    splits = group_splits(q, keys.features.shape, settings.gpu)
    grad = split_gradient(keys.features.shape, k.dtype, splits)
    batch, length, heads, depth = grad.shape
    result = FlatHeads(jax.ShapeDtypeStruct((batch, length, heads * depth), grad.dtype), depth)
    kernel = functools.partial(_key_gradient, splits)
    keys_grads = call.gradients("key_gradient", kernel, configs.keys, Side(result, None, result))
    d_bias = d_factors = None
    if biases.bias is not None:  # a separate launch, so that the compiler can drop it if unused
        d_bias = call.bias_gradient(configs.bias, biases.bias)
    if biases.factors is not None and joined is not None:
        height = biases.factors.rows.shape[3]
        d_factors = FactoredBias(*jnp.split(joined.unflattened().swapaxes(1, 2), [height], 3))
    dk, dv = (sum_splits(grad.unflattened(), splits) for grad in keys_grads if grad)
    d_biases = Masks(bias=d_bias, factors=d_factors)
    return unpad((dq.unflattened(), dk, dv, d_biases), (q, k, v, biases))
