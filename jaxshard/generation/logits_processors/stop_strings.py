"""Stop strings: ending a row at a text, however tokens cut it. Text is compared as UTF-8."""

import functools
import re
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt8

from jaxshard.generation.logits_processors.history import (
    WILDCARD,
    History,
    last_tokens,
    pattern_table,
)

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_ONE_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # SentencePiece's token for a byte
_NO_BYTE = 256


class StopStrings(NamedTuple):
    strings: Int[np.ndarray, "strings length"]
    text: UInt8[np.ndarray, " bytes"]  # every token's, one after another
    bounds: np.ndarray  # token t is text[bounds[t] : bounds[t + 1]]; the padding id is empty
    longest_token: int

    @classmethod
    def of(
        cls, strings: list[str], tokenizer: "PreTrainedTokenizerBase", vocab_size: int
    ) -> "StopStrings | None":
        if not strings:
            return None
        if not hasattr(tokenizer, "convert_tokens_to_string"):
            raise ValueError(
                f"stop_strings={strings!r:.80} needs the model's tokenizer. Pass tokenizer= (a "
                "processor's is processor.tokenizer), or stop_strings=None."
            )
        text, bounds = _vocabulary_bytes(tokenizer, len(tokenizer), vocab_size)
        table = pattern_table([list(string.encode()) for string in strings])
        return cls(table, text, bounds, int(np.diff(bounds).max()))

    def __call__(self, history: History) -> Bool[Array, " rows"]:
        """For each row, whether a string ends anywhere inside its newest token."""
        length, vocab_size = self.strings.shape[1], len(self.bounds) - 2
        # Spell out the last tokens, backwards. `owner` is the token that each byte belongs to.
        tokens = jnp.minimum(last_tokens(history, length, vocab_size), vocab_size)[:, ::-1]
        sizes = self.bounds[tokens + 1] - self.bounds[tokens]
        reach, back = sizes.cumsum(1), np.arange(self.longest_token + length)[None]
        owner = (back[:, :, None] >= reach[:, None]).sum(2)
        places = jnp.take_along_axis(self.bounds[tokens] + reach - 1, owner, 1, mode="clip") - back
        text = jnp.where(owner < length, self.text[places].astype(jnp.int32), _NO_BYTE)
        # Try every byte of the newest token as a string's last.
        ends = np.arange(self.longest_token)
        pieces = text[:, ends[:, None] + np.arange(length)[None]][:, :, None]
        wanted = self.strings[None, None, :, ::-1]
        found = ((pieces == wanted) | (wanted == WILDCARD)).all(3).any(2)
        return (found & (ends[None] < sizes[:, :1])).any(1)


@functools.lru_cache(4)
def _vocabulary_bytes(
    tokenizer: "PreTrainedTokenizerBase", size: int, vocab_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns `text` and `bounds`. `size` is in the cache's key, in case tokens are added."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode  # slow to import

    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    # Each token is decoded after a word, since a text's first token loses its leading space.
    lead = tokenizer.tokenize("a")
    skipped = len(tokenizer.convert_tokens_to_string(lead))

    def spelling(token: str) -> bytes:
        text = tokenizer.convert_tokens_to_string([*lead, token])[skipped:]
        if "\ufffd" in text:  # it holds part of a character
            if match := _ONE_BYTE.fullmatch(token):
                return bytes.fromhex(match[1])
            if all(letter in byte_of for letter in token):
                return bytes(byte_of[letter] for letter in token)
        return text.encode()

    tokens = {index: token for token, index in tokenizer.get_vocab().items()}
    spelt = [spelling(tokens[index]) if index in tokens else b"" for index in range(vocab_size)]
    bounds = np.cumsum([0, *map(len, spelt), 0], dtype=np.int32)
    return np.frombuffer(b"".join(spelt), np.uint8), bounds
