"""The files that lie beside a model's weights: its tokenizer, processor and generation settings."""

import contextlib
import fnmatch
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

GENERATION_CONFIG, TOKENIZER_CONFIG = "generation_config.json", "tokenizer_config.json"
_TOKEN_MAP = "special_tokens_map.json"
_VOCABULARIES = (
    *("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("vocab.json", "vocab.txt", "tekken.json", "*.tiktoken"),
)
_TOKENIZER = (
    *(*_VOCABULARIES, TOKENIZER_CONFIG, "merges.txt", "added_tokens.json"),
    *(_TOKEN_MAP, "chat_template.*", "additional_chat_templates/*.jinja"),
)
_TOKENIZER_FOLDERS = ("", "qformer_tokenizer/")
TOKENIZER_FILES = tuple(folder + name for folder in _TOKENIZER_FOLDERS for name in _TOKENIZER)
COMPANIONS = (*TOKENIZER_FILES, GENERATION_CONFIG, "*processor_config.json")


def read_files(folder: Path, patterns: tuple[str, ...] = COMPANIONS) -> dict[str, bytes]:
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def tokenizer_in(files: Mapping[str, bytes]) -> dict[str, bytes]:
    return _matching(files, TOKENIZER_FILES)


def main_tokenizer_in(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Without a Q-Former's."""
    return _matching(files, _TOKENIZER)


def digest(files: Mapping[str, bytes]) -> str:
    """Of the tokenizer among the files."""
    found = hashlib.sha256()
    for name, content in sorted(tokenizer_in(without_spare_map(files)).items()):
        found.update(name.encode() + hashlib.sha256(content).digest())
    return found.hexdigest()[:16]


def has_vocabulary(files: Mapping[str, bytes], folder: str = "") -> bool:
    """Whether they hold a whole tokenizer, and not only settings or a chat template for one."""
    return bool(_matching(files, _VOCABULARIES, folder))


def with_other_files(files: Mapping[str, bytes], others: Mapping[str, bytes]) -> dict[str, bytes]:
    """`files | others`, except that two whole tokenizers' files never mix."""
    folders = [folder for folder in _TOKENIZER_FOLDERS if has_vocabulary(others, folder)]
    replaced = {name for folder in folders for name in _matching(files, _TOKENIZER, folder)}
    return {name: content for name, content in files.items() if name not in replaced} | {**others}


def without_spare_map(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Leaves out a map of special tokens that the tokenizer's config makes needless.

    transformers 5 writes none, but prefers one to what it did write. So the map would undo a new
    pad token, if the user's tokenizer were saved into the same folder.
    """
    with contextlib.suppress(KeyError, ValueError, TypeError):
        config, tokens = ({**json.loads(files[name])} for name in (TOKENIZER_CONFIG, _TOKEN_MAP))
        if "added_tokens_decoder" in config or tokens.items() <= config.items():
            return {name: content for name, content in files.items() if name != _TOKEN_MAP}
    return dict(files)


def _matching(
    files: Mapping[str, bytes], patterns: tuple[str, ...], folder: str = ""
) -> dict[str, bytes]:
    return {name: files[name] for each in patterns for name in fnmatch.filter(files, folder + each)}
