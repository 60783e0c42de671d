"""Turning what a user passes into arrays, without losing a value on the way."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx


class BatchEntry:
    """Something of ours that a batch may hold beside arrays."""

    def in_batch(self) -> Any:
        """A pytree in which each array has the batch's rows, but for those of modules."""
        return self


def as_array(value: Any, name: str) -> Any:
    """A JAX array as it is; anything else as NumPy, narrowed to the types that JAX computes in."""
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


def as_arrays(batch: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`as_array` over a batch, which may nest. Python scalars, None and modules are kept."""
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"The batch is a {type(batch).__name__}. Pass a mapping from argument names to "
            "arrays, such as {'input_ids': ...}."
        )

    def convert(value: Any, name: str) -> Any:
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


def _is_pyramid(value: Any) -> bool:
    """A list of batches of feature maps at several sizes, and so no list of rows."""
    shapes = {getattr(item, "shape", ()) for item in value} if isinstance(value, list) else set()
    return len(shapes) > 1 and all(len(shape) == 4 for shape in shapes)
