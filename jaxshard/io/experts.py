"""The two spellings of a mixture's experts: a tensor for each, or one for all of a layer's."""

import functools
import re
from collections.abc import Collection, Mapping

import numpy as np
from flax import nnx

from jaxshard.core.text import some
from jaxshard.io.formats.tensors import Region, Tensor
from jaxshard.io.parameters import stored_parameters
from jaxshard.layers.experts import EXPERT_PARTS

_OF_ONE = re.compile(r"(.*\.experts)\.\d+\.(\w+)\.weight")
_FUSED = {part: name for name, parts in EXPERT_PARTS.items() for part in parts}


def fused(model: nnx.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """With the experts as the model holds them. Nothing is read until the result is."""
    found = [match.groups() for name in tensors if (match := _OF_ONE.fullmatch(name))]
    counts, result = _expert_counts(model) if found else {}, dict(tensors)
    for name in dict.fromkeys(f"{module}.{_FUSED.get(part)}" for module, part in found):
        if count := counts.get(_bare(model, name)):
            if name in tensors:
                raise ValueError(
                    f"The checkpoint holds {name!r}, and the same experts one by one. Leave one "
                    "spelling out with ignore_tensors."
                )
            names = _names_in(name, count)
            _check_pieces(tensors, [each for row in names for each in row], count)
            result[name] = _joined([[result.pop(each) for each in row] for row in names])
    return result


def separate(model: nnx.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The reverse of `fused`. Read in order, it holds one fused tensor at a time."""
    counts, result, held = _expert_counts(model), {}, dict[str, np.ndarray]()

    def read(name: str, expert: int, outputs: slice, region: Region) -> np.ndarray:
        if name not in held:
            held.clear()
            held[name] = tensors[name].read_region(tensors[name].whole)
        return held[name][expert, outputs][region].copy("K")

    for name, tensor in tensors.items():
        if _bare(model, name) not in counts:
            result[name] = tensor
            continue
        for expert, row in enumerate(_names_in(name, tensor.shape[0])):
            size = tensor.shape[1] // len(row)
            for part, own in enumerate(row):
                piece = functools.partial(read, name, expert, slice(part * size, (part + 1) * size))
                result[own] = Tensor((size, tensor.shape[2]), tensor.dtype, piece)
    return result


def _bare(model: nnx.Module, name: str) -> str:
    return name.removeprefix(f"{getattr(model, 'base_prefix', '')}.")


def _expert_counts(model: nnx.Module) -> dict[str, int]:
    return {
        _bare(model, each.name): each.stored_shape[0]
        for each in stored_parameters(model)
        if "experts" in (each.about.axes or ()) and each.name.rpartition(".")[2] in EXPERT_PARTS
    }


def _names_in(name: str, count: int) -> list[list[str]]:
    module, _, leaf = name.rpartition(".")
    return [[f"{module}.{n}.{part}.weight" for part in EXPERT_PARTS[leaf]] for n in range(count)]


def _check_pieces(tensors: Mapping[str, Tensor], names: Collection[str], count: int) -> None:
    if missing := [name for name in names if name not in tensors]:
        raise ValueError(
            f"The config has {count} experts in a layer, but the checkpoint lacks {some(missing)}. "
            "Check that config.json and any overrides belong to these weights."
        )
    first, *others = names
    for name in others:
        if (tensors[name].shape, tensors[name].dtype) != (
            tensors[first].shape,
            tensors[first].dtype,
        ):
            raise ValueError(
                f"{name!r} is {tensors[name].dtype} of shape {tensors[name].shape}, and so unlike "
                f"{first!r}. A layer's experts must be alike: save the checkpoint again."
            )


def _joined(pieces: list[list[Tensor]]) -> Tensor:
    like = pieces[0][0]
    size = like.shape[0]

    def read_region(region: Region) -> np.ndarray:
        experts, outputs, inputs = region
        whole = np.empty([each.stop - each.start for each in region], like.dtype)
        for target, parts in zip(whole, pieces[experts], strict=True):
            for part, piece in enumerate(parts):
                start, stop = max(outputs.start, part * size), min(outputs.stop, (part + 1) * size)
                if start < stop:
                    rows = slice(start - part * size, stop - part * size)
                    place = slice(start - outputs.start, stop - outputs.start)
                    target[place] = piece.read_region((rows, inputs))
        return whole

    return Tensor((len(pieces), size * len(pieces[0]), *like.shape[1:]), like.dtype, read_region)
