"""Building transformers configs from files and overrides, and writing them back."""

import contextlib
import copy
import difflib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from huggingface_hub.errors import StrictDataclassError

from jaxshard.core.annotations import Config
from jaxshard.core.errors import UnknownOptionError
from jaxshard.core.fields import check_types
from jaxshard.io.formats.json_files import json_bytes
from jaxshard.models.base import PretrainedModel
from jaxshard.models.registry import MAIN_CLASSES, families_in

_ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters")
_NUMBER = int | float
# Read by some models, but not declared by their configs, so transformers checks no type.
_OPTIONAL_KEYS = {
    **dict.fromkeys(("classifier_dropout", "hidden_dropout"), _NUMBER | None),
    **dict.fromkeys(("is_causal", "token_classification_bias"), bool),
    "head_dim": int | None,
}
_UNDECLARED_KEYS = {
    **_OPTIONAL_KEYS,
    **dict.fromkeys(("is_gated_act", "scale_decoder_outputs", "separate_head"), bool),
    **dict.fromkeys(("output_attentions", "tie_word_embeddings"), bool | None),
    **dict.fromkeys(("decoder_start_token_id", "num_labels"), int | None),
    **dict.fromkeys(("rope_parameters", "rope_scaling"), dict | None),
    "dense_act_fn": str,
    "original_max_position_embeddings": _NUMBER,
    "rope_theta": _NUMBER | None,
}
_IN_ROPE = {
    **dict.fromkeys(("rope_type", "type"), str | None),
    **dict.fromkeys(("rope_theta", "factor", "attention_factor"), _NUMBER | None),
    **dict.fromkeys(("beta_fast", "beta_slow", "mscale", "mscale_all_dim"), _NUMBER | None),
    **dict.fromkeys(("low_freq_factor", "high_freq_factor"), _NUMBER | None),
    "original_max_position_embeddings": _NUMBER | None,
    "truncate": bool,
}
_WINDOW_KEYS = ("num_hidden_layers", "use_sliding_window", "sliding_window", "max_window_layers")
_LARGEST = {
    r"^n(um)?_.*layers?$|_depth$|heads?$|num_multimask": 2**12,
    r"num_labels|relative_attention|head_dim|(hidden|image|window)_size|^n_embd$|^d_": 2**20,
    r"vocab_size|intermediate_size|_dim$|^n_(inner|positions)$|num_query_tokens": 2**26,
}
_POSITIVE = r"^n_(head|embd)$|^num_.*heads$|^(patch|hidden)_size$|^d_(model|kv)$"
# Keywords of transformers' `from_pretrained`, by what does their job here.
_INSTEAD = {
    "Did you mean 'dtype'?": ("torch_dtype", "bnb_4bit_compute_dtype"),
    "Did you mean 'attention'?": ("attn_implementation", "use_flash_attention_2"),
    "Did you mean 'remat'?": ("gradient_checkpointing",),
    "Did you mean 'token'?": ("use_auth_token",),
    "Pass quantize='nf4'.": ("load_in_4bit", "bnb_4bit_quant_type"),
    "Pass quantize='int8'.": ("load_in_8bit",),
    "Pass quantize='nf4' or quantize='int8'.": ("quantization_config",),
    "Pass mesh=js.make_mesh(...), which says where the weights lie.": (
        *("device_map", "device", "device_mesh", "distributed_config", "tp_plan", "tp_size"),
        *("max_memory", "offload_folder", "offload_buffers", "offload_state_dict"),
    ),
    "Pass each field as a keyword, such as num_labels=3.": ("config",),
    "Assign model.generation_config after loading.": ("generation_config",),
    "Call js.load_state_dict after loading.": ("state_dict",),
    "Give the path of the weight file.": ("variant",),
    "Pass num_labels=... for a new head, or ignore_tensors=[...].": ("ignore_mismatched_sizes",),
    "Leave it out: remote code is never run.": ("trust_remote_code", "code_revision"),
    "Leave it out: loading needs no such switch.": (
        *("low_cpu_mem_usage", "use_safetensors", "weights_only", "use_kernels", "_fast_init"),
        *("experts_implementation", "output_loading_info", "force_download", "from_pt"),
    ),
}
_HINTS = {keyword: hint for hint, keywords in _INSTEAD.items() for keyword in keywords}
# These say what was saved, or follow from the tensors of the adapter that `changes` is for.
_NOT_CHANGES = (
    *("architectures", "dtype", "model_type", "transformers_version", "_name_or_path"),
    *("vocab_size", "tie_word_embeddings", "separate_head"),
)
# Fields that leave a loaded model's arithmetic as it is, dropout aside.
FREE_FIELDS = re.compile(
    r"drop|dtype|init|label|^_|^(output|return|summary|chunk_size)_|(bos|eos|pad|sep)_token_id"
    r"|^(architectures|transformers_version|use_cache|task_specific_params|n_ctx|type)$"
    r"|^(gradient_checkpointing|pretraining_tp|reorder_and_upcast_attn)$"
)


def build_config(content: Mapping[str, Any], overrides: Mapping[str, Any]) -> Any:
    """The config for a config.json's content. An override that it does not know is an error."""
    return _construct(overridden(content, overrides))


def overridden(content: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    return _overridden(content, _construct(content), overrides) if overrides else dict(content)


def _check_fields(content: Mapping[str, Any]) -> None:
    if content.get("per_layer_config"):
        raise ValueError(
            "The config has a per_layer_config, but all layers are built from the same fields. "
            "Remove it from config.json."
        )
    check_types(content, _UNDECLARED_KEYS, "The config")
    _check_sizes(content)
    for key, value in content.items():
        if isinstance(value, Mapping) and key.endswith("_config"):
            _check_fields(value)
        elif isinstance(value, Mapping) and key in _ROPE_KEYS:
            check_types(value, _IN_ROPE, f"The config's {key}")


def _check_sizes(content: Mapping[str, Any]) -> None:
    """Tables are built from these before any weight is seen."""
    for key, value in content.items():
        limit = next((most for words, most in _LARGEST.items() if re.search(words, key)), None)
        if limit is not None and type(value) is int and value > limit:
            raise ValueError(
                f"The config claims {key!r} = {value}, and no model has more than {limit}. Correct "
                "it, or fetch config.json again."
            )
        if re.search(_POSITIVE, key) and type(value) is int and value < 1:
            raise ValueError(f"The config has {key} = {value}. Correct it to 1 or more.")


def _construct(content: Mapping[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING  # slow to import

    _check_fields(content)
    try:
        return CONFIG_MAPPING[content["model_type"]].from_dict(copy.deepcopy(dict(content)))
    except (StrictDataclassError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"The config is not valid: {' '.join(str(error).split())}") from error


def _overridden(content: Mapping[str, Any], config: Config, overrides: Mapping[str, Any]) -> dict:
    if "image_size" in overrides and (family := MAIN_CLASSES.get(type(config).model_type)):
        others = {key: value for key, value in overrides.items() if key != "image_size"}
        overrides = merged(family.fields_for_image_size(config, overrides["image_size"]), others)
    rotary = hasattr(config, "rope_parameters")
    known = {*config.to_dict(), *config.attribute_map, *_OPTIONAL_KEYS, "num_labels"}
    known |= {"output_attentions", *(_ROPE_KEYS if rotary else ())}
    result = dict(content)
    for key, value in overrides.items():
        if key in _HINTS or key not in known:
            near = difflib.get_close_matches(key, sorted(known), 1)
            hint = _HINTS.get(key) or next((f"Did you mean {name!r}?" for name in near), "")
            raise UnknownOptionError(
                f"{key!r} is no option, nor a field of {type(config).__name__}. {hint}".rstrip()
            )
        if key in config.sub_configs and isinstance(value, Mapping):
            value = _overridden(content.get(key) or {}, getattr(config, key), value)
        result.pop(key, None)
        result[config.attribute_map.get(key, key)] = value
    # What the file derived from the old values must be derived again.
    if overrides.get("num_labels", config.num_labels) != config.num_labels:
        result |= {key: overrides.get(key) for key in ("id2label", "label2id")}
    if "layer_types" not in overrides and overrides.keys() & _WINDOW_KEYS:
        result.pop("layer_types", None)
    if overrides.keys() & _ROPE_KEYS:
        given = (overrides[key] or {} for key in _ROPE_KEYS[1:] if key in overrides)
        rope = {"rope_theta": config.rope_parameters["rope_theta"]}
        rope |= next(given, config.rope_parameters)
        rope |= {key: overrides[key] for key in _ROPE_KEYS[:1] if key in overrides}
        result = {k: v for k, v in result.items() if k not in _ROPE_KEYS}
        result["rope_parameters"] = rope
    return result


def merged(fields: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """`fields | later`, and so inside each sub-config."""
    parts = [key for key in later if all(isinstance(f.get(key), Mapping) for f in (fields, later))]
    inner = {key: merged(fields[key], later[key]) for key in parts if key.endswith("_config")}
    return {**fields, **later} | inner


def as_json(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A copy in JSON's types, with a dict for any config in it."""

    def simple(value: Any) -> Any:
        if hasattr(value, "to_dict"):
            return value.to_dict()
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return json.loads(json.dumps(dict(overrides), default=simple))


def changes(before: Config, now: Config) -> dict[str, Any]:
    """The overrides that give a config the fields that `now` has, such as a `pad_token_id`."""
    old, new = (as_json(config.to_dict()) for config in (before, now))
    found = {}
    for key in (new.keys() & {*old, *_OPTIONAL_KEYS}) - {*_NOT_CHANGES, *_HINTS}:
        if key in now.sub_configs and new[key] and old[key]:
            if inner := changes(getattr(before, key), getattr(now, key)):
                found[key] = inner
        elif new[key] != old.get(key):
            found[key] = new[key]
    return found


def unmet(config: Config, overrides: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The fields of its arithmetic that the overrides would change, with their value and its own.

    A nested field has a dotted name. Overrides that this kind of config lacks are passed over.
    """
    content, known = config.to_dict(), {}
    for key, value in overrides.items():
        with contextlib.suppress(UnknownOptionError):
            _overridden(content, config, {key: value})
            known[key] = value
    wanted, own = (
        dict(_arithmetic(as_json({"is_causal": True} | build_config(content, each).to_dict())))
        for each in (known, {})
    )
    pairs = {name: (wanted.get(name), own.get(name)) for name in sorted(wanted | own)}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _arithmetic(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in fields.items():
        if FREE_FIELDS.search(key) or key in (*_NOT_CHANGES, "problem_type"):
            continue
        if isinstance(value, Mapping):
            yield from _arithmetic(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def resizes_images(overrides: Mapping[str, Any]) -> bool:
    return "image_size" in overrides or "image_size" in (overrides.get("vision_config") or ())


def config_content(config: Config, architecture: str, dtype: Any) -> dict[str, Any]:
    """A config.json in the spellings of both transformers 4 and 5."""
    content = json.loads(config.to_json_string()) | {"architectures": [architecture]}
    for part, own in (
        (content, config),
        (content.get("text_config"), getattr(config, "text_config", 0)),
    ):
        if part is not None and hasattr(own, "tie_word_embeddings"):
            part["tie_word_embeddings"] = own.tie_word_embeddings
    return with_dtype(spelt_both_ways(content, config), dtype)


def settle(config: Config, read_tensors: Callable[[], Any], *contents: Mapping[str, Any]) -> None:
    """Lets each family complete its config. Of `contents`, the later override the earlier."""
    for name, part, cls in families_in(config):
        own = contents if name is None else [content.get(name) for content in contents]
        fields = {k: v for each in own if isinstance(each, Mapping) for k, v in each.items()}
        cls.settle_config(part, fields, read_tensors)


def exported_tensors(config: Config, tensors: dict[str, Any]) -> dict[str, Any]:
    for _, part, cls in families_in(config):
        tensors = cls.exported_tensors(part, tensors)
    return tensors


def spelt_both_ways(content: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """transformers 4 ignores `rope_parameters`, and a family may have more such fields."""
    content = dict(content)
    for name, part, cls in families_in(config):
        if name is None:
            content = cls.exported_fields(config, content)
        elif isinstance(content.get(name), Mapping):
            content[name] = spelt_both_ways(content[name], part)
    if rope := getattr(config, "rope_parameters", None):
        content |= {"rope_parameters": rope, "rope_theta": rope["rope_theta"]}
        if rope.get("rope_type", "default") != "default":
            content["rope_scaling"] = {k: v for k, v in rope.items() if k != "rope_theta"}
    return content


def with_dtype(content: dict[str, Any], dtype: Any) -> dict[str, Any]:
    """Names the type in the config, and in any part of it that names one."""
    if dtype is None:
        return content
    names = dict.fromkeys(("dtype", "torch_dtype"), dtype.name)
    parts = {key: part for key, part in content.items() if key.endswith("_config")}
    typed = {
        k: p | names for k, p in parts.items() if isinstance(p, dict) and any(map(p.get, names))
    }
    return content | typed | names


def with_image_size(files: Mapping[str, bytes], model: PretrainedModel) -> dict[str, bytes]:
    """A checkpoint's other files, with the image processor set to the model's image size."""
    files = dict(files)
    for name in [name for name in files if name.endswith("processor_config.json")]:
        content = json.loads(files[name])
        for settings in (content, content.get("image_processor"), content.get("video_processor")):
            if isinstance(settings, dict):
                model.resize_processor(settings)
        files[name] = json_bytes(content)
    return files
