"""LoRA adapters in PEFT's folders."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from jaxshard.description import described
from jaxshard.errors import printable_errors
from jaxshard.formats import safetensors_format, weight_files
from jaxshard.formats.json_files import json_bytes, read_json
from jaxshard.formats.tensors import Tensor
from jaxshard.models.naming import InputsFirst
from jaxshard.models.registry import classes_of
from jaxshard.paths import local_path
from jaxshard.text import some
from jaxshard.training import lora
from jaxshard.training.lora_sites import Site, sites_of
from jaxshard.training.vocabulary import resize_token_embeddings
from jaxshard.weights import staging
from jaxshard.weights.folders import ADAPTER, write_folder
from jaxshard.weights.matching import check_tensor
from jaxshard.weights.parameters import StoredParameter, stored_parameters, stored_tensors

_PREFIX = "base_model.model."
# Settings that do not change what the saved tensors compute. Any other must be off.
_UNDERSTOOD = (
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode"),
    *("base_model_name_or_path", "revision", "r", "lora_alpha", "lora_dropout", "use_rslora"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("modules_to_save", "fan_in_fan_out", "init_lora_weights", "ensure_weight_tying"),
    *("megatron_core", "qalora_group_size", "eva_config"),
)
_LEAVE_THE_BASE_ALONE = (True, False, "gaussian", "eva", "orthogonal")
_SHAPE_CURE = (
    "Load the model that the adapter was trained on, with the same num_labels; for a larger "
    "vocabulary, call js.resize_token_embeddings first."
)


def save_lora(model: nnx.Module, folder: str | os.PathLike, *, overwrite: bool = False) -> None:
    """Writes the adapters as PEFT does, with what trains beside them and any resized embedding.

    With several processes all must call this, and the first one writes.
    """
    sites = lora.adapted(model)
    if not sites:
        raise ValueError("The model has no adapters. Call js.add_lora, or use js.save_pretrained.")
    tensors: dict[str, Tensor] = {}
    for parameter in stored_parameters(model):
        if isinstance(parameter.variable, nnx.LoRAParam) or described(parameter.variable).resized:
            tensors[parameter.name] = parameter.tensor()
    for module in (site.name for site in sites):  # PEFT moves such a module's weights down a level
        for leaf in ("weight", "bias"):
            if f"{module}.{leaf}" in tensors:
                tensors[f"{module}.base_layer.{leaf}"] = tensors.pop(f"{module}.{leaf}")

    def write(new: Path, tensors: Mapping[str, Tensor]) -> None:
        safetensors_format.write_file(new / ADAPTER.weights[0], tensors)

    files = {ADAPTER.config: json_bytes(_config(model, sites))}
    prefixed = {_PREFIX + name: tensor for name, tensor in tensors.items()}
    write_folder(local_path(folder), ADAPTER, files, prefixed, write, overwrite)


def _config(model: nnx.Module, sites: list[Site]) -> dict[str, Any]:
    adapter, table = sites[0].layer.adapter, getattr(model, "table", {})
    rank, names = adapter.down.shape[-1], {site.name for site in sites}
    endings = {name.rpartition(".")[2] for name in names}
    by_ending = {s.name for s in sites_of(model) if s.name.rpartition(".")[2] in endings}
    short = by_ending == names and not any(
        ending.isdecimal() or ending == "proj" for ending in endings
    )
    heads = [name for name in lora.CLASSIFIER_HEADS if hasattr(model, name) and name not in names]
    alpha = round(adapter.scale * rank, 9)
    return {
        "peft_type": "LORA",
        "task_type": getattr(model, "peft_task", None),
        "base_model_name_or_path": getattr(getattr(model, "origin", None), "name", None),
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": adapter.dropout.rate,
        "target_modules": sorted(endings if short else names),
        "modules_to_save": heads or None,
        "fan_in_fan_out": any(isinstance(path, InputsFirst) for path in table.values()),
        "bias": "none",
        "inference_mode": True,
    }


@printable_errors()
def load_lora(
    model: nnx.Module, folder: str | os.PathLike, *, rngs: nnx.Rngs | None = None
) -> None:
    """Adds a PEFT folder's adapters to the model, in place. `rngs` seeds their dropout."""
    source = local_path(folder)
    staging.finish_interrupted(source)
    config, tensors = _checked(source), adapter_tensors(source)
    rank = config["r"]
    scale = config.get("lora_alpha", 8) / (rank**0.5 if config.get("use_rslora") else rank)

    def adapt(model: nnx.Module) -> Any:
        sites = [
            s for s in sites_of(model) if any(f"{s.name}.lora_{x}.weight" in tensors for x in "AB")
        ]
        if not sites:
            raise ValueError(
                f"{source} adapts {some(tensors, 2)}, which {type(model).__name__} does not have. "
                "Load the model, and the class, that the adapter was trained on."
            )
        seeds = nnx.Rngs(0) if rngs is None else rngs
        lora.attach(model, sites, rank, scale, config.get("lora_dropout") or 0.0, seeds)
        return model

    # On a copy first, so that a folder that does not fit leaves the model as it was.
    trial = adapt(nnx.clone(model))
    loaded = {p.name: p.load(found, _sharding(p)) for p, found in _matched(trial, tensors, source)}
    for parameter in stored_parameters(adapt(model)):
        if parameter.name in loaded:
            parameter.variable.set_value(loaded[parameter.name])
    lora.keep_whole(model, loaded)  # so that saving again keeps them


def _sharding(parameter: StoredParameter) -> Any:
    sharding = parameter.variable.get_value().sharding
    return sharding if hasattr(sharding, "mesh") else None


def adapter_tensors(folder: Path) -> dict[str, Tensor]:
    """A PEFT folder's tensors, under the names that the adapted model has for them."""
    name = next((name for name in ADAPTER.weights if (folder / name).exists()), ADAPTER.weights[0])
    stored = weight_files.read(folder / name)
    return {n.removeprefix(_PREFIX).replace(".base_layer.", "."): t for n, t in stored.items()}


def for_adapter(
    folder: Path, base: dict[str, Any], cls: Any, overrides: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The class and the config overrides with which an adapter's base model was loaded."""
    if task := _checked(folder).get("task_type"):
        cls = cls or next((c for c in classes_of(base["model_type"]) if c.peft_task == task), None)
    tensors = adapter_tensors(folder)
    head = next(filter(None, (tensors.get(f"{n}.weight") for n in lora.CLASSIFIER_HEADS)), None)
    return cls, overrides if head is None else {"num_labels": head.shape[0]} | overrides


def fit_vocabulary(model: nnx.Module, folder: Path) -> None:
    """Resizes the vocabulary to that of any embedding which the adapter was saved with."""
    if hasattr(model, "get_input_embeddings"):
        table = model.get_input_embeddings()
        stored = adapter_tensors(folder).get(str(described(table.embedding).name))
        if stored is not None and stored.shape[0] != table.num_embeddings:
            resize_token_embeddings(model, stored.shape[0])


def _checked(source: Path) -> dict[str, Any]:
    if not (source / ADAPTER.config).is_file():
        raise FileNotFoundError(
            f"{source} has no {ADAPTER.config}. Give a folder that save_lora or PEFT wrote."
        )
    config = read_json(source / ADAPTER.config)
    unsupported = [name for name, value in config.items() if value and name not in _UNDERSTOOD]
    if config.get("peft_type", "LORA") != "LORA":
        unsupported = [f"peft_type={config['peft_type']}"]
    elif config.get("init_lora_weights", True) not in _LEAVE_THE_BASE_ALONE:
        unsupported = [f"init_lora_weights={config['init_lora_weights']}"]
    if unsupported:
        raise ValueError(
            f"{source} uses {some(unsupported)}, and only plain LoRA is supported. Merge it with "
            "PEFT's merge_and_unload, and load the result."
        )
    if not isinstance(config.get("r"), int) or config["r"] < 1:
        raise ValueError(
            f"{source / ADAPTER.config} must give the rank as r, but has {config.get('r')!r}."
        )
    return config


def _matched(
    model: nnx.Module, stored: dict[str, Tensor], source: Path
) -> list[tuple[StoredParameter, Tensor]]:
    """Each parameter that the file fills, with the tensor to fill it from."""
    tensors = dict(stored)
    for alias, own in (model.tied_names() if hasattr(model, "tied_names") else {}).items():
        if (tensor := tensors.pop(alias, None)) is not None:
            held = tensors.get(own) or stored_tensors(model)[own]
            if not np.array_equal(tensor.read().astype(held.dtype), held.read()):
                raise ValueError(
                    f"{source} holds an {alias!r} that differs from the {own!r} it is tied to."
                )
    matched = []
    for parameter in stored_parameters(model):
        if (tensor := tensors.pop(name := parameter.name, None)) is not None:
            check_tensor(name, tensor, parameter.stored_shape, _SHAPE_CURE)
            matched.append((parameter, tensor))
        elif name.endswith((".lora_A.weight", ".lora_B.weight")):
            raise ValueError(f"{source} lacks {name!r}. Save the adapter again.")
    if tensors:
        raise ValueError(f"{source} holds {some(tensors)}, which nothing in this model takes.")
    return matched
