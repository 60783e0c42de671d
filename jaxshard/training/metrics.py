"""Putting the microbatches' metrics together: most add up, and values by row are joined."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def combined(stacked: Any, of_whole_batch: Callable[[], Any], microbatch_rows: int) -> Any:
    """The batch's metrics, from the microbatches' along a first axis.

    A shape alone does not tell a value for each of four rows from a count for each of four classes.
    So `of_whole_batch` is traced, and never run, to see which axes grow with the rows.
    """
    arrays = jax.tree.leaves(stacked)
    sums = jax.tree.map(lambda each: each.sum(0), stacked)
    if all(array.ndim == 1 or len(array) == 1 for array in arrays):
        return sums
    try:
        return jax.tree.map(_joined_or_summed, stacked, jax.eval_shape(of_whole_batch))
    except Exception as error:  # the user's code, which has just worked on a microbatch
        if any(array.shape[1:2] == (microbatch_rows,) for array in arrays):
            warnings.warn(
                "Every metric is summed over the microbatches, even one with a value for each "
                f"row, because loss_fn or the model takes only {microbatch_rows} rows "
                f"({type(error).__name__}: {error}). To have such values joined, read the number "
                "of rows from the arguments, as reshape(-1, ...) does.",
                stacklevel=2,
            )
        return sums


def _joined_or_summed(stacked: jax.Array, whole: jax.ShapeDtypeStruct) -> jax.Array:
    count, *shape = stacked.shape
    for axis, size in enumerate(shape):
        if whole.shape == (*shape[:axis], count * size, *shape[axis + 1 :]):
            return jnp.moveaxis(stacked, 0, axis).reshape(whole.shape)
    return stacked.sum(0)
