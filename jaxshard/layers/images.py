"""Image sizes, and resizing exactly as PyTorch's `interpolate` does."""

from collections.abc import Sequence
from typing import Any

import numpy as np

_CUBIC = -0.75  # PyTorch's constant; jax.image.resize uses -0.5


def pair(size: int | Sequence[int]) -> tuple[int, int]:
    """A size as (height, width)."""
    height, width = (size, size) if isinstance(size, int | np.integer) else size
    return int(height), int(width)


def resize_matrix(old: int, new: int, method: str) -> np.ndarray:
    """`[new, old]` weights of a "linear" or "cubic" resize by pixel centres, not antialiased."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    distance = np.abs(taps - centres)
    if method == "linear":
        weights = np.maximum(1 - distance, 0)
    else:
        near = ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance**2 + 1
        weights = np.where(distance <= 1, near, _CUBIC * (distance - 1) * (distance - 2) ** 2)
    matrix = np.zeros((new, old))
    np.add.at(matrix, (np.arange(new)[:, None], taps.clip(0, old - 1)), weights)
    return matrix.astype(np.float32)


def resize_grid(grid: Any, size: tuple[int, ...]) -> Any:
    """A `[height, width, features]` table, of NumPy or JAX, resized bicubically."""
    if grid.shape[:2] == size:
        return grid
    down, across = (resize_matrix(*sides, "cubic") for sides in zip(grid.shape, size, strict=False))
    einsum = grid.__array_namespace__().einsum
    return einsum("jw,iwf->ijf", across, einsum("ih,hwf->iwf", down, grid))
