"""The contract of a layer in a `LayerStack`: what it may return, and what it may change."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxshard.core.annotations import Hidden
from jaxshard.core.param_spec import WeightCopy, is_trained
from jaxshard.layers.cache import LayerCache
from jaxshard.layers.dropout import DropoutState


@jax.tree_util.register_pytree_node_class
class Sums(dict[str, Array]):
    """Named arrays that a stack adds up over its layers and over the batch, in float32.

    A model adds the one called "loss" to its `loss_sum`, so it is divided by the same count.
    """

    def tree_flatten(self) -> tuple[list[Array], tuple[str, ...]]:
        return [self[name] for name in sorted(self)], tuple(sorted(self))

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Iterable[Array]) -> "Sums":
        return cls(zip(names, values, strict=True))

    def plus(self, *others: "Sums | None") -> "Sums":
        """The total by name. A name may be missing from some."""
        total = Sums(self)
        for other in others:
            for name, value in (other or {}).items():
                total[name] = total[name] + value if name in total else value
        return total


@jax.tree_util.register_pytree_node_class
class LayerOutput(tuple[Any, ...]):
    """What a layer returns when it has more than its hidden states.

    It also unpacks into the fields that are set: `output, cache = attention(x, cache=cache)`.

    Attributes:
        hidden: The hidden states, in the shape that came in.
        cache: The `LayerCache` that came in, with the layer's new state.
        attentions: The self-attention weights, for a call with `output_attentions`.
        cross_attentions: The same for attention to another sequence.
        router_logits: A mixture's scores of its experts, `[batch, length, experts]`.
        extra: Anything of your own. Its arrays have a row for each example, or are scalars.
        sums: What adds up over rows and layers, such as an auxiliary loss.
    """

    hidden: Hidden
    cache: LayerCache | None
    attentions: Array | None
    cross_attentions: Array | None
    router_logits: Float[Array, "batch length experts"] | None
    extra: PyTree
    sums: Sums

    def __new__(
        cls,
        hidden: Hidden,
        *,
        cache: LayerCache | None = None,
        attentions: Array | None = None,
        cross_attentions: Array | None = None,
        router_logits: Array | None = None,
        extra: PyTree = None,
        sums: Sums | None = None,
    ) -> Self:
        fields = {
            "hidden": hidden,
            "cache": cache,
            "attentions": attentions,
            "cross_attentions": cross_attentions,
            "router_logits": router_logits,
            "extra": extra,
            "sums": sums or None,
        }
        self = super().__new__(cls, (value for value in fields.values() if value is not None))
        vars(self).update(fields, sums=sums or Sums())
        return self

    @classmethod
    def of(cls, result: "LayerResult", arguments: Mapping[str, object] = {}) -> "LayerOutput":
        """Any layer's result, with named fields.

        A plain tuple is short for the hidden states, then the fields that the call's `arguments`
        ask for, in the order above, or else an extra, and last any `Sums`.
        """
        if isinstance(result, LayerOutput):
            return result
        hidden, *more = result if isinstance(result, tuple) else (result,)
        sums = more.pop() if more and isinstance(more[-1], Sums) else None
        names = _asked_for(arguments) or ["extra"]
        if len(more) > len(names):
            raise ValueError(
                f"A layer returned a tuple of {len(result)} results. Name them in a "
                "js.layers.LayerOutput."
            )
        return cls(hidden, sums=sums, **dict(zip(names, more, strict=False)))

    def replace(self, **fields: PyTree) -> "LayerOutput":
        """A copy with some fields changed."""
        return LayerOutput(**vars(self) | fields)

    def or_hidden(self) -> "LayerResult":
        """The hidden states alone, if no other field is set."""
        return self if len(self) > 1 else self.hidden

    def tree_flatten(self) -> tuple[list[PyTree], tuple[str, ...]]:
        return list(vars(self).values()), tuple(vars(self))

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Iterable[PyTree]) -> "LayerOutput":
        return cls(**dict(zip(names, values, strict=True)))


LayerResult = Hidden | LayerOutput | tuple[PyTree, ...]


def _asked_for(arguments: Mapping[str, object]) -> list[str]:
    """The fields of a `LayerOutput` that a call with these keyword arguments may fill."""
    weights = bool(arguments.get("output_attentions"))
    routers = getattr(arguments.get("routing"), "microbatch", None) is not None
    asked = {
        "cache": arguments.get("cache") is not None,
        "attentions": weights,
        "cross_attentions": weights and not routers,
        "router_logits": routers,
    }
    return [name for name, is_asked in asked.items() if is_asked]


def in_float32(sums: Sums) -> Sums:
    """The sums as floats of at least 32 bits."""

    def widen(value: ArrayLike) -> Array:
        return jnp.asarray(value, jnp.promote_types(jnp.result_type(value), jnp.float32))

    return jax.tree.map(widen, sums)


def mutable_state(module: nnx.Module) -> nnx.State:
    """The variables that a layer's call may update, such as batch statistics."""
    return nnx.state(module, nnx.Not((nnx.Param, WeightCopy, DropoutState, is_trained)))
