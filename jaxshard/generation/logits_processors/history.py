"""The tokens so far, and tables of patterns to find at their end.

A history has a fixed width, with each row's newest token last. It is padded on the left with the
vocabulary's size, an id that a scatter drops.
"""

from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxshard.generation.prompts import bucket, pad_rows, power_of_two

History: TypeAlias = Int[Array, "rows length"]
Scores: TypeAlias = Float[Array, "rows vocabulary"]
WILDCARD = -1


def last_tokens(history: History, count: int, vocab_size: int) -> History:
    """The last `count` tokens of each row, padded if there are fewer."""
    missing = max(count - history.shape[1], 0)
    return jnp.pad(history, ((0, 0), (missing, 0)), constant_values=vocab_size)[:, -count:]


def pattern_table(patterns: list[list[int]]) -> Int[np.ndarray, "patterns length"]:
    """Pads on the left with `WILDCARD`. Both sizes are rounded up, so that few shapes compile."""
    length = bucket(max(map(len, patterns)))
    table = np.array([[WILDCARD] * (length - len(row)) + row for row in patterns], np.int32)
    return pad_rows(table, power_of_two(len(table)))
