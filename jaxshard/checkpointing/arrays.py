"""A run's state as a flat dict of arrays, for an Orbax `CheckpointManager` of the user's own."""

from collections.abc import Mapping

import jax
import numpy as np
from flax import nnx

from jaxshard.checkpointing.state import Entry, Stateful, TrainState
from jaxshard.core.tensors import Tensor
from jaxshard.core.text import misfit
from jaxshard.io.weights.parameters import StoredParameter


def checkpoint_state(
    model: Stateful, optimizer: Stateful | None = None, *, abstract: bool = False
) -> dict[str, jax.Array | jax.ShapeDtypeStruct]:
    """Returns a copy of the state whose names, shapes and values are the same on every mesh.

    Give this to Orbax in place of `nnx.state(model)`, whose padding and order of columns depend on
    the mesh. The arrays are split over the model's devices, which need room for them.

    Args:
        model: An NNX object, or a dict of them by name. So is `optimizer`.
        abstract: Return only shapes, types and shardings, as a target for Orbax to restore to.
    """
    entries = TrainState.of(model, optimizer).entries
    return {_key(entry): _abstract(entry) if abstract else entry.as_stored() for entry in entries}


def load_checkpoint_state(
    arrays: Mapping[str, jax.Array | np.ndarray], model: Stateful, optimizer: Stateful | None = None
) -> None:
    """Fills the model and the optimizer in place from a `checkpoint_state`, made on any mesh.

    Names, shapes and types must match. If this fails, both are as they were. With several
    processes, all must call it.
    """
    state = TrainState.of(model, optimizer)
    entries = {_key(entry): entry for entry in state.entries}
    if entries.keys() != arrays.keys():
        problems = misfit(sorted(entries.keys() - arrays), sorted(arrays.keys() - entries), 4)
        raise ValueError(
            f"The state does not fit: {problems}. Build the model and the optimizer as they were "
            "saved, with the same adapters and wrt. A name with @ needs the same padding too."
        )
    for key, entry in entries.items():
        array, shape, dtype = arrays[key], entry.spec.stored_shape, entry.array.dtype
        if (array.shape, array.dtype) != (shape, dtype):
            raise ValueError(
                f"{key!r} is {array.dtype}{list(array.shape)}, but here it is "
                f"{dtype}{list(shape)}. Build the model with the same config and param_dtype."
            )
    with state.rollback_on_failure():
        for key, entry in entries.items():
            # Gathering is a collective, so all processes do it once, whatever slices they need.
            values = StoredParameter(key, nnx.Variable(arrays[key])).tensor().read()
            state.load(entry, Tensor.of(values))


def _key(entry: Entry) -> str:
    """Optimizer state that fits only one padding has that in its name, so no other takes it."""
    if entry.bound_to is None:
        return entry.name
    return f"{entry.name}@{'x'.join(map(str, entry.bound_to[0]))}"


def _abstract(entry: Entry) -> jax.ShapeDtypeStruct:
    sharding = entry.stored_sharding or entry.array.sharding
    return jax.ShapeDtypeStruct(entry.spec.stored_shape, entry.array.dtype, sharding=sharding)
