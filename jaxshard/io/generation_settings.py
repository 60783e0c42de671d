"""A model's generation settings, into and out of its checkpoint's files."""

import json
from collections.abc import Mapping
from typing import Any

from jaxshard.io.companions import GENERATION_CONFIG
from jaxshard.io.formats.json_files import json_bytes
from jaxshard.models.base import PretrainedModel
from jaxshard.models.generation_config import new_config, settings_among, settings_of
from jaxshard.models.language_head import LanguageHead
from jaxshard.models.provenance import Provenance

_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
# Under the first, transformers 4 may put config.json's values in place of the file's.
_NOT_WRITTEN = ("_from_model_config", "compile_config")


def check_fetched(model: PretrainedModel, files: Mapping[str, bytes], source: Provenance) -> None:
    """Refuses a model whose end tokens may be in a file that could not be fetched."""
    if _generates(model) and GENERATION_CONFIG in {*source.unfetched} - files.keys():
        raise FileNotFoundError(
            f"The {GENERATION_CONFIG} of {source.name!r}, which names its end tokens, is not in "
            "the cache, and the hub is out of reach. Load it once online. If it has no such file, "
            "give the path of its cached folder instead."
        )


def restore_generation_settings(
    model: PretrainedModel, stored_config: Mapping[str, Any], overrides: Mapping[str, Any]
) -> None:
    """Gives a model its checkpoint's settings. `stored_config` is config.json as written."""
    stored = _stored(model.origin.files, stored_config)
    model.generation_config = new_config(_tokens(model) | stored | _overridden(model, overrides))


def settings_after(model: PretrainedModel, files: Mapping[str, bytes]) -> Any:
    """The `GenerationConfig` for a model that takes on these files. What its user set stays."""
    now, came_with = settings_of(model.generation_config), _came_with(model)
    changed = {n: now.get(n) for n in now.keys() | came_with if now.get(n) != came_with.get(n)}
    return new_config(_tokens(model) | _stored(files, {}) | changed)


def with_generation_settings(
    files: Mapping[str, bytes], stored_config: Mapping[str, Any], overrides: Mapping[str, Any]
) -> dict[str, bytes]:
    """A checkpoint's other files, for a copy whose config.json is written anew."""
    stored, changes = _stored(files, stored_config), _overridden(PretrainedModel, overrides)
    if changes if GENERATION_CONFIG in files else stored.keys() - {*_TOKENS}:
        files = {**files, GENERATION_CONFIG: _file(stored | changes)}
    if GENERATION_CONFIG in files:
        _check_opens(files[GENERATION_CONFIG], "the source's file")
    return dict(files)


def generation_files(model: PretrainedModel) -> dict[str, bytes]:
    """The model's generation_config.json, unless it has no use for one."""
    if not _generates(model) and GENERATION_CONFIG not in model.origin.files:
        return {}
    # A null keeps config.json's token from standing in when the folder is loaded.
    content = _file(dict.fromkeys(_tokens(model)) | settings_of(model.generation_config))
    _check_opens(content, "model.generation_config")
    return {GENERATION_CONFIG: content}


def _generates(model: PretrainedModel) -> bool:
    return isinstance(model.text_part(), LanguageHead)


def _check_opens(content: bytes, where: str) -> None:
    try:
        type(new_config({})).from_dict(json.loads(content))
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(
            f"transformers would refuse this {GENERATION_CONFIG}, and the model with it, so "
            f"nothing was saved: {error} Correct {where}, and save again."
        ) from None


def with_end_token(content: dict[str, Any], model: PretrainedModel) -> dict[str, Any]:
    """config.json's content. Of a language model inside another, transformers reads only this."""
    name, token = model.text_config_name, settings_of(model.generation_config).get("eos_token_id")
    if model.text_part() is model or token is None or name not in content:
        return content
    return content | {name: content[name] | {"eos_token_id": token}}


def has_new_settings(model: PretrainedModel) -> bool:
    """Whether they differ from its config's tokens and the generation_config.json it came with."""
    return settings_of(model.generation_config) != _came_with(model)


def _came_with(model: PretrainedModel) -> dict[str, Any]:
    return settings_of(new_config(_tokens(model) | _stored(model.origin.files, {})))


def _stored(files: Mapping[str, bytes], stored_config: Mapping[str, Any]) -> dict[str, Any]:
    """As in transformers, config.json counts only where there is no file to read."""
    if GENERATION_CONFIG in files:
        try:
            return {**json.loads(files[GENERATION_CONFIG])}
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"The checkpoint's {GENERATION_CONFIG}, which names its end tokens, is no JSON "
                f"object ({error}). Mend it, fetch it again, or delete it to go by config.json."
            ) from None
    return {name: v for name, v in settings_among(stored_config).items() if v is not None}


def _tokens(model: PretrainedModel) -> dict[str, Any]:
    settings = settings_among(vars(model.text_part().config))
    return {name: settings[name] for name in _TOKENS if settings.get(name) is not None}


def _overridden(
    model: PretrainedModel | type[PretrainedModel], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    text = overrides.get(model.text_config_name) or {}
    return settings_among({**(text if isinstance(text, Mapping) else vars(text)), **overrides})


def _file(settings: Mapping[str, Any]) -> bytes:
    kept = {name: value for name, value in settings.items() if name not in _NOT_WRITTEN}
    return json_bytes({n: v.to_dict() if hasattr(v, "to_dict") else v for n, v in kept.items()})
