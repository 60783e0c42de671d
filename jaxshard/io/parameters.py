"""Moving between a parameter in memory and the tensor that it is stored as.

In memory a parameter may be padded, transposed, and have its fused projections in groups.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from jaxshard.core.param_spec import Packing, name_of, spec_of
from jaxshard.core.trees import is_traced, named_variables
from jaxshard.io.formats.progress import progress
from jaxshard.io.formats.tensors import Region, Tensor, copy_into
from jaxshard.layers.quantized import Codes, Scales, dequantize
from jaxshard.models.naming import WEIGHTS

_READERS = 4
_LARGE = 2**28  # bytes of a tensor that is read alone, as its host copies would else pile up


class StoredParameter:
    """One parameter, seen as a checkpoint's tensor."""

    def __init__(self, path: str, variable: nnx.Variable) -> None:
        self.variable, self.name, self.about = (
            variable,
            name_of(path, variable),
            spec_of(variable),
        )
        self.stored_shape = self.about.stored_shape

    def load(self, tensor: Tensor, sharding: jax.sharding.Sharding | None) -> jax.Array:
        """Reads this process's shards, each distinct one once, and nothing else."""
        shape = self.variable.get_value().shape
        if sharding is None:
            whole = self._read_shard(tensor, [(0, extent) for extent in shape])
            return jax.device_put(whole).block_until_ready()  # so that host copies do not pile up
        holders: dict[Any, list[Any]] = {}
        for device, index in sharding.addressable_devices_indices_map(shape).items():
            holders.setdefault(bounds_of(index, shape), []).append(device)
        shards = []
        for bounds, devices in holders.items():
            shard = self._read_shard(tensor, bounds)
            shards += jax.block_until_ready([jax.device_put(shard, device) for device in devices])
        return jax.make_array_from_single_device_arrays(shape, sharding, shards)

    def holds(self, tensor: Tensor) -> bool:
        """Whether this process's shards have the tensor's values, in their own type."""
        if tensor.shape != self.stored_shape:
            return False
        array = jnp.asarray(self.variable.get_value())
        for shard in (shard for shard in array.addressable_shards if shard.replica_id == 0):
            bounds = bounds_of(shard.index, array.shape)
            ends = zip(bounds, self.about.shape, strict=True)
            true: Any = (*(slice(max(extent - start, 0)) for (start, _), extent in ends), ...)
            held, stored = np.asarray(shard.data[...])[true], self._read_shard(tensor, bounds)[true]
            # By their bits first, since NumPy is slow with 16-bit floats.
            other = held.view(f"u{held.itemsize}") != stored.view(f"u{held.itemsize}")
            if other.any() and (held[other] != stored[other]).any():  # zero has two signs
                return False
        return True

    def _read_shard(self, tensor: Tensor, bounds: Any) -> np.ndarray:
        shape = tuple(stop - start for start, stop in bounds)
        dtype = self.variable.get_value().dtype
        ends = zip(bounds, self.about.shape, strict=True)
        region = tuple(slice(start, max(start, min(stop, true))) for (start, stop), true in ends)
        filled: Any = (*(slice(part.stop - part.start) for part in region), ...)
        shard = np.zeros(shape, dtype)
        if shard[filled].size:
            values = np.asarray(self._read(tensor, region))
            # `device_put` rearranges in one pass. What needs none, it might share with the source.
            if (values.shape, values.dtype) == (shape, dtype) and not values.flags.c_contiguous:
                return values
            copy_into(shard[filled], values)
        return shard

    def _read(self, tensor: Tensor, region: Region) -> np.ndarray:
        def read(region: Region) -> np.ndarray:
            return self.about.swap(tensor.read_region(self.about.swapped(region)))

        groups, parts = self.about.groups, self.about.parts or 1
        if groups == 1:
            return read(region)
        (*rows, wanted), width, pieces = region, self.about.shape[-1] // groups // parts, []
        for block in range(wanted.start // width, -(-wanted.stop // width)):
            group, part = divmod(block, parts)
            shift = (part * groups + group - block) * width
            start, stop = max(wanted.start, block * width), min(wanted.stop, (block + 1) * width)
            pieces.append(read((*rows, slice(start + shift, stop + shift))))
        return np.concatenate(pieces, -1)

    def tensor(self) -> Tensor:
        """The reverse of `load`. With several processes, all must read it."""
        array = self.variable.get_value()
        return Tensor(
            self.stored_shape, array.dtype, lambda r: self.about.as_stored(_fetch(array))[r]
        )


class QuantizedParameter(StoredParameter):
    """A weight's codes and scales, seen as the tensor that they stand for. It is only read."""

    def __init__(self, path: str, codes: nnx.Variable, scales: nnx.Variable | None) -> None:
        super().__init__(path, codes)
        if scales is None:
            raise ValueError(
                f"{self.name!r} is quantised, and this state lacks its scales. Pass the model."
            )
        self.scales, self.packing = scales, cast(Packing, self.about.packing)
        self.about = self.about.unpacked()
        self.stored_shape = self.about.stored_shape

    def tensor(self) -> Tensor:
        arrays = self.variable.get_value(), self.scales.get_value()

        def read_region(region: Region) -> np.ndarray:
            return self.about.as_stored(_fetch(dequantize(*arrays, self.packing)))[region]

        return Tensor(self.stored_shape, jnp.dtype(self.packing.dtype), read_region)


def load_all(parameters: Sequence[StoredParameter], tensors: Mapping[str, Tensor]) -> None:
    """Fills parameters that hold only shapes, a few at a time."""
    device = jax.default_device.value  # which no other thread inherits
    alone = threading.Lock()

    def load(parameter: StoredParameter) -> jax.Array:
        sharding = parameter.variable.get_value().sharding
        turn = alone if tensors[parameter.name].nbytes > _LARGE else contextlib.nullcontext()
        with jax.default_device(device), turn:
            return parameter.load(tensors[parameter.name], sharding)

    # The largest first, while there is room for their host copies.
    parameters = sorted(parameters, key=lambda parameter: -parameter.variable.get_value().size)
    sizes = (tensors[parameter.name].nbytes for parameter in parameters)
    with ThreadPoolExecutor(_READERS) as pool:
        arrays = progress(pool.map(load, parameters), sizes, "Loading weights")
        for parameter, array in zip(parameters, arrays, strict=True):
            parameter.variable.set_value(array)


def bounds_of(index: Any, shape: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
    return tuple(part.indices(extent)[:2] for part, extent in zip(index, shape, strict=True))


def _fetch(array: Any) -> np.ndarray:
    """A host copy."""
    if not isinstance(array, jax.Array):
        return np.array(array)
    if not array.is_fully_addressable:
        return np.array(_replicate(array.sharding.mesh)(array))  # type: ignore[attr-defined]
    whole = np.empty(array.shape, array.dtype)  # np.asarray would leave a copy cached on the array
    for shard in array.addressable_shards:
        if shard.replica_id == 0:
            whole[shard.index] = shard.data[...]
    return whole


@functools.cache
def _replicate(mesh: Any) -> Callable[..., jax.Array]:
    everywhere = NamedSharding(mesh, PartitionSpec())
    return jax.jit(lambda array: array, out_shardings=everywhere)


def stored_parameters(tree: Any) -> list[StoredParameter]:
    """The parameters of a model, or the entries of its gradients."""
    variables = dict(named_variables(tree))

    def stored(path: str, variable: nnx.Variable) -> StoredParameter:
        if not isinstance(variable, Codes):
            return StoredParameter(path, variable)
        beside = ".".join([*path.split(".")[:-1], "scales"])
        return QuantizedParameter(path, variable, variables.get(beside))

    return [
        stored(path, variable)
        for path, variable in variables.items()
        if isinstance(variable, WEIGHTS) and not isinstance(variable, Scales)
    ]


def stored_tensors(tree: Any) -> dict[str, Tensor]:
    parameters = stored_parameters(tree)
    if any(is_traced(parameter.variable.get_value()) for parameter in parameters):
        raise ValueError("Weights cannot be read under jit. Do this outside the step.")
    if len(tensors := {each.name: each.tensor() for each in parameters}) < len(parameters):
        raise ValueError("This holds several models with the same tensor names. Pass one of them.")
    return tensors


def state_dict(model: nnx.Module | nnx.State) -> dict[str, np.ndarray]:
    """NumPy copies of a model's weights, or its gradients, under Hugging Face's names and shapes.

    A tied head appears once, as the embedding, and a quantised weight as the values that it stands
    for. With several processes, all must call this.
    """
    return {name: tensor.read() for name, tensor in stored_tensors(model).items()}
