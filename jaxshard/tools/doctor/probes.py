"""The questions that are put to JAX. These functions run in a worker, and return plain values."""

import collections
from typing import Any

import jax

from jaxshard.kernels.attention import backends, self_test
from jaxshard.kernels.attention.self_test import Kind
from jaxshard.kernels.gpu_info import GpuInfo
from jaxshard.kernels.ragged_dot import backends as grouped_backends
from jaxshard.kernels.ragged_dot import self_test as grouped_trial
from jaxshard.kernels.selection import TOLERANCE

CALLS = {
    "causal": Kind("bfloat16", 128, causal=True, grouped=True),
    "padded, with a window": Kind("float16", 64, causal=True, window=True, key_mask=True),
    "packed, with dropout": Kind("bfloat16", 64, causal=True, segments=True, dropout=True),
    "with a dense bias": Kind("bfloat16", 64, key_mask=True, bias="bfloat16"),
    "with SAM's bias": Kind("bfloat16", 80, grid=(64, 64)),
    "in float32": Kind("float32", 64, causal=True),
}
PRODUCTS = {
    "experts, training": grouped_trial.Kind("bfloat16", 128),
    "experts, a small batch": grouped_trial.Kind("float16", 64),
    "experts, decoding": grouped_trial.Kind("bfloat16", 16),
    "experts, in float32": grouped_trial.Kind("float32", 64),
}


def devices() -> tuple[str, list[str]]:
    """The platform, and a line for each kind of device."""

    def spec_of(device: Any) -> str:
        if (card := GpuInfo.of(device)) is None:
            return device.device_kind
        return (
            f"{device.device_kind} (compute capability {'.'.join(map(str, card.capability))}, "
            f"{card.cores} cores, {card.shared_memory:,} bytes of shared memory)"
        )

    counts = collections.Counter(map(spec_of, jax.local_devices()))
    return jax.default_backend(), [f"{count} x {kind}" for kind, count in counts.items()]


def candidates() -> dict[str, dict[str, tuple[bool, str | None]]]:
    """For each call and back end, in `auto`'s order: whether to check it, and any objection."""
    device, found = jax.local_devices()[0], {}
    for label, kind in CALLS.items():
        q, k, _, biases, _ = kind.arrays()
        call = backends.Call(device, q, k, kind.masks().updated(biases), kind.settings(device))
        found[label] = {
            name: (not backends.obstacle(name, call), backends.objection(name, call))
            for name in (backends.GPU_ORDER if device.platform == "gpu" else ())
        } | {"blockwise": (True, None)}
    for label, (dtype, *_) in PRODUCTS.items():
        found[label] = {
            name: (
                not grouped_backends.obstacle(name, device, dtype),
                grouped_backends.objection(name, device, dtype),
            )
            for name in (grouped_backends.GPU_ORDER if device.platform == "gpu" else ())
        } | {"loop": (False, None)}  # plain XLA, with no kernel to check
    return found


def check(name: str, label: str) -> tuple[bool, float]:
    """Whether a back end's output and gradients match the reference's, and by how much."""
    device = jax.local_devices()[0]
    if label in PRODUCTS:
        error = grouped_trial.error(name, device, PRODUCTS[label])
    else:
        error = self_test.error(name, device, CALLS[label])
    return error < TOLERANCE, error
