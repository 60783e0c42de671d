"""Measuring a deep model by compiling two shallow copies of it, and extrapolating."""

import dataclasses
from typing import Any

from jaxshard.layers.mode import RunMode, running_with
from jaxshard.planning import measure
from jaxshard.planning.workload import Choice, Workload

SHALLOW = (4, 8)  # layers
_DEEPEST_COMPILED = 32


def is_deep(workload: Workload, choice: Choice) -> bool:
    """Whether the step's program has too many layers to compile soon."""
    unrolled = not workload.scan_layers and choice.pipeline == 1
    return unrolled and _layers(workload.config) > _DEEPEST_COMPILED


def extrapolated(workload: Workload, choice: Choice) -> dict[str, Any] | None:
    """`measure.compiled`'s figures, or None if the first layers are not like the rest."""
    layers = _layers(workload.config)
    copies = [dataclasses.replace(workload, config=_cut(workload.config, n)) for n in SHALLOW]
    stored = measure.stored(workload, choice)
    if _extended(*(measure.stored(copy, choice) for copy in copies), layers=layers) != stored:
        return None
    figures = _extended(*(_as_part(copy, choice, layers) for copy in copies), layers=layers)
    # With few layers, the loss's memory can hide that of the gradients, which grows faster.
    on_device = dataclasses.replace(workload, offload_optimizer=False)
    gradients = measure.stored(on_device, choice)["optimizer_bytes"] // 4  # 16 bits a weight
    return figures | {"activation_bytes": max(figures["activation_bytes"], gradients)}


def _layers(config: dict[str, Any]) -> int:
    config = config.get("text_config") or config
    return config.get(_depth_field(config), 0)


def _depth_field(config: dict[str, Any]) -> str:
    return "n_layer" if "n_layer" in config else "num_hidden_layers"


def _cut(config: dict[str, Any], layers: int) -> dict[str, Any]:
    """The config of the first `layers` layers. A list such as `layer_types` is cut with them."""
    if config.get("text_config"):
        return config | {"text_config": _cut(config["text_config"], layers)}
    lists = {
        name: value[:layers]
        for name, value in config.items()
        if isinstance(value, list) and len(value) == _layers(config)
    }
    return config | lists | {_depth_field(config): layers}


def _as_part(copy: Workload, choice: Choice, layers: int) -> dict[str, Any]:
    """The figures of a shallow copy that keeps and recomputes what a model of `layers` would."""
    with running_with(RunMode(share_of_depth=_layers(copy.config) / layers)):
        return measure.compiled(copy, choice)


def _extended(fewer: Any, more: Any, *, layers: int) -> Any:
    """A figure at `layers`, on the line through its values at `SHALLOW`. None falls with depth."""
    if isinstance(more, dict):
        return {key: _extended(fewer.get(key, 0), more[key], layers=layers) for key in more}
    growth, step = max(more - fewer, 0) * (layers - SHALLOW[1]), SHALLOW[1] - SHALLOW[0]
    return more + (growth // step if isinstance(growth, int) else growth / step)
