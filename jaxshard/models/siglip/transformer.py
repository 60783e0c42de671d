"""SigLIP's vision transformer and its parts, which are built from sizes and need no config."""

from collections.abc import Sequence
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from flax import nnx

from jaxshard.core.annotations import Hidden
from jaxshard.core.arrays import as_array
from jaxshard.core.images.pixels import check_normalised, pair, resize_grid
from jaxshard.layers import MLP, Attention, Conv, Layer, LayerNorm, LayerStack, TransformerBlock
from jaxshard.layers.base import LayerOptions, Normal
from jaxshard.layers.mlp import Activation
from jaxshard.layers.outputs import with_sums
from jaxshard.layers.remat import Remat
from jaxshard.models.outputs import NOT_GATHERED, ByLayer, PooledOutput


class SiglipEncoderLayer(TransformerBlock):
    """A pre-norm block in which every token sees every other."""

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        intermediate_size: int,
        activation: str | Activation = "gelu_pytorch_tanh",
        norm_epsilon: float = 1e-6,
        attention_dropout: float = 0.0,
        attention: str = "auto",
        **options: Unpack[LayerOptions],
    ) -> None:
        init = Normal(hidden_size**-0.5)
        super().__init__(
            attention_norm=LayerNorm(hidden_size, epsilon=norm_epsilon, **options),
            attention=Attention(
                hidden_size,
                num_heads,
                dropout=attention_dropout,
                implementation=attention,
                kernel_init=init,
                **options,
            ),
            mlp_norm=LayerNorm(hidden_size, epsilon=norm_epsilon, **options),
            mlp=MLP(
                hidden_size,
                intermediate_size,
                activation=activation,
                output_init=Normal(intermediate_size**-0.5),
                kernel_init=init,
                **options,
            ),
            **options,
        )


class AttentionPool(Layer):
    """One learned probe attends over `[batch, tokens, hidden]`; a residual MLP follows."""

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        intermediate_size: int,
        activation: str | Activation = "gelu_pytorch_tanh",
        norm_epsilon: float = 1e-6,
        attention: str = "auto",
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(**options)
        init = Normal(hidden_size**-0.5)
        self.probe = self.parameter(init, (1, 1, hidden_size), (None,) * 3, options["rngs"])
        self.attention = Attention(
            hidden_size,
            num_heads,
            fused=True,
            implementation=attention,
            kernel_init=init,
            **options,
        )
        self.norm = LayerNorm(hidden_size, epsilon=norm_epsilon, **options)
        self.mlp = MLP(
            hidden_size, intermediate_size, activation=activation, kernel_init=init, **options
        )

    def __call__(self, tokens: jax.Array) -> jax.Array:
        probe = jnp.broadcast_to(self.read(self.probe), (len(tokens), 1, tokens.shape[2]))
        pooled = self.attention(probe, keys=tokens)
        return (pooled + self.mlp(self.norm(pooled)))[:, 0]


class VisionTransformer(Layer):
    """Patches, learned positions, a pre-norm encoder and an attention-pooling head.

    It takes normalised `[batch, height, width, channels]` images.

    Args:
        intermediate_size: The MLP's width; by default four times `hidden_size`.
        activation: "gelu" is exact, "gelu_pytorch_tanh" the tanh form.
        pooling_head: Without it, `pooler_output` is None.
    """

    def __init__(
        self,
        *,
        image_size: int | Sequence[int] = 224,
        patch_size: int | Sequence[int] = 16,
        num_channels: int = 3,
        hidden_size: int = 768,
        num_layers: int = 12,
        num_heads: int = 12,
        intermediate_size: int | None = None,
        activation: str | Activation = "gelu_pytorch_tanh",
        norm_epsilon: float = 1e-6,
        attention_dropout: float = 0.0,
        pooling_head: bool = True,
        attention: str = "auto",
        remat: Remat = False,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(**options)
        rngs, self.image_size, self.num_channels = options["rngs"], pair(image_size), num_channels
        sizes: dict[str, Any] = {
            "hidden_size": hidden_size,
            "num_heads": num_heads,
            "intermediate_size": intermediate_size or 4 * hidden_size,
            "activation": activation,
            "norm_epsilon": norm_epsilon,
            "attention": attention,
        }

        def layer(rngs: nnx.Rngs) -> SiglipEncoderLayer:
            return SiglipEncoderLayer(
                attention_dropout=attention_dropout, **sizes, **self.options(rngs)
            )

        self.patch_embedding = Conv(num_channels, hidden_size, patch_size, patches=True, **options)
        rows, columns = self.grid = self.patch_embedding.output_size(self.image_size)
        init, shape = Normal(hidden_size**-0.5), (rows * columns, hidden_size)
        self.positions = self.parameter(init, shape, (None, "embed"), rngs)
        self.stack = LayerStack(layer, num_layers, remat=remat, mesh=self.layout, rngs=rngs)
        self.norm = LayerNorm(hidden_size, epsilon=norm_epsilon, **options)
        self.pool = nnx.data(AttentionPool(**sizes, **options) if pooling_head else None)

    def __call__(
        self,
        images: jax.Array,
        *,
        interpolate_pos_encoding: bool = False,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
    ) -> PooledOutput:
        """With `interpolate_pos_encoding`, the positions are resized to an image of any size."""
        images = as_array(images, "images")
        grid = self.patch_embedding.output_size(images.shape[1:3]) if images.ndim == 4 else (0, 0)
        fits = grid == self.grid or (interpolate_pos_encoding and min(grid) > 0)
        if not fits or images.shape[3] != self.num_channels:
            raise ValueError(
                f"images has shape {images.shape}, but must be [batch, {self.image_size[0]}, "
                f"{self.image_size[1]}, {self.num_channels}], channels last. For another size, "
                "pass interpolate_pos_encoding=True."
            )
        check_normalised(images, "images")
        stack = self.stack.run(
            self.embed(images),
            keep_layer_inputs=output_hidden_states,
            output_attentions=output_attentions,
        )
        return with_sums(self.head(stack.hidden, ByLayer.of(stack)), stack.sums)

    def embed(self, images: jax.Array) -> Hidden:
        patches = self.patch_embedding(images)
        positions = self.read(self.positions, jnp.float32).reshape(*self.grid, -1)
        positions = resize_grid(positions, patches.shape[1:3]).astype(self.dtype)
        return jax.lax.collapse(patches + positions[None], 1, 3)

    def head(self, hidden: Hidden, by_layer: ByLayer = NOT_GATHERED) -> PooledOutput:
        normed = self.norm(hidden)
        pooled = None if self.pool is None else self.pool(normed)
        return PooledOutput(
            last_hidden_state=normed, pooler_output=pooled, **by_layer.fields(hidden)
        )
