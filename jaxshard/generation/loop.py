"""The compiled parts of generation: the prompt in one pass, then one loop over tokens."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxshard.core.trees import Static
from jaxshard.layers.cache import KVCache
from jaxshard.layers.embedding import VocabParallelEmbedding
from jaxshard.layers.linear import Projection
from jaxshard.layers.programs import compiled_for, jit_recent
from jaxshard.models.base import changing_state
from jaxshard.models.text_inputs import TextInputs
from jaxshard.stack.decoding import empty_cache

M = TypeVar("M", bound=nnx.Module)


class Progress(NamedTuple):
    search: Any  # the search's state
    tokens: jax.Array  # chosen, and not yet in the cache
    cache: KVCache
    step: jax.Array  # tokens chosen so far
    broken: jax.Array  # whether the model's last logits held a NaN
    stuck: jax.Array  # whether the filters left a row no token to choose
    going: jax.Array  # whether there is more to do
    state: nnx.State  # what the model's calls have changed in it


def cast_once(model: M) -> M:
    """Puts a copy's matrices in the compute type, so that no token pays for the cast."""
    for _, layer in nnx.iter_modules(model):
        if isinstance(layer, Projection | VocabParallelEmbedding):
            matrix = layer.kernel if isinstance(layer, Projection) else layer.embedding
            if matrix.dtype.itemsize > jnp.dtype(layer.dtype).itemsize:
                matrix.set_value(matrix.get_value().astype(layer.dtype))
    return model


def _next_logits(model: Any, inputs: TextInputs) -> tuple[jax.Array, KVCache]:
    positions = jnp.maximum(inputs.cache.order_of(inputs.key_mask), 0)
    logits, cache = model.next_logits(inputs._replace(position_ids=positions))
    return model.layout.constrain(logits[:, 0], "batch"), cache


def _choose(
    model: Any, search: Any, state: Any, step: jax.Array, logits: jax.Array, cache: KVCache
) -> Progress:
    state, tokens, rows, stuck = search.advance(state, logits, step)
    if rows is not None:  # a prompt's beams all remember the same source, so that need not move
        cache = cache._replace(memory=None).select_rows(rows)._replace(memory=cache.memory)
    broken = jnp.isnan(logits).any()
    going = search.unfinished(state) & ~broken & ~stuck
    after = Progress(state, tokens, cache, step + 1, broken, stuck, going, nnx.State({}))
    # All but the cache is small, and every process reads it.
    shared = jax.tree.map(model.layout.constrain, after._replace(cache=None))  # type: ignore[arg-type]
    return shared._replace(cache=cache.pinned(model.layout), state=changing_state(model))


@jit_recent
def prefill(
    model: Any, search: Any, prompt: TextInputs, source: TextInputs | None, capacity: int, room: int
) -> Progress:
    """Reads left-padded prompts, and chooses each row's first token."""
    count = prompt.shape[0]
    cache = empty_cache(model.get_stack(), count, capacity)
    if source is not None:
        cache = model.with_source(cache, source)
    logits, cache = _next_logits(model, prompt._replace(cache=cache))
    seen = None
    if search.filters.repetition_penalty is not None:
        seen = jnp.zeros(logits.shape, bool)
        if prompt.input_ids is not None:
            seen = seen.at[jnp.arange(count)[:, None], prompt.input_ids].max(prompt.key_mask)
    if search.width > 1:
        rows = jnp.arange(count * search.width) // search.width
        (logits, seen), cache = (
            jax.tree.map(lambda a: a[rows], (logits, seen)),
            cache.select_rows(rows),
        )
    state = search.start(len(logits), room, seen)
    return _choose(model, search, state, jnp.int32(0), logits, cache)


def _decode(model: Any, search: Any, shapes: Any, progress: Progress, until: Any) -> Progress:
    def step(now: Progress) -> Progress:
        own = jax.tree.map(lambda leaf: leaf, model)  # variables change only in their own trace
        nnx.update(own, now.state)
        tokens = now.tokens[:, None]
        inputs = TextInputs(tokens, key_mask=jnp.ones(tokens.shape, bool), cache=now.cache)
        return _choose(own, search, now.search, now.step, *_next_logits(own, inputs))

    return jax.lax.while_loop(lambda now: now.going & (now.step < until), step, progress)


def decoder_for(model: Any, search: Any) -> Callable[[Progress, Any], Progress]:
    """`decode(progress, until)`, which uses up `progress`."""

    @functools.cache  # so that a streamer does not flatten the model at each token
    def program(shapes: tuple[tuple[int, ...], ...]) -> Callable[..., Progress]:
        return compiled_for(_decode, model, search, Static(shapes))

    def decode(progress: Progress, until: Any) -> Progress:
        return program(tuple(leaf.shape for leaf in jax.tree.leaves(progress)))(progress, until)

    return decode
