"""Hiera's block: attention in windows or globally, which pools its queries between two stages."""

from typing import Unpack

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxshard.core.annotations import Config, Hidden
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
from jaxshard.layers.contract import LayerOutput, LayerResult
from jaxshard.layers.products import traits
from jaxshard.models.sam.grid_attention import cut_windows, join_windows
from jaxshard.models.sam2.stages import BlockShape

_MIN_STRIP_TOKENS = 4096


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

    def __init__(self, shape: BlockShape, attention: str, **options: Unpack[LayerOptions]) -> None:
        inputs, outputs, size = shape.inputs, shape.outputs, shape.outputs // shape.heads
        super().__init__(
            inputs, shape.heads, head_dim=size, fused=True, implementation=attention, **options
        )
        self.window_size, self.stride = shape.window_size, shape.stride
        if inputs != outputs:
            self.output = RowParallelLinear(outputs, outputs, axis="heads", **options)

    def _project(
        self, hidden: Hidden, keys: Hidden | None, values: Hidden | None
    ) -> list[jax.Array]:
        q, k, v = super()._project(hidden, keys, values)
        if self.stride > 1:
            q = self.layout.constrain(q, "batch", None, "heads")
            window = q.reshape(len(q), self.window_size, self.window_size, *q.shape[2:])
            q = jax.lax.collapse(max_pooled(window, self.stride), 1, 3)
        return [q, k, v]


class HieraBlock(TransformerBlock):
    """A pre-norm block on `[batch, rows, columns, features]`, which may pool and widen them."""

    attention_norm: LayerNorm

    def __init__(
        self, config: Config, shape: BlockShape, attention: str, **options: Unpack[LayerOptions]
    ) -> None:
        inputs, outputs, epsilon = shape.inputs, shape.outputs, config.layer_norm_eps
        intermediate = int(outputs * config.mlp_ratio)
        super().__init__(
            attention_norm=LayerNorm(inputs, epsilon=epsilon, **options),
            attention=PoolingAttention(shape, attention, **options),
            mlp_norm=LayerNorm(outputs, epsilon=epsilon, **options),
            mlp=MLP(outputs, intermediate, activation=config.hidden_act, **options),
            **options,
        )
        self.window_size, self.stride = shape.window_size, shape.stride
        self.shortcut = nnx.data(None if inputs == outputs else Linear(inputs, outputs, **options))

    def __call__(  # type: ignore[override]
        self, hidden: Hidden, *, output_attentions: bool = False
    ) -> LayerResult:
        """As in transformers, `output_attentions` gives the attention's output, by window."""
        strips = 1 if output_attentions else self._strips(*hidden.shape[1:3])
        if strips == 1:
            return self._apply(hidden, output_attentions).or_hidden()
        cut = hidden.reshape(len(hidden) * strips, 1, -1, *hidden.shape[2:])
        result = jax.lax.map(lambda strip: self._apply(strip).hidden, cut)
        return result.reshape(len(hidden), -1, *result.shape[3:])

    def _strips(self, rows: int, columns: int) -> int:
        """How many strips of whole windows an image goes through in, one after another.

        Where allocating memory is slow, as on a CPU, each strip reuses the last one's. This needs
        no mesh, no dropout, and only layers that neither mix windows nor return sums.
        """
        side, whole = self.window_size, self.layout.mesh is not None or is_captured(self)
        if whole or not side or rows % side or not traits(self.layout).slow_to_allocate:
            return 1
        parts = [part for _, part in nnx.iter_modules(self)]
        drops = any(isinstance(part, dropout.Dropout) and part.active for part in parts)
        local = [kind.__call__ for kind in _LOCAL_LAYERS]
        if drops or any(callable(part) and type(part).__call__ not in local for part in parts):
            return 1
        most = min(rows // side, rows * columns // _MIN_STRIP_TOKENS)
        return max((n for n in range(1, most + 1) if rows // side % n == 0), default=1)

    def _apply(self, hidden: Hidden, output_attentions: bool = False) -> LayerOutput:
        hidden = self._pin(hidden.astype(self.dtype))
        normed = self._pin(self.attention_norm(hidden))
        window = (self.window_size,) * 2 if self.window_size else hidden.shape[1:3]
        windows = cut_windows(normed, window, self.layout)
        attention = dropout.in_pieces(self.attention, len(windows) // len(hidden))
        attended = LayerOutput.of(attention(windows))
        dropout.advance(self.attention)
        if self.shortcut is not None:
            hidden = max_pooled(self.layout.constrain(self.shortcut(normed), "batch"), self.stride)
        window = (window[0] // self.stride, window[1] // self.stride)
        update = join_windows(attended.hidden, hidden.shape[1:3], window, self.layout)
        fed = self.branch("mlp", hidden + checkpoint_name(update, "attention_output"))
        by_window = attended.hidden.reshape(len(hidden), -1, *window, update.shape[3])
        attentions = by_window if output_attentions else None
        return fed.replace(attentions=attentions, sums=attended.sums.plus(fed.sums))


# Layers whose calls are known to mix no tokens of different windows.
_LOCAL_LAYERS = (HieraBlock, PoolingAttention, MLP, Linear, LayerNorm, dropout.Dropout)
