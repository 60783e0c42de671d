"""A linear layer's three 8-bit products, and the same roundings in NumPy."""

import jax
import ml_dtypes
import numpy as np

from jaxshard.layers.float8 import Placement, project_float8
from jaxshard.sharding.layout import Layout


def e4m3(array, axis=None):
    """The values after rounding, under the smallest power of two that brings them within 448."""
    array = np.asarray(array, np.float64)
    largest = np.abs(array).max(axis, keepdims=True)
    scale = 2 ** np.ceil(np.log2(np.where(largest, largest, 448) / 448))
    return (array / scale).astype(ml_dtypes.float8_e4m3fn).astype(np.float64) * scale


def expected_products(x, kernel, dy):
    """Short of underflow, both gradients round `dy` alike."""
    x, kernel, dy = e4m3(x, -1), e4m3(kernel), e4m3(dy, -1)
    return x @ kernel, dy @ kernel.T, np.tensordot(x, dy, ((0, 1), (0, 1)))


@jax.jit
def products(x, kernel, dy):
    y, pull_back = jax.vjp(lambda *pair: project_float8(*pair, Placement(Layout())), x, kernel)
    return y, *pull_back(dy)
