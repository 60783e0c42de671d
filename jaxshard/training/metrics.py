"""Putting the microbatches' metrics together: most add up, and values by row are joined."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def combined(stacked: Any, of_whole_batch: Callable[[], Any], microbatch_rows: int) -> Any:
    """The batch's metrics, from the microbatches' along a first axis.

    A shape alone does not tell a value for each of four rows from a count for each of four classes.
    So `of_whole_batch` is traced, and never run, to see which axes grow with the rows.
    """
    arrays, sums = jax.tree.leaves(stacked), jax.tree.map(lambda each: each.sum(0), stacked)
    are_scalars = all(array.ndim == 1 for array in arrays)
    # Only from one row or one pair can a value by row come as a scalar, by a squeeze.
    if all(len(array) == 1 for array in arrays) or (are_scalars and microbatch_rows > 2):
        return sums
    try:
        whole = jax.eval_shape(of_whole_batch)
    except Exception as error:  # the user's code, which has just worked on a microbatch
        if are_scalars:
            return sums
        raise ValueError(
            "Cannot tell which metrics to join by row and which to sum over the microbatches, "
            f"because loss_fn or the model takes only {microbatch_rows} rows, and fails on the "
            f"whole batch ({type(error).__name__}: {error}). Read the number of rows from the "
            "arguments, as reshape(-1, ...) does, or return only scalars, which are summed."
        ) from error
    return jax.tree.map_with_path(_joined_or_summed, stacked, whole)


def _joined_or_summed(path: Any, stacked: jax.Array, whole: jax.ShapeDtypeStruct) -> jax.Array:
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
