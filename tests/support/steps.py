"""A small state to save, and ways to harm what was saved."""

import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxshard as js
from jaxshard.io.formats import stores


class Tables(nnx.Module):
    def __init__(self, seed=0):
        values = np.random.default_rng(seed).random((3, 1000), "f")
        self.a, self.b, self.c = (nnx.Param(jnp.asarray(row)) for row in values)


class Adapted(Tables):
    """Frozen `Tables(seed)`, beside an adapter that is full of `step`."""

    def __init__(self, seed=0, step=0):
        super().__init__(seed)
        self.adapter = nnx.LoRAParam(jnp.asarray(np.full(4, step, "f")))


def holds(model, seed):
    tables = Tables(seed)
    return all(np.array_equal(getattr(model, n)[...], getattr(tables, n)[...]) for n in "abc")


def saved_steps(place, *steps, **options):
    """Step n holds `Tables(n)`."""
    with js.Checkpoints(place, **options) as checkpoints:
        for step in steps:
            checkpoints.save(step, Tables(step), extra=f"extra {step}")
    return place


def resumed_steps(place, *steps, **options):
    """`saved_steps`, by a run that goes on from the newest step there."""
    with js.Checkpoints(place, **options) as checkpoints:
        checkpoints.restore(Tables())
        for step in steps:
            checkpoints.save(step, Tables(step), extra=f"extra {step}")
    return place


def flip_a_bit(place, inside, share=None):
    """At a `share` of the largest file. By default in an array: some of a file is never read."""
    store = stores.open_store(place) / f"{inside}/"
    files = {key: bytearray(store[key]) for key in store.list().result()}
    key = max(files, key=lambda key: len(files[key]))
    where = int((0.5 if share is None else share) * len(files[key]))
    if share is None and isinstance(inside, int):
        values = np.asarray(Tables(inside).b[...]).tobytes()
        key = next((name for name in files if values in files[name]), key)
        where = files[key].find(values) + 2000 if values in files[key] else where
    files[key][where] ^= 0x10
    store[key] = bytes(files[key])
