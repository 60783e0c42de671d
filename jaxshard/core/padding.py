"""Rounding sizes up, and padding arrays to them."""

from typing import Any

import jax
import jax.numpy as jnp


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pad_axis(array: jax.Array, axis: int, size: int, **options: Any) -> jax.Array:
    """Pads the end of one axis to `size`. `options` are `jnp.pad`'s."""
    if array.shape[axis] == size:
        return array
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, size - array.shape[axis])
    return jnp.pad(array, widths, **options)
