"""Reading a model's `generation_config` from a checkpoint, and writing it to one."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING

from jaxshard.core.fields import Fields, Json
from jaxshard.io.formats.json_files import json_bytes
from jaxshard.io.metadata.config import sub_config
from jaxshard.io.metadata.files import GENERATION_CONFIG
from jaxshard.models.base import PretrainedModel
from jaxshard.models.generation_config import new_config, settings_among, settings_of
from jaxshard.models.language_head import LanguageHead
from jaxshard.models.provenance import Provenance

if TYPE_CHECKING:
    from transformers import GenerationConfig

_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
# With `_from_model_config`, transformers 4 may replace the file's values by config.json's.
_NOT_WRITTEN = ("_from_model_config", "compile_config")


def check_fetched(model: PretrainedModel, files: Mapping[str, bytes], source: Provenance) -> None:
    """Refuses a model whose end tokens may be in a file that could not be fetched."""
    if _generates(model) and GENERATION_CONFIG in {*source.unfetched} - files.keys():
        raise FileNotFoundError(
            f"The {GENERATION_CONFIG} of {source.name!r}, which names its end tokens, is not in "
            "the cache, and the hub is out of reach. Load it once online. If it has no such file, "
            "give the path of its cached folder instead."
        )


def restore_generation_config(model: PretrainedModel, config: Fields, overrides: Fields) -> None:
    """Gives a loaded model its checkpoint's settings. `config` is config.json as written."""
    stored, changes = _read(model.origin.files, config), _in_overrides(model, overrides)
    model.generation_config = new_config(_config_tokens(model) | stored | changes)


def generation_config_from(
    model: PretrainedModel, files: Mapping[str, bytes]
) -> "GenerationConfig":
    """The settings in an adapter's files, with those that the user changed on the model on top."""
    now, loaded = settings_of(model.generation_config), _as_loaded(model)
    changed = {n: now.get(n) for n in now.keys() | loaded if now.get(n) != loaded.get(n)}
    return new_config(_config_tokens(model) | _read(files, {}) | changed)


def has_changed_settings(model: PretrainedModel) -> bool:
    """Whether they differ from its config's tokens and the generation_config.json it came with."""
    return settings_of(model.generation_config) != _as_loaded(model)


def generation_files(model: PretrainedModel) -> dict[str, bytes]:
    """The generation_config.json to save, unless the model neither generates nor came with one."""
    if not _generates(model) and GENERATION_CONFIG not in model.origin.files:
        return {}
    # A token that was unset is written as null, or config.json's would return at the next load.
    content = _to_bytes(dict.fromkeys(_config_tokens(model)) | settings_of(model.generation_config))
    _check_opens(content, "model.generation_config")
    return {GENERATION_CONFIG: content}


def with_generation_settings(
    files: Mapping[str, bytes], config: Fields, overrides: Fields
) -> dict[str, bytes]:
    """The auxiliary files for a converted copy of a checkpoint.

    Its generation_config.json gets the overrides, and settings that only an old config.json had.
    """
    stored, changes = _read(files, config), _in_overrides(PretrainedModel, overrides)
    if changes if GENERATION_CONFIG in files else stored.keys() - {*_TOKENS}:
        files = {**files, GENERATION_CONFIG: _to_bytes(stored | changes)}
    if GENERATION_CONFIG in files:
        _check_opens(files[GENERATION_CONFIG], "the source's file")
    return dict(files)


def with_end_token(content: dict[str, Json], model: PretrainedModel) -> dict[str, Json]:
    """Copies the end token into config.json's text config.

    For a language model inside a larger model, transformers reads it only from there.
    """
    name, token = model.text_config_name, settings_of(model.generation_config).get("eos_token_id")
    if model.text_part() is model or token is None or name not in content:
        return content
    return content | {name: {**sub_config(content, name), "eos_token_id": token}}


def _generates(model: PretrainedModel) -> bool:
    return isinstance(model.text_part(), LanguageHead)


def _check_opens(content: bytes, where: str) -> None:
    from transformers import GenerationConfig  # slow to import

    try:
        GenerationConfig.from_dict(json.loads(content))
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(
            f"transformers would refuse this {GENERATION_CONFIG}, and the model with it, so "
            f"nothing was saved: {error} Correct {where}, and save again."
        ) from None


def _as_loaded(model: PretrainedModel) -> dict[str, Json]:
    return settings_of(new_config(_config_tokens(model) | _read(model.origin.files, {})))


def _read(files: Mapping[str, bytes], config: Fields) -> dict[str, Json]:
    """The settings in generation_config.json or, as in transformers, else in config.json."""
    if GENERATION_CONFIG in files:
        try:
            return {**json.loads(files[GENERATION_CONFIG])}
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"The checkpoint's {GENERATION_CONFIG}, which names its end tokens, is no JSON "
                f"object ({error}). Mend it, fetch it again, or delete it to go by config.json."
            ) from None
    return {name: value for name, value in settings_among(config).items() if value is not None}


def _config_tokens(model: PretrainedModel) -> dict[str, Json]:
    settings = settings_among(vars(model.text_part().config))
    return {name: settings[name] for name in _TOKENS if settings.get(name) is not None}


def _in_overrides(
    model: PretrainedModel | type[PretrainedModel], overrides: Fields
) -> dict[str, Json]:
    """The generation settings among config overrides, including those of the text config."""
    text = overrides.get(model.text_config_name) or {}
    return settings_among({**(text if isinstance(text, Mapping) else vars(text)), **overrides})


def _to_bytes(settings: Fields) -> bytes:
    plain = {n: v.to_dict() if v and hasattr(v, "to_dict") else v for n, v in settings.items()}
    return json_bytes({name: value for name, value in plain.items() if name not in _NOT_WRITTEN})
