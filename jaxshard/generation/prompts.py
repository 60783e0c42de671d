"""Bringing prompts to one of a few shapes, on the host."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxshard.annotations import Config
from jaxshard.attention.front import as_keep_mask
from jaxshard.generation.options import Options
from jaxshard.models.text_inputs import TextInputs, checked_tokens, per_token
from jaxshard.padding import round_up
from jaxshard.trees import is_traced

_SMALLEST_BUCKET, _LARGEST_STEP = 16, 512


def bucket(length: int) -> int:
    """The next power of two, and for long inputs the next multiple of 512."""
    return min(
        max(_SMALLEST_BUCKET, 1 << (length - 1).bit_length()), round_up(length, _LARGEST_STEP)
    )


def on_host(value: Any) -> Any:
    if is_traced(value):
        raise ValueError(
            "generate compiles its own loop, and cannot run under jit. Call it outside."
        )
    if isinstance(value, jax.Array):
        gather = not value.is_fully_addressable
        return multihost_utils.process_allgather(value, tiled=True) if gather else np.asarray(value)
    return value


def checked_prompts(
    config: Config, options: Options, input_ids: Any, attention_mask: Any, inputs_embeds: Any
) -> TextInputs:
    """The prompts as they were given, in NumPy, each with at least one real token."""
    prompts = checked_tokens(config, on_host(input_ids), on_host(inputs_embeds))
    real = np.ones(prompts.shape, bool)
    if attention_mask is not None:
        real = as_keep_mask(
            per_token(on_host(attention_mask), "attention_mask", prompts.shape), "attention_mask"
        )
    elif input_ids is not None and options.pad_token_id not in (None, *options.end_tokens):
        real = prompts.input_ids != options.pad_token_id  # as transformers infers it
    if not real.any(1).all():
        raise ValueError(
            f"Prompt {real.any(1).argmin()} is empty: its mask hides every token. Give it at least "
            "one, such as the tokenizer's start token."
        )
    return prompts._replace(key_mask=real)


def left_padded(prompts: TextInputs) -> TextInputs:
    """Each row's real tokens at the end of a bucket."""
    lengths = prompts.key_mask.sum(1, keepdims=True)
    size = bucket(int(lengths.max()))
    real = np.arange(size) >= size - lengths

    def moved(array: np.ndarray) -> np.ndarray:
        result = np.zeros((*real.shape, *array.shape[2:]), array.dtype)
        result[real] = array[prompts.key_mask]
        return result

    ids, embeds = jax.tree.map(moved, (prompts.input_ids, prompts.inputs_embeds))
    return TextInputs(ids, embeds, key_mask=real)
