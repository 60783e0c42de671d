"""Reading and setting a model's weights as a dict of arrays, under Hugging Face's names."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxshard.core.tensors import Tensor, unwrapped
from jaxshard.core.text import misfit, some
from jaxshard.io.formats.pytorch import from_state_dict
from jaxshard.io.weights.experts import fuse_experts
from jaxshard.io.weights.parameters import QuantizedParameter, stored_parameters, stored_tensors

if TYPE_CHECKING:
    import torch


class Unmatched(NamedTuple):
    """The names that `load_state_dict` passed over."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def state_dict(model: nnx.Module | nnx.State) -> dict[str, np.ndarray]:
    """NumPy copies of a model's weights, or its gradients, under Hugging Face's names and shapes.

    A tied head appears once, as the embedding, and a quantised weight as the values that it stands
    for. With several processes, all must call this.
    """
    return {name: tensor.read() for name, tensor in stored_tensors(model).items()}


def load_state_dict(
    model: nnx.Module,
    arrays: "Mapping[str, np.ndarray | jax.Array | torch.Tensor]",
    strict: bool = True,
) -> Unmatched:
    """The reverse of `state_dict`: sets weights in place, keeping their types and shardings.

    Everything is checked before anything changes. With several processes, all must call this.

    Args:
        arrays: NumPy, JAX or PyTorch arrays under Hugging Face's names and shapes. A tied head may
            be among them, if it equals the embedding.
        strict: If False, weights that have no array stay, and arrays that no weight takes are
            passed over. The result names both.
    """
    current, parameters = stored_tensors(model), stored_parameters(model)
    given = {name: _as_tensor(name, array) for name, array in arrays.items()}
    given = fuse_experts(model, _rename(model, current, given))
    missing = [name for name in current if name not in given]
    unexpected = [name for name in given if name not in current]
    if strict and (missing or unexpected):
        problems = misfit(missing, unexpected, lack="they lack")
        raise ValueError(
            f"The arrays do not fit {type(model).__name__}: {problems}. Use the names "
            "of js.state_dict(model), or pass strict=False."
        )
    parameters = [parameter for parameter in parameters if parameter.name in given]
    if quantized := [p.name for p in parameters if isinstance(p, QuantizedParameter)]:
        raise ValueError(
            f"The model holds {some(quantized, 2)} quantised, and those cannot be set. Leave them "
            "out and pass strict=False, or load the model without quantize."
        )
    tensors = [_check_and_cast(p.name, given[p.name], current[p.name]) for p in parameters]
    for parameter, tensor in zip(parameters, tensors, strict=True):
        array = jnp.asarray(parameter.variable.get_value())
        sharding = array.sharding if array.committed else None
        parameter.variable.set_value(parameter.load(tensor, sharding))
    return Unmatched(missing, unexpected)


def _as_tensor(name: str, array: "np.ndarray | jax.Array | torch.Tensor") -> Tensor:
    if hasattr(array, "detach"):
        return from_state_dict({name: array})[name]
    if not hasattr(array, "shape"):
        raise TypeError(f"{name!r} is a {type(array).__name__}. Give a flat dict of arrays.")
    return Tensor.of(np.asarray(array))


def _rename(
    model: nnx.Module, names: Collection[str], tensors: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Gives the model's own `names` to tied tensors, and to those with a wrapper's prefix."""
    tied = model.tied_names() if hasattr(model, "tied_names") else {}
    found = {name: tensor for name, tensor in tensors.items() if name in names}
    for name, tensor in unwrapped({n: t for n, t in tensors.items() if n not in names}).items():
        target = tied.get(name, name)
        if target in found and not np.array_equal(found[target].read(), tensor.read()):
            raise ValueError(
                f"{name!r} differs from {target!r}, and this model holds them as one. Leave one "
                "out, or load the model with tie_word_embeddings=False."
            )
        found[target] = tensor
    return found


def _check_and_cast(name: str, tensor: Tensor, like: Tensor) -> Tensor:
    if tensor.shape != like.shape:
        raise ValueError(
            f"{name!r} has shape {tensor.shape}, but the model's is {like.shape}. Give it the "
            "shape that js.state_dict(model) has."
        )
    if jnp.issubdtype(tensor.dtype, jnp.floating) != jnp.issubdtype(like.dtype, jnp.floating):
        raise ValueError(f"{name!r} is {tensor.dtype}, but the model's is {like.dtype}. Cast it.")
    tensor = tensor.astype(like.dtype, name)
    if like.dtype == np.float16:
        tensor.read()  # raises if a value overflows
    return tensor
