"""Counter-based random numbers, for dropout masks and initial weights.

Each value is a hash of a seed and the value's coordinates. It uses only integer operations that
both XLA and the GPU kernels have, so it is the same on any mesh and in any kernel.
"""

import jax
import jax.numpy as jnp
import numpy as np


def mix(value: jax.Array) -> jax.Array:
    """A bijection on uint32 in which every input bit reaches every output bit (lowbias32)."""
    value = (value ^ (value >> 16)) * np.uint32(0x7FEB352D)
    value = (value ^ (value >> 15)) * np.uint32(0x846CA68B)
    return value ^ (value >> 16)


def fold(state: jax.Array, *coordinates: jax.typing.ArrayLike) -> jax.Array:
    """Hashes coordinates into a uint32 state, broadcasting them."""
    for coordinate in coordinates:
        state = mix(state + mix(jnp.asarray(coordinate, jnp.uint32) + np.uint32(0x9E3779B9)))
    return state


def seed_from(key: jax.Array) -> jax.Array:
    """Two uint32 words from a JAX random key."""
    words = jax.random.key_data(key)
    if words.ndim != 1:
        raise ValueError(
            f"Got {words.shape[:-1]} random keys. Pass one, as jax.random.key(0) makes."
        )
    return fold(jnp.arange(2, dtype=jnp.uint32), *words)


def coordinate_hashes(
    seed: jax.Array, rows: jax.Array, shape: tuple[int, ...]
) -> tuple[jax.Array, jax.Array]:
    """Two hashes that broadcast to `shape`: of the leading coordinates, and of the last one.

    `rows` has the coordinate of each index of the first axis, such as its row in the whole batch.
    """
    _, *middle, last = jnp.indices(shape, jnp.uint32, sparse=True)
    return fold(seed[0], rows.reshape(-1, *[1] * (len(shape) - 1)), *middle), fold(seed[1], last)


def keeps(line_hash: jax.Array, column_hash: jax.Array, rate: float) -> jax.Array:
    """The dropout mask from `coordinate_hashes`: true with probability `1 - rate`."""
    return mix(line_hash ^ column_hash) >= np.uint32(min(round(rate * 2**32), 2**32 - 1))


def normal(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Standard normal values. `jax.random.normal` takes several times as long to compile."""
    matrix = shape if len(shape) > 1 else (1, *shape)
    lines, columns = coordinate_hashes(seed_from(key), jnp.arange(matrix[0]), matrix)
    uniform = ((mix(lines ^ columns) >> 9).astype(jnp.float32) + 0.5) / 2**22 - 1
    return (2**0.5 * jax.lax.erf_inv(uniform)).reshape(shape)


def check_rate(rate: float) -> None:
    if not 0 <= rate < 1:
        raise ValueError(
            f"The dropout rate is {rate}. Give one from 0 up to, but not including, 1."
        )
