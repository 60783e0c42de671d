"""Choosing each kernel's tile: the largest that spills no register and fits in shared memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxshard.core.padding import round_up
from jaxshard.kernels.attention.masks import Masks, Settings
from jaxshard.kernels.attention.mosaic.gradients import Shape, Shapes
from jaxshard.kernels.attention.mosaic.tiling import DEPTH_STEP
from jaxshard.kernels.mosaic.warps import Warps

_LOWEST = 64  # of a tile
_OVERHEAD = 2048  # bytes of shared memory, for barriers and alignment
_MOST_FACTORS = 256  # their gradient must fit in the registers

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
    depth: int
    factors: int
    busy: bool  # a bias or dropout takes registers from the tile
    settings: Settings

    @classmethod
    def of(cls, q: Any, masks: Masks, settings: Settings) -> "_Sizes":
        factors = sum(factor.shape[3] for factor in masks.factors or ())
        busy = bool(masks.bias is not None or factors or settings.dropout_rate)
        return cls(round_up(q.shape[3], DEPTH_STEP), round_up(factors, DEPTH_STEP), busy, settings)

    @property
    def row_bytes(self) -> int:
        """Of one query or key with its factors and its partner."""
        return 2 * (2 * self.depth + self.factors)

    @property
    def narrowest(self) -> int:
        """Four warps cannot share the copy of 16 rows by an odd multiple of 16."""
        return 32 if self.depth % 32 or self.factors % 32 else 16

    def forward_bytes(self, height: int, width: int, slots: int) -> int:
        return self.backward_bytes(height, width, slots) - 2 * height * self.depth

    def backward_bytes(self, height: int, width: int, slots: int) -> int:
        return (height + slots * width) * self.row_bytes + _OVERHEAD

    def bias_bytes(self, height: int, width: int, slots: int) -> int:
        return slots * (height + width) * self.row_bytes + _OVERHEAD

    def tile(self, table: dict[int, Any]) -> tuple[int, int]:
        return next(tiles[self.busy] for most, tiles in table.items() if self.depth <= most)

    def fitted(self, tile: tuple[int, int], needs: Callable[[int, int, int], int]) -> Shape:
        card, widest = self.settings.card, max(tile[1], self.narrowest)
        widths = [width for width in (64, 32, 16) if self.narrowest <= width <= widest]
        sides = [(tile[0], widest), *((_LOWEST, width) for width in widths)]
        # A block has only four warps, so two should share a core, unless that leaves tiny tiles.
        choices = [(*each, 2, card.shared_memory // 2) for each in sides if each[1] > 16]
        choices += [(*each, slots, card.shared_memory) for slots in (2, 1) for each in sides]
        height, width, slots, _ = next(each for each in choices if needs(*each[:3]) <= each[3])
        return Shape(
            Warps(slots, card.capability >= (9, 0), self.settings.interpret), height, width
        )


def obstacle(q: Any, masks: Masks, settings: Settings) -> str | None:
    sizes = _Sizes.of(q, masks, settings)
    if sizes.factors > _MOST_FACTORS:
        return f"it takes a grid of up to {_MOST_FACTORS} rows plus columns, not {sizes.factors}"
    return settings.card.shortfall(sizes.backward_bytes(_LOWEST, sizes.narrowest, 1))


def forward_shape(q: Any, masks: Masks, settings: Settings) -> Shape:
    sizes = _Sizes.of(q, masks, settings)
    if settings.card.capability >= (10, 0) and sizes.depth > 96:  # where the larger tiles spill
        sizes = sizes._replace(busy=True)
    return sizes.fitted(sizes.tile(_FORWARD), sizes.forward_bytes)


def backward_shapes(q: Any, masks: Masks, settings: Settings) -> Shapes:
    sizes = _Sizes.of(q, masks, settings)
    summed = sizes._replace(depth=min(sizes.depth + sizes.factors // 2, 256))
    queries = sizes.fitted(summed.tile(_QUERIES), sizes.backward_bytes)
    keys = sizes.fitted(sizes.tile(_KEYS), sizes.backward_bytes)
    return Shapes(
        queries._replace(apart=sizes.depth + sizes.factors > 208),
        keys._replace(apart=sizes.depth > 128),
        sizes.fitted((_LOWEST, 32), sizes.bias_bytes),
    )
