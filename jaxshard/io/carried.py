"""Tensors that a model never reads, and keeps on the host so that its exports are whole."""

import fnmatch
from collections.abc import Mapping

import numpy as np

from jaxshard.io.formats.tensors import Tensor, cast
from jaxshard.io.parameters import stored_tensors
from jaxshard.models.base import PretrainedModel


def carry(model: PretrainedModel, stored: Mapping[str, Tensor]) -> None:
    """Keeps those that the model's class names, in the type of its weights."""
    names = [name for glob in model.carried for name in fnmatch.filter(stored, glob)]
    tensors = cast({name: stored[name] for name in names}, model.param_dtype)
    model.origin.carried = {n: (t.shape, t.dtype, t.read().tobytes()) for n, t in tensors.items()}


def tensors_to_save(model: PretrainedModel) -> dict[str, Tensor]:
    """The weights under their names in a file, and what is carried."""
    tensors = {model.file_prefix + name: tensor for name, tensor in stored_tensors(model).items()}
    for name, (shape, dtype, content) in model.origin.carried.items():
        tensors[name] = Tensor(
            shape, dtype, np.frombuffer(content, dtype).reshape(shape).__getitem__
        )
    return tensors
