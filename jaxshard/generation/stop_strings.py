"""Ending a row at a piece of text, however tokens cut it. Text is compared as UTF-8 bytes."""

import functools
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxshard.generation.bans import newest
from jaxshard.generation.prompts import ANY, right_aligned

_ONE_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # SentencePiece's token for a byte
_NO_BYTE = 256


class StopStrings(NamedTuple):
    strings: Any  # [strings, length]
    text: Any  # the bytes of every token, one after another
    bounds: Any  # [vocabulary + 2]: token t is text[bounds[t] : bounds[t + 1]]; padding is empty
    longest_token: int

    @classmethod
    def of(cls, strings: list[str], tokenizer: Any, vocab_size: int) -> "StopStrings | None":
        if not strings:
            return None
        if not hasattr(tokenizer, "convert_tokens_to_string"):
            raise ValueError(
                f"stop_strings={strings!r:.80} needs the model's tokenizer. Pass tokenizer= (a "
                "processor's is processor.tokenizer), or stop_strings=None."
            )
        text, bounds = _spellings(tokenizer, len(tokenizer), vocab_size)
        table = right_aligned([list(string.encode()) for string in strings])
        return cls(table, text, bounds, int(np.diff(bounds).max()))

    def __call__(self, history: jax.Array) -> jax.Array:
        """For each row, whether a string ends anywhere inside its newest token."""
        length, vocab_size = self.strings.shape[1], len(self.bounds) - 2
        # Everything runs backwards from the end of the text.
        tokens = jnp.minimum(newest(history, length, vocab_size), vocab_size)[:, ::-1]
        sizes = self.bounds[tokens + 1] - self.bounds[tokens]
        reach, back = sizes.cumsum(1), np.arange(self.longest_token + length)[None]
        owner = (back[:, :, None] >= reach[:, None]).sum(2)
        places = jnp.take_along_axis(self.bounds[tokens] + reach - 1, owner, 1, mode="clip") - back
        text = jnp.where(owner < length, self.text[places].astype(jnp.int32), _NO_BYTE)
        ends = np.arange(self.longest_token)
        pieces = text[:, ends[:, None] + np.arange(length)[None]][:, :, None]
        wanted = self.strings[None, None, :, ::-1]
        found = ((pieces == wanted) | (wanted == ANY)).all(3).any(2)
        return (found & (ends[None] < sizes[:, :1])).any(1)


@functools.lru_cache(4)
def _spellings(tokenizer: Any, size: int, vocab_size: int) -> tuple[np.ndarray, np.ndarray]:
    """`text` and `bounds`. The tokenizer's `size` renews them once tokens have been added."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode  # slow to import

    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    # A token is read after a word, since a text's first loses the space before it.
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
