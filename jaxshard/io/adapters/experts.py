"""Adapters on experts, between PEFT's files and ours, which have a first axis of experts.

PEFT joins that axis to the rank, and names no parameter: it wraps the experts' module once for
each, the first innermost. Under transformers 4 it wrote an adapter for each expert's layers.
"""

import warnings
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from packaging.version import Version

from jaxshard.core.text import some
from jaxshard.io.formats import peft_format
from jaxshard.io.formats.tensors import Tensor
from jaxshard.layers.experts import EXPERT_PARTS
from jaxshard.lora.sites import Site, is_named

_A, _B = "lora_A.weight", "lora_B.weight"
# Before it, PEFT took an expert's outputs for its inputs, so A and B changed places.
_TURNED_UNTIL = Version("0.19.1")


def for_peft(sites: list[Site], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """`sites` are those that have adapters."""
    tensors = dict(tensors)
    for name, wrapper in _wrappers([site.name for site in sites if site.experts]).items():
        down, up = (tensors.pop(f"{name}.{leaf}") for leaf in (_A, _B))
        (experts, rank, inputs), outputs = down.shape, up.shape[1]
        tensors[f"{wrapper}.{_A}"] = _made((experts * rank, inputs), lambda a: a, down)
        tensors[f"{wrapper}.{_B}"] = _made((outputs, rank * experts), _experts_last, up)
    return tensors


def from_peft(
    sites: list[Site], config: dict[str, Any], stored: Mapping[str, Tensor], source: Path
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config and the adapters' tensors, as they would be for our modules."""
    tensors, by_name = dict(stored), {site.name: site for site in sites if site.experts}
    named = [name for name in by_name if is_named(name, config.get("target_parameters") or ())]
    wrappers = _wrappers(named)
    for name, wrapper in wrappers.items():
        if not {f"{wrapper}.{leaf}" for leaf in (_A, _B)} <= tensors.keys():
            raise ValueError(
                f"{source} lacks the adapter of {name}, which target_parameters names. Save the "
                "adapter again."
            )
    downs = [(by_name[name], tensors[f"{wrapper}.{_A}"]) for name, wrapper in wrappers.items()]
    turned = _is_turned(downs, config, source)
    for name, wrapper in wrappers.items():
        down, up = (tensors.pop(f"{wrapper}.{leaf}") for leaf in (_A, _B))
        experts = by_name[name].experts
        rank = down.shape[0] // experts
        if (down.shape[0], up.shape[1:]) != (experts * rank, (experts * rank,)):
            raise ValueError(
                f"{source} has an adapter for {name} that does not fit {experts} experts. Load the "
                "model that it was trained on."
            )
        down = _made((experts, rank, *down.shape[1:]), lambda a: a, down)
        up = _made((experts, up.shape[0], rank), lambda b, n=experts: b.reshape(-1, n).T, up)
        down, up = (_transposed(up), _transposed(down)) if turned else (down, up)
        tensors[f"{name}.{_A}"], tensors[f"{name}.{_B}"] = down, up
    widened = {n: _gather_separate(site, config, tensors, source) for n, site in by_name.items()}
    if any(widened.values()) and config.get("lora_dropout"):
        warnings.warn(
            f"{source} has dropout, which adapters on experts lack. It gives PEFT's outputs here, "
            "but further training goes without dropout.",
            stacklevel=5,
        )
        config = config | {"lora_dropout": 0.0}
    power = 0.5 if config.get("use_rslora") else 1  # so that the scale stays
    for name, times in widened.items():
        own = {"rank": config["r"] * times, "alpha": config.get("lora_alpha", 8) * times**power}
        for key, value in own.items() if times else ():
            patterns = config.get(f"{key}_pattern") or {}
            config = config | {f"{key}_pattern": patterns | {f"^{name}": value}}
    return config, tensors


def _is_turned(downs: list[tuple[Site, Tensor]], config: dict[str, Any], source: Path) -> bool:
    """Whether A is on the side of the outputs. Only for square experts must the version tell."""
    for site, down in downs:
        _, inputs, outputs = site.kernel.shape
        if inputs != outputs:
            return down.shape[1:] == (outputs,)
    if not downs or (version := peft_format.version_of(config)) is None:
        return False
    if version.is_prerelease and version.release == _TURNED_UNTIL.release:
        raise ValueError(
            f"{source} comes from PEFT {version}, which may have put the factors of its experts' "
            f"adapters either way round. Set peft_version in {peft_format.CONFIG} to 0.19.0 or "
            "0.19.1, whichever gives its outputs."
        )
    return version < _TURNED_UNTIL


def _transposed(factor: Tensor) -> Tensor:
    experts, rows, columns = factor.shape
    return _made((experts, columns, rows), lambda each: each.swapaxes(1, 2), factor)


def _gather_separate(
    site: Site, config: dict[str, Any], tensors: dict[str, Tensor], source: Path
) -> int:
    """Makes one adapter of those of a site's parts. Its rank is so many times theirs."""
    module, _, leaf = site.name.rpartition(".")
    parts = [part for part in EXPERT_PARTS[leaf] if f"{module}.0.{part}.{_A}" in tensors]
    if not parts:
        return 0
    names = [f"{module}.{number}.{part}" for number in range(site.experts) for part in parts]
    downs, ups = ([tensors.pop(f"{name}.{end}", None) for name in names] for end in (_A, _B))
    rank, inputs, outputs = config["r"], *site.kernel.shape[1:]
    size = outputs // len(EXPERT_PARTS[leaf])
    shapes = [{each and each.shape for each in side} for side in (downs, ups)]
    if varied := [key for key in ("use_dora", "rank_pattern", "alpha_pattern") if config.get(key)]:
        raise ValueError(
            f"{source} has an adapter for each expert, and {some(varied)}. Merge it with PEFT's "
            "merge_and_unload, and load the result."
        )
    if shapes != [{(rank, inputs)}, {(size, rank)}]:
        raise ValueError(
            f"{source} must adapt all {site.experts} experts of {module} alike, with rank {rank}. "
            "If this is its base model, merge it with PEFT's merge_and_unload, and load the result."
        )
    places = np.eye(len(EXPERT_PARTS[leaf]))[[EXPERT_PARTS[leaf].index(part) for part in parts]]

    def in_blocks(*factors: np.ndarray) -> np.ndarray:
        by_part = np.reshape(factors, (site.experts, len(parts), size, rank))
        return np.einsum("epor,pq->eqopr", by_part.astype("f"), places)

    total = rank * len(parts)
    tensors[f"{site.name}.{_A}"] = _made((site.experts, total, inputs), lambda *a: a, *downs)
    tensors[f"{site.name}.{_B}"] = _made((site.experts, outputs, total), in_blocks, *ups)
    return len(parts)


def _wrappers(names: Collection[str]) -> dict[str, str]:
    def wrapper(name: str) -> str:
        module, _, leaf = name.rpartition(".")
        later = list(EXPERT_PARTS)[list(EXPERT_PARTS).index(leaf) + 1 :]
        return module + ".base_layer" * sum(f"{module}.{each}" in names for each in later)

    return {name: wrapper(name) for name in names}


def _experts_last(up: np.ndarray) -> np.ndarray:
    return np.moveaxis(up, 0, -1)


def _made(shape: tuple[int, ...], arrange: Callable[..., Any], *sources: Any) -> Tensor:
    def read_region(region: Any) -> np.ndarray:
        whole = arrange(*(each.read() for each in sources))
        return np.asarray(whole, sources[0].dtype).reshape(shape)[region]

    return Tensor(shape, sources[0].dtype, read_region)
