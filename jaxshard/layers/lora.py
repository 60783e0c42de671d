"""A low-rank update beside a frozen weight."""

from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from flax import nnx

from jaxshard.layers.base import Layer, LayerOptions, Normal
from jaxshard.layers.dropout import Dropout
from jaxshard.parallel.layout import LogicalAxes


class Adapter(Layer):
    """Adds `scale * dropout(x) @ down @ up` to `x @ kernel`, for a kernel of `shape` and `axes`.

    `up` starts at zero, so a new adapter changes nothing.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        axes: LogicalAxes,
        rank: int,
        scale: float,
        dropout: float,
        padded_outputs: int | None = None,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(**options)
        rngs, outputs = options["rngs"], shape[1:]
        self.scale, self.enabled = scale, True
        down = self.parameter(
            Normal((3 * shape[0]) ** -0.5), (shape[0], rank), (axes[0], None), rngs
        )
        padded = None if padded_outputs is None else (rank, padded_outputs)
        up = self.parameter(
            jax.nn.initializers.zeros, (rank, *outputs), (None, *axes[1:]), rngs, padded=padded
        )
        self.down = nnx.LoRAParam(down[...], **down.get_metadata())
        self.up = nnx.LoRAParam(up[...], **up.get_metadata(), fused=len(outputs) > 1)
        self.dropout = Dropout(dropout, rngs=rngs, mesh=self.layout)

    def noise(self, x: jax.Array, arrange: Callable[..., Any] | None = None) -> Any:
        """Takes a dropout step for `x`, whose features `arrange` may have rearranged."""
        if not self.dropout.active:
            return None
        lines, columns = self.dropout.noise((*x.shape[:-1], self.down.shape[0]))
        return lines, columns if arrange is None else arrange(columns, columns.ndim - 1)

    def narrow(self, x: jax.Array, down: jax.Array, noise: Any) -> jax.Array:
        """`scale * dropout(x) @ down`."""
        x = x if noise is None else self.dropout.apply(x, noise)
        return self.layout.constrain_features(
            jnp.tensordot(x, down, 1) * self.scale, "length", None
        )
