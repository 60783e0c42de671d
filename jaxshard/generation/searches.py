"""Choosing tokens: one row at a time, or by beam search. Neither knows the model.

A search has `start`, `advance`, `unfinished` and `result`. `advance` takes a step's logits and
returns the new state, the tokens to feed next, the cache rows that they continue, and whether the
filters left nothing to choose. `result` reads the state on the host.

Only the first `prompts` prompts are real. The others fill a bucket, and count as ended.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshard.generation.sampling import Filters

_NEVER = -1e9  # a beam's score that loses to any real one, yet stays finite


class Rows(NamedTuple):
    """What has been generated. The arrays share their leading axes."""

    tokens: jax.Array  # [..., room]
    log_probs: jax.Array  # [..., room]
    lengths: jax.Array
    ended: Any  # by an end token or a stop string
    sampling_log_probs: Any = None  # [..., room], under the distribution that was drawn from

    @classmethod
    def empty(cls, shape: tuple[int, ...], room: int, filler: Any) -> "Rows":
        tokens = jnp.full((*shape, room), filler, jnp.int32)
        log_probs, lengths = jnp.zeros(tokens.shape, jnp.float32), jnp.zeros(shape, jnp.int32)
        return cls(tokens, log_probs, lengths, jnp.zeros(shape, bool))

    def appended(self, step: Any, tokens: jax.Array, log_probs: jax.Array) -> "Rows":
        return self._replace(
            tokens=self.tokens.at[..., step].set(tokens),
            log_probs=self.log_probs.at[..., step].set(log_probs),
            lengths=self.lengths + 1,
        )


def _mark(seen: Any, tokens: jax.Array) -> Any:
    return seen if seen is None else seen | (tokens[:, None] == jnp.arange(seen.shape[1])[None])


class Sampler(NamedTuple):
    """Greedy with no key, else sampling. Each prompt gives `width` rows."""

    filters: Filters
    filler: Any
    key: Any  # one, or one for each prompt
    width: int
    prompts: Any = np.inf

    def start(self, rows: int, room: int, seen: Any) -> Any:
        ended = jnp.arange(rows) // self.width >= self.prompts
        blank = Rows.empty((rows,), room, self.filler)
        drawn = None if self.key is None else jnp.zeros_like(blank.log_probs)
        return blank._replace(ended=ended, sampling_log_probs=drawn), seen

    def advance(self, state: Any, logits: jax.Array, step: Any) -> tuple[Any, jax.Array, None, Any]:
        (rows, seen), vocabulary = state, logits.shape[1]
        ended = rows.ended
        scores = self.filters(
            logits, seen, step, self.filters.history(rows.tokens, step, vocabulary)
        )
        tokens = self._draw(scores, step).astype(jnp.int32)
        # A NaN wins an argmax, so the chosen score tells of that too.
        possible = jnp.take_along_axis(scores, tokens[:, None], 1)[:, 0] > -jnp.inf

        def log_prob(of: jax.Array) -> jax.Array:
            picked = jnp.take_along_axis(of, tokens[:, None], 1)[:, 0] - jax.nn.logsumexp(of, 1)
            return jnp.where(ended, 0, picked)

        longer = rows.appended(step, jnp.where(ended, self.filler, tokens), log_prob(logits))
        rows = longer._replace(lengths=rows.lengths + ~ended)
        if (drawn := rows.sampling_log_probs) is not None:
            rows = rows._replace(sampling_log_probs=drawn.at[:, step].set(log_prob(scores)))
        ends = self.filters.is_end(tokens) | self.filters.stops(rows.tokens, step + 1, vocabulary)
        rows = rows._replace(ended=ended | ends)
        return (rows, _mark(seen, tokens)), tokens, None, ~(possible | ended).all()

    def _draw(self, scores: jax.Array, step: Any) -> jax.Array:
        def draw(key: jax.Array, scores: jax.Array) -> jax.Array:
            return jax.random.categorical(jax.random.fold_in(key, step), scores)

        if self.key is None:
            return scores.argmax(1)
        if self.key.ndim == 1:
            return draw(self.key, scores)
        return jax.vmap(draw)(self.key, scores.reshape(len(self.key), self.width, -1)).ravel()

    def unfinished(self, state: Any) -> jax.Array:
        return ~state[0].ended.all()

    def result(self, state: Any) -> tuple[Rows, None]:
        real = self.prompts * self.width
        return jax.tree.map(lambda array: array[:real], jax.device_get(state[0])), None


class _Beams(NamedTuple):
    """For each prompt, `width` beams that go on and the `width` best that have ended."""

    running: Rows
    running_scores: jax.Array
    ended: Rows
    ended_scores: jax.Array  # divided by the length penalty; `_NEVER` where there is none yet
    open: jax.Array  # [prompts]: whether a better beam may still come
    seen: Any


class BeamSearch(NamedTuple):
    filters: Filters
    filler: Any
    width: int
    returned: int
    length_penalty: Any
    early_stopping: bool | str
    max_new_tokens: Any
    prompts: Any

    def start(self, rows: int, room: int, seen: Any) -> _Beams:
        shape = (rows // self.width, self.width)
        blank, none = Rows.empty(shape, room, self.filler), jnp.full(shape, _NEVER, jnp.float32)
        real = jnp.arange(shape[0]) < self.prompts
        # A prompt's beams are all alike at first, so only one of them may spread.
        return _Beams(blank, none.at[:, 0].set(0), blank, none, real, seen)

    def advance(self, state: _Beams, logits: jax.Array, step: Any) -> tuple[_Beams, Any, Any, Any]:
        prompts, vocabulary = len(state.open), logits.shape[1]
        log_probs = jax.nn.log_softmax(logits)
        history = self.filters.history(state.running.tokens, step, vocabulary)
        totals = self.filters(log_probs, state.seen, step, history) + state.running_scores.reshape(
            -1, 1
        )
        # Enough candidates that `width` of them go on, however many end.
        count = min(self.width * max(2, 1 + len(self.filters.end_tokens)), self.width * vocabulary)
        scores, flat = lax.top_k(totals.reshape(prompts, -1), count)
        parents, tokens = jnp.divmod(flat, vocabulary)
        picked = jnp.take_along_axis(log_probs.reshape(prompts, -1), flat, 1)
        candidates = _pick(state.running, parents).appended(step, tokens, picked)
        ends = self.filters.is_end(tokens)
        ends |= self.filters.stops(candidates.tokens, step + 1, vocabulary)
        candidates, ends = candidates._replace(ended=ends), ends | (step + 1 >= self.max_new_tokens)
        stuck = (jnp.isnan(totals).reshape(prompts, -1).any(1) & state.open).any()

        may_end = ends & (jnp.arange(count) < self.width)[None] & state.open[:, None]
        may_end &= scores > _NEVER / 2  # bans can leave fewer real candidates than beams
        final = jnp.where(may_end, scores / self._penalty(step + 1), _NEVER)
        ended_scores, best = lax.top_k(jnp.concatenate([state.ended_scores, final], 1), self.width)
        pooled = jax.tree.map(lambda *both: jnp.concatenate(both, 1), state.ended, candidates)

        running_scores, going = lax.top_k(jnp.where(ends, _NEVER, scores), self.width)
        running, tokens, parents = _pick((candidates, tokens, parents), going)
        cache_rows = (parents + self.width * jnp.arange(prompts)[:, None]).ravel()
        seen = _mark(None if state.seen is None else state.seen[cache_rows], tokens.ravel())
        is_open = state.open & self._may_improve(
            running_scores[:, 0], ended_scores[:, -1], step + 1
        )
        state = _Beams(running, running_scores, _pick(pooled, best), ended_scores, is_open, seen)
        return state, tokens.ravel(), cache_rows, stuck

    def _penalty(self, length: Any) -> jax.Array:
        return jnp.float32(length) ** self.length_penalty

    def _may_improve(
        self, best_running: jax.Array, worst_ended: jax.Array, length: Any
    ) -> jax.Array:
        if self.early_stopping is True:
            return worst_ended <= _NEVER
        if self.early_stopping == "never":
            length = jnp.where(self.length_penalty > 0, self.max_new_tokens, length)
        return best_running / self._penalty(length) > worst_ended

    def unfinished(self, state: _Beams) -> jax.Array:
        return state.open.any()

    def result(self, state: _Beams) -> tuple[Rows, np.ndarray]:
        rows, scores = jax.tree.map(
            lambda array: np.concatenate(array[: self.prompts, : self.returned]),
            jax.device_get((state.ended, state.ended_scores)),
        )
        if not rows.lengths.all():
            raise ValueError(
                f"Prompt {rows.lengths.argmin() // self.returned} has fewer than {self.returned} "
                "continuations that are allowed. Ban fewer tokens, or ask for fewer sequences."
            )
        return rows, scores


def _pick(tree: Any, beams: jax.Array) -> Any:
    """For each prompt, the given beams of `[prompts, beams, ...]` arrays."""
    return jax.tree.map(lambda array: jax.vmap(lambda own, wanted: own[wanted])(array, beams), tree)
