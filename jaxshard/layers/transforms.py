"""Elementwise functions of a head's logits or of attention's scores."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

# It sees float32 tiles of any shape, and is compiled in, so it may close over no traced value.
Transform = Callable[[jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class SoftCap:
    """`cap * tanh(x / cap)`, which keeps logits or scores between `-cap` and `cap`."""

    cap: float

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.cap * jnp.tanh(x / self.cap)
