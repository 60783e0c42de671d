"""The compiled parts of generation: the prompt in one pass, then one loop over tokens."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxshard.layers.cache import KVCache
from jaxshard.layers.decoding import empty_cache
from jaxshard.models.base import changing_state
from jaxshard.models.text_inputs import TextInputs
from jaxshard.trees import hide_static, jit_arrays, show_static


class Progress(NamedTuple):
    search: Any  # the search's state
    tokens: jax.Array  # chosen, and not yet in the cache
    cache: KVCache
    step: jax.Array  # tokens chosen so far
    broken: jax.Array  # whether any logit has been NaN
    state: nnx.State  # what the model's calls have changed in it


def _next_logits(model: Any, inputs: TextInputs) -> tuple[jax.Array, KVCache]:
    positions = jnp.maximum(inputs.cache.order_of(inputs.key_mask), 0)
    hidden, cache, _ = model.extend(inputs._replace(position_ids=positions))
    logits = model.get_output_embeddings().attend(model.finish(hidden[:, -1:]), jnp.float32)
    return model.layout.constrain(logits[:, 0], "batch"), cache


def _choose(model: Any, search: Any, before: Progress, logits: jax.Array) -> Progress:
    state, tokens, rows = search.advance(before.search, logits, before.step)
    cache = before.cache
    if rows is not None:  # a prompt's beams all remember the same source, so that need not move
        cache = cache._replace(memory=None).select_rows(rows)._replace(memory=cache.memory)
    broken = before.broken | jnp.isnan(logits).any()
    after = Progress(state, tokens, cache, before.step + 1, broken, nnx.State({}))
    # All but the cache is small, and every process reads it.
    shared = jax.tree.map(model.layout.constrain, after._replace(cache=None))  # type: ignore[arg-type]
    return shared._replace(cache=cache.pinned(model.layout), state=changing_state(model))


@jit_arrays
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
    start = Progress(
        state,
        jnp.zeros(len(logits), jnp.int32),
        cache,
        jnp.int32(0),
        jnp.array(False),
        nnx.State({}),
    )
    return _choose(model, search, start, logits)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _decode(
    structure: Any, leaves: list[jax.Array], progress: Progress, until: jax.Array
) -> tuple[Progress, jax.Array]:
    _, search = show_static(jax.tree.unflatten(structure, leaves))

    def going(progress: Progress) -> jax.Array:
        return search.unfinished(progress.search) & ~progress.broken

    def step(progress: Progress) -> Progress:
        model, _ = show_static(jax.tree.unflatten(structure, leaves))
        nnx.update(model, progress.state)
        tokens = progress.tokens[:, None]
        inputs = TextInputs(tokens, key_mask=jnp.ones(tokens.shape, bool), cache=progress.cache)
        logits, cache = _next_logits(model, inputs)
        return _choose(model, search, progress._replace(cache=cache), logits)

    progress = jax.lax.while_loop(lambda now: going(now) & (now.step < until), step, progress)
    return progress, going(progress)


def decoder_for(model: Any, search: Any) -> Any:
    """`decode(progress, until)`, which returns the progress and whether any row is unfinished."""
    leaves, structure = jax.tree.flatten(hide_static((model, search)))  # once, not at each token
    return functools.partial(_decode, structure, leaves)
