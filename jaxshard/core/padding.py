"""Padding sizes and arrays until they divide."""

from typing import Any

import jax
import jax.numpy as jnp


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pad_axis(array: jax.Array, axis: int, size: int, **how: Any) -> jax.Array:
    if array.shape[axis] == size:
        return array
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, size - array.shape[axis])
    return jnp.pad(array, widths, **how)
