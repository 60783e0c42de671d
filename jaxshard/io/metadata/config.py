"""Building a transformers config from config.json and overrides, and writing it back."""

import contextlib
import copy
import difflib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from huggingface_hub.errors import StrictDataclassError

from jaxshard.core.annotations import Config
from jaxshard.core.errors import UnknownOptionError
from jaxshard.core.fields import Fields, Json, check_types
from jaxshard.core.garbage import collector_paused
from jaxshard.core.tensors import Tensor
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
_ROPE_TYPES = {
    **dict.fromkeys(("rope_type", "type"), str | None),
    **dict.fromkeys(("rope_theta", "factor", "attention_factor"), _NUMBER | None),
    **dict.fromkeys(("beta_fast", "beta_slow", "mscale", "mscale_all_dim"), _NUMBER | None),
    **dict.fromkeys(("low_freq_factor", "high_freq_factor"), _NUMBER | None),
    "original_max_position_embeddings": _NUMBER | None,
    "truncate": bool,
}
_WINDOW_KEYS = ("num_hidden_layers", "use_sliding_window", "sliding_window", "max_window_layers")
_POSITIVE = r"^n_(head|embd)$|^num_.*heads$|^(patch|hidden)_size$|^d_(model|kv)$"
# Lists of these lengths are built before any tensor can contradict them.
_LIMITS = dict.fromkeys(("n_layer", "num_layers", "num_hidden_layers", "num_decoder_layers"), 2**12)
_LIMITS["num_labels"] = 2**20
# What to tell a user who passes a keyword of transformers' `from_pretrained`.
_KEYWORDS_BY_HINT = {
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
_HINTS = {key: hint for hint, keys in _KEYWORDS_BY_HINT.items() for key in keys}
# An adapter records no override for these: they describe the files, or follow from its tensors.
_NOT_RECORDED = (
    *("architectures", "dtype", "model_type", "transformers_version", "_name_or_path"),
    *("vocab_size", "tie_word_embeddings", "separate_head"),
)
# Fields that do not affect what a loaded model computes in eval mode.
FREE_FIELDS = re.compile(
    r"drop|dtype|init|label|^_|^(output|return|summary|chunk_size)_|(bos|eos|pad|sep)_token_id"
    r"|^(architectures|transformers_version|use_cache|task_specific_params|n_ctx|type)$"
    r"|^(gradient_checkpointing|pretraining_tp|reorder_and_upcast_attn)$"
)


def build_config(content: Fields, overrides: Fields) -> Config:
    """The transformers config for a config.json's content. An unknown override is an error."""
    return _construct(apply_overrides(content, overrides))


def apply_overrides(content: Fields, overrides: Fields) -> dict[str, Json]:
    """A config.json's content with the overrides, and without what the old values implied."""
    return _override(content, _construct(content), overrides) if overrides else dict(content)


@collector_paused()  # the first config imports transformers, and PyTorch if it is installed
def _construct(content: Fields) -> Config:
    from transformers import CONFIG_MAPPING  # slow to import

    _check_fields(content)
    try:
        return CONFIG_MAPPING[content["model_type"]].from_dict(copy.deepcopy(dict(content)))
    except (StrictDataclassError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"The config is not valid: {' '.join(str(error).split())}") from error


def _check_fields(content: Fields) -> None:
    """Refuses the bad values that transformers lets through."""
    if content.get("per_layer_config"):
        raise ValueError(
            "The config has a per_layer_config, but all layers are built from the same fields. "
            "Remove it from config.json."
        )
    check_types(content, _UNDECLARED_KEYS, "The config")
    for key, value in content.items():
        if type(value) is int and value < 1 and re.search(_POSITIVE, key):
            raise ValueError(f"The config has {key} = {value}. Correct it to 1 or more.")
        if type(value) is int and value > _LIMITS.get(key, value):
            raise ValueError(
                f"The config claims {key!r} = {value}, and no model has more than {_LIMITS[key]}. "
                "Correct it, or fetch config.json again."
            )
        if isinstance(value, Mapping) and key.endswith("_config"):
            _check_fields(value)
        elif isinstance(value, Mapping) and key in _ROPE_KEYS:
            for rope in (value, *(v for v in value.values() if isinstance(v, Mapping))):
                check_types(rope, _ROPE_TYPES, f"The config's {key}")


def _override(content: Fields, config: Config, overrides: Mapping[str, Any]) -> dict[str, Json]:
    """`apply_overrides`, given the `config` that the unchanged content builds."""
    if "image_size" in overrides and (family := MAIN_CLASSES.get(type(config).model_type)):
        size_fields = family.fields_for_image_size(config, overrides["image_size"])
        others = {key: value for key, value in overrides.items() if key != "image_size"}
        overrides = merge_fields(size_fields, others)
    known = {*config.to_dict(), *config.attribute_map, *_OPTIONAL_KEYS, "num_labels"}
    known |= {"output_attentions", *(_ROPE_KEYS if hasattr(config, "rope_parameters") else ())}
    result = dict(content)
    for key, value in overrides.items():
        if key in _HINTS or key not in known:
            near = difflib.get_close_matches(key, sorted(known), 1)
            hint = _HINTS.get(key) or next((f"Did you mean {name!r}?" for name in near), "")
            raise UnknownOptionError(
                f"{key!r} is no option, nor a field of {type(config).__name__}. {hint}".rstrip()
            )
        if key in config.sub_configs and isinstance(value, Mapping):
            part = getattr(config, key)  # an older file may have its fields at the top
            value = _override(sub_config(content, key) or part.to_dict(), part, value)
        result.pop(key, None)
        result[config.attribute_map.get(key, key)] = value
    # What the file derived from the old values must be derived again.
    if overrides.get("num_labels", config.num_labels) != config.num_labels:
        result |= {key: overrides.get(key) for key in ("id2label", "label2id")}
    if "layer_types" not in overrides and overrides.keys() & _WINDOW_KEYS:
        kinds = result.pop("layer_types", None)
        if isinstance(kinds, list) and not hasattr(type(config), "layer_types"):  # none to derive
            count = result.get("num_hidden_layers")
            result["layer_types"] = kinds[:count] if isinstance(count, int) else kinds
    if overrides.keys() & _ROPE_KEYS and "rope_theta" not in config.rope_parameters:
        kinds, sets = config.rope_parameters, overrides.get("rope_parameters") or {}
        if overrides.keys() & _ROPE_KEYS[:2] or sets.keys() - kinds.keys():
            raise ValueError(
                "This model has rotary parameters for each kind of layer. Override them as "
                f"rope_parameters={{kind: {{...}}}}, with the kinds {', '.join(kinds)}."
            )
        result = {key: value for key, value in result.items() if key not in _ROPE_KEYS}
        result["rope_parameters"] = {
            kind: {"rope_theta": old["rope_theta"]} | sets.get(kind, old)
            for kind, old in kinds.items()
        }
    elif overrides.keys() & _ROPE_KEYS:
        given = (overrides[key] or {} for key in _ROPE_KEYS[1:] if key in overrides)
        rope = {"rope_theta": config.rope_parameters["rope_theta"]}
        rope |= next(given, config.rope_parameters)
        rope["rope_theta"] = overrides.get("rope_theta", rope["rope_theta"])
        result = {key: value for key, value in result.items() if key not in _ROPE_KEYS}
        result["rope_parameters"] = rope
    return result


def sub_config(fields: Fields, name: str) -> Fields:
    """The fields nested under a name such as "text_config". There may be none."""
    return nested if isinstance(nested := fields.get(name), Mapping) else {}


def merge_fields(fields: Fields, later: Fields) -> dict[str, Json]:
    """`fields | later`, but a sub-config that both have is merged too, and not replaced."""
    result = {**fields, **later}
    for key, new in later.items():
        old = fields.get(key)
        if key.endswith("_config") and isinstance(old, Mapping) and isinstance(new, Mapping):
            result[key] = merge_fields(old, new)
    return result


def as_json(fields: Fields) -> dict[str, Json]:
    """A deep copy in plain JSON types: config objects become dicts, and arrays lists."""

    def plain(value: Config | np.ndarray | np.dtype) -> Json:
        if hasattr(value, "to_dict"):
            return value.to_dict()
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return json.loads(json.dumps(dict(fields), default=plain))


def settle_config(
    config: Config, read_tensors: Callable[[], Mapping[str, Tensor]], *contents: Fields
) -> None:
    """Calls each family's `settle_config`, which fills in what only the checkpoint can tell.

    `contents` are config.json and any overrides as they were written. Later ones win.
    """
    for name, part, cls in families_in(config):
        written = contents if name is None else [sub_config(content, name) for content in contents]
        cls.settle_config(part, {k: v for each in written for k, v in each.items()}, read_tensors)


def changed_fields(before: Config, now: Config) -> dict[str, Json]:
    """The overrides that turn `before` into `now`, such as a new `pad_token_id`."""
    old, new = (as_json(config.to_dict()) for config in (before, now))
    found: dict[str, Json] = {}
    for key in (new.keys() & {*old, *_OPTIONAL_KEYS}) - {*_NOT_RECORDED, *_HINTS}:
        if key in now.sub_configs and new[key] and old[key]:
            if inner := changed_fields(getattr(before, key), getattr(now, key)):
                found[key] = inner
        elif new[key] != old.get(key):
            found[key] = new[key]
    return found


def conflicting_fields(config: Config, overrides: Fields) -> dict[str, tuple[Json, Json]]:
    """Where the overrides would change what the model computes: their value, and the config's.

    A nested field has a dotted name. Overrides that this kind of config lacks are ignored.
    """
    content, known = config.to_dict(), {}
    for key, value in overrides.items():
        with contextlib.suppress(UnknownOptionError):
            _override(content, config, {key: value})
            known[key] = value
    new, old = (
        dict(_fields_that_matter(as_json({"is_causal": True} | built.to_dict())))
        for built in (build_config(content, known), build_config(content, {}))
    )
    pairs = {name: (new.get(name), old.get(name)) for name in sorted(new | old)}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _fields_that_matter(fields: Fields, prefix: str = "") -> Iterator[tuple[str, Json]]:
    for key, value in fields.items():
        if FREE_FIELDS.search(key) or key in (*_NOT_RECORDED, "problem_type"):
            continue
        if isinstance(value, Mapping):
            yield from _fields_that_matter(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def exported_config(config: Config, architecture: str, dtype: np.dtype) -> dict[str, Json]:
    """The content of a config.json that transformers 4 and 5 both read correctly."""
    content = json.loads(config.to_json_string()) | {"architectures": [architecture]}
    text = (content.get("text_config"), getattr(config, "text_config", config))
    for fields, part in ((content, config), text):  # written even where it is the default
        if fields is not None and hasattr(part, "tie_word_embeddings"):
            fields["tie_word_embeddings"] = part.tie_word_embeddings
    return with_dtype(with_legacy_fields(content, config), dtype)


def exported_tensors(config: Config, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Lets each family in the config adjust the tensors that are about to be written."""
    for _, part, cls in families_in(config):
        tensors = cls.exported_tensors(part, tensors)
    return tensors


def with_legacy_fields(content: Fields, config: Config) -> dict[str, Json]:
    """Adds the fields that transformers 4 reads, such as `rope_theta` for `rope_parameters`."""
    content = dict(content)
    for name, part, cls in families_in(config):
        if name is None:
            content = cls.exported_fields(config, content)
        elif isinstance(content.get(name), Mapping):
            content[name] = with_legacy_fields(sub_config(content, name), part)
    if "rope_theta" in (rope := getattr(config, "rope_parameters", None) or {}):
        content |= {"rope_parameters": rope, "rope_theta": rope["rope_theta"]}
        if rope.get("rope_type", "default") != "default":
            content["rope_scaling"] = {k: v for k, v in rope.items() if k != "rope_theta"}
    return content


def with_dtype(content: Fields, dtype: np.dtype | None) -> dict[str, Json]:
    """Sets the weights' type in a config.json's content, and in each sub-config that names one."""
    if dtype is None:
        return dict(content)
    fields = dict.fromkeys(("dtype", "torch_dtype"), dtype.name)
    parts = {key: sub_config(content, key) for key in content if key.endswith("_config")}
    typed = {key: {**part, **fields} for key, part in parts.items() if any(map(part.get, fields))}
    return {**content, **typed, **fields}


def resizes_images(overrides: Fields) -> bool:
    """Whether the overrides set an image size, to which position tables must then be fitted."""
    return "image_size" in overrides or "image_size" in sub_config(overrides, "vision_config")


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
