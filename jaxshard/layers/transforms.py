"""Elementwise functions of a head's logits or of attention's scores."""

from collections.abc import Callable

import jax

from jaxshard.core.soft_cap import SoftCap

__all__ = ["SoftCap", "Transform"]

# It sees float32 tiles of any shape, and is compiled in, so it may close over no traced value.
Transform = Callable[[jax.Array], jax.Array]
