"""What the kernel takes, and the same computation in plain JAX."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32

from jaxshard.core.rng import keeps

TILE_ROWS = 32  # tokens

Wide = Float[Array, "*tokens width"]
LowRank = Float[Array, "*tokens rank"]
Hashes = tuple[UInt32[Array, "*tokens 1"], UInt32[Array, "*ones width"]]
Results = tuple[Wide, LowRank]  # the activations, and their product with `down`


class Operands(NamedTuple):
    """The activation's inputs are `frozen + low_rank @ up`: one of each, or a gate's and up's."""

    frozen: list[Wide]
    low_ranks: list[LowRank]
    ups: list[Float[Array, "rank width"]]
    down: Float[Array, "width rank"]
    hashes: Hashes | None = None  # for dropout on what enters `down`


class ActivationSpec(NamedTuple):
    """The static facts of a call."""

    dtype: str
    activation: Callable[[Array], Array]
    gated: bool
    rank: int
    dropout_rate: float
    strip: int = 128  # the columns that one program takes
    whole_tiles: bool = False  # the tokens fill their tiles, so the kernels have no masks

    def activate(self, first: Array, second: Array | int = 1) -> Array:
        return self.activation(first) * second

    def drop(self, x: Array, hashes: Hashes | None) -> Array:
        if hashes is None:
            return x
        return jnp.where(keeps(*hashes, self.dropout_rate), x * (1 / (1 - self.dropout_rate)), 0)


class Passes(Protocol):
    """A back end, for operands with one axis of tokens. It leaves a first axis of sums to add."""

    def forward(self, operands: Operands) -> Results: ...
    def backward(self, operands: Operands, cotangent: Results) -> Operands: ...


def reference(spec: ActivationSpec, operands: Operands) -> Results:
    frozen, low_ranks, ups, down, hashes = operands
    inputs = jax.tree.map(lambda y, low_rank, up: y + low_rank @ up, frozen, low_ranks, ups)
    hidden = spec.activate(*inputs)
    return hidden, spec.drop(hidden, hashes) @ down
