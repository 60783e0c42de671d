"""Switching the products of a model's layers to 8-bit floats, and back."""

import jax.numpy as jnp
from flax import nnx

from jaxshard.kernels.gpu_info import GpuInfo
from jaxshard.layers.linear import Projection
from jaxshard.sharding.layout import target_device
from jaxshard.stack.layer_stack import LayerStack


def set_matmul_dtype(model: nnx.Module, matmul_dtype: str | None) -> None:
    """Runs the linear layers and experts of every layer stack in "float8", or with None as before.

    No weight or other state changes, so this can be called between any two steps. Call it again
    after you add or replace layers.
    """
    stacks = [part for _, part in nnx.iter_modules(model) if isinstance(part, LayerStack)]
    parts = (part for stack in stacks for _, part in nnx.iter_modules(stack))
    layers = [part for part in parts if isinstance(part, Projection) and not part.is_gate]
    if matmul_dtype and not layers:
        raise ValueError(
            f"{type(model).__name__} has no linear layer in a LayerStack, so nothing would run in "
            "float8. Leave out matmul_dtype."
        )
    for layer in layers:
        device = target_device(layer.layout)
        other = None if device.platform == "cpu" else (0, 0)
        gpu = GpuInfo.of(device)
        check_matmul_dtype(matmul_dtype, device.device_kind, gpu.capability if gpu else other)
        if matmul_dtype and layer.dtype == jnp.float16:
            raise ValueError(
                'With matmul_dtype="float8" the sums overflow float16 before they are scaled. Pass '
                'dtype="mixed" or dtype="bfloat16".'
            )
    for layer in layers:
        if matmul_dtype:
            layer.matmul_dtype = matmul_dtype
        elif layer.matmul_dtype:
            del layer.matmul_dtype  # so that the model's pytree is what it was


def check_matmul_dtype(
    matmul_dtype: str | None, device_kind: str, capability: tuple[int, int] | None
) -> None:
    """Raises unless a device can multiply in that type. A CPU has no `capability`, and emulates."""
    if matmul_dtype not in (None, "float8"):
        raise ValueError(
            f'matmul_dtype={matmul_dtype!r}: choose "float8" or None. Other types go in dtype.'
        )
    if matmul_dtype and capability is not None and capability < (8, 9):
        raise ValueError(
            f'matmul_dtype="float8" does not run on this {device_kind}. It needs an NVIDIA GPU of '
            "compute capability 8.9 or more, such as an RTX 4090 or an H100. Leave it out."
        )
