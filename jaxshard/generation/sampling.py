"""What happens to a step's logits before a token is chosen."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxshard.generation.bans import Bans
from jaxshard.generation.options import Options
from jaxshard.generation.processors import Processors
from jaxshard.generation.prompts import power_of_two
from jaxshard.generation.stop_strings import StopStrings

_FEWEST_SORTED = 64
# A factor beyond this, or its inverse, picks the same tokens but overflows float32.
_EXTREME = 1e20


class Filters(NamedTuple):
    """Each is None when off. Most are arrays, so that a new value compiles nothing."""

    end_tokens: Any = ()
    min_new_tokens: Any = None
    repetition_penalty: Any = None
    temperature: Any = None
    top_k: Any = None
    top_k_bucket: int | None = None
    top_p: Any = None
    min_p: Any = None
    bans: Bans | None = None
    processors: Processors | None = None
    stop_strings: StopStrings | None = None
    prompts: Any = None  # [prompts, width] for the last three, padded like their `history`

    @classmethod
    def of(cls, options: Options, min_new_tokens: int) -> "Filters":
        def unless(value: Any, off: float) -> Any:
            return None if value is None or value == off else np.float32(value)

        def factor(value: float) -> float:
            return min(max(value, 1 / _EXTREME), _EXTREME)

        filters = cls(
            np.array(options.end_tokens, np.int32),
            np.int32(min_new_tokens),
            unless(factor(options.repetition_penalty), 1),
        )
        if not options.do_sample:
            return filters
        return filters._replace(
            temperature=np.float32(factor(options.temperature)),
            top_k=np.int32(options.top_k) if options.top_k else None,
            top_k_bucket=max(power_of_two(options.top_k), _FEWEST_SORTED)
            if options.top_k
            else None,
            top_p=unless(options.top_p, 1),
            min_p=unless(options.min_p, 0),
        )

    def is_end(self, tokens: jax.Array) -> jax.Array:
        return jnp.isin(tokens, self.end_tokens)

    def history(self, tokens: jax.Array, generated: Any, vocab_size: int) -> Any:
        """Each row's prompt and its first `generated` of `tokens`, with the newest last."""
        if self.prompts is None:
            return None
        tokens = tokens.reshape(-1, tokens.shape[-1])
        prompts = jnp.repeat(self.prompts, len(tokens) // len(self.prompts), 0)
        whole = jnp.hstack([jnp.full_like(tokens, vocab_size), prompts, tokens])
        return jax.lax.dynamic_slice_in_dim(whole, generated, whole.shape[1] - tokens.shape[1], 1)

    def stops(self, tokens: jax.Array, generated: Any, vocab_size: int) -> Any:
        """Whether the newest of `[..., room]` tokens completes a stop string."""
        if self.stop_strings is None:
            return False
        history = self.history(tokens, generated, vocab_size)
        return self.stop_strings(history).reshape(tokens.shape[:-1])

    def __call__(self, scores: jax.Array, seen: Any, generated: Any, history: Any = None) -> Any:
        """Filters `[rows, vocabulary]` scores. `seen` marks the tokens that a row holds already."""
        if self.repetition_penalty is not None:
            lowered = scores * jnp.where(
                scores < 0, self.repetition_penalty, 1 / self.repetition_penalty
            )
            scores = jnp.where(seen, lowered, scores)
        if len(self.end_tokens) and self.min_new_tokens is not None:
            ends = self.is_end(jnp.arange(scores.shape[1]))[None]
            scores = jnp.where(ends & (generated < self.min_new_tokens), -jnp.inf, scores)
        if self.bans is not None:
            scores = self.bans(scores, history, generated)
        if self.processors is not None:
            scores = self.processors(history, scores)
        if self.temperature is not None:
            scores /= self.temperature
        if self.top_k is not None or self.top_p is not None:
            scores = jnp.where(scores < self._lowest_kept(scores), -jnp.inf, scores)
        if self.min_p is not None:
            lowest = scores.max(1, keepdims=True) + jnp.log(self.min_p)
            scores = jnp.where(scores < lowest, -jnp.inf, scores)
        return scores

    def _lowest_kept(self, scores: jax.Array) -> jax.Array:
        count = min(self.top_k_bucket or scores.shape[1], scores.shape[1])
        best, _ = jax.lax.top_k(scores, count)
        if self.top_p is None:
            return jax.lax.dynamic_slice_in_dim(best, jnp.minimum(self.top_k, count) - 1, 1, 1)
        if self.top_k is not None:
            best = jnp.where(jnp.arange(count)[None] < self.top_k, best, -jnp.inf)
        # Summed from the unlikely end, where rounding is least.
        this_and_worse = jax.lax.cumsum(jax.nn.softmax(best), axis=1, reverse=True)
        kept = jnp.where(this_and_worse > 1 - self.top_p, best, best[:, :1])
        return kept.min(1, keepdims=True)
