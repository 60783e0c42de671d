"""What happens to a step's logits before a token is chosen."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxshard.generation.options import Options


class Filters(NamedTuple):
    """Each is None when off. The floats are arrays, so that a new value compiles nothing."""

    end_tokens: tuple[int, ...] = ()
    min_new_tokens: Any = None
    repetition_penalty: Any = None
    temperature: Any = None
    top_k: int | None = None
    top_p: Any = None
    min_p: Any = None

    @classmethod
    def of(cls, options: Options, min_new_tokens: int) -> "Filters":
        def unless(value: Any, off: float) -> Any:
            return None if value is None or value == off else np.float32(value)

        filters = cls(
            options.end_tokens, np.int32(min_new_tokens), unless(options.repetition_penalty, 1)
        )
        if not options.do_sample:
            return filters
        return filters._replace(
            temperature=np.float32(options.temperature),
            top_k=int(options.top_k or 0) or None,
            top_p=unless(options.top_p, 1),
            min_p=unless(options.min_p, 0),
        )

    def is_end(self, tokens: jax.Array) -> jax.Array:
        return jnp.isin(tokens, np.array(self.end_tokens, np.int32))

    def __call__(self, scores: jax.Array, seen: Any, generated: Any) -> jax.Array:
        """Filters `[rows, vocabulary]` scores. `seen` marks the tokens that a row holds already."""
        if self.repetition_penalty is not None:
            lowered = scores * jnp.where(
                scores < 0, self.repetition_penalty, 1 / self.repetition_penalty
            )
            scores = jnp.where(seen, lowered, scores)
        if self.end_tokens and self.min_new_tokens is not None:
            ends = self.is_end(jnp.arange(scores.shape[1]))[None]
            scores = jnp.where(ends & (generated < self.min_new_tokens), -jnp.inf, scores)
        if self.temperature is not None:
            scores /= self.temperature
        if self.top_k is not None or self.top_p is not None:
            scores = jnp.where(scores < self._lowest_kept(scores), -jnp.inf, scores)
        if self.min_p is not None:
            lowest = scores.max(1, keepdims=True) + jnp.log(self.min_p)
            scores = jnp.where(scores < lowest, -jnp.inf, scores)
        return scores

    def _lowest_kept(self, scores: jax.Array) -> jax.Array:
        best, _ = jax.lax.top_k(scores, min(self.top_k or scores.shape[1], scores.shape[1]))
        if self.top_p is None:
            return best[:, -1:]
        # Summed from the unlikely end, where rounding is least.
        this_and_worse = jax.lax.cumsum(jax.nn.softmax(best), axis=1, reverse=True)
        kept = jnp.where(this_and_worse > 1 - self.top_p, best, best[:, :1])
        return kept.min(1, keepdims=True)
