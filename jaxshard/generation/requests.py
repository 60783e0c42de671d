"""What each kind of model continues: a text, the answer to a source, or an image's prompt."""

from typing import Any, NamedTuple

import numpy as np

from jaxshard.generation.options import Options
from jaxshard.generation.prompts import checked_prompts, on_host, with_gaps
from jaxshard.models.base import PretrainedModel
from jaxshard.models.language_head import LanguageHead
from jaxshard.models.text_inputs import TextInputs


class Request(NamedTuple):
    prompts: TextInputs  # what the decoder continues
    prefix: np.ndarray  # what each row of the result starts with
    source: TextInputs | None  # what an encoder reads
    given_ids: Any  # the prompts as a call of the model takes them; None if they came embedded
    kept: np.ndarray  # the places of the source, or else of the prompts, that count as positions


def language_model_of(model: Any) -> Any:
    inner = model.text_part() if isinstance(model, PretrainedModel) else None
    if not isinstance(inner, LanguageHead):
        raise ValueError(f"{type(model).__name__} cannot generate. Load a language model's class.")
    return inner


def take_inputs(model: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Takes the arguments that only this kind of model has out of the options."""
    names = (*language_model_of(model).generation_inputs, *model.generation_inputs)
    return {name: options.pop(name) for name in names if name in options}


def request_for(
    model: Any, options: Options, ids: Any, mask: Any, embeds: Any, **more: Any
) -> Request:
    language_model, begun = language_model_of(model), more.pop("decoder_input_ids", None)
    if language_model is not model:
        if embeds is not None:
            raise ValueError(
                f"{type(model).__name__} takes input_ids. Give inputs_embeds to "
                "model.language_model."
            )
        prompts, prefix = model.generation_prompt(on_host(ids), on_host(mask), **more)
        prompts = prompts._replace(inputs_embeds=on_host(prompts.inputs_embeds))
    else:
        prompts = checked_prompts(model.config, options, ids, mask, embeds)
        prefix = np.zeros((prompts.shape[0], 0), np.int32) if ids is None else prompts.input_ids
    given_ids = prefix if embeds is None else None
    if not language_model.reads_source:
        return Request(prompts, prefix, None, given_ids, prompts.key_mask)
    starts = _decoder_starts(language_model, options, begun, prompts.shape[0])
    # As in a call: an encoder counts a gap as distance, but not one between an image and its text.
    kept = with_gaps(prompts.key_mask) if language_model is model else prompts.key_mask
    return Request(starts, starts.input_ids, prompts, given_ids, kept)


def _decoder_starts(model: Any, options: Options, begun: Any, rows: int) -> TextInputs:
    config, token = model.config, options.decoder_start_token_id
    start = np.full((rows, 1), model.start_token() if token is None else token, np.int32)
    if begun is None:
        return checked_prompts(config, options, start, np.ones_like(start), None)
    ids = checked_prompts(config, Options(), begun, None, None).input_ids
    if len(ids) != rows:
        raise ValueError(f"decoder_input_ids has {len(ids)} rows, but the input has {rows}.")
    ids = ids if (ids[:, :1] == start).any() else np.hstack([start, ids])
    return TextInputs(ids, key_mask=np.ones(ids.shape, bool))
