"""A LoRA folder as PEFT writes it: its config, and what the names of its tensors mean."""

import dataclasses
import math
import re
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from jaxshard.core.fields import check_types
from jaxshard.core.text import some
from jaxshard.io.formats import weight_files
from jaxshard.io.formats.json_files import read_json
from jaxshard.io.formats.tensors import Tensor, unwrapped

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
PREFIX = "base_model.model."
TOKEN_ROWS = "token_adapter.trainable_tokens_delta"

_READ: dict[str, Any] = {
    "r": int,
    "lora_alpha": int | float,
    "lora_dropout": int | float | None,
    "rank_pattern": dict[str, int] | None,
    "alpha_pattern": dict[str, int | float] | None,
    **dict.fromkeys(("modules_to_save", "target_parameters"), list[str] | None),
    "trainable_token_indices": list[int] | dict[str, list[int]] | None,
    "init_lora_weights": bool | str,
    "auto_mapping": dict | None,
    "peft_version": str | None,
    **dict.fromkeys(("use_rslora", "use_dora", "ensure_weight_tying"), bool | None),
    **dict.fromkeys(("peft_type", "task_type", "base_model_name_or_path", "revision"), str | None),
}
# The tensors show what these chose, or they only guided the first values.
_WITHOUT_EFFECT = (
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("inference_mode", "fan_in_fan_out", "runtime_config", "use_qalora"),
    *("qalora_group_size", "megatron_core", "megatron_config", "loftq_config", "eva_config"),
    *("corda_config", "astra_config", "lora_ga_config", "modules_to_tie", "target_modules_to_tie"),
)
_VARIANTS = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "lora_bias"),
    *("monteclora_config", "use_bdlora", "velora_config"),
)
_LEAVE_THE_BASE_ALONE = (True, False, "gaussian", "eva", "orthogonal")
_NEWEST_KNOWN = (0, 22)  # the release of PEFT whose keys are listed here
_WRAPPERS = re.compile(r"\.(original_module|modules_to_save|(token_adapter\.)?base_layer)\b")
# Where PEFT's live model has an adapter's name, which a file saved from its state dict keeps.
_ADAPTER_NAME = re.compile(
    r"(?:(?<=\.lora_[AB])|(?<=\.lora_embedding_[AB])|(?<=\.lora_magnitude_vector)"
    r"|(?<=\.trainable_tokens_delta)|(?<=\.modules_to_save))\.(?!weight$|bias$)([^.]+)"
)
_NESTED = re.compile(r"\.experts\.base_layer\.lora_")  # the inner of two adapters
_OF_ADAPTERS = re.compile(rf"\.(lora_\w+(\.weight)?|{TOKEN_ROWS})$")


def read_config(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).is_file():
        raise FileNotFoundError(
            f"{folder} has no {CONFIG}. Give a folder that save_lora or PEFT wrote."
        )
    config = read_json(folder / CONFIG)
    unsupported = [name for name in _VARIANTS if config.get(name)]
    if config.get("peft_type", "LORA") != "LORA":
        unsupported = [f"peft_type={config['peft_type']}"]
    else:
        check_types(config, _READ, folder / CONFIG)
        if config.get("init_lora_weights", True) not in _LEAVE_THE_BASE_ALONE:
            unsupported = [f"init_lora_weights={config['init_lora_weights']}"]
    if unsupported:
        raise ValueError(
            f"{folder} uses {some(unsupported)}, and only LoRA and DoRA are supported. Merge it "
            "with PEFT's merge_and_unload, and load the result."
        )
    for key, fits in (("r", _is_rank), ("lora_alpha", math.isfinite), ("lora_dropout", _is_rate)):
        patterns = {"r": "rank_pattern", "lora_alpha": "alpha_pattern"}.get(key, "")
        for value in (config.get(key) or 0, *(config.get(patterns) or {}).values()):
            if not fits(value):
                raise ValueError(
                    f"{folder / CONFIG} has {value} in {key}{f' or {patterns}' * bool(patterns)}, "
                    "which is out of range. Correct it."
                )
    return config


def _is_rank(value: int) -> bool:
    return value > 0


def _is_rate(value: float) -> bool:
    return 0 <= value < 1


def version_of(config: dict[str, Any]) -> Version | None:
    """The release of PEFT that wrote the config. Those before 0.18, and `save_lora`, name none."""
    try:
        return Version((config.get("peft_version") or "").partition("@")[0])
    except InvalidVersion:
        return None


def check_known_keys(config: dict[str, Any], folder: Path) -> None:
    """A key of a later PEFT may choose a variant. One that its own PEFT ignored does not."""
    known, version = {*_READ, *_WITHOUT_EFFECT, *_VARIANTS}, version_of(config)
    unknown = [key for key, value in config.items() if value and key not in known]
    if unknown and (version is None or version.release[:2] > _NEWEST_KNOWN):
        raise ValueError(
            f"{folder / CONFIG} sets {some(unknown)}, which PEFT 0.22 does not know. If that "
            "leaves the adapter's outputs alone, remove it. Otherwise merge the adapter with "
            "PEFT's merge_and_unload, and load the result."
        )


@dataclasses.dataclass
class Contents:
    """A folder's tensors, under the names that the model has without PEFT's wrappers."""

    adapters: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    weights: dict[str, Tensor] = dataclasses.field(default_factory=dict)  # as the model uses them
    originals: dict[str, Tensor] = dataclasses.field(default_factory=dict)  # of saved modules


def read_tensors(folder: Path) -> Contents:
    file = next((name for name in WEIGHTS if (folder / name).exists()), WEIGHTS[0])
    contents, stored = Contents(), unwrapped(weight_files.read(folder / file))
    # A saved module's may be absent, and what follows is then the name of a part.
    keys = (key for key in stored if ".modules_to_save." not in key)
    if len(names := {name for key in keys for name in _ADAPTER_NAME.findall(key)}) > 1:
        raise ValueError(
            f"{folder / file} holds several adapters: {some(sorted(names))}. Save the one that you "
            "want with PEFT's save_pretrained."
        )
    names.add("default")
    # Longest first: a saved module may be there twice, and PEFT reads the plain name.
    for key, tensor in sorted(stored.items(), key=lambda item: -len(item[0])):
        if ".trainable_tokens_original." in key:  # the base's own rows
            continue
        name = _ADAPTER_NAME.sub(lambda m: m[0] * (m[1] not in names), key.removeprefix(PREFIX))
        name = name if _NESTED.search(name) else _WRAPPERS.sub("", name)
        if not _OF_ADAPTERS.search(name):
            (contents.originals if ".original_module." in key else contents.weights)[name] = tensor
        elif ".original_module." not in key:  # where an adapter never runs
            contents.adapters[name.replace("magnitude_vector.weight", "magnitude_vector")] = tensor
    return contents


def module_of(adapter_tensor: str) -> str:
    return _OF_ADAPTERS.sub("", adapter_tensor)
