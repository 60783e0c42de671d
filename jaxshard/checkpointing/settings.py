"""What a run's mathematics depends on and its tensors' shapes do not show.

Names come from configs, checkpoints and optax, never from how our modules are nested.
"""

import inspect
import json
import re
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal

import numpy as np
from flax import nnx

from jaxshard.checkpointing.state import State
from jaxshard.core.annotations import Config
from jaxshard.core.param_spec import name_of
from jaxshard.core.trees import dotted, named_variables
from jaxshard.io.configs import FREE_FIELDS
from jaxshard.io.formats.peft_format import module_of
from jaxshard.layers.base import Layer
from jaxshard.layers.lora import Adapter, TokenRows
from jaxshard.layers.quantized import method_of
from jaxshard.layers.rotary import Rotary
from jaxshard.models.base import PretrainedModel

_OF_LAYERS = (
    *("head_dim", "causal", "window", "scale", "rotary", "epsilon", "activation"),
    *("residual_after_norm", "norm_last"),
)
_LEARNING_RATE = re.compile(r"learning_rate|(^|_)lr($|_)|step_size|schedule|dtype")
_SAY_NOTHING = (
    *("scale", "scale_by_schedule", "scale_by_learning_rate", "WrappedSchedule"),
    *("identity", "chain", "with_extra_args_support"),
)
_EMPTY_CELL = types.CellType()
_SCALARS = (bool, int, float, str, type(None))


def of(state: State) -> dict[str, dict[str, Any]]:
    """For each model and optimizer, its settings by name."""
    found = {prefix: dict(_of_model(model)) for prefix, model in state.models.items()}
    found |= {prefix: _of_optimizer(optimizer) for prefix, optimizer in state.optimizers.items()}
    return json.loads(json.dumps(found, default=str))


def check(saved: Any, now: Any, allowed: Literal[True] | Collection[str], where: str) -> None:
    """A setting that one side lacks is passed over: libraries gain and lose some in time."""
    if allowed is True:
        return
    changes: dict[str, str] = {}
    for prefix, settings in now.items():
        for name, before, after in _differences(saved.get(prefix, {}), settings):
            if not any(f".{one}." in f".{name}." or one == f"{prefix}.{name}" for one in allowed):
                change = f"{prefix}.{name} was {before!r} and is {after!r}"
                changes.setdefault(name.rpartition(".")[2], change)
    if changes:
        raise ValueError(
            f"This is not what {where} was saved from: {'; '.join(changes.values())}. Build it as "
            f"it was or, if the change is meant, pass allow_changes={list(changes)}."
        )


def _differences(before: Any, after: Any) -> Iterator[tuple[str, Any, Any]]:
    for name in (name for name in after if name in before):
        old, new = before[name], after[name]
        if isinstance(old, dict) and isinstance(new, dict):  # where an absent key has a meaning
            pairs = ((key, old.get(key), new.get(key)) for key in sorted(old | new))
            yield from ((f"{name}.{key}", a, b) for key, a, b in pairs if a != b)
        elif old != new:
            yield name, old, new


def _of_model(model: nnx.Module) -> Iterator[tuple[str, Any]]:
    yield "quantize", method_of(model)
    modules = list(nnx.iter_modules(model))
    pretrained = [path for path, module in modules if isinstance(module, PretrainedModel)]
    for path, module in modules:
        if isinstance(module, Adapter):
            alpha = round(module.scale * module.down.shape[-1], 9)
            name = name_of(dotted((*path, "down")), module.down)
            yield f"{module_of(name)}.lora_alpha", alpha
        elif isinstance(module, TokenRows):
            name = name_of(dotted((*path, "rows")), module.rows)
            yield f"{module_of(name)}.trainable_token_indices", list(module.ids)
        elif any(path[:end] in pretrained for end in range(len(path))):
            continue
        elif isinstance(module, PretrainedModel):
            yield from _of_config(module.config, "".join(f"{part}." for part in path))
        elif isinstance(module, Layer):
            yield from _of_layer(path, module)


def _of_config(config: Config, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in ({"is_causal": True} | config.to_dict()).items():
        if name in config.sub_configs and value is not None:
            yield from _of_config(getattr(config, name), f"{prefix}{name}.")
        elif not FREE_FIELDS.search(name):
            if isinstance(value, Mapping):
                value = {k: v for k, v in value.items() if not FREE_FIELDS.search(str(k))}
            yield prefix + name, value


def _of_layer(path: tuple[Any, ...], layer: Layer) -> Iterator[tuple[str, Any]]:
    """For a model of the user's own, which has no config."""
    for inside, weight in list(named_variables(nnx.state(layer, nnx.Param)))[:1]:
        prefix = name_of(dotted((*path, inside)), weight).removesuffix(inside)
        for name in (name for name in _OF_LAYERS if name in vars(layer)):
            value = getattr(layer, name)
            if isinstance(value, Rotary):
                value = f"slowest frequency {value.frequencies[-1]:.4g}, gain {value.gain:.4g}"
            if isinstance(value, _SCALARS):
                yield prefix + name, value


def _of_optimizer(optimizer: Any) -> dict[str, Any]:
    """optax keeps no description, so this reads the closures of its update functions."""
    kinds, found = list[str](), dict[str, Any]()
    for kind, values in _transformations(getattr(optimizer, "tx", None), set()):
        if kind not in _SAY_NOTHING:
            label = kind + f"_{kinds.count(kind) + 1}" * (kind in kinds)
            kinds.append(kind)
            found |= {f"{label}.{n}": v for n, v in values.items() if isinstance(v, _SCALARS)}
    return {"optimizer": ", ".join(kinds)} | found


def _transformations(value: Any, seen: set[int]) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _transformations(item, seen)
        return
    function = value if inspect.isroutine(value) else getattr(value, "update", None)
    if "update" not in getattr(function, "__name__", "") or id(value) in seen:
        return
    if inspect.ismethod(function):
        values = dict(getattr(function.__self__, "__dict__", {}))
    elif inspect.isfunction(function):
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        values = {name: cell.cell_contents for name, cell in cells if cell != _EMPTY_CELL}
    else:
        return
    if every_k := values.get("_every_k_schedule"):  # of `MultiSteps`
        values["every_k"] = int(every_k(0))
    values = {
        name: held.item() if isinstance(held, np.generic) else held
        for name, held in values.items()
        if not _LEARNING_RATE.search(name)
    }
    if factory := values.get("inner_factory"):  # of `inject_hyperparams`
        values["inner_factory"] = getattr(factory, "__name__", None)
    yield function.__qualname__.partition(".")[0], values
    yield from _transformations(values, seen | {id(value)})
