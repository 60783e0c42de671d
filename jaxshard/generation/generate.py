"""`generate`."""

import itertools
import secrets
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from jaxshard.annotations import EmbedsLike, IdsLike, MaskLike
from jaxshard.generation import loop
from jaxshard.generation.options import Options
from jaxshard.generation.prompts import bucket, left_padded
from jaxshard.generation.requests import Request, language_model_of, request_for, take_inputs
from jaxshard.generation.sampling import Filters
from jaxshard.generation.searches import BeamSearch, Sampler
from jaxshard.layers.decoding import cast_once
from jaxshard.padding import round_up
from jaxshard.trees import eval_view

_FIRST_ROOM = 256  # for new tokens, at least


class Generated(NamedTuple):
    """What `generate` returns with `output_log_probs`."""

    sequences: np.ndarray  # the prompt, then the new tokens
    log_probs: np.ndarray  # [rows, new tokens]: the model's own, before any filter; 0 after the end
    sequences_scores: np.ndarray | None  # of beam search


def generate(
    model: Any,
    input_ids: IdsLike | None = None,
    attention_mask: MaskLike | None = None,
    *,
    inputs_embeds: EmbedsLike | None = None,
    seed: int | jax.Array | None = None,
    output_log_probs: bool = False,
    streamer: Any = None,
    **options: Any,
) -> Any:
    """Continues prompts, with dropout off, and returns each prompt followed by its new tokens.

    Rows may be padded on either side. A row that ends early is filled with the padding token.
    T5 returns its decoder's start token in place of the prompt, and takes `decoder_input_ids`.
    BLIP-2 also takes `pixel_values`, and then needs no prompt.

    Args:
        inputs_embeds: In place of ids. Only the new tokens are then returned.
        seed: An integer or a key that makes sampling repeatable; by default a fresh one.
        output_log_probs: Returns a `Generated`, with each new token's log-probability.
        streamer: Gets `put(ids)` with the prompt and with each step's tokens, then `end()`.
        **options: Under transformers' names, over the checkpoint's generation_config.json:
            `max_new_tokens`, `min_new_tokens`, `do_sample`, `temperature`, `top_k`, `top_p`,
            `min_p`, `repetition_penalty`, `num_beams`, `length_penalty`, `early_stopping`,
            `num_return_sequences`, `eos_token_id` (one or several) and `pad_token_id`.
    """
    own_inputs, model = take_inputs(model, options), eval_view(model)
    language_model = language_model_of(model)
    chosen = Options.of(model, options)
    request = request_for(model, chosen, input_ids, attention_mask, inputs_embeds, **own_inputs)
    prompts, prefix, _ = request
    fewest, most = chosen.new_tokens(prefix.shape[1] or prompts.shape[1])
    _check_positions(language_model, int(prompts.key_mask.sum(1).max()), most)
    if streamer is not None and chosen.num_beams > 1:
        raise ValueError("Beam search knows no token until it ends, so it cannot stream.")
    search = _search(chosen, Filters.of(chosen, fewest), most, seed)
    if streamer is not None:
        streamer.put(prefix)
    progress = _run(language_model, search, request, most, streamer)
    if progress.broken:
        raise FloatingPointError(
            f"The logits became NaN at new token {progress.step}. Check the weights, or compute in "
            "bfloat16 or float32."
        )
    rows, scores = jax.device_get(search.result(progress.search))
    length = rows.lengths.max()
    sequences = np.hstack([prefix.repeat(chosen.num_return_sequences, 0), rows.tokens[:, :length]])
    if output_log_probs or chosen.return_dict_in_generate:
        return Generated(sequences, rows.log_probs[:, :length], scores)
    return sequences


def _check_positions(model: Any, longest: int, new_tokens: int) -> None:
    limit = model.decoder.max_positions
    # The last new token is never fed back, and so needs no position.
    if limit is not None and longest + new_tokens - 1 > limit:
        room = limit + 1 - longest
        cure = f"Use max_new_tokens={room} at most, or shorten" if room > 0 else "Shorten"
        raise ValueError(
            f"A prompt of {longest} tokens and {new_tokens} new ones outrun the model's {limit} "
            f"positions. {cure} the prompt."
        )


def _search(options: Options, filters: Filters, new_tokens: int, seed: Any) -> Sampler | BeamSearch:
    filler = np.int32(options.filler)
    if options.num_beams > 1:
        return BeamSearch(
            filters,
            filler,
            options.num_beams,
            options.num_return_sequences,
            options.length_penalty,
            options.early_stopping,
            np.int32(new_tokens),
        )
    if not options.do_sample:
        return Sampler(filters, filler, None, 1)
    if seed is None:
        seed = np.int32(secrets.randbits(31))
        seed = int(multihost_utils.broadcast_one_to_all(seed) if jax.process_count() > 1 else seed)
    is_number = np.ndim(seed) == 0 and not jax.dtypes.issubdtype(
        jnp.result_type(seed), jax.dtypes.prng_key
    )
    key = jax.random.key(seed) if is_number else seed
    return Sampler(
        filters, filler, np.asarray(jax.random.key_data(key)), options.num_return_sequences
    )


def _capacities(width: int, new_tokens: int, multiple: int) -> list[int]:
    """Every token reads the whole cache, so it starts small and doubles. Each size compiles."""
    sizes = [bucket(width + bucket(new_tokens))]
    while sizes[0] // 2 >= width + _FIRST_ROOM:
        sizes.insert(0, sizes[0] // 2)
    return [round_up(size, multiple) for size in sizes]


def _run(
    model: Any, search: Any, request: Request, new_tokens: int, streamer: Any
) -> loop.Progress:
    prompts, source = left_padded(request.prompts), request.source and left_padded(request.source)
    model, width = cast_once(model), prompts.shape[1]
    first, *later = _capacities(width, new_tokens, model.layout.size("layers"))
    progress = loop.prefill(model, search, prompts, source, first, bucket(new_tokens))
    # A cache is full once it has seen this many new tokens: the last is not fed back.
    larger = {size - width + 1: then for size, then in itertools.pairwise([first, *later])}
    stops = [*(count for count in larger if count < new_tokens), new_tokens]
    decode, done = None, 1
    for until in stops if streamer is None else range(1, new_tokens + 1):
        going = search.unfinished(progress.search) if decode is None else True
        if until > 1 and going:
            if done in larger:
                progress = progress._replace(cache=progress.cache.grown(larger[done], model.layout))
            decode = decode or loop.decoder_for(model, search)
            (progress, going), done = decode(progress, np.int32(until)), until
        if streamer is not None and not progress.broken:
            streamer.put(np.asarray(search.result(progress.search)[0].tokens)[:, until - 1])
        if not going:
            break
    if streamer is not None:
        streamer.end()
    return progress
