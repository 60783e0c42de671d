"""What the two searches, sampling and beam search, share.

A search is a pytree of settings whose methods work on a state of its own, and never see the model.
Only `result` runs on the host. Prompts after the first `real_prompts` pad the batch, and count as
ended.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from jaxshard.generation.logits_processors.chain import LogitsProcessors
from jaxshard.generation.logits_processors.history import History, Scores
from jaxshard.generation.logits_processors.stop_strings import StopStrings


class Completions(NamedTuple):
    """The new tokens of each row, or of each prompt's beams, in buffers of a fixed length."""

    tokens: Int[Array, "*rows max_new_tokens"]
    log_probs: Float[Array, "*rows max_new_tokens"]  # the model's own
    lengths: Int[Array, "*rows"]
    ended: Bool[Array, "*rows"]  # by an end token or a stop string
    sampling_log_probs: Float[Array, "*rows max_new_tokens"] | None = None  # after the processors

    @classmethod
    def empty(cls, shape: tuple[int, ...], max_new_tokens: int, pad_token: ArrayLike) -> Self:
        tokens = jnp.full((*shape, max_new_tokens), pad_token, jnp.int32)
        log_probs, lengths = jnp.zeros(tokens.shape, jnp.float32), jnp.zeros(shape, jnp.int32)
        return cls(tokens, log_probs, lengths, jnp.zeros(shape, bool))

    def appended(self, step: Array, tokens: Array, log_probs: Array) -> Self:
        return self._replace(
            tokens=self.tokens.at[..., step].set(tokens),
            log_probs=self.log_probs.at[..., step].set(log_probs),
            lengths=self.lengths + 1,
        )


class Constraints(NamedTuple):
    """A call's logits processors and stopping criteria, bound to its prompts."""

    processors: LogitsProcessors
    stop_strings: StopStrings | None = None
    prompt_ids: np.ndarray | None = None  # padded like a history; None if nothing reads one

    def scores(self, logits: Scores, seen: Array | None, tokens: Array, step: Array) -> Scores:
        """Processes the logits that follow the first `step` of `Completions.tokens`."""
        return self.processors(logits, seen, step, self._history(tokens, step, logits.shape[1]))

    def ends(self, newest: Array, tokens: Array, step: Array, vocab_size: int) -> Array:
        """Whether `newest`, at `step` in `tokens`, is an end token or completes a stop string."""
        ends = self.processors.is_end(newest)
        if self.stop_strings is None:
            return ends
        history = self._history(tokens, step + 1, vocab_size)
        assert history is not None
        return ends | self.stop_strings(history).reshape(newest.shape)

    def _history(self, tokens: Array, count: Array, vocab_size: int) -> History | None:
        """Each row's prompt, then its first `count` new tokens."""
        if self.prompt_ids is None:
            return None
        tokens = tokens.reshape(-1, tokens.shape[-1])
        prompts = jnp.repeat(self.prompt_ids, len(tokens) // len(self.prompt_ids), 0)
        whole = jnp.hstack([jnp.full_like(tokens, vocab_size), prompts, tokens])
        return jax.lax.dynamic_slice_in_dim(whole, count, whole.shape[1] - tokens.shape[1], 1)


class Choice(NamedTuple):
    """One step of a search."""

    state: PyTree
    tokens: Int[Array, " rows"]  # to feed to the model next
    cache_rows: Int[Array, " rows"] | None  # the row that each continues, if beams have moved
    stuck: Bool[Array, ""]  # the processors left some row no token to choose


def mark_seen(seen: Array | None, tokens: Array) -> Array | None:
    """Adds tokens to the `[rows, vocabulary]` mask that the repetition penalty reads, if any."""
    return seen if seen is None else seen | (tokens[:, None] == jnp.arange(seen.shape[1])[None])
