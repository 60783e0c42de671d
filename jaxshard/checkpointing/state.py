"""Models' and optimizers' state as named tensors that do not depend on the mesh."""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding

from jaxshard.core.errors import DamagedError
from jaxshard.core.param_spec import ParamSpec, name_of, spec_of
from jaxshard.core.trees import dotted, is_traced, is_variable
from jaxshard.io.formats.arrays_format import Share
from jaxshard.io.formats.tensors import Region, Tensor
from jaxshard.io.parameters import StoredParameter, bounds_of
from jaxshard.layers.dropout import DropoutState
from jaxshard.layers.lora import Original
from jaxshard.sharding.layout import partition

_SMALL = 2**16  # entries; one process writes such a tensor whole
_CHANGED_BY_CALLS = (DropoutState, nnx.RngState, nnx.BatchStat)


@dataclasses.dataclass
class Entry:
    """One array of the state."""

    owner: Any  # the model or the optimizer
    path: tuple[Any, ...]
    stored: StoredParameter  # whose variable holds a random key's data
    key_impl: Any
    kind: type[nnx.Variable]
    parameter: nnx.Variable | None = None  # if this is an optimizer's state for one
    is_frozen: bool = False  # by the look of it; it may change all the same

    @property
    def name(self) -> str:
        return self.stored.name

    @property
    def may_be_absent(self) -> bool:
        """From a checkpoint, in which case it keeps its value."""
        return issubclass(self.kind, DropoutState | Original)

    @property
    def is_trained(self) -> bool:
        """Whether it is a parameter, or an optimizer's state for one."""
        return issubclass(self.kind, nnx.Param) or self.parameter is not None

    @property
    def bound_to(self) -> list[list[int]] | None:
        """The parameter's shape in memory, for state that fits no other padding."""
        if (
            self.parameter is None
            or self.array.size == 1
            or self.array.shape == self.parameter.shape
        ):
            return None
        return [list(self.parameter.shape), []]

    @property
    def layer(self) -> int | None:
        numbers = re.findall(r"\.layers\.(\d+)\.", dotted(self.path))
        return int(numbers[-1]) if numbers else None

    @property
    def array(self) -> jax.Array:
        return self.stored.variable.get_value()

    def read(self, tensor: Tensor) -> jax.Array:
        own = tensor.astype(self.array.dtype, self.name)
        return self.stored.load(own, self.array.sharding if self.array.committed else None)

    def replace(self, array: jax.Array) -> None:
        self.stored.variable.set_value(array)
        if self.key_impl is not None:
            array = jax.random.wrap_key_data(array, impl=self.key_impl)
        nnx.update(self.owner, nnx.from_flat_state([(self.path, array)]))

    def backup(self) -> Callable[[], jax.Array]:
        """Copies the array to the host. The result puts it on the devices again."""
        shape, sharding = self.array.shape, self.array.sharding
        distinct = {bounds_of(shard.index, shape): shard for shard in self.array.addressable_shards}
        held = {bounds: np.asarray(shard.data) for bounds, shard in distinct.items()}
        if not self.array.committed:
            return lambda: jax.device_put(*held.values())
        return lambda: jax.make_array_from_callback(
            shape, sharding, lambda index: held[bounds_of(index, shape)]
        )

    def share(self) -> Share:
        """A host copy of what this process writes. The tensor is first spread over the mesh."""
        stored, array = self.stored, self.array
        sharding = _spread(stored.stored_shape, getattr(array.sharding, "mesh", None))
        return _share(self.name, _as_stored(array, stored.about, sharding))


def _share(name: str, array: jax.Array) -> Share:
    shards = [shard for shard in array.addressable_shards if shard.replica_id == 0]
    if array.is_fully_addressable and jax.process_index() > 0:  # each process has its own
        shards = []
    for shard in shards:
        shard.data.copy_to_host_async()
    shape = array.shape
    held = {bounds_of(shard.index, shape): np.asarray(shard.data) for shard in shards}

    def read_region(region: Region) -> np.ndarray:
        return held[bounds_of(region, shape)]

    regions = [tuple(slice(*ends) for ends in bounds) for bounds in held]
    return Share(name, Tensor(shape, array.dtype, read_region), regions)


@dataclasses.dataclass
class State:
    """What is saved or restored together, each part under the prefix of its tensors' names."""

    models: dict[str, Any]
    optimizers: dict[str, Any]
    entries: list[Entry]
    _replaced: list[tuple[Entry, Callable[[], jax.Array]]] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, model: Any, optimizer: Any) -> Self:
        models = _by_prefix(model, "model")
        optimizers = {} if optimizer is None else _by_prefix(optimizer, "optimizer")
        variables = {prefix: dict(_variables(each, prefix)) for prefix, each in models.items()}
        of_optimizers: list[Entry] = []
        for prefix, each in optimizers.items():
            namesake = prefix.replace("optimizer", "model", 1)
            likeliest_first = sorted(variables, key=lambda name: (name != namesake, name))
            of_optimizers += _optimizer_entries(
                each, prefix, [variables[name] for name in likeliest_first]
            )
        entries = [*_model_entries(models, variables, of_optimizers), *of_optimizers]
        entries = [entry for entry in entries if entry.array.size]
        if len({entry.name for entry in entries}) < len(entries):
            raise ValueError(
                "This holds several models with the same tensor names. Pass them in a dict, as in "
                "{'policy': policy, 'critic': critic}."
            )
        return cls(models, optimizers, entries)

    def descriptions(self) -> dict[str, Any]:
        return {
            entry.name: {"shape": entry.stored.stored_shape, "dtype": entry.array.dtype.name}
            | ({} if entry.bound_to is None else {"bound_to": entry.bound_to})
            for entry in self.entries
        }

    def shares(self) -> dict[str, Share]:
        """The devices need room for a copy of one array, and not of the whole state."""
        return {entry.name: entry.share() for entry in self.entries}

    def fill(self, tensors: Mapping[str, Tensor], optional: Collection[str]) -> None:
        """Replaces one array at a time. The old ones wait on the host, in case of a failure.

        An `optional` one keeps its value if its tensor is damaged.
        """
        for entry in self.entries:
            if entry.name not in tensors:
                continue
            with contextlib.suppress(*[DamagedError] * (entry.name in optional)):
                array = entry.read(tensors[entry.name])
                self._replaced.append((entry, entry.backup()))
                entry.replace(array)

    @contextlib.contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            while self._replaced:
                entry, old = self._replaced.pop()
                entry.replace(old())
            raise


def _name(path: tuple[Any, ...], variable: nnx.Variable) -> str:
    return name_of(dotted(path), variable) + ".original" * isinstance(variable, Original)


def _by_prefix(given: Any, kind: str) -> dict[str, Any]:
    if isinstance(given, nnx.Pytree | nnx.State) or not isinstance(given, Mapping):
        return {kind: given}
    if kind == "model" and not given:
        raise ValueError("The dict of models is empty. Put at least one in it.")
    for name in given:
        if not isinstance(name, str) or not re.fullmatch(r"[\w -]+", name):
            raise ValueError(f"{name!r} cannot name a {kind}. Use letters, digits, _ and -.")
    return {f"{kind}s.{name}": each for name, each in given.items()}


def _model_entries(
    models: dict[str, Any], variables: dict[str, dict], of_optimizers: list[Entry]
) -> Iterator[Entry]:
    """Adapters train, and so does what has optimizer state. Beside those, the rest looks frozen."""
    held = [each for of_model in variables.values() for each in of_model.values()]
    trained = {id(entry.parameter) for entry in of_optimizers if entry.parameter is not None}
    trained |= {id(each) for each in held if isinstance(each, nnx.LoRAParam)}
    for prefix, model in models.items():
        for path, each in variables[prefix].items():
            entry = _entry(model, path, each, f"{prefix}.{_name(path, each)}", spec_of(each))
            changes = not trained or id(each) in trained or isinstance(each, _CHANGED_BY_CALLS)
            yield dataclasses.replace(entry, is_frozen=not changes)


def _optimizer_entries(optimizer: Any, prefix: str, models: list[dict]) -> Iterator[Entry]:
    """State that is shaped like a parameter goes under that parameter's names."""
    for path, state in _variables(optimizer, prefix):
        shape = jnp.shape(state.get_value())
        ends = [path[cut:] for cut in range(len(path))]
        found = [(cut, each[end]) for cut, end in enumerate(ends) for each in models if end in each]
        if not found:
            yield _entry(optimizer, path, state, f"{prefix}.{dotted(path)}")
            continue
        cut, parameter = min(found, key=lambda f: (f[0], f[1].get_value().shape != shape))
        name = f"{prefix}.{dotted(path[:cut])}.{name_of(dotted(path[cut:]), parameter)}"
        about = spec_of(parameter)
        if shape != parameter.get_value().shape:  # such as Adafactor's rows and columns
            grouped = shape[-1:] == about.shape[-1:]
            about = ParamSpec(shape, parts=about.parts, groups=about.groups if grouped else 1)
        yield dataclasses.replace(_entry(optimizer, path, state, name, about), parameter=parameter)


def _variables(tree: Any, name: str) -> Iterator[tuple[tuple[Any, ...], nnx.Variable]]:
    if not isinstance(tree, nnx.Pytree):
        raise TypeError(
            f"The {name} is a {type(tree).__name__}, but must be an NNX object, such as an "
            "nnx.Module or an nnx.Optimizer, or a dict of them. Other state can go in extra."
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
    owner: Any, path: Any, variable: nnx.Variable, name: str, about: ParamSpec | None = None
) -> Entry:
    array = jnp.asarray(value := variable.get_value())
    is_numpy_s = isinstance(value, np.ndarray | np.generic)
    if is_numpy_s and value.dtype.kind in "iu" and not np.array_equal(value, np.asarray(array)):
        raise ValueError(f"{name!r} holds numbers beyond JAX's {array.dtype}. Save them in extra.")
    data = jax.random.key_data(array) if _is_key(array) else array
    about = about or ParamSpec(array.shape)
    shape = about.shape + data.shape[array.ndim :]
    # Without what would make each array's `_as_stored` a program of its own.
    about = ParamSpec(shape, transposed=about.transposed, parts=about.parts, groups=about.groups)
    stored = StoredParameter(name, nnx.Variable(data, spec=about))
    key_impl = jax.random.key_impl(array) if _is_key(array) else None
    return Entry(owner, path, stored, key_impl, type(variable))


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _spread(shape: tuple[int, ...], mesh: Any) -> NamedSharding | None:
    """Each mesh axis on the first dimension that it divides, unless the array is small."""
    if mesh is None:
        return None
    split: list[tuple[str, ...]] = [() for _ in shape]
    left = list(shape)
    for axis, size in mesh.shape.items() if math.prod(shape) > _SMALL else ():
        if size > 1 and (dim := next((d for d, n in enumerate(left) if n % size == 0), -1)) >= 0:
            split[dim], left[dim] = (*split[dim], axis), left[dim] // size
    return NamedSharding(mesh, partition(*split))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _as_stored(array: jax.Array, about: ParamSpec, sharding: NamedSharding | None) -> jax.Array:
    value = jnp.copy(about.as_stored(array))  # the next step may donate the original meanwhile
    return value if sharding is None else jax.lax.with_sharding_constraint(value, sharding)
