"""The forward kernel."""

import functools
from typing import Any

import jax

from jaxshard.kernels.attention.masks import Masks, Settings
from jaxshard.kernels.attention.mma.shapes import forward_shape
from jaxshard.kernels.attention.mosaic import outputs
from jaxshard.kernels.attention.mosaic.tiling import Tile, Tiling, along_rows, prepared, read_ranges
from jaxshard.kernels.attention.tiles import Softmax
from jaxshard.kernels.mosaic.arithmetic import divide
from jaxshard.kernels.mosaic.engine import Launch, Loop, Sweep, Tiles, transposed_pairs


def _forward(tiling: Tiling, place: Any, inputs: Any, results: Any) -> Sweep:
    (row, head, block), (queries, keys, masks, ranges) = place, inputs
    block = ranges.shape[1] - 1 - block  # under a causal mask the longest rows go first
    (start, stop), top = read_ranges(ranges, row, block), block * tiling.height

    def passing(step: Any) -> Tiles:
        kv_head, _ = divide(head, tiling.group)
        return keys.at(row, kv_head, (start + step) * tiling.width, tiling.width)

    def compute(consumer: Any, own: Tiles, loop: Loop) -> None:
        unmasked, multiply = read_ranges(ranges, row, block, consumer), tiling.engine.multiply

        def step(number: Any, other: Tiles, carry: Any) -> Any:
            (out, softmax), tile = carry, Tile(tiling, masks, row, head, top, start + number)
            (products,) = multiply((tiling.zeros(), transposed_pairs(own, other)))
            softmax, weights, decay = outputs.absorb(softmax, tile, products, unmasked)
            with_values = [(tiling.engine.as_left(weights, own[0].dtype), other[2])]
            return *multiply((out * along_rows(decay, out), with_values)), softmax

        out, softmax = loop(step, (tiling.zeros(own[0].shape[1]), outputs.no_keys(tiling)))
        outputs.finish(tiling, results, (row, head, top), out, softmax, own[0])

    return Sweep(queries.at(row, head, top, tiling.height), stop - start, passing, compute)


def forward(
    q: jax.Array, k: jax.Array, v: jax.Array, masks: Masks, settings: Settings
) -> tuple[jax.Array, Softmax]:
    shape, has_bias = forward_shape(q, masks, settings), bool(jax.tree.leaves(masks.biases))
    queries, keys, masks = prepared(q, k, v, masks, settings.scale)
    batch, length, heads, _ = queries.features.shape
    tiling = Tiling(settings, *shape[:3], heads // k.shape[2], has_bias)
    launch = Launch(
        "forward",
        functools.partial(_forward, tiling),
        (batch, heads, length // tiling.height),
        (queries, keys, masks, tiling.ranges(masks, batch, (length, keys.features.shape[1]))),
        outputs.results(queries),
        queries.tiles(tiling.height),
        keys.tiles(tiling.width),
    )
    return outputs.unpadded(shape.engine.run(launch), q)
