"""A made-up batch for any model, for checking it or for compiling its train step."""

from typing import Any

import numpy as np

from jaxshard.core.images.pixels import pair


class Sampler:
    """Draws the arrays of one row, for a model's `sample_row`."""

    def __init__(self, length: int) -> None:
        self.length, self.random = length, np.random.default_rng(0)

    def floats(self, *shape: int) -> np.ndarray:
        return self.random.standard_normal(shape, np.float32)

    def tokens(self, config: Any, count: int | None = None) -> np.ndarray:
        """Clear of both ends of the vocabulary, where special tokens lie."""
        size = config.vocab_size
        return self.random.integers(size // 8, size // 2, count or self.length, np.int32)

    def pixels(self, config: Any) -> np.ndarray:
        return self.floats(getattr(config, "num_channels", 3), *pair(config.image_size))


def sample_batch(model: Any, rows: int, length: int) -> dict[str, np.ndarray]:
    """A call's arguments, with labels if the model has a loss that needs them.

    Its arrays are views of one row, so a batch of any size takes no memory.
    """
    row = model.sample_row(Sampler(length))
    return {name: np.broadcast_to(array, (rows, *array.shape)) for name, array in row.items()}
