"""BLIP-2's image encoder: a vision transformer with a class token."""

import math
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Float
from numpy.typing import ArrayLike

from jaxshard.core.annotations import Config, Hidden, PixelsLike
from jaxshard.core.arrays import as_array
from jaxshard.core.images.pixels import Grid, Images, channels_last, pair, resize_grid
from jaxshard.layers import MLP, Attention, Conv, LayerNorm, LayerStack, TransformerBlock
from jaxshard.layers.base import LayerOptions, Normal
from jaxshard.layers.contract import LayerResult
from jaxshard.models.base import ModelOptions, Wanted, switch
from jaxshard.models.blip2.table import OTHER_PARTS, VISION
from jaxshard.models.config_checks import refuse_is_causal
from jaxshard.models.naming import label_weights
from jaxshard.models.outputs import NOT_GATHERED, ByLayer, PooledOutput
from jaxshard.models.single_stack import SingleStack


class VisionInputs(NamedTuple):
    images: Images
    head_mask: Float[jax.Array, "batch layers heads"] | None
    wanted: Wanted


class Blip2EncoderLayer(TransformerBlock):
    """A pre-norm block with a fused projection, whose bias has a part for the keys too."""

    def __init__(self, config: Config, attention: str, **options: Unpack[LayerOptions]) -> None:
        width, epsilon = config.hidden_size, config.layer_norm_eps
        sizes = width, config.intermediate_size
        super().__init__(
            attention_norm=LayerNorm(width, epsilon=epsilon, **options),
            attention=Attention(
                width,
                config.num_attention_heads,
                fused=True,
                qkv_bias=config.qkv_bias,
                dropout=config.attention_dropout,
                implementation=attention,
                kernel_init=Normal(),
                **options,
            ),
            mlp_norm=LayerNorm(width, epsilon=epsilon, **options),
            mlp=MLP(*sizes, activation=config.hidden_act, kernel_init=Normal(), **options),
            **options,
        )

    def __call__(  # type: ignore[override]
        self, hidden: Hidden, *, number: int | jax.Array, head_mask: jax.Array | None, **inputs: Any
    ) -> LayerResult:
        of_layer = None if head_mask is None else head_mask[:, number]
        return super().__call__(hidden, head_mask=of_layer, **inputs)


class Blip2VisionModel(SingleStack):
    """The image encoder. It also loads from a whole BLIP-2.

    Args of a call:
        interpolate_pos_encoding: Takes images of any size.
        head_mask: `[heads]` or `[layers, heads]`, which multiplies the attention weights.
    """

    model_type, sub_config, table = "blip_2_vision_model", "vision_config", VISION
    base_prefix, unused, positional = "vision_model", (*OTHER_PARTS, "qformer.*"), ("pixel_values",)

    def __init__(self, config: Config, **options: Unpack[ModelOptions]) -> None:
        super().__init__(config, **options)
        config, rngs = self.config, options["rngs"]
        refuse_is_causal(config, True)
        width, depth, shared = config.hidden_size, config.num_hidden_layers, self.options(rngs)

        def layer(rngs: nnx.Rngs) -> Blip2EncoderLayer:
            return Blip2EncoderLayer(config, self.attention, **self.options(rngs))

        self.patch_embedding = Conv(3, width, config.patch_size, patches=True, **shared)
        self.grid = self.patch_embedding.output_size(pair(config.image_size))
        self.class_token = self.parameter(Normal(), (1, 1, width), (None,) * 3, rngs)
        shape = (1, 1 + math.prod(self.grid), width)
        self.positions = self.parameter(Normal(), shape, (None, None, "embed"), rngs)
        numbers = {"number": range(depth)}
        self.stack = LayerStack(
            layer, depth, remat=self.remat, per_layer=numbers, mesh=self.layout, rngs=rngs
        )
        self.norm = LayerNorm(width, epsilon=config.layer_norm_eps, **shared)
        label_weights(self, self.table)

    def prepare(
        self,
        pixel_values: PixelsLike | None = None,
        interpolate_pos_encoding: bool = False,
        head_mask: ArrayLike | None = None,
        **arguments: Any,
    ) -> VisionInputs:
        any_size = switch(interpolate_pos_encoding, "interpolate_pos_encoding")
        hint = ", or pass interpolate_pos_encoding=True"
        images = channels_last(pixel_values, self.config, any_size=any_size, hint=hint)
        by_row = None
        if head_mask is not None:
            gains = as_array(head_mask, "head_mask")
            shape = (self.config.num_hidden_layers, self.config.num_attention_heads)
            if gains.shape not in (shape, shape[1:]):
                raise ValueError(
                    f"head_mask has shape {gains.shape}, but must be {shape[1:]} for all "
                    f"layers, or {shape}."
                )
            by_row = jnp.broadcast_to(gains, (len(images), *shape))
        return VisionInputs(images, by_row, self.wanted_outputs(arguments))

    def embed(self, inputs: VisionInputs) -> Hidden:
        patches = self.patch_embedding(inputs.images)
        positions = _resized(self.read(self.positions, jnp.float32), self.grid, patches.shape[1:3])
        first = jnp.broadcast_to(self.read(self.class_token), (len(patches), 1, patches.shape[3]))
        tokens = jnp.concatenate([first, jax.lax.collapse(patches, 1, 3)], 1)
        return tokens + positions.astype(self.dtype)

    def get_stack(self) -> LayerStack:
        return self.stack

    def layer_arguments(self, inputs: VisionInputs) -> dict[str, jax.Array | None]:
        return {"head_mask": inputs.head_mask}

    def head(
        self, hidden: Hidden, inputs: VisionInputs, by_layer: ByLayer = NOT_GATHERED
    ) -> PooledOutput:
        normed = self.norm(hidden)
        pooled = self.norm(normed[:, 0])  # normalised twice, as in transformers
        return PooledOutput(
            last_hidden_state=normed, pooler_output=pooled, **by_layer.fields(hidden)
        )

    def resized(self, name: str, stored: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
        if not name.endswith("embeddings.position_embedding") or stored.ndim != 3:
            return None
        side = math.isqrt(stored.shape[1] - 1)
        return _resized(stored, (side, side), self.grid) if side**2 + 1 == stored.shape[1] else None


def _resized(positions: Grid, old: tuple[int, ...], new: tuple[int, ...]) -> Grid:
    """Resizes a `[1, 1 + patches, width]` position table to another grid of patches."""
    if old == new:
        return positions
    patches = resize_grid(positions[0, 1:].reshape(*old, -1), new).reshape(1, math.prod(new), -1)
    return positions.__array_namespace__().concatenate([positions[:, :1], patches], 1)
