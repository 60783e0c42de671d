"""Converting a user's inputs to arrays, and refusing values that JAX would silently change."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxtyping import PyTree


class BatchEntry:
    """The base of jaxshard's objects that a batch may hold, such as a teacher's output."""

    def in_batch(self) -> PyTree:
        """The entry as a pytree. Outside modules, its arrays have the batch as first axis."""
        return self


def as_array(value: object, name: str) -> Any:
    """Returns a JAX array unchanged, and anything else as NumPy in the type that JAX would use."""
    if isinstance(value, jax.Array):
        return value
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.empty(0, object)
    if array.dtype == object:
        raise ValueError(
            f"{name} is not a rectangular array of numbers. Pad its rows to one length, as with "
            "tokenizer(..., padding=True)."
        )
    if array.dtype.kind in "US":
        raise ValueError(f"{name} holds text. Tokenize it, or leave it out of the batch.")
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if array.dtype.kind in "iu" and narrow != array.dtype and array.size:
        limits = np.iinfo(narrow)
        for extreme in (int(array.min()), int(array.max())):
            if not limits.min <= extreme <= limits.max:
                raise ValueError(
                    f"{name} holds {extreme}, which JAX would wrap round: {narrow} runs from "
                    f"{limits.min} to {limits.max}. Correct the value, or leave it out."
                )
    return array.astype(narrow, copy=False)


def as_arrays(batch: Mapping[str, PyTree], prefix: str = "") -> dict[str, PyTree]:
    """Applies `as_array` through a nested batch, but for Python scalars, None and modules."""
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"The batch is a {type(batch).__name__}. Pass a mapping from argument names to "
            "arrays, such as {'input_ids': ...}."
        )

    def convert(value: PyTree, name: str) -> PyTree:
        if isinstance(value, Mapping):
            return as_arrays(value, f"{name}.")
        if isinstance(value, BatchEntry):
            return value.in_batch()
        if _is_pyramid(value) or (
            isinstance(value, tuple) and all(hasattr(item, "shape") for item in value)
        ):
            return jax.tree.map(lambda item: as_array(item, name), value)
        if value is None or isinstance(value, bool | int | float | nnx.Module):
            return value
        return as_array(value, name)

    return {key: convert(value, f"{prefix}{key}") for key, value in batch.items()}


def _is_pyramid(value: object) -> bool:
    """Whether it is a list of feature maps at several sizes, as SAM 2 has, and not of rows."""
    shapes = {getattr(item, "shape", ()) for item in value} if isinstance(value, list) else set()
    return len(shapes) > 1 and all(len(shape) == 4 for shape in shapes)
