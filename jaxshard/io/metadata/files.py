"""The auxiliary files of a model folder: its tokenizer, processor and generation settings.

They are held as a dict from each file's relative path to its bytes.
"""

import contextlib
import fnmatch
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

CONFIG = "config.json"
GENERATION_CONFIG, TOKENIZER_CONFIG = "generation_config.json", "tokenizer_config.json"
SOURCE_TOKENIZER = "_source_tokenizer"  # a key of config.json; see `output/tokenizer.py`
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
_TOKENIZER_FILES = tuple(folder + name for folder in _TOKENIZER_FOLDERS for name in _TOKENIZER)
AUXILIARY_FILES = (*_TOKENIZER_FILES, GENERATION_CONFIG, "*processor_config.json")


def read_files(folder: Path) -> dict[str, bytes]:
    """The auxiliary files that a folder has."""
    paths = (path for pattern in AUXILIARY_FILES for path in folder.glob(pattern))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def tokenizer_files(files: Mapping[str, bytes]) -> dict[str, bytes]:
    return _matching(files, _TOKENIZER_FILES)


def main_tokenizer_files(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """`tokenizer_files`, without those of a Q-Former's tokenizer."""
    return _matching(files, _TOKENIZER)


def tokenizer_digest(files: Mapping[str, bytes]) -> str:
    """A short hash that identifies the tokenizer among the files."""
    digest = hashlib.sha256()
    for name, content in sorted(tokenizer_files(without_redundant_token_map(files)).items()):
        digest.update(name.encode() + hashlib.sha256(content).digest())
    return digest.hexdigest()[:16]


def has_vocabulary(files: Mapping[str, bytes], folder: str = "") -> bool:
    """Whether they hold a whole tokenizer, and not only settings or a chat template for one."""
    return bool(_matching(files, _VOCABULARIES, folder))


def merge_files(files: Mapping[str, bytes], later: Mapping[str, bytes]) -> dict[str, bytes]:
    """`files | later`, but a whole tokenizer in `later` replaces every file of the earlier one."""
    folders = [folder for folder in _TOKENIZER_FOLDERS if has_vocabulary(later, folder)]
    replaced = {name for folder in folders for name in _matching(files, _TOKENIZER, folder)}
    return {name: content for name, content in files.items() if name not in replaced} | {**later}


def without_redundant_token_map(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Leaves out special_tokens_map.json if tokenizer_config.json makes it needless.

    transformers 5 no longer writes that file, but lets one that exists win. It would undo a new pad
    token if the user then saved a tokenizer into the same folder.
    """
    with contextlib.suppress(KeyError, ValueError, TypeError):
        config, tokens = ({**json.loads(files[name])} for name in (TOKENIZER_CONFIG, _TOKEN_MAP))
        if "added_tokens_decoder" in config or tokens.items() <= config.items():
            return {name: content for name, content in files.items() if name != _TOKEN_MAP}
    return dict(files)


def _matching(
    files: Mapping[str, bytes], patterns: tuple[str, ...], folder: str = ""
) -> dict[str, bytes]:
    return {name: files[name] for glob in patterns for name in fnmatch.filter(files, folder + glob)}
