"""Checking that a training batch divides among microbatches and devices."""

from typing import Any

import jax

from jaxshard.core.errors import check_count
from jaxshard.core.trees import is_array, is_module
from jaxshard.sharding.layout import Layout


def check_rows(batch: dict[str, Any], microbatches: int, together: int, layout: Layout) -> int:
    """The number of rows, once it is clear that they divide among microbatches and devices."""
    check_count("microbatches", microbatches)
    arrays = {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(batch, is_leaf=is_module)
        if is_array(leaf) and leaf.ndim
    }
    inputs = [len(array) for name, array in arrays.items() if name.partition(".")[0] != "extra"]
    if not inputs:
        raise ValueError("The batch has no array for the model. Pass one such as 'input_ids'.")
    rows, shards = next((count for count in inputs if count != 1), 1), layout.size("batch")
    if rows % (unit := microbatches * shards):
        axes = "data times fsdp" + " times expert" * bool(layout.axes("experts"))
        raise ValueError(
            f"A training batch of {rows} rows does not divide into {microbatches} microbatches on "
            f"{shards} data shards ({axes}). Use a multiple of {unit} rows, such as "
            f"{rows + -rows % unit}: drop a last short batch or, if its labels are classes or "
            "tokens, pad it with rows labelled -100."
        )
    if together < 1 or rows // microbatches % together:
        raise ValueError(
            f"Microbatches of {rows // microbatches} rows would cut through groups of {together}. "
            "Use a number of rows that microbatches times rows_together divides."
        )
    for name, array in arrays.items():
        if microbatches > 1 and len(array) not in (1, rows):
            raise ValueError(
                f"{name} has {len(array)} rows and the batch {rows}, so it cannot be cut into "
                f"microbatches. Give it {rows} rows, or a first axis of 1 to share it among all."
            )
    return rows
