"""SigLIP: two towers, and a sigmoid loss over every pair of text and image."""

import math
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxshard.core.annotations import Config
from jaxshard.core.images.pixels import ImageInputs
from jaxshard.core.trees import is_traced
from jaxshard.layers.base import Constant
from jaxshard.layers.contract import Sums
from jaxshard.layers.outputs import Output, loss_fields, with_sums
from jaxshard.models.base import ModelOptions, PretrainedModel
from jaxshard.models.config_checks import refuse_is_causal
from jaxshard.models.naming import label_weights
from jaxshard.models.outputs import PooledOutput
from jaxshard.models.samples import Sampler
from jaxshard.models.siglip.table import BOTH, BUFFERS
from jaxshard.models.siglip.text import SiglipTextModel
from jaxshard.models.siglip.vision import SiglipVisionModel
from jaxshard.models.text_inputs import TextInputs


class SiglipOutput(Output):
    loss: jax.Array | None = None
    logits_per_image: jax.Array
    logits_per_text: jax.Array
    text_embeds: jax.Array
    image_embeds: jax.Array
    text_model_output: PooledOutput
    vision_model_output: PooledOutput
    loss_sum: jax.Array | None = None
    loss_count: jax.Array | None = None
    sums: Sums | None = None


class SiglipInputs(NamedTuple):
    text: TextInputs
    images: ImageInputs
    return_loss: bool


def sigmoid_loss(logits: jax.Array) -> jax.Array:
    """Each row's loss, for square logits whose matching pairs lie on the diagonal."""
    signs = 2 * jnp.eye(len(logits), dtype=jnp.float32) - 1
    return -jax.nn.log_sigmoid(signs * logits).sum(1)


class SiglipModel(PretrainedModel):
    """Scores every text against every image.

    With `return_loss=True`, text `i` belongs to image `i`, and the loss covers the global batch.
    """

    model_type, table, unused = "siglip", BOTH, BUFFERS
    positional = ("input_ids", "pixel_values", "attention_mask")
    whole_batch_loss = {"return_loss": True}  # noqa: RUF012

    def __init__(self, config: Config, **options: Unpack[ModelOptions]) -> None:
        super().__init__(config, **options)
        refuse_is_causal(config, True)
        if not getattr(config.vision_config, "vision_use_head", True):
            raise ValueError(
                "SiglipModel needs vision_use_head=True. Load cls=js.SiglipVisionModel."
            )
        self.text_model = SiglipTextModel(config, **options)
        self.text_model.parent_origin = self.origin
        self.vision_model = SiglipVisionModel(config, **options)
        # The paper's initial values, with which nearly every pair starts as no match.
        self.logit_scale = self.parameter(Constant(math.log(10)), (1,), (None,), options["rngs"])
        self.logit_bias = self.parameter(Constant(-10), (1,), (None,), options["rngs"])
        label_weights(self, self.table)

    def get_text_features(self, *args: ArrayLike, **arguments: Any) -> PooledOutput:
        """The text tower's output; `pooler_output` is the embedding, not yet normalised."""
        return self.text_model(*args, **arguments)

    def get_image_features(self, *args: ArrayLike, **arguments: Any) -> PooledOutput:
        """The vision tower's output; `pooler_output` is the embedding, not yet normalised."""
        return self.vision_model(*args, **arguments)

    def prepare(self, *, return_loss: bool | jax.Array = False, **arguments: Any) -> SiglipInputs:
        for_text = ("input_ids", "attention_mask", "position_ids")
        for_images = ("pixel_values", "interpolate_pos_encoding")
        wanted = self.wanted_outputs(arguments, for_text + for_images)._asdict()
        text = {name: arguments.pop(name, None) for name in for_text}
        inputs = (
            self.text_model.prepare(**text, **wanted),
            self.vision_model.prepare(**arguments, **wanted),
        )
        texts, images = inputs[0].shape[0], len(inputs[1].images)
        # A traced flag cannot be read, so the loss is computed if it can be. Unused, it is free.
        return_loss = texts == images if is_traced(return_loss) else bool(return_loss)
        if return_loss and texts != images:
            raise ValueError(
                f"The loss needs one text for each image, but got {texts} for {images}."
            )
        return SiglipInputs(*inputs, return_loss)

    def run(self, inputs: SiglipInputs) -> SiglipOutput:
        text, vision = self.text_model.run(inputs.text), self.vision_model.run(inputs.images)
        text_embeds, image_embeds = (_normalized(tower.pooler_output) for tower in (text, vision))
        scale, bias = (self.read(p, jnp.float32)[0] for p in (self.logit_scale, self.logit_bias))
        logits = text_embeds @ image_embeds.T * jnp.exp(scale) + bias
        logits = self.layout.constrain(logits, "batch")
        loss = loss_fields(sigmoid_loss(logits).sum(), len(logits)) if inputs.return_loss else {}
        output = SiglipOutput(
            logits_per_image=logits.T,
            logits_per_text=logits,
            text_embeds=text_embeds,
            image_embeds=image_embeds,
            text_model_output=text,
            vision_model_output=vision,
            **loss,
        )
        return with_sums(output, text.sums, vision.sums)

    def sample_row(self, draw: Sampler) -> dict[str, np.ndarray]:
        return super().sample_row(draw) | self.text_model.sample_row(draw)

    def tokens_in(self, part: str, length: int) -> int:
        return getattr(self, part).tokens_in(part, length)

    def resized(self, name: str, stored: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
        return self.vision_model.resized(name, stored, shape)


def _normalized(embeddings: jax.Array) -> jax.Array:
    wide = embeddings.astype(jnp.float32)
    return wide / jnp.linalg.norm(wide, axis=-1, keepdims=True)
