"""Which back end computes a grouped product on a device."""

from __future__ import annotations

from typing import Any

from jax.typing import DTypeLike

from jaxshard.grouped import loop
from jaxshard.grouped.tiles import Backend


def choose(device: Any, dtype: DTypeLike, rows_per_group: int) -> tuple[Backend, int]:
    """The back end for `device`, and the rows in a tile, where a group has so many on average."""
    return loop, min(64, max(1, rows_per_group))
