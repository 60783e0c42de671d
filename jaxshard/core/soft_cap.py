"""The soft cap, which layers apply and which a kernel may have built in."""

import dataclasses

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class SoftCap:
    """`cap * tanh(x / cap)`, which keeps logits or scores between `-cap` and `cap`."""

    cap: float

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.cap * jnp.tanh(x / self.cap)
