"""Checking prompts, and padding them to one of a few shapes so that few programs compile."""

from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxshard.core.annotations import Config, EmbedsLike, IdsLike, MaskLike
from jaxshard.core.padding import round_up
from jaxshard.core.trees import is_traced
from jaxshard.generation.options import Options
from jaxshard.kernels.attention.flash import as_keep_mask
from jaxshard.models.text_inputs import TextInputs, checked_tokens, per_token

T = TypeVar("T")
_SMALLEST_BUCKET, _LARGEST_STEP = 16, 512


def bucket(length: int) -> int:
    """Rounds a length up to a power of two, or for long inputs to a multiple of 512."""
    return min(max(_SMALLEST_BUCKET, power_of_two(length)), round_up(length, _LARGEST_STEP))


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def row_bucket(rows: int, shards: int) -> int:
    """Rounds up to 1, 2, 4, 8, 12, 16, 24, 32, 48 and so on, for each shard if there are enough.

    The steps are finer than a length's, because an added row costs as much as a real one.
    """
    if rows >= shards > 1:
        return shards * row_bucket(-(-rows // shards), 1)
    size = power_of_two(rows)
    return size if size <= 8 else round_up(rows, size // 4)


def pad_rows(tree: T, rows: int) -> T:
    """Repeats the last row of each array until there are `rows`."""
    return jax.tree.map(lambda array: array[np.minimum(np.arange(rows), len(array) - 1)], tree)


def on_host(value: object) -> Any:
    """A JAX array as NumPy, gathered from all processes. Any other value stays as it is."""
    if is_traced(value):
        raise ValueError(
            "generate compiles its own loop, and cannot run under jit. Call it outside."
        )
    if isinstance(value, jax.Array):
        gather = not value.is_fully_addressable
        return multihost_utils.process_allgather(value, tiled=True) if gather else np.asarray(value)
    return value


def checked_prompts(
    config: Config,
    options: Options,
    input_ids: IdsLike | None,
    attention_mask: MaskLike | None = None,
    inputs_embeds: EmbedsLike | None = None,
) -> TextInputs:
    """The prompts in NumPy, with a `key_mask`. Raises if one has no real token."""
    prompts = checked_tokens(config, on_host(input_ids), on_host(inputs_embeds))
    real = np.ones(prompts.shape, bool)
    if attention_mask is not None:
        mask = per_token(on_host(attention_mask), "attention_mask", prompts.shape)
        real = as_keep_mask(mask, "attention_mask")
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
    """Pads each row's real tokens, or those that `kept` marks, on the left to a bucket."""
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
