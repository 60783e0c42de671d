"""BLIP-2 with no language model: the Q-Former scores texts against images."""

import functools
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp

from jaxshard.core.annotations import Config
from jaxshard.layers import Embedding, Linear, VocabParallelEmbedding, dropout
from jaxshard.layers.base import Normal
from jaxshard.layers.contract import Sums
from jaxshard.layers.embedding import checked_ids
from jaxshard.layers.outputs import Output, with_sums
from jaxshard.models.base import ModelOptions, switch
from jaxshard.models.blip2.base import Blip2Base
from jaxshard.models.blip2.prompts import checked_prompt
from jaxshard.models.blip2.qformer import QFormerInputs
from jaxshard.models.blip2.table import BUFFERS, FLOAT32_PARTS, RETRIEVAL
from jaxshard.models.blip2.vision import VisionInputs
from jaxshard.models.naming import label_weights
from jaxshard.models.outputs import PooledOutput

_ARGUMENTS = ("input_ids", "attention_mask", "image_placeholders", "use_image_text_matching_head")


class MatchingOutput(Output):
    logits_per_image: jax.Array
    logits_per_text: jax.Array
    text_embeds: jax.Array
    image_embeds: jax.Array
    text_model_output: PooledOutput
    vision_model_output: PooledOutput
    sums: Sums | None = None


class RetrievalInputs(NamedTuple):
    images: VisionInputs
    ids: jax.Array
    mask: jax.Array
    positions: jax.Array
    matching: bool


class Blip2ForImageTextRetrieval(Blip2Base):
    """Scores every image against every text, by the cosine of its best query.

    With `use_image_text_matching_head=True` the Q-Former reads image `i` together with text `i`,
    and `logits_per_image` is `[pairs, 2]`: no match, and match.
    """

    table, unused, float32_parts = RETRIEVAL, BUFFERS, FLOAT32_PARTS
    whole_batch_loss, text_config_name = {}, "qformer_config"

    def __init__(self, config: Config, **options: Unpack[ModelOptions]) -> None:
        super().__init__(config, **options)
        text, shared = config.qformer_config, self.options(options["rngs"])
        if not text.use_qformer_text_input:
            raise ValueError(
                "Retrieval needs a Q-Former that reads text (use_qformer_text_input=True), as in "
                "Salesforce/blip2-itm-vit-g."
            )
        width, init = text.hidden_size, Normal(config.initializer_range)
        self.token_embedding = VocabParallelEmbedding(
            text.vocab_size,
            width,
            vocab_multiple=self.vocab_multiple,
            padding_idx=text.pad_token_id,
            embedding_init=init,
            **shared,
        )
        self.position_embedding = Embedding(
            text.max_position_embeddings, width, embedding_init=init, **shared
        )
        head = functools.partial(Linear, width, kernel_init=init, **shared)
        self.vision_projection = head(config.image_text_hidden_size)
        self.text_projection = head(config.image_text_hidden_size)
        self.matching_head = head(2)
        label_weights(self, self.table)

    def prepare(self, **arguments: Any) -> RetrievalInputs:
        images = self.prepare_images(arguments, _ARGUMENTS).vision
        *given, matching = map(arguments.get, _ARGUMENTS)
        prompt = checked_prompt(self.config, self.token_embedding.num_embeddings, *given)
        matching = switch(matching, _ARGUMENTS[-1])
        if matching and len(prompt.ids) != len(images.images):
            raise ValueError(
                f"The matching head scores pairs, but got {len(images.images)} images and "
                f"{len(prompt.ids)} texts. Repeat the images or the texts."
            )
        queries = self.config.num_query_tokens
        length = prompt.ids.shape[1] - queries * bool(prompt.had_placeholders)
        limit = self.position_embedding.num_embeddings
        if not 0 < length <= limit + queries * (prompt.had_placeholders is None):
            raise ValueError(f"The text has {length} tokens, but must have from 1 to {limit}.")
        ids, mask = (a[:, :length] for a in _text_first(prompt.ids, prompt.mask, prompt.is_query))
        # Under jit, masked placeholders may reach beyond the table.
        index = jnp.arange(length)[None]
        positions = jnp.where(~mask & (index >= limit), 0, index)
        positions = checked_ids(positions, limit, "The text's length", "the position table")
        return RetrievalInputs(images, ids, mask, positions, matching)

    def run(self, inputs: RetrievalInputs) -> MatchingOutput:
        vision, wanted = self.vision_model.run(inputs.images), inputs.images.wanted
        query_inputs = self.qformer_inputs(vision.last_hidden_state, wanted)
        words = self.token_embedding(inputs.ids) + self.position_embedding(inputs.positions)
        qformer = dropout.forked(self.qformer)
        query_sums = None
        if inputs.matching:
            text = qformer.run(query_inputs.followed_by(words, inputs.mask))
            text_embeds, image_embeds = text.last_hidden_state, vision.last_hidden_state
            logits = self.matching_head(text_embeds[:, : query_inputs.queries]).mean(1)
        else:
            queries = qformer.run(query_inputs)
            query_sums = queries.sums
            image_embeds = _normalized(self.vision_projection(queries.last_hidden_state))
            text = qformer.run(QFormerInputs(words, 0, wanted, inputs.mask))
            text_embeds = _normalized(self.text_projection(text.pooler_output))
            logits = jnp.einsum("iqe,te->iqt", image_embeds, text_embeds).max(1)
        output = MatchingOutput(
            logits_per_image=logits,
            logits_per_text=logits.T,
            text_embeds=text_embeds,
            image_embeds=image_embeds,
            text_model_output=text,
            vision_model_output=vision,
        )
        return with_sums(output, vision.sums, query_sums, text.sums)


@jax.jit
def _text_first(
    ids: jax.Array, mask: jax.Array, is_query: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Moves padding and placeholders behind the text."""
    order = jnp.argsort(2 * is_query + ~mask, axis=1, stable=True)
    return jnp.take_along_axis(ids, order, 1), jnp.take_along_axis(mask & ~is_query, order, 1)


def _normalized(embeddings: jax.Array) -> jax.Array:
    wide = embeddings.astype(jnp.float32)
    return wide / jnp.maximum(jnp.linalg.norm(wide, axis=-1, keepdims=True), 1e-12)
