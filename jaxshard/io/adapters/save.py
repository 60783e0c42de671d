"""Writing a model's adapters as a PEFT folder."""

import dataclasses
import os
import statistics
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal

from flax import nnx

from jaxshard.core.errors import printable_errors
from jaxshard.core.param_spec import spec_of
from jaxshard.core.paths import local_path
from jaxshard.io.adapters import base_record
from jaxshard.io.adapters import experts as expert_adapters
from jaxshard.io.adapters.base import find_base
from jaxshard.io.added_tokens import warn_of_short_tokenizer, warn_of_untrained_tokens
from jaxshard.io.companions import digest, read_files
from jaxshard.io.folders import ADAPTER, write_folder
from jaxshard.io.formats import peft_format, safetensors_format
from jaxshard.io.formats.json_files import json_bytes
from jaxshard.io.formats.tensors import Tensor
from jaxshard.io.parameters import StoredParameter, stored_parameters
from jaxshard.io.saved_files import TokenizerOption, files_of_model
from jaxshard.io.source import Source, holds_model
from jaxshard.layers.lora import Original
from jaxshard.layers.quantized import Codes
from jaxshard.lora.adapters import merge_sites
from jaxshard.lora.modules_to_save import WholeParam, aliases, variables_of_type
from jaxshard.lora.sites import Site, adapted, is_named, sites_of, tied_ends
from jaxshard.lora.tokens import with_tokens
from jaxshard.models.base import PretrainedModel
from jaxshard.models.naming import InputsFirst
from jaxshard.models.provenance import Provenance
from jaxshard.models.registry import architecture_of


@printable_errors()
def save_lora(
    model: nnx.Module,
    folder: str | os.PathLike,
    *,
    overwrite: bool = False,
    base: str | os.PathLike | Literal[False] | None = None,
    tokenizer: TokenizerOption = None,
) -> None:
    """Writes the adapters as PEFT does, with what trains beside them and any resized embedding.

    The folder names the checkpoint that holds the frozen weights, which is read again to be sure
    of that: the model's source, or else a folder that `save_pretrained` wrote for it. If neither
    holds them, nothing is written. With several processes all must call this, and the first writes.

    Args:
        base: Another folder or hub id to name. False names none, and compares nothing.
        tokenizer: A tokenizer or processor to save in place of the source's. False saves none.
    """
    if not (sites := adapted(model)):
        raise ValueError("The model has no adapters. Call js.add_lora, or use js.save_pretrained.")
    if 0 < len(_also_whole(model)) < len(sites):  # PEFT has no adapter inside a saved module
        model = nnx.clone(model)
        merge_sites(model, _also_whole(model))
    modules = _saved_modules(model)
    tensors = expert_adapters.for_peft(adapted(model), _tensors(model, modules))
    tensors = {peft_format.PREFIX + name: tensor for name, tensor in tensors.items()}

    def write(new: Path, tensors: Mapping[str, Tensor]) -> None:
        safetensors_format.write_file(new / ADAPTER.weights[0], tensors)

    target = local_path(folder)
    found = base_of(model, target, base) if isinstance(model, PretrainedModel) else None
    config = _config(model, modules, found.provenance if found else Provenance())

    def files() -> dict[str, bytes]:
        if not isinstance(model, PretrainedModel):
            return read_files(target) | {ADAPTER.config: json_bytes(config)}
        record = json_bytes(dataclasses.asdict(_record(model, found, target)))
        if holds_model(target) and tokenizer is None:  # these are its base's
            companions = read_files(target)
        else:
            companions = files_of_model(model, target, tokenizer, overwrite)
        return companions | {ADAPTER.config: json_bytes(config), base_record.NAME: record}

    write_folder(target, ADAPTER, files, tensors, write, overwrite)
    if isinstance(model, PretrainedModel):
        warn_of_untrained_tokens(model, target)
        if tokenizer is None:
            warn_of_short_tokenizer(model, target)


def base_of(
    model: PretrainedModel, folder: Path, base: str | os.PathLike | Literal[False] | None = None
) -> Source | None:
    """The checkpoint with the weights that an adapter's file in `folder` will not hold."""
    modules = _saved_modules(model)
    frozen = [
        each.name
        for each in stored_parameters(model)
        if not (isinstance(each.variable, nnx.LoRAParam) or _differs_from_its_source(each.variable))
        if not _inside(each.name, modules)
    ]
    return find_base(model, frozen, folder, base)


def _record(model: PretrainedModel, base: Source | None, folder: Path) -> base_record.BaseRecord:
    record = base_record.BaseRecord(source_tokenizer=digest(model.origin.files))
    if base is None:
        return dataclasses.replace(record, overrides=model.origin.provenance.overrides)
    how = base.provenance
    if how.revision is None:
        relative = Path(os.path.relpath(str(how.name), folder.resolve())).as_posix()
        checksum = base_record.checksum(base.tensors)
        record = dataclasses.replace(record, relative_path=relative, checksum=checksum)
    return dataclasses.replace(
        record,
        subfolder=how.subfolder,
        overrides=how.overrides,
        ignore_tensors=list(how.ignore_tensors),
        quantize=how.quantize,
        rounded_to=how.rounded_to,
    )


def _also_whole(model: nnx.Module) -> list[Site]:
    return [site for site in adapted(model) if isinstance(site.weight, WholeParam)]


def _by_every_name(model: nnx.Module) -> dict[str, StoredParameter]:
    own = {parameter.name: parameter for parameter in stored_parameters(model)}
    return own | {alias: own[name] for alias, name in aliases(model).items() if name in own}


def _saved_modules(model: nnx.Module) -> list[str]:
    """The innermost modules that hold the weights which train whole, and no frozen one."""
    parameters = _by_every_name(model)
    frozen = [name for name, p in parameters.items() if type(p.variable) in (nnx.Param, Codes)]
    whole = [name for name, p in parameters.items() if isinstance(p.variable, WholeParam)]
    owners = {name.rpartition(".")[0] for name in whole} - {""}
    owners -= {s.name for s in sites_of(model) if s.adapter or (s.looks_up and not s.is_called)}
    owners = {owner for owner in owners if not any(_inside(name, [owner]) for name in frozen)}
    return sorted(owner for owner in owners if not _inside(owner, owners))


def _inside(name: str, modules: Collection[str]) -> bool:
    return name.startswith(tuple(f"{module}." for module in modules))


def _tensors(model: nnx.Module, modules: list[str]) -> dict[str, Tensor]:
    """PEFT moves the weights of a module that it wraps down a level."""
    wrappers = {site.name: "base_layer" for site in adapted(model)}
    wrappers |= {site.name: "token_adapter.base_layer" for site in with_tokens(model)}

    def wrapped(name: str, wrappers: Mapping[str, str]) -> str:
        module = next((module for module in wrappers if _inside(name, [module])), None)
        return name if module is None else f"{module}.{wrappers[module]}{name.removeprefix(module)}"

    tensors, others = {}, aliases(model)
    unread = {
        f"{site.name}.weight" for site in sites_of(model) if site.looks_up and not site.is_called
    }
    for name, parameter in _by_every_name(model).items():
        variable = parameter.variable
        if _inside(name, modules) or peft_format.module_of(name) != name:
            tensors[name] = parameter.tensor()
        elif name in others or (name in unread and isinstance(variable, WholeParam)):
            continue
        elif isinstance(variable, nnx.LoRAParam) or _differs_from_its_source(variable):
            tensors[wrapped(name, wrappers)] = parameter.tensor()
    for _, _, original, name in variables_of_type(model, Original):
        if _differs_from_its_source(original) and (_inside(name, modules) or name in unread):
            key = wrapped(name, dict.fromkeys(modules, "original_module"))
            tensors[key] = StoredParameter(name, original).tensor()
    return tensors


def _differs_from_its_source(variable: nnx.Variable) -> bool:
    return spec_of(variable).resized or spec_of(variable).from_adapter


def _config(model: nnx.Module, modules: list[str], base: Provenance) -> dict[str, Any]:
    sites, parameters = adapted(model), _by_every_name(model)
    ranks = {site.peft_name: site.adapter.down.shape[-1] for site in sites}
    alphas = {site.peft_name: _plain(site.adapter.scale * ranks[site.peft_name]) for site in sites}
    rank, alpha = statistics.mode(ranks.values()), statistics.mode(alphas.values())
    parts = [name.split(".") for name in parameters if peft_format.module_of(name) == name]
    every_module = {".".join(words[:end]) for words in parts for end in range(1, len(words))}
    # PEFT takes the last word of an expert's projection, or of its parts, for a target too.
    every_module |= {name for site in sites_of(model) for name in site.names}
    bare = [site.peft_name for site in sites if site.is_parameter]
    task, table = getattr(model, "peft_task", None), getattr(model, "table", {})
    auto_mapping = {"base_model_class": architecture_of(model), "parent_library": "transformers"}
    return {
        "peft_type": "LORA",
        "task_type": task,
        "auto_mapping": auto_mapping if isinstance(model, PretrainedModel) and not task else None,
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {f"^{name}": own for name, own in ranks.items() if own != rank},
        "alpha_pattern": {f"^{name}": own for name, own in alphas.items() if own != alpha},
        "lora_dropout": max(site.adapter.dropout.rate for site in sites),
        "use_dora": sites[0].adapter.magnitude is not None,
        "init_lora_weights": True,
        "target_modules": _shortened(ranks.keys() - bare, every_module),
        **({"target_parameters": bare} if bare else {}),
        "modules_to_save": _shortened(modules, every_module) or None,
        "ensure_weight_tying": any({a.name, b.name} <= {*modules} for a, b in tied_ends(model)),
        "trainable_token_indices": {s.name: s.layer.tokens.ids for s in with_tokens(model)} or None,
        "fan_in_fan_out": any(isinstance(path, InputsFirst) for path in table.values()),
        "bias": _biases(parameters, modules, ranks),
        "inference_mode": True,
    }


def _plain(number: float) -> float:
    number = round(number, 9)
    return int(number) if number == int(number) else number


def _shortened(names: Collection[str], every_module: Collection[str]) -> list[str]:
    """The last words of the names, if those pick out the same modules."""
    endings = {name.rpartition(".")[2] for name in names}
    exact = {module for module in every_module if is_named(module, [*endings])} == {*names}
    return sorted(endings if exact and not any(map(str.isdecimal, endings)) else names)


def _biases(
    parameters: dict[str, StoredParameter], modules: list[str], targets: Collection[str]
) -> str:
    trained = [
        name
        for name, parameter in parameters.items()
        if name.endswith(".bias") and isinstance(parameter.variable, WholeParam)
        if not _inside(name, modules)
    ]
    if not trained:
        return "none"
    return "lora_only" if all(_inside(name, targets) for name in trained) else "all"
