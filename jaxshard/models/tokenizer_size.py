"""Counting a tokenizer's tokens from its files, without building it."""

import contextlib
import json
from collections.abc import Callable, Mapping

_Readers = dict[str, Callable[[bytes], int]]


def _of_tokenizer_json(content: bytes) -> int:
    found = json.loads(content)
    added = (token["id"] + 1 for token in found["added_tokens"])
    return max([len(found["model"]["vocab"]), *added])


def _of_ids_by_token(content: bytes) -> int:
    return max(json.loads(content).values()) + 1


def _of_config(content: bytes) -> int:
    return max(map(int, json.loads(content)["added_tokens_decoder"])) + 1


def _of_sentencepiece(content: bytes) -> int:
    """The file starts with a protobuf field for each piece: a tag, a varint length, the piece."""
    count = place = 0
    while content[place : place + 1] == b"\n":
        length = 0
        for shift in range(0, 35, 7):
            place += 1
            length |= (content[place] & 0x7F) << shift
            if content[place] < 0x80:
                break
        count, place = count + 1, place + 1 + length
    return count


_VOCABULARIES: _Readers = {
    "tokenizer.json": _of_tokenizer_json,
    "vocab.json": _of_ids_by_token,
    "vocab.txt": lambda content: len(content.splitlines()),
    "tokenizer.model": _of_sentencepiece,
    "spiece.model": _of_sentencepiece,
}
_ADDITIONS: _Readers = {"added_tokens.json": _of_ids_by_token, "tokenizer_config.json": _of_config}
_SENTINELS: _Readers = {
    "tokenizer_config.json": lambda content: int(json.loads(content)["extra_ids"])  # T5's
}


def tokenizer_size(files: Mapping[str, bytes]) -> int | None:
    """One more than the highest id, or None if no file tells."""

    def largest(readers: _Readers) -> int:
        sizes = [0]  # a file that is missing or malformed counts for nothing
        for name, read in readers.items():
            with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError):
                sizes.append(read(files[name]))
        return max(sizes)

    if not (size := largest(_VOCABULARIES)):
        return None
    # tokenizer.json lists T5's sentinel tokens already.
    return max(size + largest(_SENTINELS) * ("tokenizer.json" not in files), largest(_ADDITIONS))
