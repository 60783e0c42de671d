"""What a layer of a stack may return and change, however the stack runs."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxshard.core.param_spec import is_trained
from jaxshard.layers.dropout import DropoutState
from jaxshard.layers.lora import Original


@jax.tree_util.register_pytree_node_class
class Sums(dict[str, Any]):
    """Named arrays that add up over rows and layers. A layer may return one as its last result.

    A model adds the one called "loss" to its `loss_sum`, so it is divided by the same count.
    All are added up in float32.
    """

    def tree_flatten(self) -> tuple[list[Any], tuple[str, ...]]:
        return [self[name] for name in sorted(self)], tuple(sorted(self))

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Iterable[Any]) -> "Sums":
        return cls(zip(names, values, strict=True))

    def plus(self, other: "Sums") -> "Sums":
        return Sums(
            self | other | {name: self[name] + other[name] for name in self if name in other}
        )


class LayerResult(NamedTuple):
    hidden: jax.Array
    extra: Any  # such as attention weights, or the cache
    sums: Sums

    @classmethod
    def of(cls, result: Any) -> "LayerResult":
        hidden, *more = result if isinstance(result, tuple) else (result,)
        sums = more.pop() if more and isinstance(more[-1], Sums) else Sums()
        if len(more) > 1:
            raise ValueError(
                f"A layer returned {len(result)} results. Return its activations, then at most one "
                "other result, then at most one js.layers.Sums."
            )
        return cls(hidden, more[0] if more else None, jax.tree.map(_as_float, sums))


def _as_float(value: Any) -> jax.Array:
    return jnp.asarray(value, jnp.promote_types(jnp.result_type(value), jnp.float32))


def own_state(module: nnx.Module) -> nnx.State:
    """What a call may change, other than by stepping dropout."""
    return nnx.state(module, nnx.Not((nnx.Param, Original, DropoutState, is_trained)))
