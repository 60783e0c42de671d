"""The loss that a step differentiates, and the metrics that a `loss_fn` returns beside it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath
from jaxtyping import ArrayLike, PyTree

Batch = Mapping[str, PyTree]
LossFn = Callable[[Any, Any], PyTree]  # of the model's output and the microbatch, whatever they are


class LossSums(NamedTuple):
    """A loss as a sum and a count, which add up over microbatches where means would not."""

    loss_sum: jax.Array
    loss_count: jax.Array
    metrics: PyTree


@dataclasses.dataclass(frozen=True)
class Objective:
    """Computes `LossSums` from an output: by the user's `loss_fn`, or else the model's own loss."""

    loss_fn: LossFn | None
    has_aux: bool
    needs_count: bool  # true with several microbatches, where a mean loss alone is refused

    def __call__(self, output: PyTree, microbatch: Batch) -> LossSums:
        if self.loss_fn is None:
            total, count, *metrics = self._model_loss(output)
        else:
            total, count, *metrics = self._checked(self.loss_fn(output, microbatch))
        count = jax.lax.stop_gradient(jnp.asarray(count, jnp.float32))
        widened = jax.tree.map(_at_least_32_bits, metrics[0] if metrics else None)
        return LossSums(_at_least_32_bits(total), count, widened)

    def _model_loss(self, output: PyTree) -> tuple[PyTree, ...]:
        def field(name: str) -> jax.Array | None:
            return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)

        if field("loss_sum") is not None and field("loss_count") is not None:
            return field("loss_sum"), field("loss_count")
        mean = output if getattr(output, "shape", None) == () else field("loss")
        if mean is None:
            raise ValueError(
                "The model returned no loss. Add labels to the batch, or pass loss_fn."
            )
        if self.needs_count:
            raise ValueError(
                "The model returned a mean loss only, and microbatches' means do not add up to the "
                "batch's. Also return loss_sum and loss_count, as js.layers.cross_entropy does, or "
                "pass a loss_fn that returns (sum, count)."
            )
        return mean, 1

    def _checked(self, result: PyTree) -> tuple[PyTree, ...]:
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


def _at_least_32_bits(value: ArrayLike) -> jax.Array:
    array = jnp.asarray(value)
    wide = jnp.float32 if jnp.issubdtype(array.dtype, jnp.floating) else jnp.int32
    return array.astype(jnp.promote_types(array.dtype, wide))


def combine_metrics(
    stacked: PyTree, whole_batch: Callable[[], PyTree], microbatch_rows: int
) -> PyTree:
    """Sums the microbatches' stacked metrics, but concatenates those with a value for each row.

    A shape alone does not tell a value for each of four rows from a count for each of four classes.
    So `whole_batch` is traced, and never run, to see which axes grow with the rows.
    """
    arrays, sums = jax.tree.leaves(stacked), jax.tree.map(lambda x: x.sum(0), stacked)
    are_scalars = all(array.ndim == 1 for array in arrays)
    # A per-row metric can be a scalar only if it was squeezed from one row or one pair.
    if all(len(array) == 1 for array in arrays) or (are_scalars and microbatch_rows > 2):
        return sums
    try:
        whole = jax.eval_shape(whole_batch)
    except Exception as error:  # the user's code, which has just worked on a microbatch
        if are_scalars:
            return sums
        raise ValueError(
            "Cannot tell which metrics to join by row and which to sum over the microbatches, "
            f"because loss_fn or the model takes only {microbatch_rows} rows, and fails on the "
            f"whole batch ({type(error).__name__}: {error}). Read the number of rows from the "
            "arguments, as reshape(-1, ...) does, or return only scalars, which are summed."
        ) from error
    return jax.tree.map_with_path(_concatenate_or_sum, stacked, whole)


def _concatenate_or_sum(
    path: KeyPath, stacked: jax.Array, whole: jax.ShapeDtypeStruct
) -> jax.Array:
    count, shape = len(stacked), stacked.shape[1:]
    if whole.shape == shape:
        return stacked.sum(0)
    if not shape and whole.shape == (count,):
        return stacked
    for axis, size in enumerate(shape):
        if whole.shape == (*shape[:axis], count * size, *shape[axis + 1 :]):
            return jnp.moveaxis(stacked, 0, axis).reshape(whole.shape)
    raise ValueError(
        f"metrics{jax.tree_util.keystr(path)} has shape {shape} for a microbatch and {whole.shape} "
        "for the whole batch, so it can be neither summed nor joined. Give it at most one axis "
        "that grows with the rows, or pass microbatches=1."
    )
