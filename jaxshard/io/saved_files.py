"""Choosing the tokenizer and the other small files that are saved with a model or an adapter.

A folder may hold a tokenizer already: its user's, with added tokens, or another model's. To tell
them apart, each save notes a digest of the tokenizer that its model came with.
"""

import contextlib
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Protocol

from jaxshard.io import companions
from jaxshard.io.adapters.base_record import BaseRecord
from jaxshard.io.added_tokens import without_short_tokenizer
from jaxshard.io.companions import (
    digest,
    has_vocabulary,
    read_files,
    tokenizer_in,
    with_other_files,
    without_spare_map,
)
from jaxshard.io.folders import is_same
from jaxshard.io.formats import peft_format
from jaxshard.io.formats.json_files import read_json
from jaxshard.io.generation_settings import generation_files, has_new_settings
from jaxshard.io.source import CONFIG, SOURCE_TOKENIZER, Source, holds_model
from jaxshard.models.base import PretrainedModel
from jaxshard.models.provenance import Provenance


class Saveable(Protocol):
    """A tokenizer or a processor of transformers."""

    def save_pretrained(self, folder: str, /) -> object: ...


TokenizerOption = Saveable | Literal[False] | None


def files_of_model(
    model: PretrainedModel, folder: Path, tokenizer: TokenizerOption, overwrite: bool
) -> dict[str, bytes]:
    """All that the folder is to hold beside the model's config and weights."""
    origin, settings = model.origin, generation_files(model)
    if tokenizer is None:
        config, source = model.config.to_dict(), origin.folder
        files = files_for(folder, origin.files | settings, config, overwrite, source, origin.name)
        files = without_spare_map(with_source_tokenizer(files, model, origin.provenance))
        files = without_short_tokenizer(files, model, folder)
    else:
        own = {n: c for n, c in origin.files.items() if n not in tokenizer_in(origin.files)}
        files = own | settings | (_files_of_tokenizer(tokenizer) if tokenizer is not False else {})
    # Otherwise a file that was put in a fresh folder stays.
    return files | settings if has_new_settings(model) else files


def _files_of_tokenizer(tokenizer: Saveable) -> dict[str, bytes]:
    if not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(
            f"tokenizer is a {type(tokenizer).__name__}. Give a tokenizer or a processor of "
            "transformers, or False to save none."
        )
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(scratch)
        return read_files(Path(scratch))


def with_source_tokenizer(
    files: dict[str, bytes], model: PretrainedModel, provenance: Provenance
) -> dict[str, bytes]:
    """Fetches a tokenizer that was not in the hub's cache when the model was loaded."""
    config = getattr(model.config, model.text_config_name, model.config)
    if has_vocabulary(files) or not hasattr(config, "vocab_size"):
        return files
    if companions.TOKENIZER_CONFIG not in provenance.unfetched:
        return files
    found = Source.reopen(provenance, local_files_only=False)
    if companions.TOKENIZER_CONFIG in found.provenance.unfetched and not has_vocabulary(
        found.files
    ):
        raise FileNotFoundError(
            f"The tokenizer of {provenance.name!r} is not in the cache, and the hub is out of "
            "reach, so nothing was saved. Try again online or, in Python, pass your own as "
            "tokenizer=..., or tokenizer=False to save none."
        )
    return tokenizer_in(found.files) | files


def files_for(
    folder: Path,
    files: Mapping[str, bytes],
    config: Mapping[str, Any],
    overwrite: bool,
    source: Path | None,
    name: str | None,
) -> dict[str, bytes]:
    """A model's `files`, with those in the folder that are to stay.

    `source` is the folder that the model was loaded from, and `name` what it was called.
    """
    there, own = read_files(folder), tokenizer_in(files)
    replaces = overwrite and not is_same(folder, source)
    if not (folder / CONFIG).exists() and not (folder / peft_format.CONFIG).exists():
        return with_other_files(there, files) if replaces else with_other_files(files, there)
    if (folder / CONFIG).exists() and not holds_model(folder):  # so no old model takes these along
        files = {n: c for n, c in there.items() if n not in tokenizer_in(there)} | {**files}
    there = tokenizer_in(there)
    if there.items() <= own.items() or (replaces and own):
        return dict(files)
    before, came_with = _earlier_save(folder, config, own, name)
    same_type, same_size = (before.get(k) == config.get(k) for k in ("model_type", "vocab_size"))
    if is_same(folder, source) or (same_type and same_size and came_with == digest(own)):
        return with_other_files(files, there)  # it was saved for an earlier state of this model
    if overwrite and same_type and same_size and came_with != digest(there):
        return with_other_files(files, there)  # it fits, and this model has none to put there
    if overwrite or came_with == digest(there) or not same_type:
        return dict(files)
    raise FileExistsError(
        f"{folder} holds an earlier model with another tokenizer than this one came with, so "
        "nothing was saved. Choose another folder, or pass --overwrite (overwrite=True in Python) "
        "to replace both. To save a tokenizer of your own, pass it as tokenizer=..."
    )


def _earlier_save(
    folder: Path, config: Mapping[str, Any], tokenizer: Mapping[str, bytes], name: str | None
) -> tuple[Mapping[str, Any], str | None]:
    """The config of what the folder holds, or else `config`, and its source's tokenizer."""
    with contextlib.suppress(ValueError):  # a damaged file says neither
        if (folder / CONFIG).exists():
            before = read_json(folder / CONFIG)
            return before, before.get(SOURCE_TOKENIZER)
        came_with = BaseRecord.read(folder).source_tokenizer
        base = read_json(folder / peft_format.CONFIG).get("base_model_name_or_path")
        return config, came_with or (digest(tokenizer) if base == name else None)
    return config, None
