"""A model's generation settings, into and out of its checkpoint's files."""

import json
import warnings
from collections.abc import Mapping
from typing import Any

from jaxshard.formats.json_files import json_bytes
from jaxshard.models.base import PretrainedModel
from jaxshard.models.generation_config import new_config, settings_among, settings_of
from jaxshard.models.language_head import LanguageHead

GENERATION_CONFIG = "generation_config.json"
_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
# Under the first, transformers 4 may put config.json's values in place of the file's.
_NOT_WRITTEN = ("_from_model_config", "compile_config")


def restore_generation_settings(
    model: PretrainedModel, stored_config: Mapping[str, Any], overrides: Mapping[str, Any]
) -> None:
    """Gives a model its checkpoint's settings. `stored_config` is config.json as written."""
    stored = _stored(model.origin.files, stored_config)
    model.generation_config = new_config(_tokens(model) | stored | _overridden(model, overrides))


def with_generation_settings(
    files: Mapping[str, bytes], stored_config: Mapping[str, Any], overrides: Mapping[str, Any]
) -> dict[str, bytes]:
    """A checkpoint's other files, for a copy whose config.json is written anew."""
    stored, changes = _stored(files, stored_config), _overridden(PretrainedModel, overrides)
    if changes if GENERATION_CONFIG in files else stored.keys() - {*_TOKENS}:
        return {**files, GENERATION_CONFIG: _file(stored | changes)}
    return dict(files)


def generation_files(model: PretrainedModel) -> dict[str, bytes]:
    """The model's generation_config.json, unless it has no use for one."""
    generates = isinstance(model.text_part(), LanguageHead)
    if not generates and GENERATION_CONFIG not in model.origin.files:
        return {}
    # A null keeps config.json's token from standing in when the folder is loaded.
    content = _file(dict.fromkeys(_tokens(model)) | settings_of(model.generation_config))
    try:
        type(new_config({})).from_dict(json.loads(content))
    except (ValueError, TypeError) as error:  # no reason to lose a trained model
        warnings.warn(
            f"transformers will refuse the saved {GENERATION_CONFIG}: {error} Correct "
            "model.generation_config, and save again.",
            stacklevel=3,
        )
    return {GENERATION_CONFIG: content}


def with_end_token(content: dict[str, Any], model: PretrainedModel) -> dict[str, Any]:
    """config.json's content. Of a language model inside another, transformers reads only this."""
    name, token = model.text_config_name, settings_of(model.generation_config).get("eos_token_id")
    if model.text_part() is model or token is None or name not in content:
        return content
    return content | {name: content[name] | {"eos_token_id": token}}


def has_new_settings(model: PretrainedModel) -> bool:
    """Whether they differ from its config's tokens and the generation_config.json it came with."""
    came_with = new_config(_tokens(model) | _stored(model.origin.files, {}))
    return settings_of(model.generation_config) != settings_of(came_with)


def _stored(files: Mapping[str, bytes], stored_config: Mapping[str, Any]) -> dict[str, Any]:
    """As in transformers, config.json counts only where there is no file to read."""
    if GENERATION_CONFIG in files:
        try:
            return {**json.loads(files[GENERATION_CONFIG])}
        except (ValueError, TypeError) as error:
            warnings.warn(
                f"The checkpoint's {GENERATION_CONFIG} is no JSON object ({error}), so config.json "
                "stands in. Mend it, or fetch it again.",
                stacklevel=2,
            )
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
