"""The base of what models and losses return."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self, dataclass_transform

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, PyTree

from jaxshard.core.trees import is_traced
from jaxshard.layers.contract import Sums
from jaxshard.layers.routing import balance, balance_loss_sum

_TOTALS = ("loss_sum", "loss_count")


@dataclass_transform(kw_only_default=True)
class Output:
    """A pytree with named fields, read as `output.logits`, `output["logits"]` or `output[0]`.

    A subclass is a dataclass. Fields that were not asked for are None. A field that holds a
    `functools.partial` is computed when it is first read.
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(kw_only=True, eq=False)(cls)
        jax.tree_util.register_dataclass(cls, cls._names(), [], cls._names(dropped=True))

    @classmethod
    def _names(cls, dropped: bool = False) -> list[str]:
        """A field marked "dropped" is neither a key nor a leaf, and jit resets it."""
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        return [field.name for field in fields if field.metadata.get("dropped", False) == dropped]

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if isinstance(value, functools.partial):
            value = value()
            if not is_traced(value):  # a tracer might outlive its trace here
                vars(self)[name] = value
        return value

    def keys(self) -> list[str]:
        return [name for name in self._names() if vars(self)[name] is not None]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self.keys())

    def items(self) -> list[tuple[str, Any]]:
        return [(name, self[name]) for name in self]

    def __getitem__(self, key: str | int | slice) -> Any:
        if isinstance(key, slice):
            return tuple(self[name] for name in self.keys()[key])
        name = self.keys()[key] if isinstance(key, int) else key
        if name not in self.keys():
            raise KeyError(f"This output has {', '.join(self.keys())}, but no {name!r}.")
        return getattr(self, name)

    def joined(self, join_rows: Callable[[PyTree], PyTree]) -> Self:
        """Joins the outputs for parts of a batch, which are stacked on a new first axis."""
        of_all = ("loss", "aux_loss", "sums", *_TOTALS)
        fields = join_rows({name: self[name] for name in self if name not in of_all})
        totals = [self[name].sum(0) for name in _TOTALS if "loss" in self]
        if "sums" in self:
            sums = fields["sums"] = jax.tree.map(lambda each: each.sum(0), self["sums"])
            if totals:  # the balance of the whole is not the sum of the parts'
                totals[0] += balance_loss_sum(sums) - balance_loss_sum(self["sums"])
            if "aux_loss" in self:
                fields["aux_loss"] = balance(sums).mean()
        return type(self)(**fields | (loss_fields(*totals) if totals else {}))


def with_sums(output: Any, *of_stacks: Sums | None) -> Any:
    """Adds stacks' sums to an output's, and the one called "loss" to its loss."""
    if not (added := Sums().plus(*of_stacks)):
        return output
    if "sums" not in getattr(output, "__dict__", ()):
        raise ValueError(
            f"The layers return sums, but {type(output).__name__} has no place for them. Give it "
            "a field `sums: js.layers.Sums | None = None`."
        )
    output.sums = sums = added.plus(output.sums)
    if "router_picks" in sums and "aux_loss" in vars(output):
        output.aux_loss = balance(sums).mean()
    if "loss_sum" in output:
        total = output.loss_sum + added.get("loss", 0)
        total += balance_loss_sum(sums) if "router_picks" in added else 0
        vars(output).update(loss_fields(total, output.loss_count))
    elif "loss" in added and "loss" in output:
        raise ValueError(
            f"The layers return a loss, but {type(output).__name__} has only a mean to add it to. "
            "Give it loss_sum and loss_count as well."
        )
    return output


def loss_fields(total: jax.Array, count: ArrayLike) -> dict[str, Any]:
    """A loss with the sum and count that let microbatches of unequal weight add up."""
    count = jnp.asarray(count)
    return {"loss": mean_of(total, count), "loss_sum": total, "loss_count": count}


def mean_of(total: jax.Array, count: jax.Array) -> jax.Array:
    """`total / count`, and 0 rather than NaN when nothing was counted."""
    return total / jnp.where(count == 0, 1, count).astype(total.dtype)
