"""SAM's mask decoder: a prompt's tokens and the image attend to each other in turn."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
from flax import nnx

from jaxshard.core.annotations import Config
from jaxshard.layers import MLP, Attention, ConvTranspose, Embedding, Layer, LayerNorm, Linear
from jaxshard.layers.base import LayerOptions
from jaxshard.layers.mlp import ACTIVATIONS
from jaxshard.models.sam.encoder import CHANNEL_NORM_EPSILON

NORM_EPSILON = 1e-5  # PyTorch's default, for the norms that transformers gives no other


class BlockSettings(NamedTuple):
    """What differs between the two-way blocks of SAM and SAM 2."""

    downsample_rate: int  # how many times narrower than the model the cross-attentions are
    norm_epsilon: float
    make_mlp: Callable[[], Callable[[jax.Array], jax.Array]]


def _attention(
    config: Config, downsample_rate: int, implementation: str, options: LayerOptions
) -> Attention:
    heads = config.num_attention_heads
    head_dim = config.hidden_size // downsample_rate // heads
    return Attention(
        config.hidden_size, heads, head_dim=head_dim, implementation=implementation, **options
    )


class TwoWayBlock(nnx.Module):
    """Four post-norm steps: among the tokens, tokens to image, an MLP, and image to tokens."""

    def __init__(
        self,
        config: Config,
        first: bool,
        attention: str,
        settings: BlockSettings,
        **options: Unpack[LayerOptions],
    ) -> None:
        def norm() -> LayerNorm:
            return LayerNorm(config.hidden_size, epsilon=settings.norm_epsilon, **options)

        self.first = first
        self.among_tokens = _attention(config, 1, attention, options)
        self.to_image = _attention(config, settings.downsample_rate, attention, options)
        self.mlp = settings.make_mlp()
        self.to_tokens = _attention(config, settings.downsample_rate, attention, options)
        self.among_tokens_norm, self.to_image_norm = norm(), norm()
        self.mlp_norm, self.to_tokens_norm = norm(), norm()

    def __call__(
        self,
        tokens: jax.Array,
        image: jax.Array,
        prompt: jax.Array,
        positions: jax.Array,
        is_real: jax.Array,
        similarity: jax.Array | None,
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The new tokens and image, and the update that the image got.

        Queries and keys, but not values, have the original `prompt` or the `positions` added.
        """
        if self.first:
            tokens = self.among_tokens(tokens, is_real)
        else:
            tokens += self.among_tokens(tokens + prompt, is_real, values=tokens)
        tokens = self.among_tokens_norm(tokens)
        image_keys = image + positions
        tokens += self.to_image(tokens + prompt, similarity, keys=image_keys, values=image)
        tokens = self.to_image_norm(tokens)
        tokens = self.mlp_norm(tokens + self.mlp(tokens))
        update = self.to_tokens(image_keys, is_real, keys=tokens + prompt, values=tokens)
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
    """A two-way transformer, then heads that predict masks and each mask's IoU."""

    def __init__(self, config: Config, attention: str, **options: Unpack[LayerOptions]) -> None:
        super().__init__(**options)
        width, masks = config.hidden_size, config.num_multimask_outputs + 1
        self.score_token = Embedding(1, width, **options)
        self.mask_tokens = Embedding(masks, width, **options)
        settings = self._block_settings(config, options)
        self.blocks = nnx.List(
            TwoWayBlock(config, number == 0, attention, settings, **options)
            for number in range(config.num_hidden_layers)
        )
        self.to_image = _attention(config, config.attention_downsample_rate, attention, options)
        self.to_image_norm = LayerNorm(width, epsilon=NORM_EPSILON, **options)
        self.double = ConvTranspose(width, width // 4, 2, **options)
        self.double_norm = LayerNorm(width // 4, epsilon=CHANNEL_NORM_EPSILON, **options)
        self.quadruple = ConvTranspose(width // 4, width // 8, 2, **options)
        self.mask_heads = nnx.List(
            [Perceptron(width, width, width // 8, 3, **options) for _ in range(masks)]
        )
        self.score_head = Perceptron(
            width, config.iou_head_hidden_dim, masks, config.iou_head_depth, **options
        )

    def _block_settings(self, config: Config, options: LayerOptions) -> BlockSettings:
        # In transformers, attention_downsample_rate reaches only the attention after the blocks.
        sizes = config.hidden_size, config.mlp_dim
        make_mlp = functools.partial(MLP, *sizes, activation=config.hidden_act, **options)
        return BlockSettings(2, config.layer_norm_eps, make_mlp)

    def _token_tables(self) -> list[Embedding]:
        """The learned output tokens, which go in front of every prompt."""
        return [self.score_token, self.mask_tokens]

    def __call__(
        self,
        levels: list[jax.Array],
        positions: jax.Array,
        prompt: jax.Array,
        is_real: jax.Array,
        similarity: jax.Array | None,
        target: jax.Array | None,
        *,
        multimask: bool,
    ) -> tuple[dict[str, jax.Array], list[jax.Array]]:
        """Returns the output's fields and each block's update to the image, with a row a prompt.

        Args:
            levels: `[prompts, rows, columns, channels]` features. The last is the image that the
                tokens attend to; any before it are finer, and join it as it is enlarged.
            prompt, is_real: The `[prompts, tokens, hidden]` tokens, and false for padding.
            similarity, target: PerSAM's `attention_similarity` and `target_embedding`.
        """
        *finer, image = levels
        learned = jnp.concatenate([self.read(table.embedding) for table in self._token_tables()])
        in_front = jnp.broadcast_to(learned, (len(prompt), *learned.shape))
        prompt = jnp.concatenate([in_front, prompt], 1)
        is_real = jnp.pad(is_real, ((0, 0), (len(learned), 0)), constant_values=True)
        grid_shape, image = image.shape, jax.lax.collapse(image, 1, 3)
        tokens, updates = prompt, []
        for block in self.blocks:
            if target is not None:
                tokens += target.astype(self.dtype)
                prompt = tokens if block.first else prompt  # transformers adds in place, to both
            tokens, image, update = block(tokens, image, prompt, positions, is_real, similarity)
            updates.append(update)
        tokens += self.to_image(tokens + prompt, keys=image + positions, values=image)
        tokens = self.layout.constrain(self.to_image_norm(tokens), "batch")
        image = self.layout.constrain(image, "batch").reshape(grid_shape)
        return self._predict(tokens, [*finer, image], multimask), updates

    def _predict(
        self, tokens: jax.Array, levels: list[jax.Array], multimask: bool
    ) -> dict[str, jax.Array]:
        return self._chosen(*self._masks_and_scores(tokens, levels), multimask)

    def _masks_and_scores(
        self, tokens: jax.Array, levels: list[jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        """All masks and IoU scores. `tokens` starts with the IoU token, then the mask tokens."""
        (*finer, image), gelu = levels, ACTIVATIONS["gelu"]
        doubled = sum(finer[1:], self.double(image))
        pixels = gelu(sum(finer[:1], self.quadruple(gelu(self.double_norm(doubled)))))
        filters = jnp.stack([head(tokens[:, 1 + i]) for i, head in enumerate(self.mask_heads)], 1)
        return jnp.einsum("pmc,phwc->pmhw", filters, pixels), self.score_head(tokens[:, 0])

    @staticmethod
    def _chosen(masks: jax.Array, scores: jax.Array, multimask: bool) -> dict[str, jax.Array]:
        """The first mask is for unambiguous prompts, and the others are the alternatives."""
        chosen = slice(1, None) if multimask else slice(1)
        return {"pred_masks": masks[:, chosen], "iou_scores": scores[:, chosen]}
