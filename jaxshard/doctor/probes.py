"""The questions that are put to JAX. These functions run in a worker, and return plain values."""

import collections
from typing import Any

import jax

from jaxshard.attention import backends, trial
from jaxshard.attention.card import Card
from jaxshard.attention.trial import Kind

CALLS = {
    "causal": Kind("bfloat16", 128, causal=True, grouped=True),
    "padded, with a window": Kind("float16", 64, causal=True, window=True, key_mask=True),
    "packed, with dropout": Kind("bfloat16", 64, causal=True, segments=True, dropout=True),
    "with a dense bias": Kind("bfloat16", 64, key_mask=True, bias="bfloat16"),
    "with SAM's bias": Kind("bfloat16", 80, grid=(64, 64)),
    "in float32": Kind("float32", 64, causal=True),
}


def devices() -> tuple[str, list[str]]:
    """The platform, and a line for each kind of device."""

    def described(device: Any) -> str:
        if (card := Card.of(device)) is None:
            return device.device_kind
        return (
            f"{device.device_kind} (compute capability {'.'.join(map(str, card.capability))}, "
            f"{card.cores} cores, {card.shared_memory:,} bytes of shared memory)"
        )

    counts = collections.Counter(map(described, jax.local_devices()))
    return jax.default_backend(), [f"{count} x {kind}" for kind, count in counts.items()]


def candidates() -> dict[str, dict[str, tuple[bool, str | None]]]:
    """For each call and back end, in `auto`'s order: whether it can run, and `auto`'s objection."""
    device, found = jax.local_devices()[0], {}
    for label, kind in CALLS.items():
        q, k, _, biases, _ = kind.arrays()
        call = backends.Call(device, q, k, kind.masks().updated(biases), kind.settings(device))
        found[label] = {
            name: (not backends.obstacle(name, call), backends.objection(name, call))
            for name in (backends.GPU_ORDER if device.platform == "gpu" else ())
        } | {"blockwise": (True, None)}
    return found


def check(name: str, label: str) -> tuple[bool, float]:
    """Whether a back end's output and gradients match the reference's, and by how much."""
    error = trial.error(name, jax.local_devices()[0], CALLS[label])
    return error < trial.TOLERANCE, error
