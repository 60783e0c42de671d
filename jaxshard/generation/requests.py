"""What each kind of model continues: a text, the answer to a source, or an image's prompt."""

from typing import Any, NamedTuple

import numpy as np

from jaxshard.generation.options import Options
from jaxshard.generation.prompts import checked_prompts, on_host
from jaxshard.models.blip2 import Blip2Model
from jaxshard.models.blip2.queried import IMAGE_ARGUMENTS
from jaxshard.models.language_head import LanguageHead
from jaxshard.models.t5 import T5ForConditionalGeneration
from jaxshard.models.t5.inputs import start_token
from jaxshard.models.text_inputs import TextInputs
from jaxshard.trees import jit_arrays


class Request(NamedTuple):
    prompts: TextInputs  # what the decoder continues
    prefix: np.ndarray  # what each row of the result starts with
    source: TextInputs | None = None  # what an encoder reads


def language_model_of(model: Any) -> Any:
    inner = model.language_model if isinstance(model, Blip2Model) else model
    if not isinstance(inner, LanguageHead):
        raise ValueError(f"{type(model).__name__} cannot generate. Load a language model's class.")
    return inner


def take_inputs(model: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Takes the arguments that only this kind of model has out of the options."""
    names = IMAGE_ARGUMENTS * isinstance(model, Blip2Model)
    names += ("decoder_input_ids",) * isinstance(
        language_model_of(model), T5ForConditionalGeneration
    )
    return {name: options.pop(name) for name in names if name in options}


def request_for(
    model: Any, options: Options, ids: Any, mask: Any, embeds: Any, **more: Any
) -> Request:
    language_model, begun = language_model_of(model), more.pop("decoder_input_ids", None)
    if isinstance(model, Blip2Model):
        if embeds is not None:
            raise ValueError("BLIP-2 takes input_ids. Give inputs_embeds to model.language_model.")
        prompts, prefix = _with_images(model, on_host(ids), on_host(mask), more)
    else:
        prompts = checked_prompts(model.config, options, ids, mask, embeds)
        prefix = np.zeros((prompts.shape[0], 0), np.int32) if ids is None else prompts.input_ids
    if not isinstance(language_model, T5ForConditionalGeneration):
        return Request(prompts, prefix)
    starts = _decoder_starts(language_model.config, options, begun, prompts.shape[0])
    return Request(starts, starts.input_ids, prompts)


def _decoder_starts(config: Any, options: Options, begun: Any, rows: int) -> TextInputs:
    token = options.decoder_start_token_id
    start = np.full((rows, 1), start_token(config) if token is None else token, np.int32)
    if begun is None:
        return checked_prompts(config, options, start, np.ones_like(start), None)
    ids = checked_prompts(config, Options(), begun, None, None).input_ids
    if len(ids) != rows:
        raise ValueError(f"decoder_input_ids has {len(ids)} rows, but the input has {rows}.")
    ids = ids if (ids[:, :1] == start).any() else np.hstack([start, ids])
    return TextInputs(ids, key_mask=np.ones(ids.shape, bool))


def _with_images(model: Blip2Model, ids: Any, mask: Any, more: Any) -> tuple[TextInputs, Any]:
    images, config = model.prepare_images(more, ()), model.config
    if ids is None:
        text, token = config.text_config, config.image_token_index
        first = getattr(text, "bos_token_id", None)
        placeholders = [] if token is None else [token] * config.num_query_tokens
        row = [*placeholders, np.ravel(text.eos_token_id)[0] if first is None else first]
        ids = np.tile(row, (len(images.images), 1))
    prompt = model.prompt_for(images, {"input_ids": ids, "attention_mask": mask})
    tokens = TextInputs(prompt.ids, key_mask=prompt.mask)
    embeddings = on_host(_embedded(model, images, tokens, prompt.is_query))
    # The ids serve the repetition penalty. A query that had no placeholder counts as no token.
    stand_in = config.image_token_index if prompt.had_placeholders else np.iinfo(np.int32).max
    seen = np.where(prompt.is_query, stand_in, prompt.ids).astype(np.int32)
    return TextInputs(seen, embeddings, key_mask=prompt.mask), np.asarray(ids, np.int32)


@jit_arrays
def _embedded(model: Blip2Model, images: Any, tokens: TextInputs, is_query: Any) -> Any:
    return model.embed_prompt(tokens, is_query, model.look(images)[1]).inputs_embeds
