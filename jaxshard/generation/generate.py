"""`generate`."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxshard.core.annotations import EmbedsLike, IdsLike, MaskLike
from jaxshard.core.capturing import check_not_captured
from jaxshard.core.padding import round_up
from jaxshard.core.trees import remade
from jaxshard.generation import loop
from jaxshard.generation.bans import Bans
from jaxshard.generation.options import Options, listed
from jaxshard.generation.processors import Processors
from jaxshard.generation.prompts import bucket, left_padded, row_bucket, with_rows
from jaxshard.generation.requests import Request, language_model_of, request_for, take_inputs
from jaxshard.generation.rollouts import check_rollout, rollout_of
from jaxshard.generation.sampling import Filters
from jaxshard.generation.searches import BeamSearch, Sampler
from jaxshard.generation.seeds import key_data
from jaxshard.generation.stop_strings import StopStrings
from jaxshard.models.generation_config import new_config
from jaxshard.models.text_inputs import TextInputs
from jaxshard.stack.decoding import check_cache_fits, grown_cache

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
    generation_config: Any = None,
    logits_processor: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None,
    tokenizer: Any = None,
    seed: int | Sequence[int] | np.ndarray | jax.Array | None = None,
    output_log_probs: bool = False,
    rollout_length: int | None = None,
    streamer: Any = None,
    **options: Any,
) -> Any:
    """Continues prompts, with dropout off, and returns each prompt followed by its new tokens.

    Rows may be padded on either side. A row that ends early is filled with the padding token.
    T5 returns its decoder's start token in place of the prompt, and takes `decoder_input_ids`.
    BLIP-2 also takes `pixel_values`, and then needs no prompt. InstructBLIP takes
    `qformer_input_ids` and `qformer_attention_mask` as well.

    Args:
        inputs_embeds: In place of ids. Only the new tokens are then returned.
        generation_config: A transformers `GenerationConfig`, over the model's own.
        logits_processor: One or several JAX functions of `(input_ids, scores)` that return new
            scores. `input_ids` has a fixed width: the newest token is last, and the padding in
            front is the vocabulary's size.
        tokenizer: For `stop_strings`.
        seed: An integer or a key that makes sampling repeatable, or one for each prompt; by
            default a fresh one.
        output_log_probs: Returns a `Generated`, with each new token's log-probability.
        rollout_length: Returns a `Rollout` of this width, which a train step takes.
        streamer: Gets `put(ids)` with the prompt and with each step's tokens, then `end()`.
        **options: Under transformers' names, over both generation configs:
            `max_new_tokens`, `min_new_tokens`, `do_sample`, `temperature`, `top_k`, `top_p`,
            `min_p`, `repetition_penalty`, `no_repeat_ngram_size`, `bad_words_ids`,
            `suppress_tokens`, `begin_suppress_tokens`, `stop_strings`, `num_beams`,
            `length_penalty`, `early_stopping`, `num_return_sequences`, `eos_token_id` (one or
            several) and `pad_token_id`.
    """
    check_not_captured(model, "js.generate", "Capture a call on the tokens that it returns.")
    own_inputs = take_inputs(model, options)
    chosen = Options.of(model, options, generation_config)
    model = remade(_for_decoding, model)
    language_model = language_model_of(model)
    if streamer is not None and chosen.num_beams > 1:
        raise ValueError("Beam search knows no token until it ends, so it cannot stream.")
    request = request_for(model, chosen, input_ids, attention_mask, inputs_embeds, **own_inputs)
    prompts, prefix = request.prompts, request.prefix
    _, most = lengths = chosen.new_tokens(prefix.shape[1] or prompts.shape[1])
    _check_positions(language_model, int(prompts.key_mask.sum(1).max()), most)
    if rollout_length is not None:
        check_rollout(request, rollout_length, most, language_model.decoder.max_positions)
        if request.source is None and (reserved := model.placeholders()[:1]):
            # Scoring would take one in a completion for a part of the image.
            banned = [*listed(chosen.suppress_tokens), *reserved]
            chosen = dataclasses.replace(chosen, suppress_tokens=banned)
    count = len(prefix)
    if not listed(logits_processor):  # which may hold something for each row
        count = row_bucket(count, language_model.layout.size("batch"))
    given, request = request, _bucketed(request, count)
    check_cache_fits(
        language_model.get_stack(),
        count * chosen.rows_per_prompt,
        bucket(request.prompts.shape[1] + bucket(most)),
        f"Lower max_new_tokens={most}, or generate fewer rows or beams at a time.",
    )
    filters = _filters(
        language_model, chosen, request.prompts, lengths, logits_processor, tokenizer
    )
    search = _search(chosen, filters, request, most, seed)
    progress = _run(language_model, search, request, most, streamer)
    _check_outcome(progress)
    rows, scores = search.result(progress.search)
    if rollout_length is not None:
        size = language_model.get_output_embeddings().num_embeddings
        return rollout_of(given, rows, chosen, rollout_length, size, own_inputs)
    length = rows.lengths.max()
    sequences = np.hstack([prefix.repeat(chosen.num_return_sequences, 0), rows.tokens[:, :length]])
    if output_log_probs or chosen.return_dict_in_generate:
        return Generated(sequences, np.asarray(rows.log_probs[:, :length]), scores)
    return sequences


def _for_decoding(model: Any) -> Any:
    model.eval()
    model.generation_config = new_config({})  # already read; other settings need no other program
    loop.cast_once(language_model_of(model))
    return model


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


def _check_outcome(progress: loop.Progress) -> None:
    if progress.broken:
        raise FloatingPointError(
            f"The logits became NaN at new token {progress.step}. Check the weights, or compute in "
            "bfloat16 or float32."
        )
    if progress.stuck:
        raise ValueError(
            f"A row had nothing to choose for new token {progress.step}: every token was banned, "
            "or logits_processor returned NaN. Leave at least one token a finite score."
        )


def _bucketed(request: Request, rows: int) -> Request:
    prompts = left_padded(request.prompts)
    source = request.source and left_padded(request.source, request.kept)
    return request._replace(prompts=with_rows(prompts, rows), source=with_rows(source, rows))


def _filters(
    model: Any,
    options: Options,
    prompts: TextInputs,
    lengths: tuple[int, int],
    processors: Any,
    tokenizer: Any,
) -> Filters:
    (fewest, most), (count, width) = lengths, prompts.shape
    size = model.get_output_embeddings().num_embeddings
    rows, length = count * options.rows_per_prompt, width + bucket(most)
    readers: dict[str, Any] = {
        "bans": Bans.of(options, size),
        "processors": Processors.of(processors, rows, length, size),
        "stop_strings": StopStrings.of(listed(options.stop_strings), tokenizer, size),
    }
    if any(readers.values()):
        ids = size if prompts.input_ids is None else np.minimum(prompts.input_ids, size)
        readers["prompts"] = np.where(prompts.key_mask, ids, size).astype(np.int32)
    return Filters.of(options, fewest)._replace(**readers)


def _search(
    options: Options, filters: Filters, request: Request, new_tokens: int, seed: Any
) -> Sampler | BeamSearch:
    filler, count = np.int32(options.filler), len(request.prefix)
    if options.num_beams > 1:
        return BeamSearch(
            filters,
            filler,
            options.num_beams,
            options.num_return_sequences,
            np.float32(options.length_penalty),
            options.early_stopping,
            np.int32(new_tokens),
            np.int32(count),
        )
    key = key_data(seed, count) if options.do_sample else None
    if key is not None and key.ndim > 1:
        key = with_rows(key, request.prompts.shape[0])
    return Sampler(filters, filler, key, options.num_return_sequences, np.int32(count))


def _capacities(width: int, new_tokens: int, multiple: int) -> list[int]:
    """Every token reads the whole cache, so it starts small and doubles. Each size compiles."""
    sizes = [bucket(width + bucket(new_tokens))]
    while sizes[0] // 2 >= width + _FIRST_ROOM:
        sizes.insert(0, sizes[0] // 2)
    return [round_up(size, multiple) for size in sizes]


def _run(
    model: Any, search: Any, request: Request, new_tokens: int, streamer: Any
) -> loop.Progress:
    prompts, prefix, source, *_ = request
    width = prompts.shape[1]
    first, *later = _capacities(width, new_tokens, model.layout.size("layers"))
    if streamer is not None:
        streamer.put(prefix)
    progress = loop.prefill(model, search, prompts, source, first, bucket(new_tokens))
    # A cache is full once it has seen this many new tokens: the last is not fed back.
    larger = {size - width + 1: then for size, then in itertools.pairwise([first, *later])}
    stops = [*(count for count in larger if count < new_tokens), new_tokens]
    decode, done = loop.decoder_for(model, search), 1
    for until in stops if streamer is None else range(1, new_tokens + 1):
        if until > 1:
            if not progress.going:
                break
            if done in larger:
                cache = grown_cache(model.get_stack(), progress.cache, larger[done])
                progress = progress._replace(cache=cache)
            progress, done = decode(progress, np.int32(until)), until
        if streamer is not None and not (progress.broken or progress.stuck):
            streamer.put(search.result(progress.search)[0].tokens[:, until - 1])
    if streamer is not None:
        streamer.end()
    return progress
