"""SAM: an image encoder, a prompt encoder and a mask decoder."""

from collections.abc import Callable, Mapping
from typing import Any, Unpack

import jax
from numpy.typing import ArrayLike

from jaxshard.core.annotations import Config, Hidden, PixelsLike
from jaxshard.core.arrays import as_array
from jaxshard.core.images.pixels import Images, pair
from jaxshard.layers import LayerStack
from jaxshard.models.base import ModelOptions
from jaxshard.models.naming import label_weights
from jaxshard.models.outputs import NOT_GATHERED, ByLayer
from jaxshard.models.sam.encoder import SamVisionModel
from jaxshard.models.sam.mask_decoder import MaskDecoder
from jaxshard.models.sam.prompt_encoder import PromptEncoder
from jaxshard.models.sam.segmenter import SamInputs, SamOutput, Segmenter
from jaxshard.models.sam.table import FOURIER, POINT_FOURIER, WHOLE
from jaxshard.models.single_stack import SingleStack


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
    vision_encoder: SamVisionModel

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
        # The prompt encoder follows an overridden image size. Its own sizes stay only if they give
        # the same grid with another patch size.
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

    def _checked_pixels(self, pixel_values: PixelsLike | None) -> Images:
        return self.vision_encoder.prepare(pixel_values).images

    def _checked_embeddings(self, embeddings: ArrayLike) -> tuple[jax.Array, ...]:
        features = as_array(embeddings, "image_embeddings")
        expected = (self.config.vision_config.output_channels, *self.vision_encoder.grid)
        if features.shape[1:] != expected:
            raise ValueError(
                f"image_embeddings has shape {features.shape}, but must be [batch, "
                f"{', '.join(map(str, expected))}], as get_image_embeddings returns."
            )
        return (features,)

    def embed(self, inputs: SamInputs) -> Hidden:
        return self.vision_encoder.embed(inputs.for_encoder)

    def get_stack(self) -> LayerStack:
        return self.vision_encoder.stack

    def layer_arguments(self, inputs: SamInputs) -> dict[str, tuple[int, int]]:
        return {"grid": self.vision_encoder.grid}

    def can_cut(self, inputs: SamInputs) -> bool:
        return inputs.images is not None and super().can_cut(inputs)

    def run(self, inputs: SamInputs) -> SamOutput:
        if inputs.images is None:
            return self._segment(inputs, inputs.embeddings)
        return super().run(inputs)

    def head(
        self, hidden: Hidden, inputs: SamInputs, by_layer: ByLayer = NOT_GATHERED
    ) -> SamOutput:
        vision = self.vision_encoder.head(hidden, inputs.for_encoder, by_layer)
        output = self._segment(inputs, (vision.last_hidden_state,))
        output.vision_hidden_states = vision.hidden_states
        output.vision_attentions = vision.attentions
        return output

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
        """Ties the Fourier matrices if the checkpoint has only one, whatever its config says."""
        if not cls._is_tied(config) and not any(n.endswith(POINT_FOURIER) for n in read_tensors()):
            config.tie_word_embeddings = True
