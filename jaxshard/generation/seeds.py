"""Turning `seed` into the keys that sampling draws with."""

import secrets
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxshard.generation.prompts import on_host


def key_data(seed: Any, prompts: int) -> np.ndarray:
    """One key's words for the whole batch, or `[prompts, words]`."""
    if seed is None:
        fresh = np.int32(secrets.randbits(31))
        seed = multihost_utils.broadcast_one_to_all(fresh) if jax.process_count() > 1 else fresh
    keys = _keys(seed, prompts)
    if keys.shape[:-1] not in ((), (prompts,)):
        raise ValueError(
            f"seed has shape {keys.shape[:-1]}, but there are {prompts} prompts. Give one seed, or "
            "one for each prompt."
        )
    return keys


def _keys(seed: Any, prompts: int) -> np.ndarray:
    if isinstance(seed, list | tuple) and len(seed):
        return np.stack([_keys(each, 1) for each in seed])
    if isinstance(seed, jax.Array) and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key):
        return on_host(jax.random.key_data(seed))
    if isinstance(seed, int):
        return _from_integer(seed)
    array = np.asarray(on_host(seed))
    if array.dtype.kind not in "iu" or not array.size:
        raise ValueError(
            f"seed={seed!r:.80} must be an integer or a key, or one of them for each prompt."
        )
    if array.dtype != np.uint32 or array.shape[-1:] != _from_integer(0).shape:
        return _keys(array.tolist(), prompts)
    if array.shape == (prompts,) and not isinstance(seed, jax.Array):
        raise ValueError(
            "These uint32 could be one key, or a seed for each prompt. Pass "
            "jax.random.wrap_key_data(seed) or seed.tolist()."
        )
    return array  # as jax.random.PRNGKey makes them


def _from_integer(seed: int) -> np.ndarray:
    """`jax.random.key` alone would drop all but 32 bits."""
    key = jax.random.key(np.uint32(seed % 2**32))
    while (seed := seed >> 32) not in (0, -1):
        key = jax.random.fold_in(key, np.uint32(seed % 2**32))
    return np.asarray(jax.random.key_data(key))
