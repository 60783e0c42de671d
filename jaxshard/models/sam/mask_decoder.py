"""SAM's mask decoder: a prompt's tokens and the image attend to each other in turn."""

from typing import Any, Unpack

import jax
import jax.numpy as jnp
from flax import nnx

from jaxshard.annotations import Config
from jaxshard.layers import MLP, Attention, ConvTranspose, Embedding, Layer, LayerNorm, Linear
from jaxshard.layers.base import LayerOptions
from jaxshard.layers.mlp import ACTIVATIONS
from jaxshard.models.sam.encoder import CHANNEL_NORM_EPSILON

_BLOCK_NARROWING = 2  # the config's attention_downsample_rate reaches only the last attention
_LAST_NORM_EPSILON = 1e-5


def _attention(
    config: Config, narrowing: int, implementation: str, options: LayerOptions
) -> Attention:
    heads = config.num_attention_heads
    head_dim = config.hidden_size // narrowing // heads
    return Attention(
        config.hidden_size, heads, head_dim=head_dim, implementation=implementation, **options
    )


class TwoWayBlock(nnx.Module):
    """Four post-norm steps: among the tokens, tokens to image, an MLP, and image to tokens."""

    def __init__(
        self, config: Config, first: bool, attention: str, **options: Unpack[LayerOptions]
    ) -> None:
        def norm() -> LayerNorm:
            return LayerNorm(config.hidden_size, epsilon=config.layer_norm_eps, **options)

        self.first = first
        self.among_tokens = _attention(config, 1, attention, options)
        self.to_image = _attention(config, _BLOCK_NARROWING, attention, options)
        self.mlp = MLP(config.hidden_size, config.mlp_dim, activation=config.hidden_act, **options)
        self.to_tokens = _attention(config, _BLOCK_NARROWING, attention, options)
        self.among_tokens_norm, self.to_image_norm = norm(), norm()
        self.mlp_norm, self.to_tokens_norm = norm(), norm()

    def __call__(
        self,
        tokens: jax.Array,
        image: jax.Array,
        prompt: jax.Array,
        positions: jax.Array,
        real: jax.Array,
        similarity: Any,
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The new tokens and image, and the update that the image got.

        Queries and keys, but not values, have the original `prompt` or the `positions` added.
        """
        if self.first:
            tokens = self.among_tokens(tokens, real)
        else:
            tokens += self.among_tokens(tokens + prompt, real, values=tokens)
        tokens = self.among_tokens_norm(tokens)
        placed = image + positions
        tokens += self.to_image(tokens + prompt, similarity, keys=placed, values=image)
        tokens = self.to_image_norm(tokens)
        tokens = self.mlp_norm(tokens + self.mlp(tokens))
        update = self.to_tokens(placed, real, keys=tokens + prompt, values=tokens)
        return tokens, self.to_tokens_norm(image + update), update


class Perceptron(nnx.Module):
    """`depth` linear layers with ReLU between them."""

    def __init__(
        self, inputs: int, hidden: int, outputs: int, depth: int, **options: Unpack[LayerOptions]
    ) -> None:
        self.first = Linear(inputs, hidden, **options)
        self.middle = nnx.List([Linear(hidden, hidden, **options) for _ in range(depth - 2)])
        self.last = Linear(hidden, outputs, **options)

    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in (self.first, *self.middle):
            x = jax.nn.relu(layer(x))
        return self.last(x)


class MaskDecoder(Layer):
    def __init__(self, config: Config, attention: str, **options: Unpack[LayerOptions]) -> None:
        super().__init__(**options)
        width, masks = config.hidden_size, config.num_multimask_outputs + 1
        self.score_token, self.mask_tokens = (
            Embedding(1, width, **options),
            Embedding(masks, width, **options),
        )
        self.blocks = nnx.List(
            [
                TwoWayBlock(config, i == 0, attention, **options)
                for i in range(config.num_hidden_layers)
            ]
        )
        self.to_image = _attention(config, config.attention_downsample_rate, attention, options)
        self.to_image_norm = LayerNorm(width, epsilon=_LAST_NORM_EPSILON, **options)
        self.double = ConvTranspose(width, width // 4, 2, **options)
        self.double_norm = LayerNorm(width // 4, epsilon=CHANNEL_NORM_EPSILON, **options)
        self.quadruple = ConvTranspose(width // 4, width // 8, 2, **options)
        self.mask_heads = nnx.List(
            [Perceptron(width, width, width // 8, 3, **options) for _ in range(masks)]
        )
        self.score_head = Perceptron(
            width, config.iou_head_hidden_dim, masks, config.iou_head_depth, **options
        )

    def __call__(
        self,
        image: jax.Array,
        positions: jax.Array,
        prompt: jax.Array,
        real: jax.Array,
        similarity: Any,
        target: Any,
    ) -> tuple[jax.Array, jax.Array, list[jax.Array]]:
        """All masks' logits and scores, and each block's update to the image, a row a prompt.

        Args:
            image: `[prompts, rows, columns, hidden]`.
            prompt, real: The `[prompts, tokens, hidden]` tokens, and which are no padding.
        """
        learned = jnp.concatenate(
            [self.read(t.embedding) for t in (self.score_token, self.mask_tokens)]
        )
        prompt = jnp.concatenate(
            [jnp.broadcast_to(learned, (len(prompt), *learned.shape)), prompt], 1
        )
        real = jnp.pad(real, ((0, 0), (len(learned), 0)), constant_values=True)
        grid_shape, image = image.shape, jax.lax.collapse(image, 1, 3)
        tokens, updates = prompt, []
        for block in self.blocks:
            if target is not None:
                tokens += target.astype(self.dtype)
                prompt = tokens if block.first else prompt  # transformers adds in place, to both
            tokens, image, update = block(tokens, image, prompt, positions, real, similarity)
            updates.append(update)
        tokens += self.to_image(tokens + prompt, keys=image + positions, values=image)
        tokens = self.layout.constrain(self.to_image_norm(tokens), "batch")
        gelu, image = ACTIVATIONS["gelu"], self.layout.constrain(image, "batch").reshape(grid_shape)
        pixels = gelu(self.quadruple(gelu(self.double_norm(self.double(image)))))
        filters = jnp.stack([head(tokens[:, 1 + i]) for i, head in enumerate(self.mask_heads)], 1)
        return jnp.einsum("pmc,phwc->pmhw", filters, pixels), self.score_head(tokens[:, 0]), updates
