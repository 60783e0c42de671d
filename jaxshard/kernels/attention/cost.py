"""Telling XLA's scheduler how long attention's forward kernel takes.

FSDP can then hide a gather behind it. The backward kernels state no time, since XLA would then
leave more of the gradients' exchanges exposed.
"""

from contextlib import AbstractContextManager

from jaxshard.core.annotations import Heads
from jaxshard.kernels.attention.masks import Masks
from jaxshard.kernels.latency import costing


def costing_forward(q: Heads, k: Heads, masks: Masks) -> AbstractContextManager:
    """`costing` for the kernel's two products. Any mask with a last key counts as causal."""
    keys = k.shape[1] if masks.last_key is None else k.shape[1] // 2
    if masks.pattern is not None and masks.pattern.window is not None:
        keys = min(keys, masks.pattern.window)
    return costing(4 * q.size * keys)
