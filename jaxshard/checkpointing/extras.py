"""A checkpoint's `extra` as JSON that gives back exactly what was saved, and runs no code."""

import base64
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxshard.core.errors import DamagedError


def encoded(value: Any, where: str = "extra") -> Any:
    """JSON's own scalars and lists stay. All else becomes `{kind: content}`."""
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return {"key": [str(jax.random.key_impl(value)), encoded(jax.random.key_data(value))]}
    if isinstance(value, jax.Array | np.ndarray | np.generic) and value.dtype.kind not in "OSUMm":
        array = np.asarray(value)
        kind = "scalar" if isinstance(value, np.generic) else "array"
        return {kind: [array.dtype.name, list(array.shape), encoded(array.tobytes())]}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if type(value) in (list, tuple):
        items = [encoded(item, f"{where}[{number}]") for number, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, Mapping):
        return {"dict": [encoded([key, item], f"{where}[{key!r}]") for key, item in value.items()]}
    raise TypeError(
        f"{where} holds a {type(value).__name__}, which a checkpoint cannot. Use numbers, text, "
        "bytes, arrays and random keys, in lists, tuples and dicts."
    )


def decoded(value: Any, where: str = "the checkpoint") -> Any:
    try:
        return _decoded(value)
    except (ValueError, KeyError, TypeError):  # format version 1 has no checksum to catch it
        raise DamagedError(f"The extra of {where} is damaged.") from None


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(item) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "bytes":
        return base64.b64decode(content)
    content = _decoded(content)
    if kind == "key":
        return jax.random.wrap_key_data(content[1], impl=content[0])
    if kind in ("array", "scalar"):
        dtype, shape, data = content
        array = np.frombuffer(data, jnp.dtype(dtype)).reshape(shape).copy()
        return array if kind == "array" else array[()]
    return {"tuple": tuple, "dict": dict}[kind](content)
