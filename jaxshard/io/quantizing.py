"""Quantising a model's weights on the host, a strip at a time, as its shards are read."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
from flax import nnx

from jaxshard.core.param_spec import Packing
from jaxshard.core.trees import dotted
from jaxshard.io.formats.tensors import Region, Tensor
from jaxshard.io.parameters import StoredParameter, load_all
from jaxshard.layers.linear import Projection
from jaxshard.layers.quantized import codes_of, empty_quantized, scales_of, spans
from jaxshard.models.naming import recatalogue
from jaxshard.stack.layer_stack import LayerStack

_STRIP = 2**17  # weights at a time, which then stay in the processor's cache


def empty_stacks(model: nnx.Module, method: str) -> list[tuple[StoredParameter, StoredParameter]]:
    """Puts the shapes of codes and scales in place of each linear weight in a layer stack."""
    modules, pairs = list(nnx.iter_modules(model)), []
    stacks = [path for path, module in modules if isinstance(module, LayerStack)]
    for path, layer in modules:
        inside = any(path[: len(stack)] == stack for stack in stacks)
        if isinstance(layer, Projection) and layer.quantizable and inside:
            codes, scales = empty_quantized(layer.kernel, method, layer.layout)
            layer.kernel, layer.scales = codes, nnx.data(scales)
            of_codes = StoredParameter(dotted((*path, "kernel")), codes)
            pairs.append((of_codes, StoredParameter(dotted((*path, "scales")), scales)))
    if not pairs:
        raise ValueError(
            f"{type(model).__name__} has no linear layer in a LayerStack, so nothing would be "
            "quantised. Leave out quantize."
        )
    recatalogue(model)
    return pairs


def load_quantized(model: nnx.Module, method: str, tensors: Mapping[str, Tensor]) -> set[str]:
    """Fills the stacks' linear weights from unquantised tensors, and returns the names of those."""
    pairs, packed = empty_stacks(model, method), {}
    for codes, scales in pairs:
        if codes.name not in tensors:
            raise ValueError(
                f"The checkpoint has no {codes.name!r} to quantise. Leave out quantize."
            )
        packed[codes.name], packed[scales.name] = encoded(codes, scales, tensors[codes.name])
    load_all([part for pair in pairs for part in pair], packed)
    return {codes.name for codes, _ in pairs}


def encoded(
    codes: StoredParameter, scales: StoredParameter, tensor: Tensor
) -> tuple[Tensor, Tensor]:
    """What the two parameters hold for an unquantised tensor."""
    source, packing = _finite(tensor, codes.name), cast(Packing, codes.about.packing)
    per_code, per_scale = spans(packing)
    return (
        _encoded(source, packing, codes, per_code, codes_of),
        _encoded(source, packing, scales, per_scale, scales_of),
    )


def _finite(tensor: Tensor, name: str) -> Tensor:
    def read_region(region: Region) -> np.ndarray:
        values = np.asarray(tensor.read_region(region), np.float32)
        if not np.isfinite(values).all():
            raise ValueError(
                f"{name!r} holds NaN or infinity, which has no code. Use a sound checkpoint."
            )
        return values

    return Tensor(tensor.shape, np.dtype(np.float32), read_region)


def _encoded(
    source: Tensor, packing: Packing, part: StoredParameter, span: int, encode: Callable[..., Any]
) -> Tensor:
    """The codes or the scales, each entry for `span` inputs, as if a file held them.

    Whole blocks are read wherever a region ends, so no value depends on the mesh.
    """
    about = part.about
    block, inputs, dtype = spans(packing)[1], packing.shape[-2], part.variable.dtype

    def read_region(region: Region) -> np.ndarray:
        *leading, rows, columns = about.swapped(region)
        start = rows.start * span // block * block
        stop = min(-(-rows.stop * span // block) * block, inputs)
        wanted = slice(rows.start - start // span, rows.stop - start // span)
        step, strips = max(_STRIP // (stop - start), 1), []
        for first in range(columns.start, columns.stop, step):
            outputs = slice(first, min(first + step, columns.stop))
            values = source.read_region(about.swapped((*leading, slice(start, stop), outputs)))
            by_output = about.swap(values).swapaxes(-1, -2)
            strips.append(encode(np.ascontiguousarray(by_output), packing)[..., wanted])
        return about.swap(np.concatenate(strips, -2).swapaxes(-1, -2))

    return Tensor(part.stored_shape, dtype, read_region)
