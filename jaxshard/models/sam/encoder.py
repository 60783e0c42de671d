"""SAM's image encoder: a vision transformer with windowed attention, and a convolutional neck."""

import functools
from collections.abc import Sequence
from typing import Any, Unpack

import jax
import numpy as np
from flax import nnx

from jaxshard.core.annotations import Config, Hidden, PixelsLike
from jaxshard.core.images.pixels import ImageInputs, channels_last, pair, resize_grid, resize_matrix
from jaxshard.layers import MLP, Conv, LayerNorm, LayerStack, TransformerBlock
from jaxshard.layers.base import LayerOptions
from jaxshard.models.base import ModelOptions
from jaxshard.models.naming import label_weights
from jaxshard.models.outputs import NOT_GATHERED, BaseModelOutput, ByLayer
from jaxshard.models.sam.grid_attention import GridAttention
from jaxshard.models.sam.table import VISION
from jaxshard.models.single_stack import SingleStack

CHANNEL_NORM_EPSILON = 1e-6  # of the norms between convolutions, whatever the config says


class SamVisionLayer(TransformerBlock):
    """A pre-norm block on `[batch, rows * columns, hidden]`, called with `grid=(rows, columns)`.

    Args:
        window_size: The side of the square windows, or 0 to attend globally.
        table_size: The grid that relative positions are learned for, or None for none. They are
            resized for any other.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        intermediate_size: int,
        window_size: int = 0,
        table_size: tuple[int, int] | None = None,
        activation: str = "gelu",
        norm_epsilon: float = 1e-6,
        qkv_bias: bool = True,
        attention_dropout: float = 0.0,
        attention: str = "auto",
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(
            attention_norm=LayerNorm(hidden_size, epsilon=norm_epsilon, **options),
            attention=GridAttention(
                hidden_size,
                num_heads,
                window_size=window_size,
                table_size=table_size,
                qkv_bias=qkv_bias,
                dropout=attention_dropout,
                implementation=attention,
                **options,
            ),
            mlp_norm=LayerNorm(hidden_size, epsilon=norm_epsilon, **options),
            mlp=MLP(hidden_size, intermediate_size, activation=activation, **options),
            **options,
        )


class SamVisionModel(SingleStack):
    """Maps `pixel_values` to `[batch, channels, rows, columns]`. It also loads from a whole SAM."""

    model_type, sub_config, table = "sam_vision_model", "vision_config", VISION
    unused = ("prompt_encoder.*", "mask_decoder.*", "shared_image_embedding.*")
    positional = ("pixel_values",)

    def __init__(self, config: Config, **options: Unpack[ModelOptions]) -> None:
        super().__init__(config, **options)
        config, rngs = self.config, options["rngs"]
        width, channels, shared = config.hidden_size, config.output_channels, self.options(rngs)

        def layer(window: int, rngs: nnx.Rngs) -> SamVisionLayer:
            table_size = (window, window) if window else self.grid
            return SamVisionLayer(
                width,
                config.num_attention_heads,
                intermediate_size=config.mlp_dim,
                window_size=window,
                table_size=table_size if config.use_rel_pos else None,
                activation=config.hidden_act,
                norm_epsilon=config.layer_norm_eps,
                qkv_bias=config.qkv_bias,
                attention_dropout=config.attention_dropout,
                attention=self.attention,
                **self.options(rngs),
            )

        depth, patch = config.num_hidden_layers, config.patch_size
        windows = [config.window_size * (n not in config.global_attn_indexes) for n in range(depth)]
        by_window = {window: functools.partial(layer, window) for window in windows}
        builders = [by_window[window] for window in windows]
        self.patch_embedding = Conv(config.num_channels, width, patch, patches=True, **shared)
        self.grid = pair(self.patch_embedding.output_size(pair(config.image_size)))
        if config.use_abs_pos:
            zeros, axes = jax.nn.initializers.zeros, (None, None, None, "embed")
            self.positions = self.parameter(zeros, (1, *self.grid, width), axes, rngs)
        self.stack = LayerStack(builders, depth, remat=self.remat, mesh=self.layout, rngs=rngs)
        self.narrow = Conv(width, channels, 1, use_bias=False, **shared)
        self.narrow_norm = LayerNorm(channels, epsilon=CHANNEL_NORM_EPSILON, **shared)
        self.smooth = Conv(channels, channels, 3, use_bias=False, **shared)
        self.smooth_norm = LayerNorm(channels, epsilon=CHANNEL_NORM_EPSILON, **shared)
        label_weights(self, self.table)

    def prepare(self, pixel_values: PixelsLike | None = None, **arguments: Any) -> ImageInputs:
        hint = ", or load the model with image_size=..."
        images = channels_last(pixel_values, self.config, hint=hint)
        return ImageInputs(images, self.wanted_outputs(arguments))

    def embed(self, inputs: ImageInputs) -> Hidden:
        patches = self.patch_embedding(inputs.images)
        if self.config.use_abs_pos:
            patches += self.read(self.positions)
        return jax.lax.collapse(patches, 1, 3)

    def get_stack(self) -> LayerStack:
        return self.stack

    def layer_arguments(self, inputs: ImageInputs) -> dict[str, tuple[int, int]]:
        return {"grid": self.grid}

    def head(
        self, hidden: Hidden, inputs: ImageInputs, by_layer: ByLayer = NOT_GATHERED
    ) -> BaseModelOutput:
        def on_grid(tokens: jax.Array) -> jax.Array:
            return self.layout.constrain(tokens, "batch").reshape(len(tokens), *self.grid, -1)

        features = self.smooth_norm(self.smooth(self.narrow_norm(self.narrow(on_grid(hidden)))))
        gathered = by_layer.fields(hidden)
        return BaseModelOutput(
            last_hidden_state=features.transpose(0, 3, 1, 2),
            hidden_states=jax.tree.map(on_grid, gathered["hidden_states"]),
            attentions=jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2), gathered["attentions"]),
        )

    def resize_processor(self, settings: dict[str, Any]) -> None:
        if "image_processor" not in settings:  # otherwise the sizes are nested under that key
            settings |= processor_sizes(self.config.image_size, self.config.patch_size)

    def resized(self, name: str, stored: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
        if name.endswith("pos_embed"):
            return resize_grid(stored[0], self.grid)[None]
        if ".rel_pos_" in name:
            return resize_matrix(len(stored), shape[0], "linear") @ stored
        return None


def processor_sizes(
    image_size: int | Sequence[int], patch_size: int | Sequence[int]
) -> dict[str, dict[str, int]]:
    """The settings of SAM's processor, which scales the longer edge and pads images and masks."""
    image, settings = pair(image_size), {}
    mask = [4 * (side // patch) for side, patch in zip(image, pair(patch_size), strict=True)]
    for prefix, (height, width) in (("", image), ("mask_", mask)):
        settings[f"{prefix}size"] = {"longest_edge": max(height, width)}
        settings[f"{prefix}pad_size"] = {"height": height, "width": width}
    return settings
