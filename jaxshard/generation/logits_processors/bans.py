"""The logits processors that forbid tokens: suppressed tokens, bad words and repeated n-grams."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int

from jaxshard.generation.logits_processors.history import (
    WILDCARD,
    History,
    Scores,
    last_tokens,
    pattern_table,
)
from jaxshard.generation.options import Options


class BannedTokens(NamedTuple):
    """A field is None or 0 when its option is off. Other values of a like size compile nothing."""

    suppressed: Bool[np.ndarray, " vocabulary"] | None
    suppressed_at_start: Bool[np.ndarray, " vocabulary"] | None
    bad_words: Int[np.ndarray, "words length"] | None  # the last token may not follow the others
    ngram_size: int

    @classmethod
    def of(cls, options: Options, vocab_size: int) -> "BannedTokens | None":
        def mask(tokens: list[int] | None) -> np.ndarray | None:
            return np.isin(np.arange(vocab_size), tokens) if tokens else None

        words = options.bad_words_ids or []
        # As in transformers, an end token is no bad word.
        single = [word[0] for word in words if len(word) == 1 and word[0] not in options.end_tokens]
        longer = [word for word in words if len(word) > 1]
        bans = cls(
            mask(single + (options.suppress_tokens or [])),
            mask(options.begin_suppress_tokens),
            pattern_table(longer) if longer else None,
            options.no_repeat_ngram_size,
        )
        return bans if bans.ngram_size or any(table is not None for table in bans[:3]) else None

    def __call__(self, scores: Scores, history: History, step: ArrayLike) -> Scores:
        if self.suppressed is not None:
            scores = jnp.where(self.suppressed[None], -jnp.inf, scores)
        if self.suppressed_at_start is not None:
            scores = jnp.where(self.suppressed_at_start[None] & (step == 0), -jnp.inf, scores)
        if self.bad_words is not None:
            prefixes = self.bad_words[None, :, :-1]
            recent = last_tokens(history, prefixes.shape[2], scores.shape[1])[:, None]
            matches = ((prefixes == recent) | (prefixes == WILDCARD)).all(2)
            scores = _ban(scores, self.bad_words[None, :, -1], matches)
        if 0 < (size := self.ngram_size) <= history.shape[1]:
            count = history.shape[1] - size + 1
            ngrams = history[:, np.arange(count)[:, None] + np.arange(size)[None]]
            matches = (ngrams[:, :, :-1] == history[:, None, count:]).all(2)
            scores = _ban(scores, ngrams[:, :, -1], matches)
        return scores


def _ban(scores: Scores, tokens: ArrayLike, where: Array) -> Scores:
    columns = jnp.where(where, tokens, scores.shape[1])
    return scores.at[jnp.arange(len(scores))[:, None], columns].set(-jnp.inf, mode="drop")
