"""Checking the arguments of an encoder-decoder model."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxshard.core.annotations import Config, EmbedsLike, IdsLike, MaskLike
from jaxshard.layers.cache import KVCache
from jaxshard.layers.embedding import IGNORED, checked_ids
from jaxshard.layers.positions import checked_mask
from jaxshard.models.base import Wanted
from jaxshard.models.text_inputs import TextInputs, checked_tokens, per_token

ARGUMENTS = (
    *("input_ids", "inputs_embeds", "attention_mask", "encoder_outputs", "labels", "cache"),
    *("decoder_input_ids", "decoder_attention_mask", "decoder_inputs_embeds"),
)


class Seq2SeqInputs(NamedTuple):
    source: TextInputs | None  # None if the cache holds the encoder's output
    target: TextInputs
    is_encoded: bool  # the source's embeddings are the encoder's output
    wanted: Wanted


def start_token(config: Config) -> int:
    """The decoder's first input. It is T5's padding token, unless the config names another."""
    tokens = (getattr(config, "decoder_start_token_id", None), config.pad_token_id, 0)
    return next(token for token in tokens if token is not None)


def masked_tokens(
    config: Config,
    ids: IdsLike | None,
    embeds: EmbedsLike | None,
    mask: MaskLike | None,
    prefix: str = "",
) -> TextInputs:
    """Checks one tower's input. Errors put `prefix` before the arguments' names."""
    try:
        tokens = checked_tokens(config, ids, embeds)
    except ValueError as error:
        raise ValueError(str(error).replace("input", f"{prefix}input")) from None
    if mask is None:
        return tokens
    name = f"{prefix}attention_mask"
    return tokens._replace(key_mask=checked_mask(per_token(mask, name, tokens.shape), name))


def seq2seq_inputs(config: Config, wanted: Wanted, arguments: dict[str, Any]) -> Seq2SeqInputs:
    given = dict.fromkeys(ARGUMENTS) | arguments
    target, encoded = _target(config, given), given["encoder_outputs"]
    ids, embeds, mask = (given[name] for name in ARGUMENTS[:3])
    if (cache := given["cache"]) is not None:
        target = _with_cache(target, cache, wanted)
        if cache.memory is not None:
            if any(given[name] is not None for name in ARGUMENTS[:4]):
                raise ValueError(
                    "The cache remembers the encoder's output. Pass only the decoder's new tokens, "
                    "or start a new cache."
                )
            return Seq2SeqInputs(None, target, False, wanted)
    if encoded is not None:
        ids, embeds = None, encoded if hasattr(encoded, "shape") else encoded[0]
    source = masked_tokens(config, ids, embeds, mask)
    if source.shape[0] != target.shape[0]:
        raise ValueError(
            f"The encoder got {source.shape[0]} rows and the decoder {target.shape[0]}. Give both "
            "one row for each example."
        )
    return Seq2SeqInputs(source, target, encoded is not None, wanted)


def _target(config: Config, given: dict[str, Any]) -> TextInputs:
    """The decoder's input, which by default is the labels shifted right."""
    labels = given["labels"]
    ids, embeds = given["decoder_input_ids"], given["decoder_inputs_embeds"]
    if labels is not None:
        labels = checked_ids(labels, config.vocab_size, "labels", "the vocabulary", ignorable=True)
        if labels.ndim != 2 or not labels.size:
            raise ValueError(f"labels has shape {labels.shape}, but must be [batch, length].")
    if ids is None and embeds is None:
        if labels is None:
            raise ValueError(
                "The decoder has no input. Pass labels or decoder_input_ids, or call js.generate."
            )
        earlier = jnp.where(labels == IGNORED, config.pad_token_id or 0, labels)[:, :-1]
        ids = jnp.pad(earlier, ((0, 0), (1, 0)), constant_values=start_token(config))
    target = masked_tokens(config, ids, embeds, given["decoder_attention_mask"], "decoder_")
    if labels is not None:
        per_token(labels, "labels", target.shape)
    return target._replace(labels=labels)


def _with_cache(target: TextInputs, cache: KVCache, wanted: Wanted) -> TextInputs:
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache is a {type(cache).__name__}. Make one with model.init_cache.")
    if any(wanted) or target.labels is not None:
        raise ValueError(
            "With a cache there is no loss and no output by layer. Leave those out, or the cache."
        )
    cache.check_room(*target.shape)
    real = jnp.ones(target.shape, bool) if target.key_mask is None else target.key_mask
    return target._replace(key_mask=real, cache=cache)
