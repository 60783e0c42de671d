"""What `jaxshard doctor` asks of JAX. These functions run in a worker, and return plain values."""

import collections
from collections.abc import Mapping

import jax

from jaxshard.core.soft_cap import SoftCap
from jaxshard.kernels.attention.backends import ATTENTION
from jaxshard.kernels.attention.spec import AttentionSpec
from jaxshard.kernels.delta_rule.backends import DELTA_RULE
from jaxshard.kernels.delta_rule.recurrence import RuleSpec
from jaxshard.kernels.gpu_info import GpuInfo
from jaxshard.kernels.lora_activation.backends import LORA_ACTIVATION
from jaxshard.kernels.lora_activation.spec import ActivationSpec
from jaxshard.kernels.paged_attention.backends import PAGED_ATTENTION
from jaxshard.kernels.paged_attention.spec import PagedSpec
from jaxshard.kernels.quantized_dot.backends import QUANTIZED_DOT
from jaxshard.kernels.quantized_dot.spec import QuantizedDotSpec
from jaxshard.kernels.ragged_dot.backends import RAGGED_DOT
from jaxshard.kernels.ragged_dot.tiles import RaggedDotSpec
from jaxshard.kernels.requirements import Target
from jaxshard.kernels.selection import TOLERANCE, Kernel, Spec

CALLS = {
    "causal": AttentionSpec("bfloat16", 128, causal=True, gqa=True),
    "padded, with a window": AttentionSpec("float16", 64, causal=True, window=True, key_mask=True),
    "packed, with dropout": AttentionSpec("bfloat16", 64, causal=True, segments=True, dropout=True),
    "with a dense bias": AttentionSpec("bfloat16", 64, key_mask=True, bias="bfloat16"),
    "with SAM's bias": AttentionSpec("bfloat16", 80, grid=(64, 64)),
    "with a soft cap": AttentionSpec(
        "bfloat16", 256, causal=True, window=True, key_mask=True, score_transform=SoftCap(50.0)
    ),
    "in float32": AttentionSpec("float32", 64, causal=True),
}
PRODUCTS = {
    "experts, training": RaggedDotSpec("bfloat16", 128),
    "experts, a small batch": RaggedDotSpec("float16", 64),
    "experts, decoding": RaggedDotSpec("bfloat16", 16),
    "experts, in float32": RaggedDotSpec("float32", 64),
}
PAGED_CALLS = {
    "paged, decoding": PagedSpec("bfloat16", 128, 16, group=7),
    "paged, a prompt": PagedSpec("bfloat16", 128, 16, q_len=16, group=2),
    "paged, with a window": PagedSpec("float16", 64, 32, group=3, window=True),
}
LORA_CALLS = {"LoRA in an MLP": ActivationSpec("bfloat16", jax.nn.silu, True, 16, 0.1)}
CODES_CALLS = {
    "4-bit weights, decoding": QuantizedDotSpec("bfloat16", "bfloat16", (*range(16),), 64)
}
# Each kernel, the calls to check it on, and the plain XLA code that runs when no back end can.
_KERNELS: list[tuple[Kernel, Mapping[str, Spec], str]] = [
    (ATTENTION, CALLS, "blockwise"),
    (RAGGED_DOT, PRODUCTS, "loop"),
    (PAGED_ATTENTION, PAGED_CALLS, "xla"),
    (DELTA_RULE, {"linear attention": RuleSpec("bfloat16")}, "xla"),
    (LORA_ACTIVATION, LORA_CALLS, "xla"),
    (QUANTIZED_DOT, CODES_CALLS, "xla"),
]


def devices() -> tuple[str, list[str]]:
    """Returns the platform, and a line for each kind of device."""

    def describe(device: jax.Device) -> str:
        if (gpu := GpuInfo.of(device)) is None:
            return device.device_kind
        return (
            f"{device.device_kind} (compute capability {'.'.join(map(str, gpu.capability))}, "
            f"{gpu.cores} cores, {gpu.shared_memory:,} bytes of shared memory)"
        )

    counts = collections.Counter(map(describe, jax.local_devices()))
    lines = [f"{count} x {kind}" for kind, count in counts.items()]
    if jax.process_count() > 1:  # a TPU's runtime finds the other hosts by itself
        slices = {getattr(device, "slice_index", 0) for device in jax.devices()}
        hosts = jax.process_count()
        lines.append(f"in all: devices {jax.device_count()}, hosts {hosts}, slices {len(slices)}")
    return jax.default_backend(), lines


def candidates() -> dict[str, dict[str, tuple[bool, str | None]]]:
    """For each call and back end, fastest first: whether `check` can run, and why it is skipped."""
    target, found = Target.of(jax.local_devices()[0]), {}
    for kernel, calls, fallback in _KERNELS:
        has_self_test = any(backend.name == fallback for backend in kernel.backends)
        for label, spec in calls.items():
            found[label] = {
                backend.name: (not backend.unsupported(target, spec), backend.skipped(target, spec))
                for backend in kernel.candidates(target.device)
            } | {fallback: (has_self_test, None)}
    return found


def check(name: str, label: str) -> tuple[bool, float]:
    """Runs a back end's self-test. Returns whether it passed, and its relative error."""
    kernel, calls, _ = next(entry for entry in _KERNELS if label in entry[1])
    error = kernel[name].error(jax.local_devices()[0], calls[label])
    return error < TOLERANCE, error
