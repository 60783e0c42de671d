"""Beam search, with transformers' length penalty and rules for stopping."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxshard.generation.logits_processors.history import Scores
from jaxshard.generation.search import Choice, Completions, Constraints, mark_seen

T = TypeVar("T")
_WORST = -1e9  # a beam's score that loses to any real one, yet stays finite


class _Beams(NamedTuple):
    """For each prompt, the beams that go on, and as many of the best that have ended."""

    running: Completions
    running_scores: Float[Array, "prompts beams"]
    ended: Completions
    ended_scores: Float[Array, "prompts beams"]  # after the length penalty; `_WORST` if none yet
    can_improve: Bool[Array, " prompts"]  # whether a better beam may still end
    seen: Bool[Array, "rows vocabulary"] | None  # for the repetition penalty


class BeamSearch(NamedTuple):
    """The search that keeps a prompt's best continuations, each in a row of the cache."""

    constraints: Constraints
    pad_token: np.int32
    rows_per_prompt: int  # the number of beams
    num_return_sequences: int
    length_penalty: np.float32
    early_stopping: bool | str
    max_new_tokens: np.int32
    real_prompts: np.int32

    def start(self, rows: int, max_new_tokens: int, seen: Array | None) -> _Beams:
        shape = (rows // self.rows_per_prompt, self.rows_per_prompt)
        empty = Completions.empty(shape, max_new_tokens, self.pad_token)
        worst = jnp.full(shape, _WORST, jnp.float32)
        real = jnp.arange(shape[0]) < self.real_prompts
        # A prompt's beams are all alike at first, so only one of them may be continued.
        return _Beams(empty, worst.at[:, 0].set(0), empty, worst, real, seen)

    def advance(self, state: _Beams, logits: Scores, step: Array) -> Choice:
        (prompts, beams), vocab_size = state.running_scores.shape, logits.shape[1]
        log_probs = jax.nn.log_softmax(logits)
        totals = self.constraints.scores(log_probs, state.seen, state.running.tokens, step)
        totals += state.running_scores.reshape(-1, 1)

        # Take enough candidates that all beams can go on, however many candidates end.
        end_tokens = len(self.constraints.processors.end_tokens)
        count = beams * min(max(2, 1 + end_tokens), vocab_size)
        scores, flat = lax.top_k(totals.reshape(prompts, -1), count)
        parents, tokens = jnp.divmod(flat, vocab_size)
        picked = jnp.take_along_axis(log_probs.reshape(prompts, -1), flat, 1)
        candidates = _gather(state.running, parents).appended(step, tokens, picked)
        ends = self.constraints.ends(tokens, candidates.tokens, step, vocab_size)
        candidates, ends = candidates._replace(ended=ends), ends | (step + 1 >= self.max_new_tokens)
        stuck = (jnp.isnan(totals).reshape(prompts, -1).any(1) & state.can_improve).any()

        # The best candidates that end compete with the beams that ended before.
        may_end = ends & (jnp.arange(count) < beams)[None] & state.can_improve[:, None]
        may_end &= scores > _WORST / 2  # bans can leave fewer real candidates than beams
        final = jnp.where(may_end, scores / self._penalty(step + 1), _WORST)
        ended_scores, best = lax.top_k(jnp.concatenate([state.ended_scores, final], 1), beams)
        pooled = jax.tree.map(lambda *both: jnp.concatenate(both, 1), state.ended, candidates)

        # The best of the others go on.
        running_scores, kept = lax.top_k(jnp.where(ends, _WORST, scores), beams)
        running, tokens, parents = _gather((candidates, tokens, parents), kept)
        cache_rows = (parents + beams * jnp.arange(prompts)[:, None]).ravel()
        seen = mark_seen(None if state.seen is None else state.seen[cache_rows], tokens.ravel())
        can_improve = self._can_improve(running_scores[:, 0], ended_scores[:, -1], step + 1)
        can_improve = state.can_improve & can_improve
        ended = _gather(pooled, best)
        state = _Beams(running, running_scores, ended, ended_scores, can_improve, seen)
        return Choice(state, tokens.ravel(), cache_rows, stuck)

    def _penalty(self, length: ArrayLike) -> Array:
        return jnp.float32(length) ** self.length_penalty

    def _can_improve(self, best_running: Array, worst_ended: Array, length: Array) -> Array:
        if self.early_stopping is True:
            return worst_ended <= _WORST
        if self.early_stopping == "never":
            length = jnp.where(self.length_penalty > 0, self.max_new_tokens, length)
        return best_running / self._penalty(length) > worst_ended

    def unfinished(self, state: _Beams) -> Array:
        return state.can_improve.any()

    def result(self, state: _Beams) -> tuple[Completions, np.ndarray]:
        returned = self.num_return_sequences
        rows, scores = jax.tree.map(
            lambda array: np.concatenate(array[: self.real_prompts, :returned]),
            jax.device_get((state.ended, state.ended_scores)),
        )
        if not rows.lengths.all():
            raise ValueError(
                f"Prompt {rows.lengths.argmin() // returned} has fewer than {returned} "
                "continuations that are allowed. Ban fewer tokens, or ask for fewer sequences."
            )
        return rows, scores


def _gather(tree: T, beams: Array) -> T:
    """For each prompt, the given beams of `[prompts, beams, ...]` arrays."""
    return jax.tree.map(lambda array: jax.vmap(lambda row, index: row[index])(array, beams), tree)
