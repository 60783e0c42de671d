"""Flash attention as Mosaic GPU kernels on `mma`, which every GPU from Ampere on has.

Each kernel gets the largest tile that spills no register and fits in shared memory.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from jaxshard.core.annotations import Heads
from jaxshard.core.padding import round_up
from jaxshard.kernels.attention import sharded
from jaxshard.kernels.attention.cost import costing_forward
from jaxshard.kernels.attention.masks import Masks
from jaxshard.kernels.attention.mosaic import gradients, softmax
from jaxshard.kernels.attention.mosaic.tiling import (
    DEPTH_STEP,
    KernelConfig,
    Tile,
    Tiling,
    along_rows,
    read_range,
)
from jaxshard.kernels.attention.ring import Passes
from jaxshard.kernels.attention.spec import AttentionSpec, Settings
from jaxshard.kernels.attention.tiles import Softmax
from jaxshard.kernels.mosaic.engine import BlockWork, Loop, Place, Tiles, transposed_pairs
from jaxshard.kernels.mosaic.mma import MmaEngine
from jaxshard.kernels.pallas import Index, divide, present
from jaxshard.kernels.requirements import Target

_MIN_HEIGHT = 64  # of a tile
_OVERHEAD = 2048  # bytes of shared memory, for barriers and alignment
_MAX_GRID = 256  # the rows plus columns of a factored bias, whose gradient must fit in registers

# By the largest head size: the tile of a plain call, then of one with a bias or dropout. A tile of
# 128 rows reads each key from shared memory half as often.
_FORWARD = {
    64: ((128, 64), (128, 32)),
    96: ((128, 32), (128, 32)),
    128: ((128, 32), (64, 64)),
    256: ((64, 32), (64, 16)),
}
_QUERIES = {
    64: ((128, 32), (64, 64)),
    96: ((64, 64), (64, 32)),
    128: ((64, 64), (64, 32)),
    256: ((64, 16), (64, 16)),
}
_KEYS = {
    64: ((64, 64), (64, 32)),
    96: ((64, 32), (64, 32)),
    128: ((64, 32), (64, 16)),
    256: ((64, 16), (64, 16)),
}


class _Sizes(NamedTuple):
    """What decides the registers and shared memory that a kernel needs."""

    depth: int  # the padded head size
    factors: int  # the padded rows plus columns of a factored bias
    has_extras: bool  # a bias or dropout takes registers from the tile

    @classmethod
    def of(cls, spec: AttentionSpec) -> "_Sizes":
        depth, factors = (round_up(size, DEPTH_STEP) for size in (spec.head_dim, sum(spec.grid)))
        return cls(depth, factors, spec.has_bias or spec.dropout)

    @property
    def row_bytes(self) -> int:
        """The bytes of one token's row in all three arrays of a `Side`."""
        return 2 * (2 * self.depth + self.factors)

    @property
    def narrowest(self) -> int:
        """The least width: four warps cannot copy 16 rows by an odd multiple of 16 columns."""
        return 32 if self.depth % 32 or self.factors % 32 else 16

    def forward_bytes(self, height: int, width: int, slots: int) -> int:
        return self.backward_bytes(height, width, slots) - 2 * height * self.depth

    def backward_bytes(self, height: int, width: int, slots: int) -> int:
        return (height + slots * width) * self.row_bytes + _OVERHEAD

    def bias_bytes(self, height: int, width: int, slots: int) -> int:
        return slots * (height + width) * self.row_bytes + _OVERHEAD

    def tile(self, table: dict[int, tuple]) -> tuple[int, int]:
        return next(tiles[self.has_extras] for most, tiles in table.items() if self.depth <= most)

    def fit(
        self, tile: tuple[int, int], needs: Callable[..., int], settings: Settings
    ) -> KernelConfig:
        """Shrinks `tile` until `needs(height, width, slots)` bytes fit in shared memory."""
        gpu, widest = settings.gpu, max(tile[1], self.narrowest)
        widths = [width for width in (64, 32, 16) if self.narrowest <= width <= widest]
        sides = [(tile[0], widest), *((_MIN_HEIGHT, width) for width in widths)]
        # A block has only four warps, so two should share a core, unless that leaves tiny tiles.
        choices = [(h, w, 2, gpu.shared_memory // 2) for h, w in sides if w > 16]
        choices += [(h, w, slots, gpu.shared_memory) for slots in (2, 1) for h, w in sides]
        height, width, slots = next(shape for *shape, limit in choices if needs(*shape) <= limit)
        engine = MmaEngine(slots, gpu.capability >= (9, 0), settings.interpret)
        return KernelConfig(engine, height, width)


def unsupported(target: Target, spec: AttentionSpec) -> str | None:
    if reason := spec.transforms_scores():
        return reason
    sizes = _Sizes.of(spec)
    if sizes.factors > _MAX_GRID:
        return f"it takes a grid of up to {_MAX_GRID} rows plus columns, not {sizes.factors}"
    least = sizes.backward_bytes(_MIN_HEIGHT, sizes.narrowest, 1)
    return spec.head_dim_above(256) or target.gpu.lacks_shared_memory(least)


def forward_config(spec: AttentionSpec, settings: Settings) -> KernelConfig:
    sizes = _Sizes.of(spec)
    if settings.gpu.capability >= (10, 0) and sizes.depth > 96:  # where the larger tiles spill
        sizes = sizes._replace(has_extras=True)
    return sizes.fit(sizes.tile(_FORWARD), sizes.forward_bytes, settings)


def backward_configs(spec: AttentionSpec, settings: Settings) -> gradients.Configs:
    sizes = _Sizes.of(spec)
    with_factors = sizes._replace(depth=min(sizes.depth + sizes.factors // 2, 256))
    queries = sizes.fit(with_factors.tile(_QUERIES), sizes.backward_bytes, settings)
    keys = sizes.fit(sizes.tile(_KEYS), sizes.backward_bytes, settings)
    return gradients.Configs(
        queries._replace(two_launches=sizes.depth + sizes.factors > 208),
        keys._replace(two_launches=sizes.depth > 128),
        sizes.fit((_MIN_HEIGHT, 32), sizes.bias_bytes, settings),
    )


def _forward(
    tiling: Tiling, place: Place, inputs: softmax.Inputs, results: softmax.Results
) -> BlockWork:
    (row, head, block), (queries, keys, masks, ranges) = place, inputs
    block = ranges.shape[1] - 1 - block  # under a causal mask the longest rows go first
    (start, stop), top = read_range(ranges, row, block), block * tiling.height

    def streamed(step: Index) -> Tiles:
        kv_head, _ = divide(head, tiling.group)
        return keys.at(row, kv_head, (start + step) * tiling.width, tiling.width)

    def compute(consumer: Index, resident: Tiles, loop: Loop) -> None:
        unmasked, engine = read_range(ranges, row, block, consumer), tiling.engine
        q = present(resident[0])

        def step(number: Index, other: Tiles, carry: tuple) -> tuple:
            (out, state), tile = carry, Tile(tiling, masks, row, head, top, start + number)
            (products,) = engine.multiply((tiling.zeros(), transposed_pairs(resident, other)))
            state, weights, decay = softmax.absorb(state, tile, products, unmasked)
            with_values = [(engine.as_left(weights, q.dtype), present(other[2]))]
            return *engine.multiply((out * along_rows(decay, out), with_values)), state

        out, state = loop(step, (tiling.zeros(q.shape[1]), softmax.empty(tiling)))
        softmax.finish(tiling, results, (row, head, top), out, state, q)

    resident = queries.at(row, head, top, tiling.height)
    return BlockWork(resident, stop - start, streamed, compute)


def forward(
    q: Heads, k: Heads, v: Heads, masks: Masks, settings: Settings
) -> tuple[Heads, Softmax]:
    config = forward_config(AttentionSpec.of(q, k, masks, settings), settings)
    tiling, launch = softmax.forward_launch(config, q, k, v, masks, settings)
    with costing_forward(q, k, masks):
        found = config.engine.run(functools.partial(_forward, tiling), launch)
    return softmax.unpadded(found, q)


attend = sharded.tiled(Passes(forward, functools.partial(gradients.backward, backward_configs)))
