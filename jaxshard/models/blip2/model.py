"""BLIP-2 with a language model, which reads the Q-Former's queries as part of its prompt."""

from typing import Any, ClassVar, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jaxshard.core.annotations import Config, PixelsLike
from jaxshard.layers import ColumnParallelLinear, VocabParallelEmbedding
from jaxshard.layers.base import Normal
from jaxshard.layers.contract import Sums
from jaxshard.layers.outputs import Output, with_sums
from jaxshard.layers.positions import positions_from
from jaxshard.layers.programs import jit_recent
from jaxshard.losses.predictions import ScoredOutput
from jaxshard.models import opt, qwen2, t5
from jaxshard.models.base import ModelOptions
from jaxshard.models.blip2 import table
from jaxshard.models.blip2.prompts import (
    Prompt,
    checked_labels,
    checked_prompt,
    whole_labels,
    with_queries,
)
from jaxshard.models.blip2.queried import IMAGE_ARGUMENTS, Pictured, QueriedImages
from jaxshard.models.naming import label_weights, nested
from jaxshard.models.outputs import BaseModelOutput, Layers, PooledOutput
from jaxshard.models.samples import Sampler
from jaxshard.models.text_inputs import TextInputs, checked_tokens, per_token

_LANGUAGE_MODELS: dict[str, Any] = {
    "opt": opt.OPTForCausalLM,
    "t5": t5.T5ForConditionalGeneration,
    "qwen2": qwen2.Qwen2ForCausalLM,
    "llama": qwen2.LlamaForCausalLM,
}
_INSIDE = "language_model."
_PROMPT_ARGUMENTS = ("input_ids", "attention_mask", "image_placeholders")
_DECODER_ARGUMENTS = ("decoder_input_ids", "decoder_attention_mask")
_LOSS_FIELDS = ("loss", "loss_sum", "loss_count", "token_log_probs", "predictions")


class Blip2Output(ScoredOutput):
    """With labels, `logits` are computed only if they are read."""

    loss: Any = None
    logits: Any
    vision_outputs: PooledOutput
    qformer_outputs: PooledOutput
    language_model_outputs: Any
    loss_sum: Any = None
    loss_count: Any = None
    token_log_probs: Any = None
    sums: Sums | None = None


class ImageFeatures(Output):
    """The image encoder's output, with the language model's inputs as `pooler_output`."""

    last_hidden_state: jax.Array
    pooler_output: jax.Array
    hidden_states: Layers = None
    attentions: Layers = None
    vision_outputs: PooledOutput
    qformer_outputs: PooledOutput
    sums: Sums | None = None


class _Inputs(NamedTuple):
    images: Pictured
    is_query: Any
    text: Any  # what the language model prepared
    labelled: int | None  # how many of a decoder's last positions were given labels


class Blip2Model(QueriedImages):
    """Images and text through OPT, T5, Qwen2 or Llama.

    Args of a call:
        input_ids: With a placeholder for each query, or with none, and the queries go in front.
        labels: For T5, the answer. For a decoder, the prompt's last tokens, or all of them.
        image_placeholders: Says which kind the prompts are. Under jit, where that cannot be seen,
            it saves the room that is otherwise kept in front.
        **arguments: `inputs_embeds`, `interpolate_pos_encoding`, `output_hidden_states`,
            `output_attentions`; for a decoder, `logits_to_keep`; for T5, `decoder_input_ids` and
            `decoder_attention_mask`.
    """

    unused = tuple(pattern for model in _LANGUAGE_MODELS.values() for pattern in model.unused)
    float32_parts = (*table.FLOAT32_PARTS, *t5.T5ForConditionalGeneration.float32_parts)
    generation_inputs: ClassVar[tuple[str, ...]] = IMAGE_ARGUMENTS

    def __init__(self, config: Config, **options: Unpack[ModelOptions]) -> None:
        super().__init__(config, **options)
        text = config.text_config
        if (kind := type(text).model_type) not in _LANGUAGE_MODELS:
            raise ValueError(
                f"{type(self).__name__} with a {kind!r} language model is not supported. Use a "
                f"text_config of one of these types: {', '.join(_LANGUAGE_MODELS)}."
            )
        self.language_model = _LANGUAGE_MODELS[kind](text, **options)
        self.language_model.name_prefix = _INSIDE
        self.is_encoder_decoder = self.language_model.reads_source
        self.language_projection = ColumnParallelLinear(
            config.qformer_config.hidden_size,
            self.get_input_embeddings().features,
            gather_output=True,
            kernel_init=Normal(config.initializer_range),
            **self.options(options["rngs"]),
        )
        own = table.queried(self.qformer.table) | {"language_projection": "language_projection"}
        label_weights(self, own | nested(self.language_model.table_for(text), _INSIDE, _INSIDE))

    def get_input_embeddings(self) -> VocabParallelEmbedding:
        return self.language_model.get_input_embeddings()

    def get_output_embeddings(self) -> VocabParallelEmbedding:
        return self.language_model.get_output_embeddings()

    def tied_names(self) -> dict[str, str]:
        return {_INSIDE + name: own for name, own in self.language_model.tied_names().items()}

    def get_image_features(self, pixel_values: PixelsLike, **arguments: Any) -> Any:
        """The image encoder's output."""
        return self.vision_model(pixel_values, **arguments)

    def get_text_features(self, *args: Any, **arguments: Any) -> BaseModelOutput:
        """The hidden states of a decoder, or of T5's encoder, for text alone."""
        model = self.language_model
        return (model.encode if self.is_encoder_decoder else model.decoder)(*args, **arguments)

    def prompt_for(self, images: Pictured, arguments: dict[str, Any]) -> Prompt:
        """Takes the prompt's arguments out, and gives the queries their places."""
        given = (arguments.pop(name, None) for name in _PROMPT_ARGUMENTS)
        prompt = checked_prompt(self.config, self.get_input_embeddings().num_embeddings, *given)
        if len(prompt.ids) != images.rows:
            raise ValueError(
                f"Got {images.rows} images and {len(prompt.ids)} prompts. Give each prompt "
                "its own image, repeating one if need be."
            )
        return prompt.with_room_in_front(self.config.num_query_tokens)

    def prepare(self, **arguments: Any) -> _Inputs:
        known = _DECODER_ARGUMENTS if self.is_encoder_decoder else ("logits_to_keep",)
        images = self.prepare_images(
            arguments, (*_PROMPT_ARGUMENTS, "inputs_embeds", "labels", *known)
        )
        embeds = self._given_embeddings(arguments)
        prompt, labelled = self.prompt_for(images, arguments), None
        if embeds is None:
            arguments["input_ids"] = prompt.ids
        else:
            room = prompt.ids.shape[1] - embeds.shape[1]
            arguments["inputs_embeds"] = jnp.pad(embeds, ((0, 0), (room, 0), (0, 0)))
        if not self.is_encoder_decoder:
            # Room that may have gone unused is not shown.
            shown = prompt.ids.shape[1]
            shown -= self.config.num_query_tokens * (prompt.had_placeholders is None)
            if arguments.get("labels") is not None:
                size = self.get_input_embeddings().num_embeddings
                labels = checked_labels(arguments["labels"], size, len(prompt.ids), shown)
                arguments["labels"] = whole_labels(labels, prompt.mask)
                shown = labelled = labels.shape[1]
            arguments["logits_to_keep"] = _kept(arguments.get("logits_to_keep"), shown)
        text = self.language_model.prepare(
            attention_mask=prompt.mask, **images.vision.wanted._asdict(), **arguments
        )
        return _Inputs(images, prompt.is_query, text, labelled)

    def _given_embeddings(self, arguments: dict[str, Any]) -> Any:
        """Takes out `inputs_embeds`. With no ids, placeholders are known by their embedding."""
        if (embeds := arguments.pop("inputs_embeds", None)) is None:
            return None
        embeds = checked_tokens(self.language_model.config, None, embeds).inputs_embeds
        if arguments.get("input_ids") is None:
            ids, token = jnp.indices(embeds.shape[:2])[1] % 2, self.config.image_token_index
            if token is not None:
                placeholder = self.get_input_embeddings()([[token]])
                ids = jnp.where((embeds == placeholder).all(2), token, ids)
            arguments["input_ids"] = ids
        per_token(arguments["input_ids"], "input_ids", embeds.shape[:2])
        return embeds

    def embed_prompt(self, tokens: TextInputs, is_query: Any, qformer: PooledOutput) -> TextInputs:
        """The language model's input, with the queries in it."""
        queries = self.language_projection(self.queries_in(qformer))
        embeddings = with_queries(tokens.embedded(self.get_input_embeddings()), is_query, queries)
        return tokens._replace(inputs_embeds=embeddings)

    def generation_prompt(self, ids: Any, mask: Any, **pictured: Any) -> tuple[TextInputs, Any]:
        """The embedded prompt that the language model continues, and the ids that lead a result."""
        images, text = self.prepare_images(pictured, ()), self.config.text_config
        if ids is None:
            first = getattr(text, "bos_token_id", None)
            row = [*self.placeholders(), np.ravel(text.eos_token_id)[0] if first is None else first]
            ids = np.tile(row, (images.rows, 1))
        prompt = self.prompt_for(images, {"input_ids": ids, "attention_mask": mask})
        tokens = TextInputs(prompt.ids, key_mask=prompt.mask)
        embeddings = _embedded(self, images, tokens, prompt.is_query)
        # The ids serve the repetition penalty. A query that had no placeholder counts as no token.
        stand_in = self.placeholders()[0] if prompt.had_placeholders else np.iinfo(np.int32).max
        seen = np.where(prompt.is_query, stand_in, prompt.ids).astype(np.int32)
        return TextInputs(seen, embeddings, key_mask=prompt.mask), np.asarray(ids, np.int32)

    def sample_row(self, draw: Sampler) -> dict[str, np.ndarray]:
        row = super().sample_row(draw)
        return row | {"labels": row["input_ids"][-draw.length :]}

    def runs_in_parts(self, inputs: _Inputs) -> bool:
        return True

    def run(self, inputs: _Inputs) -> Blip2Output:
        (vision, qformer), text = self.look(inputs.images), inputs.text
        if self.is_encoder_decoder:
            source = self.embed_prompt(text.source, inputs.is_query, qformer)
            # Row by row, because padding may lie between the image and the text.
            positions = positions_from(source.shape[1], source.key_mask, None)
            text = text._replace(source=source._replace(position_ids=positions))
        else:
            text = self.embed_prompt(text, inputs.is_query, qformer)
        output = self.language_model.execute(text)
        loss = {name: vars(output)[name] for name in _LOSS_FIELDS}
        vars(output).update(dict.fromkeys(_LOSS_FIELDS))
        if (labelled := inputs.labelled) is not None:
            last = loss["predictions"].rearranged(lambda values: values[:, -labelled:])
            loss |= {"predictions": last, "token_log_probs": last.token_log_probs}
        whole = Blip2Output(
            logits=vars(output)["logits"],
            vision_outputs=vision,
            qformer_outputs=qformer,
            language_model_outputs=output,
            sums=output.sums,
            **loss,
        )
        return with_sums(whole, vision.sums, qformer.sums)


@jit_recent
def _embedded(model: Blip2Model, images: Pictured, tokens: TextInputs, is_query: Any) -> Any:
    return model.embed_prompt(tokens, is_query, model.look(images)[1]).inputs_embeds


def _kept(logits_to_keep: Any, shown: int) -> int:
    if not isinstance(count := 0 if logits_to_keep is None else logits_to_keep, int) or count < 0:
        raise ValueError(
            "With images, logits_to_keep is the number of last positions, or 0 for all."
        )
    return min(count or shown, shown)


class Blip2ForConditionalGeneration(Blip2Model):
    """`Blip2Model` under the name that captioning and question-answering checkpoints carry."""

    def get_image_features(self, pixel_values: PixelsLike, **arguments: Any) -> ImageFeatures:
        """`pooler_output` is what the language model reads in place of each image."""
        with self.start_call() as watch:
            images = self.prepare_images({"pixel_values": pixel_values, **arguments}, ())
        vision, qformer = self.look(images)
        fields = dict(vision.items())
        fields["pooler_output"] = self.language_projection(self.queries_in(qformer))
        features = ImageFeatures(**fields, vision_outputs=vision, qformer_outputs=qformer)
        return watch.nan_if_bad(features)
