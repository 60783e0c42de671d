"""Greedy decoding and sampling, and the random keys that `seed` stands for."""

import secrets
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils

from jaxshard.generation.logits_processors.history import Scores
from jaxshard.generation.requests import on_host
from jaxshard.generation.search import Choice, Completions, Constraints, mark_seen

Seed = int | Sequence[int] | np.ndarray | Array
_State = tuple[Completions, Array | None]  # with the tokens seen, for the repetition penalty


class Sampler(NamedTuple):
    """The search in which every row chooses for itself: greedily, or with a key by sampling."""

    constraints: Constraints
    pad_token: np.int32
    key: np.ndarray | None  # from `key_data`
    rows_per_prompt: int
    real_prompts: np.int32

    def start(self, rows: int, max_new_tokens: int, seen: Array | None) -> _State:
        ended = jnp.arange(rows) // self.rows_per_prompt >= self.real_prompts
        empty = Completions.empty((rows,), max_new_tokens, self.pad_token)
        sampled = None if self.key is None else jnp.zeros_like(empty.log_probs)
        return empty._replace(ended=ended, sampling_log_probs=sampled), seen

    def advance(self, state: _State, logits: Scores, step: Array) -> Choice:
        old, seen = state
        scores = self.constraints.scores(logits, seen, old.tokens, step)
        tokens = self._draw(scores, step).astype(jnp.int32)
        # A NaN wins an argmax, so this check catches NaN too.
        allowed = jnp.take_along_axis(scores, tokens[:, None], 1)[:, 0] > -jnp.inf

        def log_prob(of: Scores) -> Array:
            picked = jnp.take_along_axis(of, tokens[:, None], 1)[:, 0] - jax.nn.logsumexp(of, 1)
            return jnp.where(old.ended, 0, picked)

        new = old.appended(step, jnp.where(old.ended, self.pad_token, tokens), log_prob(logits))
        new = new._replace(lengths=old.lengths + ~old.ended)
        if (sampled := new.sampling_log_probs) is not None:
            new = new._replace(sampling_log_probs=sampled.at[:, step].set(log_prob(scores)))
        ends = self.constraints.ends(tokens, new.tokens, step, logits.shape[1])
        state = new._replace(ended=old.ended | ends), mark_seen(seen, tokens)
        return Choice(state, tokens, None, stuck=~(allowed | old.ended).all())

    def _draw(self, scores: Scores, step: Array) -> Array:
        def draw(key: Array | np.ndarray, scores: Scores) -> Array:
            return jax.random.categorical(jax.random.fold_in(key, step), scores)

        if self.key is None:
            return scores.argmax(1)
        if self.key.ndim == 1:
            return draw(self.key, scores)
        by_prompt = scores.reshape(len(self.key), self.rows_per_prompt, -1)
        return jax.vmap(draw)(self.key, by_prompt).ravel()

    def unfinished(self, state: _State) -> Array:
        return ~state[0].ended.all()

    def result(self, state: _State) -> tuple[Completions, None]:
        real = self.real_prompts * self.rows_per_prompt
        return jax.tree.map(lambda array: array[:real], jax.device_get(state[0])), None


def key_data(seed: Seed | None, prompts: int) -> np.ndarray:
    """The raw data of one key for the whole batch, or of one for each prompt."""
    if seed is None:
        fresh = np.array(secrets.randbits(31), np.int32)
        seed = multihost_utils.broadcast_one_to_all(fresh) if jax.process_count() > 1 else fresh
    keys = _keys(seed, prompts)
    if keys.shape[:-1] not in ((), (prompts,)):
        raise ValueError(
            f"seed has shape {keys.shape[:-1]}, but there are {prompts} prompts. Give one seed, or "
            "one for each prompt."
        )
    return keys


def _keys(seed: Seed, prompts: int) -> np.ndarray:
    if isinstance(seed, list | tuple) and len(seed):
        return np.stack([_keys(item, 1) for item in seed])
    if isinstance(seed, jax.Array) and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key):
        return on_host(jax.random.key_data(seed))
    if isinstance(seed, int):
        return _from_integer(seed)
    array = np.asarray(on_host(seed))
    if array.dtype.kind not in "iu" or not array.size:
        raise ValueError(
            f"seed={seed!r:.80} must be an integer or a key, or one of them for each prompt."
        )
    if array.dtype != np.uint32 or array.shape[-1:] != _from_integer(0).shape:
        return _keys(array.tolist(), prompts)
    if array.shape == (prompts,) and not isinstance(seed, jax.Array):
        raise ValueError(
            "These uint32 could be one key, or a seed for each prompt. Pass "
            "jax.random.wrap_key_data(seed) or seed.tolist()."
        )
    return array  # as jax.random.PRNGKey makes them


def _from_integer(seed: int) -> np.ndarray:
    """A key from an integer of any size, of which `jax.random.key` would keep only 32 bits."""
    key = jax.random.key(np.uint32(seed % 2**32))
    while (seed := seed >> 32) not in (0, -1):
        key = jax.random.fold_in(key, np.uint32(seed % 2**32))
    return np.asarray(jax.random.key_data(key))
