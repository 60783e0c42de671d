"""Cutting a grid of patches into windows, and joining those again."""

import jax
import jax.numpy as jnp

from jaxshard.sharding.layout import Layout


def cut_windows(image: jax.Array, window: tuple[int, ...], layout: Layout) -> jax.Array:
    """`[batch, rows, columns, hidden]` as `[batch * windows, tokens, hidden]`.

    The windows at the edges are filled with zeros, which are attended to.
    """
    batch, rows, columns, width = image.shape
    padding = ((0, 0), (0, -rows % window[0]), (0, -columns % window[1]), (0, 0))
    image = jnp.pad(layout.constrain(image, "batch"), padding)
    cut = image.reshape(batch, -1, window[0], image.shape[2] // window[1], window[1], width)
    return layout.constrain(cut.swapaxes(2, 3).reshape(-1, window[0] * window[1], width), "batch")


def join_windows(
    windows: jax.Array, grid: tuple[int, ...], window: tuple[int, ...], layout: Layout
) -> jax.Array:
    """Undoes `cut_windows`."""
    down, across, width = -(-grid[0] // window[0]), -(-grid[1] // window[1]), windows.shape[2]
    cut = layout.constrain(windows, "batch").reshape(-1, down, across, *window, width)
    image = cut.swapaxes(2, 3).reshape(-1, down * window[0], across * window[1], width)
    return layout.constrain(image[:, : grid[0], : grid[1]], "batch")
