"""Attention over a grid of patches: in windows or globally, with decomposed relative positions."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxshard.core.annotations import Hidden
from jaxshard.core.images.pixels import resize_matrix
from jaxshard.kernels.attention import FactoredBias
from jaxshard.layers import Attention, dropout
from jaxshard.layers.contract import LayerOutput, LayerResult
from jaxshard.layers.linear import Arrange
from jaxshard.layers.products import traits
from jaxshard.sharding.layout import Layout


def cut_windows(image: jax.Array, window: tuple[int, ...], layout: Layout) -> jax.Array:
    """Reshapes `[batch, rows, columns, hidden]` to `[batch * windows, tokens, hidden]`.

    Windows that cross the edge are padded with zeros. As in transformers, those are not masked.
    """
    batch, rows, columns, width = image.shape
    padding = ((0, 0), (0, -rows % window[0]), (0, -columns % window[1]), (0, 0))
    image = jnp.pad(layout.constrain(image, "batch"), padding)
    cut = image.reshape(batch, -1, window[0], image.shape[2] // window[1], window[1], width)
    return layout.constrain(cut.swapaxes(2, 3).reshape(-1, window[0] * window[1], width), "batch")


def join_windows(
    windows: jax.Array,
    grid: tuple[int, ...],
    window: tuple[int, ...],
    layout: Layout,
    features: str | None = None,
) -> jax.Array:
    """Undoes `cut_windows`. `features` is the logical axis of the last one."""
    down, across, width = -(-grid[0] // window[0]), -(-grid[1] // window[1]), windows.shape[2]
    cut = layout.constrain(windows, "batch", None, features).reshape(
        -1, down, across, *window, width
    )
    image = cut.swapaxes(2, 3).reshape(-1, down * window[0], across * window[1], width)
    return layout.constrain(image[:, : grid[0], : grid[1]], "batch", None, None, features)


def offset_vectors(table: jax.Array, queries: int, keys: int) -> jax.Array:
    """`[queries, keys, head_dim]`: the table's entry for each offset along one axis of the grid.

    The table is resized linearly to the longer axis, and a shorter one is stretched to that.
    """
    longer = max(queries, keys)
    if len(table) != 2 * longer - 1:
        resize = resize_matrix(len(table), 2 * longer - 1, "linear")
        table = jnp.matmul(resize, table, precision="highest").astype(table.dtype)
    query, key = (np.arange(count, dtype="f") * (longer / count) for count in (queries, keys))
    return table[(query[:, None] - key + np.float32((keys - 1) * (longer / keys))).astype(int)]


def _scores_along(axis: int, queries: jax.Array, vectors: jax.Array) -> jax.Array:
    """`[batch, heads, rows, columns, keys]`: each query times the vectors of its row or column."""
    scores = jax.lax.dot_general(queries, vectors, (((4,), (2,)), ((axis,), (0,))))
    return jnp.moveaxis(scores, (0, 3), (axis + 1, 1))


class GridAttention(Attention):
    """Self-attention on `[batch, rows * columns, hidden]`, called with `grid=(rows, columns)`.

    Args:
        window_size: The side of the square windows, or 0 to attend globally.
        table_size: The grid that the relative positions are learned for, or None for none.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        window_size: int,
        table_size: tuple[int, int] | None,
        **options: Any,
    ) -> None:
        super().__init__(hidden_size, num_heads, fused=True, **options)
        self.window_size, self.relative = window_size, table_size is not None
        if table_size is not None:
            zeros = jax.nn.initializers.zeros
            self.row_offsets, self.column_offsets = (
                self.parameter(zeros, (2 * side - 1, self.head_dim), (None, None), options["rngs"])
                for side in table_size
            )

    def __call__(  # type: ignore[override]
        self,
        hidden: Hidden,
        attention_mask: None = None,
        *,
        grid: tuple[int, int],
        output_attentions: bool = False,
    ) -> LayerResult:
        """The attention weights come as `[batch, windows * heads, tokens, tokens]`."""
        if attention_mask is not None:
            raise ValueError("Attention over a grid takes no mask.")
        window = (self.window_size, self.window_size) if self.window_size else grid
        windows = hidden
        if window != grid:
            image = self.layout.constrain(hidden, "batch").reshape(len(hidden), *grid, -1)
            windows = cut_windows(image, window, self.layout)

        def project(heads: Hidden, arrange: Arrange | None) -> Hidden:
            # Joined first, so that the product skips the padding and can add the residual.
            image = join_windows(heads, grid, window, self.layout, "heads")
            return self.output(jax.lax.collapse(image, 1, 3), arrange)

        result = Attention.__call__(
            dropout.in_pieces(self, len(windows) // len(hidden)),
            windows,
            query_bias=functools.partial(self._bias, window) if self.relative else None,
            project=None if window == grid else project,
            output_attentions=output_attentions,
        )
        dropout.advance(self)
        output = LayerOutput.of(result)
        if (weights := output.attentions) is not None:
            output = output.replace(attentions=weights.reshape(len(hidden), -1, *weights.shape[2:]))
        return output.or_hidden()

    def _bias(self, window: tuple[int, int], q: jax.Array) -> FactoredBias:
        """The relative position bias, as a term for the key's row and one for its column."""
        on_grid = q.reshape(len(q), *window, *q.shape[2:])
        rows = offset_vectors(self.read(self.row_offsets), window[0], window[0])
        columns = offset_vectors(self.read(self.column_offsets), window[1], window[1])
        if traits(self.layout).repacks_operands:  # einsum's order would make a slow transpose
            factors = (_scores_along(1, on_grid, rows), _scores_along(2, on_grid, columns))
        else:
            # With the vectors repeated, both are batched products that read q as it lies.
            rows = jnp.broadcast_to(rows[None], (len(q), *rows.shape))
            columns = jnp.repeat(columns[:, None], q.shape[2], 1)
            by_row = jax.lax.dot_general(on_grid, rows, (((4,), (3,)), ((0, 1), (0, 1))))
            lines = jax.lax.collapse(on_grid, 0, 2)
            by_column = jax.lax.dot_general(lines, columns, (((3,), (3,)), ((1, 2), (0, 1))))
            by_column = jnp.moveaxis(by_column, 2, 0).reshape(*on_grid.shape[:4], -1)
            factors = (jnp.moveaxis(by_row, 3, 1), jnp.moveaxis(by_column, 3, 1))
        return FactoredBias(*(jax.lax.collapse(factor, 2, 4) for factor in factors))
