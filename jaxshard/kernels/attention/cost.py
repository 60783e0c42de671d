"""How much arithmetic each attention kernel does, for XLA's scheduler."""

import math
from contextlib import AbstractContextManager

from jaxshard.kernels.attention.masks import Masks
from jaxshard.kernels.latency import costing

Shape = tuple[int, ...]
# Each kernel's matrix products. The gradients' kernels compute the scores again.
PRODUCTS = {"forward": 2, "query_gradient": 3, "key_gradient": 4, "bias_gradient": 2}


def attention_costing(kernel: str, q: Shape, k: Shape, masks: Masks) -> AbstractContextManager:
    """`costing` for one of `PRODUCTS`. A mask that is not known while tracing counts as causal."""
    keys = k[1] if masks.last_key is None else k[1] // 2
    if masks.pattern is not None and masks.pattern.window is not None:
        keys = min(keys, masks.pattern.window)
    return costing(2 * PRODUCTS[kernel] * math.prod(q) * keys)
