"""The transformer block that the families configure."""

from typing import Any, Unpack

import jax
from flax import nnx

from jaxshard.layers.base import Layer, LayerOptions
from jaxshard.layers.dropout import Dropout


class TransformerBlock(Layer):
    """Attention, then an MLP, each behind a norm and on a residual connection.

    Args:
        dropout: The rate on each branch's output.
        residual_after_norm: The residual is the norm's output, not its input.
    """

    def __init__(
        self,
        *,
        attention_norm: nnx.Module,
        attention: nnx.Module,
        mlp_norm: nnx.Module,
        mlp: nnx.Module,
        dropout: float = 0.0,
        residual_after_norm: bool = False,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(**options)
        self.attention_norm, self.attention = attention_norm, attention
        self.mlp_norm, self.mlp = mlp_norm, mlp
        self.attention_dropout = Dropout(dropout, rngs=options["rngs"], mesh=self.layout)
        self.mlp_dropout = Dropout(dropout, rngs=options["rngs"], mesh=self.layout)
        self.residual_after_norm = residual_after_norm
        self.remat_part: str | None = None  # a LayerStack sets it

    def __call__(self, hidden: jax.Array, attention_mask: Any = None, **inputs: Any) -> Any:
        """Takes the arguments of `Attention`, and returns as it does."""

        def attend(block: Any, hidden: jax.Array) -> Any:
            normed = block._pin(block.attention_norm(hidden))
            result = block.attention(normed, attention_mask, **inputs)
            update, *more = result if isinstance(result, tuple) else (result,)
            return block._add(hidden, normed, block.attention_dropout(update)), *more

        def feed_forward(block: Any, hidden: jax.Array) -> jax.Array:
            normed = block._pin(block.mlp_norm(hidden))
            return block._add(hidden, normed, block.mlp_dropout(block.mlp(normed)))

        hidden, *more = self._run("attention", attend, self._pin(hidden.astype(self.dtype)))
        hidden = self._run("mlp", feed_forward, hidden)
        return (hidden, *more) if more else hidden

    def _run(self, part: str, function: Any, hidden: jax.Array) -> Any:
        return (jax.checkpoint(function) if part == self.remat_part else function)(self, hidden)

    def _add(self, hidden: jax.Array, normed: jax.Array, update: jax.Array) -> jax.Array:
        return self._pin((normed if self.residual_after_norm else hidden) + update)

    def _pin(self, hidden: jax.Array) -> jax.Array:
        return self.layout.constrain(hidden, "batch", "sequence")
