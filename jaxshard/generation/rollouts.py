"""Rollouts: prompts and their completions as a training batch of a fixed shape, on the host."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, PyTree

from jaxshard.core.arrays import as_array
from jaxshard.generation.options import Options
from jaxshard.generation.requests import Request, on_host
from jaxshard.generation.search import Completions
from jaxshard.layers.embedding import IGNORED


class Rollout(NamedTuple):
    """What `generate` returns with `rollout_length`. A prompt's rows are adjacent.

    The arrays are `[rows, rollout_length]`, but for `ended`. A row is its prompt's real tokens, its
    completion, then padding. For an encoder and a decoder, `input_ids` and `attention_mask` hold
    the prompt alone, and the others follow the decoder.
    """

    input_ids: np.ndarray
    attention_mask: np.ndarray
    labels: np.ndarray  # the completion, with its end token; -100 elsewhere
    completion_mask: np.ndarray
    log_probs: np.ndarray  # the model's own, placed like `token_log_probs`; 0 elsewhere
    sampling_log_probs: np.ndarray | None  # after the logits processors, if it sampled
    ended: np.ndarray  # [rows]: by an end token or a stop string, and not for want of room
    other_inputs: dict[str, PyTree]  # such as `pixel_values` and `decoder_input_ids`

    @property
    def batch(self) -> dict[str, PyTree]:
        """The arguments with which the model scores these completions."""
        names = ("input_ids", "attention_mask", "labels")
        return {name: getattr(self, name) for name in names} | self.other_inputs


def check_rollout(request: Request, length: int, new_tokens: int, positions: int | None) -> None:
    """Raises if a rollout could not fit `length`, or the model's table of `positions`, if any."""
    if isinstance(length, bool) or not isinstance(length, int | np.integer):
        raise ValueError(f"rollout_length={length!r:.80} must be a whole number.")
    if request.input_ids is None:
        raise ValueError("A rollout holds its prompts' ids. Pass input_ids, and no inputs_embeds.")
    longest = int(request.has_position[:, -request.input_ids.shape[1] :].sum(1).max())
    needed = longest + new_tokens
    if request.source is not None:
        needed = max(longest, request.prefix.shape[1] - 1 + new_tokens)
    if needed > length:
        raise ValueError(
            f"A prompt of {longest} tokens and {new_tokens} new ones need rollout_length={needed}, "
            f"but it is {length}. Raise it, lower max_new_tokens, or shorten the prompt."
        )
    if positions is not None and length > positions:
        raise ValueError(
            f"The model has {positions} positions, so it could not score rollout_length={length}. "
            "Lower it."
        )


def make_rollout(
    request: Request,
    completions: Completions,
    options: Options,
    length: int,
    vocab_size: int,
    model_inputs: dict[str, PyTree],
) -> Rollout:
    """`model_inputs`, such as `pixel_values`, have a row for each prompt."""
    assert request.input_ids is not None  # by `check_rollout`

    def repeated(array: np.ndarray) -> np.ndarray:
        return np.repeat(array, options.num_return_sequences, 0)

    def scatter(values: Array | np.ndarray, where: np.ndarray, fill: int) -> np.ndarray:
        result = np.full(where.shape, fill, values.dtype)
        result[where] = values
        return result

    def at_completion(values: Array, fill: int) -> np.ndarray:
        return scatter(values[np.arange(values.shape[1]) < counts], completion, fill)

    padding = options.pad_token if 0 <= options.pad_token < vocab_size else 0  # a valid id
    columns, counts = np.arange(length), np.asarray(completions.lengths)[:, None]
    given = slice(-request.input_ids.shape[1], None)  # a model may put an image's tokens in front
    kept = repeated(request.has_position[:, given])
    real = repeated((request.source or request.prompts).key_mask[:, given])
    starts = kept.sum(1, keepdims=True)
    ids = scatter(repeated(request.input_ids)[kept].astype(np.int32), columns < starts, padding)
    mask = scatter(real[kept], columns < starts, False)
    other = {
        name: value if np.isscalar(value) else repeated(as_array(on_host(value), name))
        for name, value in model_inputs.items()
        if value is not None and value is not False
    }
    if request.source is not None:  # a decoder's labels lie one place before the same inputs
        starts = request.prefix.shape[1] - 1
    completion = (starts <= columns) & (columns < starts + counts)
    tokens = at_completion(completions.tokens, padding)
    if request.source is None:
        ids, mask = np.where(completion, tokens, ids), mask | completion
    else:
        decoder_ids = np.hstack([repeated(request.prefix), tokens[:, starts:-1]])
        other["decoder_input_ids"] = decoder_ids.astype(np.int32)
    sampled = completions.sampling_log_probs
    return Rollout(
        ids,
        mask.astype(np.int32),
        at_completion(completions.tokens, IGNORED),
        completion,
        at_completion(completions.log_probs, 0),
        None if sampled is None else at_completion(sampled, 0),
        np.asarray(completions.ended),
        other,
    )
