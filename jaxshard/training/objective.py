"""Turning a model's output into the sum that is differentiated."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Totals(NamedTuple):
    """What adds up over microbatches. A runner stacks their metrics instead."""

    loss: jax.Array
    counted: jax.Array
    metrics: Any


@dataclasses.dataclass(frozen=True)
class Objective:
    """The user's `loss_fn`, or else the model's own loss."""

    loss_fn: Callable[[Any, Any], Any] | None
    has_aux: bool
    in_pieces: bool  # the batch is cut, so a mean alone is not enough

    def __call__(self, output: Any, microbatch: Any) -> Totals:
        if self.loss_fn is None:
            total, count, *metrics = self._own_loss(output)
        else:
            total, count, *metrics = self._checked(self.loss_fn(output, microbatch))
        count = jax.lax.stop_gradient(jnp.asarray(count, jnp.float32))
        summable = jax.tree.map(_summable, metrics[0] if metrics else None)
        return Totals(_summable(total), count, summable)

    def times(self, scale: jax.Array) -> Callable[[Any, Any], Totals]:
        """The objective, with a loss that is `scale` times as large."""

        def scaled(output: Any, microbatch: Any) -> Totals:
            totals = self(output, microbatch)
            return totals._replace(loss=totals.loss * scale)

        return scaled

    def _own_loss(self, output: Any) -> tuple[Any, Any]:
        def field(name: str) -> Any:
            return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)

        if field("loss_sum") is not None and field("loss_count") is not None:
            return field("loss_sum"), field("loss_count")
        mean = output if getattr(output, "shape", None) == () else field("loss")
        if mean is None:
            raise ValueError(
                "The model returned no loss. Add labels to the batch, or pass loss_fn."
            )
        if self.in_pieces:
            raise ValueError(
                "The model returned a mean loss only, and microbatches' means do not add up to the "
                "batch's. Also return loss_sum and loss_count, as js.layers.cross_entropy does, or "
                "pass a loss_fn that returns (sum, count)."
            )
        return mean, 1

    def _checked(self, result: Any) -> tuple[Any, ...]:
        parts = tuple(result) if isinstance(result, tuple | list) else (result,)
        if self.has_aux and len(parts) == 2 and isinstance(parts[0], tuple):
            parts = (*parts[0], parts[1])  # nested as jax.value_and_grad has it
        if len(parts) != 2 + self.has_aux or any(jnp.shape(part) != () for part in parts[:2]):
            wanted = "(sum, count, metrics)" if self.has_aux else "(sum, count)"
            raise ValueError(
                f"With has_aux={self.has_aux}, loss_fn must return {wanted}, the first two "
                f"scalars, but returned shapes {jax.tree.map(jnp.shape, result)}. The loss "
                "is the sum of the sums over the sum of the counts."
            )
        return parts


def _summable(value: Any) -> jax.Array:
    array = jnp.asarray(value)
    wide = jnp.float32 if jnp.issubdtype(array.dtype, jnp.floating) else jnp.int32
    return array.astype(jnp.promote_types(array.dtype, wide))
