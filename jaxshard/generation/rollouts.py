"""Prompts and their completions as a batch of one shape, on the host."""

from typing import Any, NamedTuple

import numpy as np

from jaxshard.core.arrays import as_array
from jaxshard.generation.options import Options
from jaxshard.generation.prompts import on_host
from jaxshard.generation.requests import Request
from jaxshard.generation.searches import Rows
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
    sampling_log_probs: np.ndarray | None  # after the temperature and the filters, if it sampled
    ended: np.ndarray  # [rows]: by an end token or a stop string, and not for want of room
    other_inputs: dict[str, Any]  # such as `pixel_values` and `decoder_input_ids`

    @property
    def batch(self) -> dict[str, Any]:
        """The arguments with which the model scores these completions."""
        names = ("input_ids", "attention_mask", "labels")
        return {name: getattr(self, name) for name in names} | self.other_inputs


def check_rollout(request: Request, length: Any, new_tokens: int, positions: int | None) -> None:
    """`positions` is the size of the model's position table, if it has one."""
    if isinstance(length, bool) or not isinstance(length, int | np.integer):
        raise ValueError(f"rollout_length={length!r:.80} must be a whole number.")
    if request.given_ids is None:
        raise ValueError("A rollout holds its prompts' ids. Pass input_ids, and no inputs_embeds.")
    longest = int(_as_given(request.kept, request).sum(1).max())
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


def rollout_of(
    request: Request, rows: Rows, options: Options, length: int, vocab_size: int, inputs: Any
) -> Rollout:
    """`inputs` are those that only this kind of model took, for each prompt."""

    def repeated(array: Any) -> np.ndarray:
        return np.repeat(array, options.num_return_sequences, 0)

    def placed(values: Any, where: np.ndarray, filler: Any) -> np.ndarray:
        result = np.full(where.shape, filler, values.dtype)
        result[where] = values
        return result

    def by_token(values: Any, filler: int) -> Any:
        if values is None:
            return None
        return placed(values[np.arange(values.shape[1]) < counts], completion, filler)

    padding = options.filler if 0 <= options.filler < vocab_size else 0  # the model must read it
    places, counts = np.arange(length), rows.lengths[:, None]
    kept = repeated(_as_given(request.kept, request))
    real = repeated(_as_given((request.source or request.prompts).key_mask, request))
    starts = kept.sum(1, keepdims=True)
    ids = placed(repeated(request.given_ids)[kept].astype(np.int32), places < starts, padding)
    mask = placed(real[kept], places < starts, False)
    other = {
        name: value if np.isscalar(value) else repeated(as_array(on_host(value), name))
        for name, value in inputs.items()
        if value is not None and value is not False
    }
    if request.source is not None:  # a decoder's labels lie one place before the same inputs
        starts = request.prefix.shape[1] - 1
    completion = (starts <= places) & (places < starts + counts)
    if request.source is None:
        ids, mask = np.where(completion, by_token(rows.tokens, 0), ids), mask | completion
    else:
        fed = np.hstack([repeated(request.prefix), by_token(rows.tokens, padding)[:, starts:-1]])
        other["decoder_input_ids"] = fed.astype(np.int32)
    return Rollout(
        ids,
        mask.astype(np.int32),
        by_token(rows.tokens, IGNORED),
        completion,
        by_token(rows.log_probs, 0),
        by_token(rows.sampling_log_probs, 0),
        rows.ended,
        other,
    )


def _as_given(mask: np.ndarray, request: Request) -> np.ndarray:
    """For the ids as they were given: a model may have put room for an image in front of them."""
    return mask[:, -request.given_ids.shape[1] :]
