"""A low-rank update beside a frozen weight."""

from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from flax import nnx

from jaxshard.description import Description, describe
from jaxshard.layers.base import Layer, LayerOptions, Normal
from jaxshard.layers.dropout import Dropout


class Adapter(Layer):
    """Adds `scale * dropout(x) @ down @ up` to `x @ kernel`.

    `up` starts at zero, so a new adapter changes nothing.
    """

    def __init__(
        self,
        kernel: Description,
        rank: int,
        scale: float,
        dropout: float,
        padded_outputs: int | None = None,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(**options)
        (inputs, outputs), axes, rngs = kernel.shape, kernel.axes or (), options["rngs"]
        self.scale, self.enabled = scale, True
        down = self.parameter(Normal((3 * inputs) ** -0.5), (inputs, rank), (axes[0], None), rngs)
        zeros, padded = jax.nn.initializers.zeros, (rank, padded_outputs or outputs)
        up = self.parameter(zeros, (rank, outputs), (None, axes[1]), rngs, padded=padded)
        for weight, letter in ((down, "A"), (up, "B")):
            name = f"{kernel.name}.lora_{letter}.weight"
            describe(weight, name=name, wrapped_in=kernel.wrapped_in, transposed=True)
        describe(up, parts=kernel.parts, groups=kernel.groups)
        self.down, self.up = (nnx.LoRAParam(p[...], **p.get_metadata()) for p in (down, up))
        self.dropout = Dropout(dropout, rngs=rngs, mesh=self.layout)

    def draw(self, x: jax.Array, arrange: Callable[..., Any] | None = None) -> Any:
        """Takes a dropout step for `x`, whose features `arrange` may have rearranged."""
        if not self.dropout.active:
            return None
        lines, columns = self.dropout.draw((*x.shape[:-1], self.down.shape[0]))
        return lines, columns if arrange is None else arrange(columns, columns.ndim - 1)

    def narrow(self, x: jax.Array, down: jax.Array, hashes: Any) -> jax.Array:
        """`scale * dropout(x) @ down`."""
        x = x if hashes is None else self.dropout.apply(x, hashes)
        return self.layout.constrain_features(
            jnp.tensordot(x, down, 1) * self.scale, "length", None
        )
