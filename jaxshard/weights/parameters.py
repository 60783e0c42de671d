"""Moving between a parameter in memory and the tensors that it is stored as.

In memory a parameter may be stacked, padded, transposed, and have a fused axis split in two.
"""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from jaxshard.formats.tensors import Region, Tensor, copy_into
from jaxshard.models.naming import WEIGHTS, layers_of, stored_as
from jaxshard.trees import is_traced, metadata, named_variables


class StoredParameter:
    """One parameter, seen as a checkpoint's tensors."""

    def __init__(self, path: str, variable: nnx.Variable) -> None:
        self.variable, stored = variable, stored_as(path, variable)
        self.names, self.transposed = stored.names, stored.transposed
        self.slots = metadata(variable, "slots")
        self.name_of = dict(zip(layers_of(variable) or [0], self.names, strict=True))
        self.true_shape = metadata(variable, "true_shape", variable.get_value().shape)
        self.fused = metadata(variable, "fused", False)
        shape = self.true_shape
        shape = (*shape[:-2], shape[-2] * shape[-1]) if self.fused else shape
        self.stored_shape = shape[::-1] if self.transposed else shape

    def load(self, tensors: Mapping[str, Tensor], sharding: Any) -> jax.Array:
        """Reads this process's shards, each distinct one once, and nothing else."""
        shape = self.variable.get_value().shape
        if sharding is None:
            whole = self._read_shard(tensors, [(0, extent) for extent in shape])
            return jax.device_put(whole).block_until_ready()  # so that host copies do not pile up
        holders: dict[Any, list[Any]] = {}
        for device, index in sharding.addressable_devices_indices_map(shape).items():
            holders.setdefault(bounds_of(index, shape), []).append(device)
        shards = []
        for bounds, devices in holders.items():
            shard = self._read_shard(tensors, bounds)
            shards += jax.block_until_ready([jax.device_put(shard, device) for device in devices])
        return jax.make_array_from_single_device_arrays(shape, sharding, shards)

    def _read_shard(self, tensors: Mapping[str, Tensor], bounds: Any) -> np.ndarray:
        shard = np.zeros([stop - start for start, stop in bounds], self.variable.get_value().dtype)
        layers, by_layer = (0,), shard[None]
        if self.slots is not None:
            layers, by_layer, bounds = self.slots[slice(*bounds[0])], shard, bounds[1:]
        ends = zip(bounds, self.true_shape, strict=True)
        region = tuple(slice(start, max(start, min(stop, true))) for (start, stop), true in ends)
        filled = tuple(slice(part.stop - part.start) for part in region)
        if all(part.stop for part in filled):
            for slot, layer in enumerate(layers):
                if layer >= 0:
                    part = self._read(tensors[self.name_of[layer]], region)
                    place: Any = (slot, *filled, ...)
                    copy_into(by_layer[place], part)
        return shard

    def _read(self, tensor: Tensor, region: Region) -> np.ndarray:
        def read(region: Region) -> np.ndarray:
            return (
                tensor.read_region(region[::-1]).T
                if self.transposed
                else tensor.read_region(region)
            )

        if not self.fused:
            return read(region)
        *rows, parts, columns = region
        starts = (part * self.true_shape[-1] for part in range(parts.start, parts.stop))
        pieces = [read((*rows, slice(s + columns.start, s + columns.stop))) for s in starts]
        return np.stack(pieces, axis=-2)

    def tensors(self) -> dict[str, Tensor]:
        """The reverse of `load`. With several processes, all must read them, in one order."""
        array = self.variable.get_value()

        def read_region(layer: int, region: Region) -> np.ndarray:
            value = _fetch(array, None if self.slots is None else self.slots.index(layer))
            value = value[tuple(map(slice, self.true_shape))]
            value = value.reshape(*value.shape[:-2], -1) if self.fused else value
            return (value.T if self.transposed else value)[region]

        return {
            name: Tensor(self.stored_shape, array.dtype, functools.partial(read_region, layer))
            for layer, name in self.name_of.items()
        }


def bounds_of(index: Any, shape: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
    return tuple(part.indices(extent)[:2] for part, extent in zip(index, shape, strict=True))


def _fetch(array: Any, slot: int | None) -> np.ndarray:
    """A host copy of an array, or of one slot of a stacked one."""
    if not isinstance(array, jax.Array):
        return np.array(array if slot is None else array[slot])
    if not array.is_fully_addressable:
        return np.array(_replicate(array.sharding.mesh)(array, slot))  # type: ignore[attr-defined]
    # np.asarray would leave a copy of the whole array cached on it.
    whole = np.empty(array.shape if slot is None else array.shape[1:], array.dtype)
    for shard in array.addressable_shards:
        if shard.replica_id == 0:
            if slot is None:
                whole[shard.index] = shard.data[...]
            elif slot in (held := range(len(array))[shard.index[0]]):
                whole[shard.index[1:]] = shard.data[held.index(slot)]
    return whole


@functools.cache
def _replicate(mesh: Any) -> Callable[..., jax.Array]:
    everywhere = NamedSharding(mesh, PartitionSpec())
    return jax.jit(lambda a, slot: a if slot is None else a[slot], out_shardings=everywhere)


def stored_parameters(tree: Any) -> list[StoredParameter]:
    """The parameters of a model, or the entries of its gradients."""
    variables = named_variables(tree)
    return [StoredParameter(path, v) for path, v in variables if isinstance(v, WEIGHTS)]


def stored_tensors(tree: Any) -> dict[str, Tensor]:
    parameters = stored_parameters(tree)
    if any(is_traced(parameter.variable.get_value()) for parameter in parameters):
        raise ValueError("Weights cannot be read under jit. Do this outside the step.")
    pairs = list(itertools.chain.from_iterable(p.tensors().items() for p in parameters))
    if len(tensors := dict(pairs)) < len(pairs):
        raise ValueError("This holds several models with the same tensor names. Pass one of them.")
    return tensors


def state_dict(model: nnx.Module | nnx.State) -> dict[str, np.ndarray]:
    """NumPy copies of a model's weights, or its gradients, under Hugging Face's names and shapes.

    A tied head appears once, as the embedding. With several processes, all must call this.
    """
    return {name: tensor.read() for name, tensor in stored_tensors(model).items()}
