"""What routers report, and the loss that keeps their experts evenly loaded."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


class Routing(NamedTuple):
    """What a model tells its mixtures of experts about a batch."""

    real: Bool[Array, "batch length"]  # padding counts in no figure
    # Each row's microbatch, one-hot, if the call wants the balance loss and the routers' logits.
    # The balance is computed within each microbatch.
    microbatch: Float[Array, "batch microbatches"] | None = None


def balance_sums(
    picks: Float[Array, "batch length experts"],
    probabilities: Float[Array, "batch length experts"],
    routing: Routing,
) -> dict[str, jax.Array]:
    """A layer's counts and summed probabilities, from which `balance` is computed."""
    real = routing.real[..., None]
    by_token = {"picks": picks, "probabilities": probabilities, "tokens": jnp.ones(real.shape)}
    return {
        f"router_{name}": in_microbatches(jnp.where(real, each, 0).sum(1), routing)
        for name, each in by_token.items()
    }


def in_microbatches(by_row: Float[Array, "batch n"], routing: Routing) -> jax.Array:
    """`[microbatches, n]` sums. A matrix product would round counts on a GPU."""
    return (jnp.asarray(routing.microbatch)[:, :, None] * by_row[:, None]).sum(0)


def balance(sums: Mapping[str, jax.Array]) -> Float[Array, "... microbatches 1"]:
    """The Switch Transformer's term, over all layers' tokens. Even loads give `top_k`."""
    picks, tokens = sums["router_picks"], jnp.maximum(sums["router_tokens"], 1)
    shares = picks / tokens * (sums["router_probabilities"] / tokens)
    return picks.shape[-1] * shares.sum(-1, keepdims=True)


def balance_loss_sum(sums: Mapping[str, jax.Array]) -> jax.Array | int:
    """What the balance adds to a `loss_sum`. A head that wants it gives its "router_weight"."""
    if "router_weight" not in sums or "router_picks" not in sums:
        return 0
    return (sums["router_weight"] * balance(sums)).sum()
