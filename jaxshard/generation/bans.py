"""Tokens that may not come next.

`history` is `[rows, length]`, with each row's newest token last. In front of its first token stands
the vocabulary's size, an id that a scatter drops.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxshard.generation.options import Options
from jaxshard.generation.prompts import ANY, right_aligned


class Bans(NamedTuple):
    """Each is None or 0 when off. Other tokens or words of a like size compile nothing."""

    always: Any  # [vocabulary]
    at_first: Any  # [vocabulary]
    words: Any  # [words, length]: the last token may not follow the others
    ngram_size: int

    @classmethod
    def of(cls, options: Options, vocab_size: int) -> "Bans | None":
        def mask(tokens: list[int] | None) -> Any:
            return np.isin(np.arange(vocab_size), tokens) if tokens else None

        words = options.bad_words_ids or []
        # As in transformers, an end token is no bad word.
        single = [word[0] for word in words if len(word) == 1 and word[0] not in options.end_tokens]
        longer = [word for word in words if len(word) > 1]
        bans = cls(
            mask(single + (options.suppress_tokens or [])),
            mask(options.begin_suppress_tokens),
            right_aligned(longer) if longer else None,
            options.no_repeat_ngram_size,
        )
        return bans if bans.ngram_size or any(each is not None for each in bans[:3]) else None

    def __call__(self, scores: jax.Array, history: jax.Array, generated: Any) -> jax.Array:
        if self.always is not None:
            scores = jnp.where(self.always[None], -jnp.inf, scores)
        if self.at_first is not None:
            scores = jnp.where(self.at_first[None] & (generated == 0), -jnp.inf, scores)
        if self.words is not None:
            before = self.words[None, :, :-1]
            recent = newest(history, before.shape[2], scores.shape[1])[:, None]
            begun = ((before == recent) | (before == ANY)).all(2)
            scores = _without(scores, self.words[None, :, -1], begun)
        if 0 < (size := self.ngram_size) <= history.shape[1]:
            count = history.shape[1] - size + 1
            ngrams = history[:, np.arange(count)[:, None] + np.arange(size)[None]]
            begun = (ngrams[:, :, :-1] == history[:, None, count:]).all(2)
            scores = _without(scores, ngrams[:, :, -1], begun)
        return scores


def newest(history: jax.Array, count: int, vocab_size: int) -> jax.Array:
    """Exactly `count` tokens of each row."""
    missing = max(count - history.shape[1], 0)
    return jnp.pad(history, ((0, 0), (missing, 0)), constant_values=vocab_size)[:, -count:]


def _without(scores: jax.Array, tokens: jax.Array, banned: jax.Array) -> jax.Array:
    columns = jnp.where(banned, tokens, scores.shape[1])
    return scores.at[jnp.arange(len(scores))[:, None], columns].set(-jnp.inf, mode="drop")
