"""What both generations of SAM do with a call's prompts, given an image's features."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxshard.core.annotations import PixelsLike
from jaxshard.core.arrays import as_array
from jaxshard.core.trees import inspected, is_traced
from jaxshard.layers import dropout
from jaxshard.layers.bad_inputs import zero_where_bad
from jaxshard.layers.outputs import loss_fields
from jaxshard.models.base import PretrainedModel, switch
from jaxshard.models.sam.losses import prompt_loss
from jaxshard.models.sam.mask_decoder import MaskDecoder
from jaxshard.models.sam.mask_prompts import as_logits, with_boxes_round_masks
from jaxshard.models.sam.preprocessing import Preprocessing
from jaxshard.models.sam.prompt_encoder import PromptEncoder
from jaxshard.models.sam.prompts import Prompts, checked_prompts
from jaxshard.models.samples import Sampler

_PROMPTS = ("input_points", "input_labels", "input_boxes", "input_masks")
_SIZES = ("original_sizes", "reshaped_input_sizes")  # in a processor's output, for post-processing


class Inputs(NamedTuple):
    images: Any
    embeddings: Any
    prompts: Prompts
    similarity: Any
    target: Any
    labels: Any
    multimask: bool
    wanted: Any


class Segmenter(PretrainedModel):
    """An image encoder, a prompt encoder and a mask decoder."""

    positional = ("pixel_values", *_PROMPTS)
    preprocessing: ClassVar[type[Preprocessing]] = Preprocessing
    mask_needs_box: ClassVar[bool] = False  # set if a mask alone does not keep its object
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

    def get_image_embeddings(self, pixel_values: PixelsLike, **arguments: Any) -> Any:
        """Encodes images once, to pass as `image_embeddings` with any number of prompts."""
        raise NotImplementedError

    def _checked_pixels(self, pixel_values: Any) -> Any:
        raise NotImplementedError

    def _checked_embeddings(self, image_embeddings: Any) -> Any:
        raise NotImplementedError

    def _fitted_logits(self, logits: jax.Array) -> jax.Array:
        """A prompt's logits at `mask_size`, in a model that takes them at any size."""
        return logits

    def _checked_prompts(self, batch: int, *given: Any) -> Prompts:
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
        image_embeddings: Any = None,
        multimask_output: Any = True,
        attention_similarity: Any = None,
        target_embedding: Any = None,
        labels: Any = None,
        **arguments: Any,
    ) -> Inputs:
        wanted = self.wanted_outputs(arguments, _PROMPTS + _SIZES)
        if (pixel_values is None) == (image_embeddings is None):
            raise ValueError("Pass either pixel_values or image_embeddings.")
        images = embeddings = None
        if image_embeddings is None:
            images = self._checked_pixels(pixel_values)
        else:
            embeddings = self._checked_embeddings(image_embeddings)
        batch = len(jax.tree.leaves((images, embeddings))[0])
        prompts = self._checked_prompts(batch, *map(arguments.get, _PROMPTS))
        rows = (batch, prompts.per_image)
        return Inputs(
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
                "jaxshard.models.sam.prepare_inputs makes masks of that size."
            )
        if (lowest := inspected(lambda masks: masks.min(), labels) or 0) < 0:
            raise ValueError(f"labels holds {lowest}. Use 0 for background and 1 for foreground.")
        if is_traced(labels):
            labels = zero_where_bad(labels, labels < 0)
        return labels.reshape(expected) > 0

    def _segment(self, inputs: Inputs, *embeddings: jax.Array) -> dict[str, Any]:
        """An output's fields, from `[batch, channels, rows, columns]` features, finest first."""
        prompts = inputs.prompts
        batch, count = len(embeddings[0]), prompts.per_image
        *finer, image = (each.transpose(0, 2, 3, 1).astype(self.dtype) for each in embeddings)
        marked = jax.lax.collapse(image, 1, 3) + self.prompt_encoder.dense(prompts.masks)
        by_prompt = (*self.prompt_encoder.sparse(prompts, batch), inputs.similarity, inputs.target)
        fields, updates = dropout.in_pieces(self.mask_decoder, count)(
            [jnp.repeat(each, count, axis=0) for each in (*finer, marked.reshape(image.shape))],
            self.prompt_encoder.image_positions()[None],
            *jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), by_prompt),
            multimask=inputs.multimask,
        )
        fields = jax.tree.map(lambda each: each.reshape(batch, count, *each.shape[1:]), fields)
        if inputs.labels is not None:
            losses = prompt_loss(fields["iou_scores"], fields["pred_masks"], inputs.labels)
            real = prompts.real(batch)
            fields |= loss_fields(jnp.where(real, losses, 0).sum(), real.sum())
        if inputs.wanted.output_attentions:
            fields["mask_decoder_attentions"] = tuple(update[:, None] for update in updates)
        return fields

    def sample_row(self, draw: Sampler) -> dict[str, np.ndarray]:
        return {
            "pixel_values": draw.floats(*self.image_shape),
            "input_points": draw.random.uniform(0, self.image_shape[1], (1, 2, 2)).astype("f"),
            "input_labels": np.ones((1, 2), np.int32),
            "labels": (draw.floats(1, *self.mask_size) > 0).astype(np.float32),
        }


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
