"""Stores a checkpoint's `extra` as JSON, which unlike a pickle runs no code when it is read."""

import base64
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxshard.core.errors import DamagedError
from jaxshard.core.fields import Json


def encode(value: object, where: str = "extra") -> Json:
    """Keeps JSON's own scalars and lists, and turns all else into `{kind: content}`."""
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return {"key": [str(jax.random.key_impl(value)), encode(jax.random.key_data(value))]}
    if isinstance(value, jax.Array | np.ndarray | np.generic) and value.dtype.kind not in "OSUMm":
        array = np.asarray(value)
        kind = "scalar" if isinstance(value, np.generic) else "array"
        return {kind: [array.dtype.name, list(array.shape), encode(array.tobytes())]}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, list | tuple) and type(value) in (list, tuple):  # no named tuples
        items = [encode(item, f"{where}[{number}]") for number, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, Mapping):
        return {"dict": [encode([key, item], f"{where}[{key!r}]") for key, item in value.items()]}
    raise TypeError(
        f"{where} holds a {type(value).__name__}, which a checkpoint cannot. Use numbers, text, "
        "bytes, arrays and random keys, in lists, tuples and dicts."
    )


def decode(value: Json, where: str = "the checkpoint") -> Any:
    """Gives back exactly what `encode` was given, with NumPy's arrays for JAX's."""
    try:
        return _decode(value)
    except (ValueError, KeyError, TypeError):  # format version 1 has no checksum to catch it
        raise DamagedError(f"The extra of {where} is damaged.") from None


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "bytes":
        return base64.b64decode(content)
    content = _decode(content)
    if kind == "key":
        return jax.random.wrap_key_data(content[1], impl=content[0])
    if kind in ("array", "scalar"):
        dtype, shape, data = content
        array = np.frombuffer(data, jnp.dtype(dtype)).reshape(shape).copy()
        return array if kind == "array" else array[()]
    return {"tuple": tuple, "dict": dict}[kind](content)
