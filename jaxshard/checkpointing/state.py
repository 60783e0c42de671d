"""Presents the state of models and optimizers as named tensors that do not depend on the mesh.

In memory a weight may be padded, transposed, or have its fused projections ordered by tensor shard.
Its `ParamSpec` says how, and the optimizer's state for that weight is laid out in the same way.
"""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.typing import PathParts
from jax.sharding import NamedSharding

from jaxshard.core.errors import DamagedError
from jaxshard.core.param_spec import ParamSpec, name_of, spec_of
from jaxshard.core.tensors import Tensor
from jaxshard.core.trees import dotted, is_traced, is_variable
from jaxshard.io.formats.manifests import TensorInfo
from jaxshard.io.formats.orbax_arrays import LocalShards
from jaxshard.io.weights.parameters import StoredParameter, bounds_of
from jaxshard.layers.dropout import DropoutState
from jaxshard.lora.modules_to_save import Original
from jaxshard.sharding.layout import partition

Stateful = nnx.Pytree | Mapping[str, nnx.Pytree]  # a model or an optimizer, or several by name
Variables = dict[PathParts, nnx.Variable]

_SMALL = 2**16  # elements; a tensor up to this size is not split between processes
_CHANGED_BY_CALLS = (DropoutState, nnx.RngState, nnx.BatchStat)


class Entry:
    """One array of a model or an optimizer, with its name and shape in a checkpoint."""

    parameter: nnx.Variable | None = None  # the weight that this is an optimizer's state for
    is_frozen = False  # a guess, which each save checks

    def __init__(
        self, owner: nnx.Pytree, path: PathParts, variable: nnx.Variable, name: str, spec: ParamSpec
    ) -> None:
        self.owner, self.path, self.name, self.kind = owner, path, name, type(variable)
        array = jnp.asarray(value := variable.get_value())
        is_host_integer = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "iu"
        if is_host_integer and not np.array_equal(value, np.asarray(array)):
            raise ValueError(
                f"{name!r} holds numbers beyond JAX's {array.dtype}. Save them in extra."
            )
        is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
        self.key_impl = jax.random.key_impl(array) if is_key else None
        self.array = jax.random.key_data(array) if is_key else array
        # Without names and axes, so that arrays of one shape share a compiled `_as_stored`.
        shape = spec.shape + self.array.shape[array.ndim :]
        self.spec = ParamSpec(
            shape, transposed=spec.transposed, parts=spec.parts, groups=spec.groups
        )

    @property
    def may_be_absent(self) -> bool:
        """Whether a checkpoint may lack it, in which case it keeps its value."""
        return issubclass(self.kind, DropoutState | Original)

    @property
    def is_trained(self) -> bool:
        """Whether it is a parameter, or an optimizer's state for one."""
        return issubclass(self.kind, nnx.Param) or self.parameter is not None

    @property
    def bound_to(self) -> list[list[int]] | None:
        """The parameter's padded shape, if this is optimizer state that fits no other padding."""
        if self.parameter is None or self.array.size == 1:
            return None
        return None if self.array.shape == self.parameter.shape else [[*self.parameter.shape], []]

    @property
    def layer(self) -> int | None:
        """Its layer's index, if it is in a stack."""
        numbers = re.findall(r"\.layers\.(\d+)\.", dotted(self.path))
        return int(numbers[-1]) if numbers else None

    @property
    def stored_sharding(self) -> NamedSharding | None:
        """Splits the stored form over the mesh: each axis takes the first dimension it divides."""
        if (mesh := getattr(self.array.sharding, "mesh", None)) is None:
            return None
        extents = list(self.spec.stored_shape)
        axes: list[tuple[str, ...]] = [() for _ in extents]
        for axis, size in mesh.shape.items() if math.prod(extents) > _SMALL else ():
            dim = next((dim for dim, extent in enumerate(extents) if extent % size == 0), None)
            if size > 1 and dim is not None:
                axes[dim], extents[dim] = (*axes[dim], axis), extents[dim] // size
        return NamedSharding(mesh, partition(*axes))

    def info(self) -> TensorInfo:
        info = TensorInfo(shape=list(self.spec.stored_shape), dtype=self.array.dtype.name)
        if self.bound_to is not None:
            info["bound_to"] = self.bound_to
        return info

    def as_stored(self) -> jax.Array:
        """Returns a copy on the devices, with the shape and the order that checkpoints use."""
        return _as_stored(self.array, self.spec, self.stored_sharding)

    def to_host(self) -> LocalShards:
        """Copies the shards that this process is to write to host memory."""
        array, shape = self.as_stored(), self.spec.stored_shape
        shards = [shard for shard in array.addressable_shards if shard.replica_id == 0]
        if array.is_fully_addressable and jax.process_index() > 0:  # every process has a copy
            shards = []
        for shard in shards:
            shard.data.copy_to_host_async()
        copies = {bounds_of(shard.index, shape): np.asarray(shard.data) for shard in shards}
        tensor = Tensor(shape, array.dtype, lambda region: copies[bounds_of(region, shape)])
        regions = [tuple(slice(*ends) for ends in bounds) for bounds in copies]
        return LocalShards(self.name, tensor, regions)

    def read(self, tensor: Tensor) -> jax.Array:
        """Reads a stored tensor into a new array with this one's layout, type and sharding."""
        loader = StoredParameter(self.name, nnx.Variable(self.array, spec=self.spec))
        sharding = self.array.sharding if self.array.committed else None
        return loader.load(tensor.astype(self.array.dtype, self.name), sharding)

    def replace(self, array: jax.Array) -> None:
        """Sets the array in the model or the optimizer that owns it."""
        self.array = array
        if self.key_impl is not None:
            array = jax.random.wrap_key_data(array, impl=self.key_impl)
        nnx.update(self.owner, nnx.from_flat_state([(self.path, array)]))

    def backup(self) -> Callable[[], jax.Array]:
        """Copies the array to the host, and returns a function that puts it back on the devices."""
        shape, sharding = self.array.shape, self.array.sharding
        distinct = {bounds_of(shard.index, shape): shard for shard in self.array.addressable_shards}
        copies = {bounds: np.asarray(shard.data) for bounds, shard in distinct.items()}
        if not self.array.committed:
            return lambda: jax.device_put(*copies.values())
        return lambda: jax.make_array_from_callback(
            shape, sharding, lambda index: copies[bounds_of(index, shape)]
        )


@functools.partial(jax.jit, static_argnums=(1, 2))
def _as_stored(array: jax.Array, spec: ParamSpec, sharding: NamedSharding | None) -> jax.Array:
    value = jnp.copy(spec.as_stored(array))  # the next step may donate the original meanwhile
    return value if sharding is None else jax.lax.with_sharding_constraint(value, sharding)


@dataclasses.dataclass
class TrainState:
    """The models and optimizers of one save or restore, by the prefix of their tensors' names."""

    models: dict[str, nnx.Pytree]
    optimizers: dict[str, nnx.Pytree]
    entries: list[Entry]
    _backups: list[tuple[Entry, Callable[[], jax.Array]]] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, model: Stateful, optimizer: Stateful | None) -> Self:
        models = _by_prefix(model, "model")
        optimizers = {} if optimizer is None else _by_prefix(optimizer, "optimizer")
        variables = {prefix: dict(_variables(tree, prefix)) for prefix, tree in models.items()}
        optimizer_entries: list[Entry] = []
        for prefix, tree in optimizers.items():
            namesake = prefix.replace("optimizer", "model", 1)
            likeliest_first = sorted(variables, key=lambda name: (name != namesake, name))
            candidates = [variables[name] for name in likeliest_first]
            optimizer_entries += _optimizer_entries(tree, prefix, candidates)
        entries = [*_model_entries(models, variables, optimizer_entries), *optimizer_entries]
        entries = [entry for entry in entries if entry.array.size]
        if len({entry.name for entry in entries}) < len(entries):
            raise ValueError(
                "This holds several models with the same tensor names. Pass them in a dict, as in "
                "{'policy': policy, 'critic': critic}."
            )
        return cls(models, optimizers, entries)

    def to_host(self) -> dict[str, LocalShards]:
        """Copies one array at a time, so that the devices need room for only one more."""
        return {entry.name: entry.to_host() for entry in self.entries}

    def fill(self, tensors: Mapping[str, Tensor], optional: Collection[str]) -> None:
        """Loads each entry that has a tensor. An `optional` one is skipped if it is damaged."""
        for entry in (entry for entry in self.entries if entry.name in tensors):
            try:
                self.load(entry, tensors[entry.name])
            except DamagedError:
                if entry.name not in optional:
                    raise

    def load(self, entry: Entry, tensor: Tensor) -> None:
        """Replaces one array, and keeps the old one on the host for a rollback."""
        array = entry.read(tensor)
        self._backups.append((entry, entry.backup()))
        entry.replace(array)

    @contextlib.contextmanager
    def rollback_on_failure(self) -> Iterator[None]:
        """Undoes each `load` if the block raises or is interrupted."""
        try:
            yield
        except BaseException:
            while self._backups:
                entry, old_array = self._backups.pop()
                entry.replace(old_array())
            raise


def _by_prefix(given: Stateful, kind: str) -> dict[str, nnx.Pytree]:
    """Names a lone model `model`, and those in a dict `models.NAME`; likewise for optimizers."""
    if isinstance(given, nnx.Pytree | nnx.State) or not isinstance(given, Mapping):
        trees = {kind: given}
    elif kind == "model" and not given:
        raise ValueError("The dict of models is empty. Put at least one in it.")
    else:
        for name in given:
            if not isinstance(name, str) or not re.fullmatch(r"[\w -]+", name):
                raise ValueError(f"{name!r} cannot name a {kind}. Use letters, digits, _ and -.")
        trees = {f"{kind}s.{name}": tree for name, tree in given.items()}
    return {prefix: _checked(tree, prefix) for prefix, tree in trees.items()}


def _checked(tree: Stateful, name: str) -> nnx.Pytree:
    if not isinstance(tree, nnx.Pytree):
        raise TypeError(
            f"The {name} is a {type(tree).__name__}, but must be an NNX object, such as an "
            "nnx.Module or an nnx.Optimizer, or a dict of them. Other state can go in extra."
        )
    return tree


def _model_entries(
    models: dict[str, nnx.Pytree], variables: dict[str, Variables], optimizer_entries: list[Entry]
) -> Iterator[Entry]:
    """If some weights are adapters or have optimizer state, the others are marked as frozen."""
    trained = {id(entry.parameter) for entry in optimizer_entries if entry.parameter is not None}
    for of_model in variables.values():
        trained |= {id(v) for v in of_model.values() if isinstance(v, nnx.LoRAParam)}
    for prefix, model in models.items():
        for path, variable in variables[prefix].items():
            name = name_of(dotted(path), variable) + ".original" * isinstance(variable, Original)
            entry = Entry(model, path, variable, f"{prefix}.{name}", spec_of(variable))
            changes = id(variable) in trained or isinstance(variable, _CHANGED_BY_CALLS)
            entry.is_frozen = bool(trained) and not changes
            yield entry


def _optimizer_entries(
    optimizer: nnx.Pytree, prefix: str, models: list[Variables]
) -> Iterator[Entry]:
    """State whose path ends in a parameter's path takes that parameter's name and layout."""
    for path, state in _variables(optimizer, prefix):
        shape = jnp.shape(state.get_value())
        suffixes = [(cut, path[cut:]) for cut in range(len(path))]
        matches = [(cut, model[end]) for cut, end in suffixes for model in models if end in model]
        if not matches:
            yield Entry(optimizer, path, state, f"{prefix}.{dotted(path)}", ParamSpec(shape))
            continue
        cut, parameter = min(matches, key=lambda m: (m[0], m[1].get_value().shape != shape))
        name = f"{prefix}.{dotted(path[:cut])}.{name_of(dotted(path[cut:]), parameter)}"
        spec = spec_of(parameter)
        if shape != parameter.get_value().shape:  # such as Adafactor's rows and columns
            groups = spec.groups if shape[-1:] == spec.shape[-1:] else 1
            spec = ParamSpec(shape, parts=spec.parts, groups=groups)
        entry = Entry(optimizer, path, state, name, spec)
        entry.parameter = parameter
        yield entry


def _variables(tree: nnx.Pytree, name: str) -> Iterator[tuple[PathParts, nnx.Variable]]:
    """Yields each variable that holds an array, and refuses those that cannot be saved."""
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
