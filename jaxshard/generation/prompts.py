"""Bringing prompts to one of a few shapes, on the host."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxshard.core.annotations import Config
from jaxshard.core.padding import round_up
from jaxshard.core.trees import is_traced
from jaxshard.generation.options import Options
from jaxshard.kernels.attention.front import as_keep_mask
from jaxshard.models.text_inputs import TextInputs, checked_tokens, per_token

_SMALLEST_BUCKET, _LARGEST_STEP = 16, 512
ANY = -1  # in front of a pattern that is shorter than its table; it matches anything


def bucket(length: int) -> int:
    """The next power of two, and for long inputs the next multiple of 512."""
    return min(max(_SMALLEST_BUCKET, power_of_two(length)), round_up(length, _LARGEST_STEP))


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def row_bucket(rows: int, shards: int) -> int:
    """The next of 1, 2, 4, 8, 12, 16, 24, 32, 48 and so on, for each shard if there are enough.

    The steps are finer than a length's, because an added row costs as much as a real one.
    """
    if rows >= shards > 1:
        return shards * row_bucket(-(-rows // shards), 1)
    size = power_of_two(rows)
    return size if size <= 8 else round_up(rows, size // 4)


def with_rows(tree: Any, rows: int) -> Any:
    """Repeats the last row of each array until there are `rows`."""
    return jax.tree.map(lambda array: array[np.minimum(np.arange(rows), len(array) - 1)], tree)


def right_aligned(patterns: list[list[int]]) -> np.ndarray:
    """A table with a bucket's rows and columns."""
    length = bucket(max(map(len, patterns)))
    table = np.array([[ANY] * (length - len(each)) + each for each in patterns], np.int32)
    return with_rows(table, power_of_two(len(table)))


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


def with_gaps(real: np.ndarray) -> np.ndarray:
    """True from each row's first real token to its last."""
    return (real.cumsum(1) > 0) & (real[:, ::-1].cumsum(1)[:, ::-1] > 0)


def left_padded(prompts: TextInputs, kept: np.ndarray | None = None) -> TextInputs:
    """Each row's real tokens, or those that are `kept`, at the end of a bucket."""
    kept = prompts.key_mask if kept is None else kept
    lengths = kept.sum(1, keepdims=True)
    size = bucket(int(lengths.max()))
    filled = np.arange(size) >= size - lengths

    def moved(array: np.ndarray) -> np.ndarray:
        result = np.zeros((*filled.shape, *array.shape[2:]), array.dtype)
        result[filled] = array[kept]
        return result

    ids, embeds = jax.tree.map(moved, (prompts.input_ids, prompts.inputs_embeds))
    return TextInputs(ids, embeds, key_mask=moved(prompts.key_mask))
