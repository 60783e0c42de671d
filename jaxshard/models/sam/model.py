"""The whole of SAM."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jaxshard.annotations import Config, Hidden, PixelsLike
from jaxshard.arrays import as_array
from jaxshard.images import pair
from jaxshard.layers import LayerStack, dropout
from jaxshard.layers.outputs import Output, loss_fields
from jaxshard.models.base import ModelOptions, SingleStack, switch
from jaxshard.models.naming import label_weights
from jaxshard.models.outputs import NOT_GATHERED, BaseModelOutput, ByLayer, Layers
from jaxshard.models.sam.encoder import SamVisionModel
from jaxshard.models.sam.losses import prompt_loss
from jaxshard.models.sam.mask_decoder import MaskDecoder
from jaxshard.models.sam.prompt_encoder import PromptEncoder
from jaxshard.models.sam.prompts import Prompts, checked_prompts
from jaxshard.models.sam.table import FOURIER, POINT_FOURIER, WHOLE
from jaxshard.models.samples import Sampler
from jaxshard.trees import inspected

_PROMPTS = ("input_points", "input_labels", "input_boxes", "input_masks")
_SIZES = ("original_sizes", "reshaped_input_sizes")  # in a processor's output, for post-processing


class SamOutput(Output):
    loss: Any = None
    iou_scores: jax.Array  # [batch, prompts, masks]
    pred_masks: jax.Array  # [batch, prompts, masks, height, width], logits at low resolution
    vision_hidden_states: Layers = None
    vision_attentions: Layers = None
    mask_decoder_attentions: Layers = None
    loss_sum: Any = None
    loss_count: Any = None


class _Inputs(NamedTuple):
    images: Any
    embeddings: Any
    prompts: Prompts
    similarity: Any
    target: Any
    labels: Any
    multimask: bool
    wanted: Any


class SamModel(SingleStack):
    """Segments `pixel_values`, or `image_embeddings`, by points, boxes and masks.

    Args of a call:
        input_points: `[batch, prompts, points, 2]`, or `[batch, points, 2]` for one prompt.
        input_labels: For each point 1 (foreground), 0 (background) or -10 (padding).
        input_boxes: `[batch, prompts, 4]`. A box whose numbers are all negative is padding.
        input_masks: `[batch, 1, height, width]` logits from an earlier call.
        multimask_output: Three masks a prompt, the default, or one.
        attention_similarity, target_embedding: PerSAM's guidance, added to the tokens' attention
            scores over the image and to the tokens.
        labels: True masks at the size of `pred_masks`, `[batch, prompts, height, width]` or, for
            one prompt, `[batch, height, width]`. Anything above zero is foreground.
    """

    model_type, table, positional = "sam", WHOLE, ("pixel_values", *_PROMPTS)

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
        self.mask_size = (4 * grid[0], 4 * grid[1])
        self.prompt_encoder = PromptEncoder(prompts, self._is_tied(config), **shared)
        self.mask_decoder = MaskDecoder(config.mask_decoder_config, self.attention, **shared)
        label_weights(self, self.table)

    def get_image_embeddings(self, pixel_values: PixelsLike, **arguments: Any) -> jax.Array:
        """Encodes images once, to pass as `image_embeddings` with any number of prompts."""
        return self.vision_encoder(pixel_values, **arguments).last_hidden_state

    def prepare(
        self,
        pixel_values: PixelsLike | None = None,
        image_embeddings: Any = None,
        multimask_output: Any = True,
        attention_similarity: Any = None,
        target_embedding: Any = None,
        labels: Any = None,
        **arguments: Any,
    ) -> _Inputs:
        wanted = self.wanted_outputs(arguments, _PROMPTS + _SIZES)
        if (pixel_values is None) == (image_embeddings is None):
            raise ValueError("Pass either pixel_values or image_embeddings.")
        images = embeddings = None
        if image_embeddings is None:
            images = self.vision_encoder.prepare(pixel_values).images
        else:
            embeddings = as_array(image_embeddings, "image_embeddings")
            expected = (self.config.vision_config.output_channels, *self.vision_encoder.grid)
            if embeddings.shape[1:] != expected:
                raise ValueError(
                    f"image_embeddings has shape {embeddings.shape}, but must be [batch, "
                    f"{', '.join(map(str, expected))}], as get_image_embeddings returns."
                )
        batch = len(embeddings if images is None else images)  # type: ignore[arg-type]
        prompts = checked_prompts(batch, self.mask_size, *map(arguments.get, _PROMPTS))
        rows = (batch, prompts.per_image)
        return _Inputs(
            images,
            embeddings,
            prompts,
            _by_prompt(
                attention_similarity, "attention_similarity", (batch * prompts.per_image,), rows
            ),
            _by_prompt(target_embedding, "target_embedding", rows, rows),
            None if labels is None else self._true_masks(labels, rows),
            switch(multimask_output, "multimask_output"),
            wanted,
        )

    def _true_masks(self, labels: Any, rows: tuple[int, int]) -> Any:
        labels, expected = as_array(labels, "labels"), (*rows, *self.mask_size)
        if expected not in (labels.shape, (len(labels), 1, *labels.shape[1:])):
            raise ValueError(
                f"labels has shape {labels.shape}, but must be {expected}: a mask for each prompt. "
                "A processor makes masks of that size with "
                f"mask_size={{'longest_edge': {expected[2]}}}."
            )
        if (lowest := inspected(lambda masks: masks.min(), labels) or 0) < 0:
            raise ValueError(f"labels holds {lowest}. Use 0 for background and 1 for foreground.")
        return labels.reshape(expected) > 0

    def embed(self, inputs: _Inputs) -> Hidden:
        return self.vision_encoder.embed(inputs)

    def get_stack(self) -> LayerStack:
        return self.vision_encoder.stack

    def layer_arguments(self, inputs: _Inputs) -> dict[str, Any]:
        return self.vision_encoder.layer_arguments(inputs)

    def can_cut(self, inputs: _Inputs) -> bool:
        return inputs.images is not None and super().can_cut(inputs)

    def run(self, inputs: _Inputs) -> SamOutput:
        if inputs.images is None:
            return self._decode(BaseModelOutput(last_hidden_state=inputs.embeddings), inputs)
        return super().run(inputs)

    def head(self, hidden: Hidden, inputs: _Inputs, by_layer: ByLayer = NOT_GATHERED) -> SamOutput:
        return self._decode(self.vision_encoder.head(hidden, inputs, by_layer), inputs)

    def _decode(self, vision: BaseModelOutput, inputs: _Inputs) -> SamOutput:
        prompts, features = inputs.prompts, vision.last_hidden_state.transpose(0, 2, 3, 1)
        batch, count = len(features), prompts.per_image
        image = jax.lax.collapse(features.astype(self.dtype), 1, 3) + self.prompt_encoder.dense(
            prompts.masks
        )
        by_prompt = (*self.prompt_encoder.sparse(prompts, batch), inputs.similarity, inputs.target)
        masks, scores, updates = dropout.in_pieces(self.mask_decoder, count)(
            jnp.repeat(image.reshape(features.shape), count, axis=0),
            self.prompt_encoder.image_positions()[None],
            *jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), by_prompt),
        )
        chosen = slice(1, None) if inputs.multimask else slice(1)
        masks, scores = (
            a[:, chosen].reshape(batch, count, -1, *a.shape[2:]) for a in (masks, scores)
        )
        loss = {}
        if inputs.labels is not None:
            real = prompts.real(batch)
            loss = loss_fields(
                jnp.where(real, prompt_loss(scores, masks, inputs.labels), 0).sum(), real.sum()
            )
        shown = (
            tuple(update[:, None] for update in updates)
            if inputs.wanted.output_attentions
            else None
        )
        return SamOutput(
            iou_scores=scores,
            pred_masks=masks,
            vision_hidden_states=vision.hidden_states,
            vision_attentions=vision.attentions,
            mask_decoder_attentions=shown,
            **loss,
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

    def sample_row(self, draw: Sampler) -> dict[str, np.ndarray]:
        side = self.config.vision_config.image_size
        return super().sample_row(draw) | {
            "input_points": draw.random.uniform(0, side, (1, 2, 2)).astype(np.float32),
            "input_labels": np.ones((1, 2), np.int32),
            "labels": (draw.floats(1, *self.mask_size) > 0).astype(np.float32),
        }

    def resize_processor(self, settings: dict[str, Any]) -> None:
        self.vision_encoder.resize_processor(settings)

    def resized(self, name: str, stored: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
        return self.vision_encoder.resized(name, stored, shape)


def _by_prompt(value: Any, name: str, leading: tuple[int, ...], rows: tuple[int, int]) -> Any:
    """An array that broadcasts over the `leading` of four axes, as `[batch, prompts, ...]`."""
    if value is None:
        return None
    array = as_array(value, name).astype(jnp.float32)
    shape = (1,) * (4 - array.ndim) + array.shape
    if len(shape) != 4 or any(a not in (1, b) for a, b in zip(shape, leading, strict=False)):
        raise ValueError(
            f"{name} has shape {array.shape}, but must broadcast to four axes that begin {leading}."
        )
    rest = shape[len(leading) :]
    return jnp.broadcast_to(array.reshape(shape), leading + rest).reshape(rows + rest)
