"""The whole of SAM."""

from collections.abc import Callable, Mapping
from typing import Any, Unpack

import jax
import numpy as np

from jaxshard.core.annotations import Config, Hidden, PixelsLike
from jaxshard.core.arrays import as_array
from jaxshard.core.images.pixels import pair
from jaxshard.layers import LayerStack
from jaxshard.layers.outputs import Output
from jaxshard.models.base import ModelOptions
from jaxshard.models.naming import label_weights
from jaxshard.models.outputs import NOT_GATHERED, ByLayer, Layers
from jaxshard.models.sam.encoder import SamVisionModel
from jaxshard.models.sam.mask_decoder import MaskDecoder
from jaxshard.models.sam.prompt_encoder import PromptEncoder
from jaxshard.models.sam.segmenter import Inputs, Segmenter
from jaxshard.models.sam.table import FOURIER, POINT_FOURIER, WHOLE
from jaxshard.models.single_stack import SingleStack


class SamOutput(Output):
    loss: Any = None
    iou_scores: jax.Array  # [batch, prompts, masks]
    pred_masks: jax.Array  # [batch, prompts, masks, height, width], logits at low resolution
    vision_hidden_states: Layers = None
    vision_attentions: Layers = None
    mask_decoder_attentions: Layers = None
    loss_sum: Any = None
    loss_count: Any = None


class SamModel(Segmenter, SingleStack):
    """Segments `pixel_values`, or `image_embeddings`, by points, boxes and masks.

    Args of a call:
        input_points: `[batch, prompts, points, 2]`, or `[batch, points, 2]` for one prompt.
        input_labels: For each point 1 (foreground), 0 (background) or -10 (padding).
        input_boxes: `[batch, prompts, 4]`. A box whose numbers are all negative is padding.
        input_masks: `[batch, 1, height, width]` at the size of `pred_masks`: logits from an
            earlier call, a binary mask or probabilities.
        multimask_output: Three masks a prompt, the default, or one.
        attention_similarity, target_embedding: PerSAM's guidance, added to the tokens' attention
            scores over the image and to the tokens.
        labels: True masks at the size of `pred_masks`, `[batch, prompts, height, width]` or, for
            one prompt, `[batch, height, width]`. Anything above zero is foreground.
    """

    model_type, table = "sam", WHOLE
    mask_needs_box = True

    def __init__(self, config: Config, **options: Unpack[ModelOptions]) -> None:
        super().__init__(config, **options)
        config, shared = self.config, self.options(options["rngs"])
        self.vision_encoder = SamVisionModel(config, **options)
        (height, width), grid = pair(config.vision_config.image_size), self.vision_encoder.grid
        if height != width or grid[0] != grid[1]:
            raise ValueError(
                f"SAM's prompts need a square image, but image_size is {height} by {width}."
            )
        prompts, patch = config.prompt_encoder_config, config.vision_config.patch_size
        # Prompts follow an overridden image size, unless they measure the same grid in other units.
        if prompts.patch_size == patch or prompts.image_embedding_size != grid[0]:
            prompts.image_size, prompts.patch_size = height, pair(patch)[0]
            prompts.image_embedding_size = grid[0]
        self.prompt_encoder = PromptEncoder(prompts, grid[0], self._is_tied(config), **shared)
        self.mask_decoder = MaskDecoder(config.mask_decoder_config, self.attention, **shared)
        label_weights(self, self.table)

    @property
    def image_shape(self) -> tuple[int, int, int]:
        return self.config.vision_config.num_channels, *pair(self.config.vision_config.image_size)

    def get_image_embeddings(self, pixel_values: PixelsLike, **arguments: Any) -> jax.Array:
        """Encodes images once, to pass as `image_embeddings` with any number of prompts."""
        return self.vision_encoder(pixel_values, **arguments).last_hidden_state

    def _checked_pixels(self, pixel_values: Any) -> Any:
        return self.vision_encoder.prepare(pixel_values).images

    def _checked_embeddings(self, image_embeddings: Any) -> Any:
        embeddings = as_array(image_embeddings, "image_embeddings")
        expected = (self.config.vision_config.output_channels, *self.vision_encoder.grid)
        if embeddings.shape[1:] != expected:
            raise ValueError(
                f"image_embeddings has shape {embeddings.shape}, but must be [batch, "
                f"{', '.join(map(str, expected))}], as get_image_embeddings returns."
            )
        return embeddings

    def embed(self, inputs: Inputs) -> Hidden:
        return self.vision_encoder.embed(inputs)

    def get_stack(self) -> LayerStack:
        return self.vision_encoder.stack

    def layer_arguments(self, inputs: Inputs) -> dict[str, Any]:
        return self.vision_encoder.layer_arguments(inputs)

    def can_cut(self, inputs: Inputs) -> bool:
        return inputs.images is not None and super().can_cut(inputs)

    def run(self, inputs: Inputs) -> SamOutput:
        if inputs.images is None:
            return SamOutput(**self._segment(inputs, inputs.embeddings))
        return super().run(inputs)

    def head(self, hidden: Hidden, inputs: Inputs, by_layer: ByLayer = NOT_GATHERED) -> SamOutput:
        vision = self.vision_encoder.head(hidden, inputs, by_layer)
        return SamOutput(
            **self._segment(inputs, vision.last_hidden_state),
            vision_hidden_states=vision.hidden_states,
            vision_attentions=vision.attentions,
        )

    def tied_names(self) -> dict[str, str]:
        return {POINT_FOURIER: FOURIER} if self._is_tied(self.config) else {}

    @staticmethod
    def _is_tied(config: Config) -> bool:
        return bool(getattr(config, "tie_word_embeddings", True))

    @classmethod
    def settle_config(
        cls,
        config: Config,
        fields: Mapping[str, Any],
        read_tensors: Callable[[], Mapping[str, Any]],
    ) -> None:
        if not cls._is_tied(config) and not any(n.endswith(POINT_FOURIER) for n in read_tensors()):
            config.tie_word_embeddings = True

    def resize_processor(self, settings: dict[str, Any]) -> None:
        self.vision_encoder.resize_processor(settings)

    def resized(self, name: str, stored: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
        return self.vision_encoder.resized(name, stored, shape)
