"""Floating-point types: naming them, and warning against training in narrow ones."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxshard.attention.backends import target_device
from jaxshard.kernels.card import Card
from jaxshard.parallel.layout import Layout
from jaxshard.trees import is_traced

MIXED = "mixed"  # as a `dtype`: float32 weights, and bfloat16 products where they are faster


def warn_if_differentiating_16_bits(model: nnx.Module) -> None:
    """Warns if autodiff is now tracing a 16-bit parameter of the model."""
    leaves = jax.tree.leaves(model)
    if narrow := [leaf for leaf in leaves if is_traced(leaf) and leaf.dtype.itemsize == 2]:
        _watch(narrow)


def warn_16_bits(dtype: DTypeLike) -> None:
    # From this one line, so that Python shows it once.
    warnings.warn(
        f"You are differentiating {dtype} parameters, in which small updates vanish. Load the "
        f"model with param_dtype=jnp.float32 and dtype=jnp.{dtype}.",
        stacklevel=1,
    )


@jax.custom_jvp
def _watch(arrays: list[jax.Array]) -> list[jax.Array]:
    return arrays


def _watch_jvp(primals: Any, tangents: Any) -> Any:
    warn_16_bits(primals[0][0].dtype)
    return primals[0], tangents[0]


_watch.defjvp(_watch_jvp, symbolic_zeros=True)


def compute_type(dtype: DTypeLike, layout: Layout) -> jnp.dtype:
    """The type that `dtype` names on the layout's devices."""
    if str(dtype) != MIXED:
        return float_type(dtype)
    device = target_device(layout)
    card = Card.of(device)
    emulated = card.capability < (8, 0) if card else device.platform == "cpu"
    return jnp.dtype("float32" if emulated else "bfloat16")


def float_type(dtype: DTypeLike) -> jnp.dtype:
    name = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}.get(str(dtype), dtype)
    try:
        if jnp.dtype(name).name in ("float32", "bfloat16", "float16", "float64"):
            return jnp.dtype(name)
    except TypeError:
        pass
    raise ValueError(f"Cannot use the type {dtype!r}. Choose float32, bfloat16 or float16.")
