"""SigLIP's vision tower under transformers' interface, alone and with a classifier."""

import math
from typing import Any, Unpack

import numpy as np
from flax import nnx
from jaxtyping import ArrayLike

from jaxshard.core.annotations import Config, Hidden, PixelsLike
from jaxshard.core.images.pixels import ImageInputs, channels_last, resize_grid
from jaxshard.layers import LayerStack, Linear
from jaxshard.layers.base import Normal
from jaxshard.models.base import ModelOptions, PretrainedModel, switch
from jaxshard.models.classification import classification_loss, sequence_labels
from jaxshard.models.config_checks import refuse_is_causal
from jaxshard.models.naming import label_weights
from jaxshard.models.outputs import NOT_GATHERED, ByLayer, ClassifierOutput, PooledOutput
from jaxshard.models.samples import Sampler
from jaxshard.models.siglip.table import BUFFERS, CLASSIFIER, LOGITS, VISION
from jaxshard.models.siglip.transformer import VisionTransformer
from jaxshard.models.single_stack import SingleStack


def encoder_sizes(config: Config) -> dict[str, Any]:
    """The arguments of `SiglipEncoderLayer`, from either tower's config."""
    return {
        "hidden_size": config.hidden_size,
        "num_heads": config.num_attention_heads,
        "intermediate_size": config.intermediate_size,
        "activation": config.hidden_act,
        "norm_epsilon": config.layer_norm_eps,
        "attention_dropout": config.attention_dropout,
    }


def build_transformer(
    tower: PretrainedModel, pooling_head: bool, rngs: nnx.Rngs
) -> VisionTransformer:
    """The transformer that a vision tower's config describes, with the tower's options."""
    config = tower.config
    refuse_is_causal(config, True)
    return VisionTransformer(
        image_size=config.image_size,
        patch_size=config.patch_size,
        num_channels=config.num_channels,
        num_layers=config.num_hidden_layers,
        pooling_head=pooling_head,
        attention=tower.attention,
        remat=tower.remat,
        **encoder_sizes(config),
        **tower.options(rngs),
    )


class SiglipVisionModel(SingleStack):
    """Takes `pixel_values` and `interpolate_pos_encoding`. It also loads from a whole SigLIP."""

    model_type, sub_config, table = "siglip_vision_model", "vision_config", VISION
    base_prefix, file_prefix = "vision_model", "vision_model."
    unused = (*BUFFERS, *LOGITS, "text_model.*")
    positional = ("pixel_values",)

    def __init__(self, config: Config, **options: Unpack[ModelOptions]) -> None:
        super().__init__(config, **options)
        pooling_head = getattr(self.config, "vision_use_head", True)
        self.transformer = build_transformer(self, pooling_head, options["rngs"])
        label_weights(self, self.table)

    def prepare(
        self,
        pixel_values: PixelsLike | None = None,
        interpolate_pos_encoding: bool = False,
        **arguments: Any,
    ) -> ImageInputs:
        any_size = switch(interpolate_pos_encoding, "interpolate_pos_encoding")
        hint = ", or pass interpolate_pos_encoding=True"
        images = channels_last(pixel_values, self.config, any_size=any_size, hint=hint)
        return ImageInputs(images, self.wanted_outputs(arguments))

    def embed(self, inputs: ImageInputs) -> Hidden:
        return self.transformer.embed(inputs.images)

    def get_stack(self) -> LayerStack:
        return self.transformer.stack

    def head(
        self, hidden: Hidden, inputs: ImageInputs, by_layer: ByLayer = NOT_GATHERED
    ) -> PooledOutput:
        return self.transformer.head(hidden, by_layer)

    def resized(self, name: str, stored: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
        side = math.isqrt(len(stored))
        is_table = name.endswith("position_embedding.weight") and not name.startswith("text_model.")
        if not is_table or side**2 != len(stored):
            return None
        resized = resize_grid(stored.reshape(side, side, -1), self.transformer.grid)
        return resized.reshape(shape[0], -1)


class SiglipForImageClassification(SingleStack):
    """A linear classifier on the mean of the patches."""

    model_type, table, positional = "siglip", CLASSIFIER, ("pixel_values", "labels")
    base_class = SiglipVisionModel
    unused = (*BUFFERS, *LOGITS, "text_model.*")

    def __init__(self, config: Config, **options: Unpack[ModelOptions]) -> None:
        super().__init__(config, **options)
        refuse_is_causal(config, True)
        width = config.vision_config.hidden_size
        self.vision_model = SiglipVisionModel(config, **options)
        init = Normal(width**-0.5 * config.initializer_factor)
        self.classifier = Linear(
            width, config.num_labels, kernel_init=init, **self.options(options["rngs"])
        )
        label_weights(self, self.table)

    def prepare(self, *, labels: ArrayLike | None = None, **arguments: Any) -> ImageInputs:
        inputs = self.vision_model.prepare(**arguments)
        if labels is None:
            return inputs
        targets, problem = sequence_labels(labels, len(inputs.images), self.config)
        return inputs._replace(labels=targets, problem=problem)

    def embed(self, inputs: ImageInputs) -> Hidden:
        return self.vision_model.embed(inputs)

    def get_stack(self) -> LayerStack:
        return self.vision_model.get_stack()

    def head(
        self, hidden: Hidden, inputs: ImageInputs, by_layer: ByLayer = NOT_GATHERED
    ) -> ClassifierOutput:
        logits = self.classifier(self.vision_model.transformer.norm(hidden).mean(1))
        loss = {}
        if inputs.labels is not None and inputs.problem:
            loss = classification_loss(logits, inputs.labels, inputs.problem)
        return ClassifierOutput(logits=logits, **loss, **by_layer.fields(hidden))

    def sample_row(self, draw: Sampler) -> dict[str, np.ndarray]:
        return super().sample_row(draw) | {"labels": np.zeros((), np.int32)}

    def is_head(self, name: str) -> bool:
        return name.startswith("classifier.")

    def resized(self, name: str, stored: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
        return self.vision_model.resized(name, stored, shape)
