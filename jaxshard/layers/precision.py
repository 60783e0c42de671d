"""Floating-point types: naming them, and refusing to train in narrow ones by accident."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from jaxshard.core.trees import is_traced
from jaxshard.kernels.gpu_info import GpuInfo
from jaxshard.sharding.layout import Layout, target_device

MIXED = "mixed"  # as a `dtype`: float32 weights, and bfloat16 products where they are faster


def is_16_bits(array: jax.Array) -> bool:
    return array.dtype in (jnp.bfloat16, jnp.float16)


def unasked_16_bits(dtype: DTypeLike) -> ValueError:
    """The error for training weights that are 16 bits wide only because their checkpoint's are."""
    return ValueError(
        f"These weights are {dtype}, as their checkpoint stores them, and training would round "
        'most updates away. Load the model with dtype="mixed", which holds float32 weights, or '
        "differentiate only adapters: js.add_lora, and wrt=nnx.LoRAParam. To train in 16 bits all "
        f'the same, load it with param_dtype="{dtype}".'
    )


def refuse_to_differentiate_16_bits(model: nnx.Module) -> None:
    """Raises once autodiff reaches a 16-bit weight of the model, now or through an outer jit."""
    if narrow := [leaf for leaf in jax.tree.leaves(model) if is_traced(leaf) and is_16_bits(leaf)]:
        _raise_if_differentiated(narrow)


@jax.custom_jvp
def _raise_if_differentiated(arrays: list[jax.Array]) -> None:
    return None


def _raising_jvp(
    primals: tuple[list[jax.Array]], tangents: tuple[list[jax.Array]]
) -> tuple[None, None]:
    for array, tangent in zip(*primals, *tangents, strict=True):
        if not isinstance(tangent, SymbolicZero):
            raise unasked_16_bits(array.dtype)
    return None, None


_raise_if_differentiated.defjvp(_raising_jvp, symbolic_zeros=True)


def compute_type(dtype: DTypeLike, layout: Layout) -> jnp.dtype:
    """The type that `dtype` names on the layout's devices."""
    if str(dtype) != MIXED:
        return float_type(dtype)
    device = target_device(layout)
    gpu = GpuInfo.of(device)
    emulated = gpu.capability < (8, 0) if gpu else device.platform == "cpu"
    return jnp.dtype("float32" if emulated else "bfloat16")


def float_type(dtype: DTypeLike) -> jnp.dtype:
    """The floating-point type that a user named, in full or as in "bf16"."""
    name = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}.get(str(dtype), dtype)
    try:
        if jnp.dtype(name).name in ("float32", "bfloat16", "float16", "float64"):
            return jnp.dtype(name)
    except TypeError:
        pass
    raise ValueError(f"Cannot use the type {dtype!r}. Choose float32, bfloat16 or float16.")
