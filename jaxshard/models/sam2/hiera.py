"""Hiera's block: attention in windows or globally, which pools its queries between two stages."""

from typing import Any, Unpack

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxshard.core.annotations import Hidden
from jaxshard.core.capturing import is_captured
from jaxshard.layers import (
    MLP,
    Attention,
    LayerNorm,
    Linear,
    RowParallelLinear,
    TransformerBlock,
    dropout,
)
from jaxshard.layers.base import LayerOptions
from jaxshard.layers.products import traits
from jaxshard.models.sam.windows import cut_windows, join_windows

_STRIP = 4096  # tokens


def max_pooled(grid: jax.Array, stride: int) -> jax.Array:
    """The greatest of each square in `[batch, rows, columns, ...]`.

    As in PyTorch, the first of several equal values gets the whole gradient.
    """
    batch, rows, columns, *features = grid.shape
    squares = grid.reshape(batch, rows // stride, stride, columns // stride, stride, *features)
    best, *others = (squares[:, :, i, :, j] for i in range(stride) for j in range(stride))
    for other in others:
        best = jax.lax.select((other > best) | (other != other), other, best)
    return best


class PoolingAttention(Attention):
    """Self-attention on `[batch, tokens, inputs]` whose queries are pooled in a square window."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        num_heads: int,
        *,
        window_size: int,
        stride: int,
        implementation: str,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(
            inputs,
            num_heads,
            head_dim=outputs // num_heads,
            fused=True,
            implementation=implementation,
            **options,
        )
        self.window_size, self.stride = window_size, stride
        if inputs != outputs:
            self.output = RowParallelLinear(outputs, outputs, axis="heads", **options)

    def _project(self, hidden: Hidden, keys: Any, values: Any) -> list[jax.Array]:
        q, k, v = super()._project(hidden, keys, values)
        if self.stride > 1:
            q = self.layout.constrain(q, "batch", None, "heads")
            window = q.reshape(len(q), self.window_size, self.window_size, *q.shape[2:])
            q = jax.lax.collapse(max_pooled(window, self.stride), 1, 3)
        return [q, k, v]


class HieraBlock(TransformerBlock):
    """A pre-norm block from `[batch, rows, columns, inputs]` to `outputs` features.

    Args:
        window_size: The side of the square windows, or 0 to attend globally.
        stride: Divides the rows and the columns.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        num_heads: int,
        *,
        window_size: int,
        stride: int,
        mlp_ratio: float,
        activation: str,
        norm_epsilon: float,
        attention: str,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(
            attention_norm=LayerNorm(inputs, epsilon=norm_epsilon, **options),
            attention=PoolingAttention(
                inputs,
                outputs,
                num_heads,
                window_size=window_size,
                stride=stride,
                implementation=attention,
                **options,
            ),
            mlp_norm=LayerNorm(outputs, epsilon=norm_epsilon, **options),
            mlp=MLP(outputs, int(outputs * mlp_ratio), activation=activation, **options),
            **options,
        )
        self.window_size, self.stride = window_size, stride
        self.shortcut = nnx.data(None if inputs == outputs else Linear(inputs, outputs, **options))

    def __call__(  # type: ignore[override]
        self, hidden: Hidden, *, output_attentions: bool = False
    ) -> Any:
        """As in transformers, `output_attentions` gives the attention's output, by window."""
        strips = 1 if output_attentions else self._strips(*hidden.shape[1:3])
        if strips == 1:
            return self._apply(hidden, output_attentions)
        cut = hidden.reshape(len(hidden) * strips, 1, -1, *hidden.shape[2:])
        result = jax.lax.map(self._apply, cut)
        return result.reshape(len(hidden), -1, *result.shape[3:])

    def _strips(self, rows: int, columns: int) -> int:
        """How many strips of whole windows an image goes through in, one after another.

        A strip's scratch memory serves the next, where fresh memory is slow.
        """
        side, whole = self.window_size, self.layout.mesh is not None or is_captured(self)
        if whole or not side or rows % side or not traits(self.layout).slow_to_allocate:
            return 1
        parts = [part for _, part in nnx.iter_modules(self)]
        drops = any(isinstance(part, dropout.Dropout) and part.active for part in parts)
        local = [kind.__call__ for kind in _LOCAL_LAYERS]
        if drops or any(callable(part) and type(part).__call__ not in local for part in parts):
            return 1
        most = min(rows // side, rows * columns // _STRIP)
        return max((n for n in range(1, most + 1) if rows // side % n == 0), default=1)

    def _apply(self, hidden: Hidden, output_attentions: bool = False) -> Any:
        hidden = self._pin(hidden.astype(self.dtype))
        normed = self._pin(self.attention_norm(hidden))  # type: ignore[attr-defined]
        window = (self.window_size,) * 2 if self.window_size else hidden.shape[1:3]
        windows = cut_windows(normed, window, self.layout)
        attended = dropout.in_pieces(self.attention, len(windows) // len(hidden))(windows)
        dropout.advance(self.attention)
        if self.shortcut is not None:
            hidden = max_pooled(self.layout.constrain(self.shortcut(normed), "batch"), self.stride)
        window = (window[0] // self.stride, window[1] // self.stride)
        update = join_windows(attended, hidden.shape[1:3], window, self.layout)
        fed = self.branch("mlp", hidden + checkpoint_name(update, "attention_output"))
        by_window = attended.reshape(len(hidden), -1, *window, attended.shape[2])
        return fed.replace(attentions=by_window if output_attentions else None).or_hidden()


# The calls that are known to keep to one token or one window.
_LOCAL_LAYERS = (HieraBlock, PoolingAttention, MLP, Linear, LayerNorm, dropout.Dropout)
