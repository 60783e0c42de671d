"""Copying a model, so that the copy survives a step that donates the original's arrays."""

from typing import TypeVar

import jax
import numpy as np
from flax import nnx

from jaxshard.core.trees import is_traced

T = TypeVar("T")


def copy_model(model: T) -> T:
    """A copy with arrays of its own, sharded like the model's: a reference, or the start of an EMA.

    An `nnx.clone` shares its arrays, so a step that donates the model deletes the clone's too. This
    also copies an optimizer or an `nnx.State`. The copy is in the model's mode, training or eval.
    """

    def copied(leaf: object) -> object:
        if isinstance(leaf, jax.Array) and not is_traced(leaf) and leaf.is_deleted():
            raise ValueError(
                "The arrays to copy were donated to a step, which deleted them. Copy the model "
                "that the step updates, and not an nnx.clone or js.without_lora from before it."
            )
        return leaf.copy() if isinstance(leaf, jax.Array | np.ndarray) else leaf

    structure, state = nnx.split(model)
    return nnx.merge(structure, jax.tree.map(copied, state))
