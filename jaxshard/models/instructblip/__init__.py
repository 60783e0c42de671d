"""InstructBLIP: BLIP-2 whose queries read the instruction while they look at the image."""

from typing import Any, Unpack

import numpy as np

from jaxshard.core.annotations import Config, IdsLike, MaskLike
from jaxshard.layers import Embedding
from jaxshard.layers.base import Normal
from jaxshard.layers.embedding import checked_ids
from jaxshard.layers.positions import checked_mask, positions_from
from jaxshard.models.base import ModelOptions
from jaxshard.models.blip2 import Blip2ForConditionalGeneration, Blip2QFormerModel, Blip2VisionModel
from jaxshard.models.blip2.base import IMAGE_ARGUMENTS, QueryInputs
from jaxshard.models.blip2.qformer import QFormerInputs
from jaxshard.models.blip2.table import BUFFERS, QFORMER_STACK
from jaxshard.models.naming import label_weights
from jaxshard.models.outputs import PooledOutput
from jaxshard.models.registry import register
from jaxshard.models.samples import Sampler
from jaxshard.models.text_inputs import TextInputs, per_token

_IDS, _MASK = "qformer_input_ids", "qformer_attention_mask"
_QFORMER_TABLE = QFORMER_STACK | {  # the other parts have BLIP-2's tables
    "embeddings.word_embeddings": "token_embedding",
    "embeddings.position_embeddings": "position_embedding",
    "embeddings.layernorm": "norm",
}


class InstructBlipVisionModel(Blip2VisionModel):
    model_type = "instructblip_vision_model"


class InstructBlipQFormerModel(Blip2QFormerModel):
    """A Q-Former with a vocabulary of its own, which is not the language model's."""

    model_type, table, always_reads_text = "instructblip_qformer", _QFORMER_TABLE, True

    def __init__(self, config: Config, **options: Unpack[ModelOptions]) -> None:
        super().__init__(config, **options)
        config, wide = self.config, self.wide_options(options["rngs"])
        self.token_embedding, self.position_embedding = (
            Embedding(
                rows, config.hidden_size, embedding_init=Normal(config.initializer_range), **wide
            )
            for rows in (config.vocab_size, config.max_position_embeddings)
        )
        if config.pad_token_id is not None:
            self.token_embedding.padding_idx = config.pad_token_id % config.vocab_size
        label_weights(self, self.table)

    def checked_instruction(
        self, value: IdsLike | None, mask: MaskLike | None, rows: int
    ) -> TextInputs:
        if value is None:
            raise ValueError(
                f"InstructBLIP's Q-Former reads the instruction too, so pass {_IDS}. The processor "
                "returns them when it is given a text."
            )
        ids = checked_ids(value, self.token_embedding.num_embeddings, _IDS, "the Q-Former's table")
        limit = self.position_embedding.num_embeddings
        if ids.ndim != 2 or len(ids) != rows or not 0 < ids.shape[1] <= limit:
            raise ValueError(
                f"{_IDS} has shape {ids.shape}, but must be [{rows}, 1 to {limit}]: an instruction "
                "for each image, truncated to the Q-Former's positions."
            )
        mask = np.ones(ids.shape, bool) if mask is None else per_token(mask, _MASK, ids.shape)
        return TextInputs(ids, key_mask=checked_mask(mask, _MASK))

    def run(self, inputs: QFormerInputs) -> PooledOutput:
        if (text := inputs.instruction) is not None:
            positions = positions_from(text.shape[1], text.key_mask, None)
            words = self.token_embedding(text.input_ids) + self.position_embedding(positions)
            inputs = inputs.followed_by(words, text.key_mask)
        return super().run(inputs)


class InstructBlipForConditionalGeneration(Blip2ForConditionalGeneration):
    """Images and instructions through Flan-T5 or Llama. A call takes BLIP-2's arguments too.

    Args of a call:
        qformer_input_ids, qformer_attention_mask: The instruction, from the Q-Former's tokenizer.
            In training it must not hold the answer.
    """

    model_type = "instructblip"
    vision_class, qformer_class = InstructBlipVisionModel, InstructBlipQFormerModel
    positional = ("pixel_values", _IDS, _MASK, "input_ids", "attention_mask")
    unused = (*Blip2ForConditionalGeneration.unused, *BUFFERS)
    generation_inputs = (*IMAGE_ARGUMENTS, _IDS, _MASK)
    qformer: InstructBlipQFormerModel

    def prepare_images(self, arguments: dict[str, Any], known: tuple[str, ...]) -> QueryInputs:
        ids, mask = arguments.pop(_IDS, None), arguments.pop(_MASK, None)
        images = super().prepare_images(arguments, known)
        instruction = self.qformer.checked_instruction(ids, mask, images.rows)
        return images._replace(instruction=instruction)

    def sample_row(self, draw: Sampler) -> dict[str, np.ndarray]:
        ids = draw.tokens(self.config.qformer_config, self._instruction_length(draw.length))
        return super().sample_row(draw) | {_IDS: ids}

    def tokens_in(self, part: str, length: int) -> int:
        instruction = self._instruction_length(length) if part == "qformer" else 0
        return super().tokens_in(part, length) + instruction

    def _instruction_length(self, length: int) -> int:
        return min(length, self.config.qformer_config.max_position_embeddings)


register(InstructBlipForConditionalGeneration)
