"""A model's and an optimizer's state as named tensors that do not depend on the mesh."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding

from jaxshard.models.naming import Stored, stored_as
from jaxshard.parallel.layout import partition
from jaxshard.trees import dotted, is_traced, is_variable, metadata
from jaxshard.weights.parameters import StoredParameter
from jaxshard.weights.tensors import Tensor

_DESCRIPTION = ("slots", "true_shape", "fused")


@dataclasses.dataclass
class Entry:
    """One array of the state."""

    owner: Any  # the model or the optimizer
    path: tuple[Any, ...]
    array: Any
    stored: StoredParameter
    # How its parameter lies in memory, if it is state that fits no other arrangement.
    bound_to: list[Any] | None = None

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        sharding, dtype = self.array.sharding, self.stored.variable.get_value().dtype
        own = {name: tensors[name].astype(dtype, name) for name in self.stored.names}
        value = self.stored.load(own, sharding if self.array.committed else None)
        if _is_key(self.array):
            value = jax.random.wrap_key_data(value, impl=jax.random.key_impl(self.array))
        nnx.update(self.owner, nnx.from_flat_state([(self.path, value)]))
        self.array = value
        self.stored.variable.set_value(None)  # so that the old array can be freed

    def as_stored(self) -> list[jax.Array]:
        """The tensors under `stored.names`, still on the devices and spread over all of them."""
        stored, array = self.stored, self.stored.variable.get_value()
        places = tuple(map(stored.slots.index, stored.name_of)) if stored.slots else None
        sharding = _spread(stored.stored_shape, getattr(array.sharding, "mesh", None))
        shapes = (tuple(stored.true_shape), stored.stored_shape)
        return _as_stored(array, places, shapes, stored.transposed, sharding)


def entries_of(model: Any, optimizer: Any) -> list[Entry]:
    """Optimizer state that is shaped like a parameter goes under that parameter's names."""
    variables = dict(_variables(model, "model"))
    entries = [
        _entry(model, path, variable, "model", stored_as(dotted(path), variable), variable)
        for path, variable in variables.items()
    ]
    for path, state in _variables(optimizer, "optimizer") if optimizer is not None else ():
        cut = next((cut for cut in range(len(path)) if path[cut:] in variables), None)
        if cut is None:
            entries.append(
                _entry(optimizer, path, state, "optimizer", Stored((dotted(path),), False))
            )
            continue
        parameter, prefix = variables[path[cut:]], f"optimizer.{dotted(path[:cut])}"
        label = stored_as(dotted(path[cut:]), parameter)
        if jnp.shape(state.get_value()) == parameter.get_value().shape:
            entries.append(_entry(optimizer, path, state, prefix, label, parameter))
        else:  # such as Adafactor's rows and columns
            entries.append(_entry(optimizer, path, state, prefix, Stored(label.names[:1], False)))
            if state.get_value().size > 1:
                entries[-1].bound_to = [
                    *map(list, (parameter.shape, metadata(parameter, "slots", ())))
                ]
    return [entry for entry in entries if entry.array.size]


def _variables(tree: Any, name: str) -> Iterator[tuple[tuple[Any, ...], nnx.Variable]]:
    if not isinstance(tree, nnx.Pytree):
        raise TypeError(
            f"The {name} is a {type(tree).__name__}, but must be an NNX object, such as an "
            "nnx.Module or an nnx.Optimizer. Other state can go in extra."
        )
    for path, leaf in nnx.to_flat_state(nnx.state(tree)):
        variable = leaf if is_variable(leaf) else nnx.Variable(leaf)
        if is_traced(value := variable.get_value()):
            raise ValueError("A checkpoint cannot be saved or restored under jit. Do it outside.")
        if isinstance(value, jax.Array) and value.is_deleted():
            raise ValueError(
                f"The {name}'s {dotted(path)} was donated to a step. Pass the step's result."
            )
        leaves = jax.tree.leaves(value)  # none where optax has masked a parameter out
        if leaves and leaves[0] is not value:
            raise TypeError(
                f"The {name}'s {dotted(path)} holds a {type(value).__name__}, but a checkpoint "
                "takes one array in each variable. Save without it."
            )
        if leaves:
            yield path, variable


def _entry(
    owner: Any, path: Any, variable: nnx.Variable, prefix: str, label: Stored, like: Any = None
) -> Entry:
    array = jnp.asarray(variable.get_value())
    data = jax.random.key_data(array) if _is_key(array) else array
    described = {} if like is None else like.get_metadata()
    described = {name: described[name] for name in _DESCRIPTION if name in described}
    if "true_shape" in described:
        described["true_shape"] += data.shape[array.ndim :]
    label = Stored(tuple(f"{prefix}.{name}" for name in label.names), label.transposed)
    stored = StoredParameter("", nnx.Variable(data, stored=label, **described))
    return Entry(owner, path, array, stored)


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _spread(shape: tuple[int, ...], mesh: Any) -> NamedSharding | None:
    """Each mesh axis on the first dimension that it divides, unless the array is small."""
    if mesh is None:
        return None
    split: list[tuple[str, ...]] = [() for _ in shape]
    left = list(shape)
    for axis, size in mesh.shape.items() if math.prod(shape) > 2**16 else ():
        if size > 1 and (dim := next((d for d, n in enumerate(left) if n % size == 0), -1)) >= 0:
            split[dim], left[dim] = (*split[dim], axis), left[dim] // size
    return NamedSharding(mesh, partition(*split))


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _as_stored(array: Any, places: Any, shapes: Any, transposed: bool, sharding: Any) -> Any:
    def one(value: jax.Array) -> jax.Array:
        true, stored = shapes
        value = value[tuple(map(slice, true))]
        value = value.reshape(stored[::-1]).T if transposed else value.reshape(stored)
        value = jnp.copy(value)  # the next step may donate the original while this is written
        return value if sharding is None else jax.lax.with_sharding_constraint(value, sharding)

    return [one(array)] if places is None else [one(array[place]) for place in places]
