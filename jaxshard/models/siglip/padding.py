"""Padding SigLIP's text to the length that it was trained on, as its tokenizer would have."""

import functools
import json
from collections.abc import Mapping

import jax
import numpy as np

from jaxshard.core.annotations import Config

_GEMMA_VOCABULARY = 256_000
_DEFAULT_PAD = 1  # transformers' value for a config that names none


def padded_ids(
    ids: jax.Array | np.ndarray,
    trained_length: int,
    config: Config,
    files: Mapping[str, bytes],
    per_token_arguments: list[str],
) -> jax.Array | np.ndarray:
    """Pads `[batch, length]` ids to `trained_length`, or says why that cannot be done.

    Args:
        files: The checkpoint's files, which may include its tokenizer.
        per_token_arguments: The names of any masks or positions, which could not be padded too.
    """
    length = ids.shape[1]

    def refusal(cause: str, advice: str = "") -> ValueError:
        return ValueError(
            f"The text has {length} tokens, but SigLIP was trained on {trained_length} and pools "
            f"at the last. It cannot be padded here, as {cause}. Tokenize with "
            f"padding='max_length', max_length={trained_length}{advice}."
        )

    if per_token_arguments:
        names = " and ".join(per_token_arguments)
        advice = f", or leave out {names}: the published models were trained without"
        raise refusal(f"the padding's {names} would be a guess", advice)
    token, side = _tokenizer_padding(
        files.get("tokenizer_config.json"), files.get("tokenizer.json")
    )
    if side != "right":
        raise refusal("its tokenizer does not pad on the right")
    # SigLIP 2's configs leave the default, which is the end token of their tokenizer, Gemma's.
    is_stale = config.pad_token_id == _DEFAULT_PAD and config.vocab_size >= _GEMMA_VOCABULARY
    token = config.pad_token_id if token is None and not is_stale else token
    if token is None or not 0 <= token < config.vocab_size:
        raise refusal("neither a tokenizer nor the config's pad_token_id tells its pad token")
    widths = ((0, 0), (0, trained_length - length))
    return ids.__array_namespace__().pad(ids, widths, constant_values=token)


@functools.lru_cache(maxsize=2)  # a tokenizer.json may have 30 MB
def _tokenizer_padding(config: bytes | None, tokenizer: bytes | None) -> tuple[int | None, str]:
    """The id that a tokenizer pads with, if its files tell, and on which side."""
    settings = json.loads(config or "{}")
    token, side = settings.get("pad_token"), settings.get("padding_side", "right")
    token = token["content"] if isinstance(token, dict) else token
    added = settings.get("added_tokens_decoder") or {
        entry["id"]: entry for entry in json.loads(tokenizer or "{}").get("added_tokens", ())
    }
    return next((int(n) for n, entry in added.items() if entry["content"] == token), None), side
