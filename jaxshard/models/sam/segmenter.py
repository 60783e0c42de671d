"""The base of SAM and SAM 2: checking a call, and predicting masks from an image's features."""

import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from numpy.typing import ArrayLike

from jaxshard.core.annotations import PixelsLike
from jaxshard.core.arrays import as_array
from jaxshard.core.images.pixels import ImageInputs, Images
from jaxshard.core.trees import inspected, is_traced
from jaxshard.layers import dropout
from jaxshard.layers.bad_inputs import zero_where_bad
from jaxshard.layers.contract import Sums
from jaxshard.layers.outputs import Output, loss_fields
from jaxshard.models.base import PretrainedModel, Wanted, switch
from jaxshard.models.outputs import Layers
from jaxshard.models.sam.losses import prompt_loss
from jaxshard.models.sam.mask_decoder import MaskDecoder
from jaxshard.models.sam.mask_prompts import as_logits, with_boxes_round_masks
from jaxshard.models.sam.preprocessing import Preprocessing
from jaxshard.models.sam.prompt_encoder import PromptEncoder
from jaxshard.models.sam.prompts import Prompts, checked_prompts
from jaxshard.models.samples import Sampler

_PROMPTS = ("input_points", "input_labels", "input_boxes", "input_masks")
_SIZES = ("original_sizes", "reshaped_input_sizes")  # in a processor's output, for post-processing


class SamOutput(Output):
    """The output of both generations. Masks are logits at low resolution."""

    loss: Array | None = None
    iou_scores: Float[Array, "batch prompts masks"]
    pred_masks: Float[Array, "batch prompts masks height width"]
    object_score_logits: Float[Array, "batch prompts 1"] | None = None  # only in SAM 2
    image_embeddings: tuple[Array, ...] | None = None  # only in SAM 2
    vision_hidden_states: Layers = None
    vision_attentions: Layers = None
    mask_decoder_attentions: Layers = None
    loss_sum: Array | None = None
    loss_count: Array | None = None
    sums: Sums | None = None


class SamInputs(NamedTuple):
    """A call's checked arguments, which have either `images` or `embeddings`."""

    images: Images | None
    embeddings: tuple[Array, ...]  # each `[batch, channels, rows, columns]`, the finest first
    prompts: Prompts
    similarity: Array | None
    target: Array | None
    labels: Bool[Array, "batch prompts height width"] | None
    multimask: bool
    wanted: Wanted

    @property
    def for_encoder(self) -> ImageInputs:
        assert self.images is not None
        return ImageInputs(self.images, self.wanted)


class Segmenter(PretrainedModel):
    """An image encoder, a prompt encoder and a mask decoder."""

    positional = ("pixel_values", *_PROMPTS)
    preprocessing: ClassVar[type[Preprocessing]] = Preprocessing
    mask_needs_box: ClassVar[bool] = False  # a mask prompt alone would lose its object
    vision_encoder: PretrainedModel
    prompt_encoder: PromptEncoder
    mask_decoder: MaskDecoder

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """The channels, height and width of `pixel_values`."""
        raise NotImplementedError

    @property
    def mask_size(self) -> tuple[int, int]:
        """The height and width of `pred_masks`."""
        return 4 * self.prompt_encoder.side, 4 * self.prompt_encoder.side

    def get_image_embeddings(
        self, pixel_values: PixelsLike, **arguments: Any
    ) -> Array | tuple[Array, ...]:
        """Encodes images once, to pass as `image_embeddings` with any number of prompts."""
        raise NotImplementedError

    def _checked_pixels(self, pixel_values: PixelsLike | None) -> Images:
        raise NotImplementedError

    def _checked_embeddings(self, embeddings: ArrayLike) -> tuple[Array, ...]:
        raise NotImplementedError

    def _fitted_logits(self, logits: Array) -> Array:
        """Resizes a mask prompt to `mask_size`, in a model that takes any size."""
        return logits

    def _checked_prompts(self, batch: int, *given: ArrayLike | None) -> Prompts:
        (points, labels, boxes, masks), converted = given, None
        if masks is not None:
            masks = as_array(masks, "input_masks")
            if masks.ndim in (3, 4) and masks.size:  # other shapes are refused below
                masks, converted = as_logits(masks)
                masks = self._fitted_logits(masks)
        known = self.prompt_encoder.labels
        prompts = checked_prompts(batch, self.mask_size, points, labels, boxes, masks, known=known)
        if converted is None or not self.mask_needs_box:
            return prompts
        return with_boxes_round_masks(prompts, converted, self.prompt_encoder.image_size)

    def prepare(
        self,
        pixel_values: PixelsLike | None = None,
        image_embeddings: ArrayLike | None = None,
        multimask_output: bool = True,
        attention_similarity: ArrayLike | None = None,
        target_embedding: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        **arguments: Any,
    ) -> SamInputs:
        wanted = self.wanted_outputs(arguments, _PROMPTS + _SIZES)
        if (pixel_values is None) == (image_embeddings is None):
            raise ValueError("Pass either pixel_values or image_embeddings.")
        images = None if pixel_values is None else self._checked_pixels(pixel_values)
        embeddings = () if image_embeddings is None else self._checked_embeddings(image_embeddings)
        batch = len(embeddings[0] if images is None else images)
        prompts = self._checked_prompts(batch, *map(arguments.get, _PROMPTS))
        rows = (batch, prompts.per_image)
        return SamInputs(
            images,
            embeddings,
            prompts,
            _by_prompt(attention_similarity, "attention_similarity", (math.prod(rows),), rows),
            _by_prompt(target_embedding, "target_embedding", rows, rows),
            None if labels is None else self._true_masks(labels, rows),
            switch(multimask_output, "multimask_output"),
            wanted,
        )

    def _true_masks(self, value: ArrayLike, rows: tuple[int, int]) -> Array:
        labels, expected = as_array(value, "labels"), (*rows, *self.mask_size)
        if expected not in (labels.shape, (len(labels), 1, *labels.shape[1:])):
            raise ValueError(
                f"labels has shape {labels.shape}, but must be {expected}: a mask for each prompt. "
                "jaxshard.models.sam.prepare_inputs makes masks of that size."
            )
        if (lowest := inspected(lambda masks: masks.min(), labels) or 0) < 0:
            raise ValueError(f"labels holds {lowest}. Use 0 for background and 1 for foreground.")
        if is_traced(labels):
            labels = zero_where_bad(labels, labels < 0)
        return labels.reshape(expected) > 0

    def _segment(self, inputs: SamInputs, embeddings: tuple[Array, ...]) -> SamOutput:
        """Predicts masks from the images' features, and computes the loss if there are labels."""
        prompts = inputs.prompts
        batch, count = len(embeddings[0]), prompts.per_image
        *finer, image = (array.transpose(0, 2, 3, 1).astype(self.dtype) for array in embeddings)
        prompted = jax.lax.collapse(image, 1, 3) + self.prompt_encoder.dense(prompts.masks)
        by_prompt = (*self.prompt_encoder.sparse(prompts, batch), inputs.similarity, inputs.target)
        fields, updates = dropout.in_pieces(self.mask_decoder, count)(
            [jnp.repeat(array, count, axis=0) for array in (*finer, prompted.reshape(image.shape))],
            self.prompt_encoder.image_positions()[None],
            *jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), by_prompt),
            multimask=inputs.multimask,
        )
        fields = jax.tree.map(lambda array: array.reshape(batch, count, *array.shape[1:]), fields)
        if inputs.labels is not None:
            losses = prompt_loss(fields["iou_scores"], fields["pred_masks"], inputs.labels)
            real = prompts.is_real(batch)
            fields |= loss_fields(jnp.where(real, losses, 0).sum(), real.sum())
        if inputs.wanted.output_attentions:
            fields["mask_decoder_attentions"] = tuple(update[:, None] for update in updates)
        return SamOutput(**fields)

    def tokens_in(self, part: str, length: int) -> int:
        return self.vision_encoder.tokens_in(part, length)

    def resize_processor(self, settings: dict[str, Any]) -> None:
        self.vision_encoder.resize_processor(settings)

    def resized(self, name: str, stored: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
        return self.vision_encoder.resized(name, stored, shape)

    def sample_row(self, draw: Sampler) -> dict[str, np.ndarray]:
        return {
            "pixel_values": draw.floats(*self.image_shape),
            "input_points": draw.random.uniform(0, self.image_shape[1], (1, 2, 2)).astype("f"),
            "input_labels": np.ones((1, 2), np.int32),
            "labels": (draw.floats(1, *self.mask_size) > 0).astype(np.float32),
        }


def _by_prompt(
    value: ArrayLike | None, name: str, leading: tuple[int, ...], rows: tuple[int, int]
) -> Array | None:
    """Broadcasts an array of four axes to begin with `leading`, as `[batch, prompts, ...]`."""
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
