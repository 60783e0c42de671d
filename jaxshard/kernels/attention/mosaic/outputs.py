"""The parts of a forward kernel: the running softmax, and writing its results."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxshard.kernels.attention.mosaic.tiling import (
    LOG2E,
    Heads,
    Side,
    Tile,
    Tiling,
    along_rows,
    relative,
)
from jaxshard.kernels.attention.tiles import LOWEST, Softmax, unpad
from jaxshard.kernels.mosaic.engine import store


def no_keys(tiling: Tiling) -> Softmax:
    by_row = plgpu.Layout.WGMMA.reduce(1)
    return Softmax(*(plgpu.layout_cast(each, by_row) for each in Softmax.empty((tiling.height,))))


def absorb(
    softmax: Softmax, tile: Tile, products: jax.Array, unmasked: Any
) -> tuple[Softmax, jax.Array, jax.Array]:
    """`tiles.absorb` and dropout. The scale joins the exponent: one fused multiply-add a score."""
    scores, factor = tile.scores(products, unmasked), tile.tiling.gain * LOG2E
    top = jnp.maximum(softmax.top, scores.max(1))
    if tile.tiling.has_bias:  # which may be so large that scaling first would round the score away
        weights = relative(scores, along_rows(top, scores))
    else:
        weights = jnp.exp2(scores * factor - along_rows(top * factor, scores))
    decay = jnp.exp2((softmax.top - top) * factor)
    return Softmax(top, softmax.total * decay + weights.sum(1)), tile.dropout()(weights), decay


def finish(
    tiling: Tiling, targets: Any, place: Any, out: jax.Array, softmax: Softmax, spare: Any
) -> None:
    """Writes a consumer's results. `place` is its row, head and first query."""
    (out_ref, softmax_refs), (row, head, top) = targets, place
    rows = pl.ds(top, tiling.height)
    for ref, value in zip(softmax_refs, (softmax.top * tiling.gain, softmax.total), strict=True):
        store(ref.at[row, head, rows], value)
    out *= along_rows(softmax.scale, out)
    tiling.engine.write_out((out, spare, out_ref.at(row, head, top, tiling.height)))


def results(queries: Side) -> tuple[Heads, Softmax]:
    batch, length, heads, _ = queries.features.shape
    statistic: Any = jax.ShapeDtypeStruct((batch, heads, length), jnp.float32)
    return queries.features, Softmax(statistic, statistic)


def unpadded(found: tuple[Heads, Softmax], q: jax.Array) -> tuple[jax.Array, Softmax]:
    out, softmax = found
    softmax = softmax._replace(top=jnp.where(softmax.total == 0, LOWEST, softmax.top))
    return unpad(out.array(), q), jax.tree.map(
        lambda array: array[:, :, : q.shape[1], None], softmax
    )
