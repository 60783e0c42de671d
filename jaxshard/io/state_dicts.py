"""Filling a model from arrays in memory."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxshard.core.text import misfit, some
from jaxshard.io import experts
from jaxshard.io.formats.pytorch_format import from_state_dict
from jaxshard.io.formats.tensors import Tensor, unwrapped
from jaxshard.io.parameters import QuantizedParameter, stored_parameters, stored_tensors


class Unmatched(NamedTuple):
    """The names that `load_state_dict` passed over."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def load_state_dict(model: nnx.Module, arrays: Mapping[str, Any], strict: bool = True) -> Unmatched:
    """The reverse of `state_dict`: sets weights in place, keeping their types and shardings.

    Everything is checked before anything changes. With several processes, all must call this.

    Args:
        arrays: NumPy, JAX or PyTorch arrays under Hugging Face's names and shapes. A tied head may
            be among them, if it equals the embedding.
        strict: If False, weights that have no array stay, and arrays that no weight takes are
            passed over. The result names both.
    """
    held = stored_tensors(model)
    given = _under_our_names(model, held, {n: _tensor(n, array) for n, array in arrays.items()})
    given = experts.fused(model, given)
    missing, unexpected = [n for n in held if n not in given], [n for n in given if n not in held]
    if strict and (missing or unexpected):
        problems = misfit(missing, unexpected, lack="they lack")
        raise ValueError(
            f"The arrays do not fit {type(model).__name__}: {problems}. Use the names "
            "of js.state_dict(model), or pass strict=False."
        )
    quantized = (p.name for p in stored_parameters(model) if isinstance(p, QuantizedParameter))
    if frozen := [name for name in quantized if name in given]:
        raise ValueError(
            f"The model holds {some(frozen, 2)} quantised, and those cannot be set. Leave them out "
            "and pass strict=False, or load the model without quantize."
        )
    new = {name: _checked(name, given[name], held[name]) for name in held if name in given}
    for parameter in stored_parameters(model):
        if parameter.name in new:
            array = jnp.asarray(parameter.variable.get_value())
            value = parameter.load(new[parameter.name], array.sharding if array.committed else None)
            parameter.variable.set_value(value)
    return Unmatched(missing, unexpected)


def _tensor(name: str, array: Any) -> Tensor:
    if hasattr(array, "detach"):
        return from_state_dict({name: array})[name]
    if not hasattr(array, "shape"):
        raise TypeError(f"{name!r} is a {type(array).__name__}. Give a flat dict of arrays.")
    values = np.asarray(array)
    return Tensor(values.shape, values.dtype, values.__getitem__)


def _under_our_names(model: Any, held: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    tied = model.tied_names() if hasattr(model, "tied_names") else {}
    found = {name: tensor for name, tensor in tensors.items() if name in held}
    for name, tensor in unwrapped({n: t for n, t in tensors.items() if n not in held}).items():
        own = tied.get(name, name)
        if own in found and not np.array_equal(found[own].read(), tensor.read()):
            raise ValueError(
                f"{name!r} differs from {own!r}, and this model holds them as one. Leave one out, "
                "or load the model with tie_word_embeddings=False."
            )
        found[own] = tensor
    return found


def _checked(name: str, tensor: Tensor, like: Tensor) -> Tensor:
    if tensor.shape != like.shape:
        raise ValueError(
            f"{name!r} has shape {tensor.shape}, but the model's is {like.shape}. Give it the "
            "shape that js.state_dict(model) has."
        )
    if jnp.issubdtype(tensor.dtype, jnp.floating) != jnp.issubdtype(like.dtype, jnp.floating):
        raise ValueError(f"{name!r} is {tensor.dtype}, but the model's is {like.dtype}. Cast it.")
    tensor = tensor.astype(like.dtype, name)
    if like.dtype == np.float16:
        tensor.read()  # which raises if a value overflows
    return tensor
