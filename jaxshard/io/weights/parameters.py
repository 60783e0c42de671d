"""Copying values between a sharded parameter and the tensor that a checkpoint stores it as.

The two can differ in three ways, which the parameter's `ParamSpec` describes: in memory it may be
padded, be transposed, and have the columns of a fused projection in another order.
"""

import contextlib
import fnmatch
import functools
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding
from jaxtyping import PyTree

from jaxshard.core.param_spec import name_of, spec_of
from jaxshard.core.progress import progress
from jaxshard.core.tensors import Region, Tensor, cast, copy_into, view
from jaxshard.core.trees import is_traced, named_variables
from jaxshard.layers.precision import float_type
from jaxshard.layers.quantized import Codes, Parts, Scales, dequantize
from jaxshard.models.checkpoint_hooks import AlwaysFloat32, CheckpointHooks
from jaxshard.models.naming import WEIGHTS

Bounds: TypeAlias = tuple[tuple[int, int], ...]  # a shard's start and stop on each axis

_READER_THREADS = 4
_LARGE_BYTES = 2 * 10**8  # larger tensors are read one at a time, to limit the host's memory


class StoredParameter:
    """A parameter with the name and the shape that it has in a checkpoint."""

    def __init__(self, path: str, variable: nnx.Variable) -> None:
        self.variable, self.name, self.spec = variable, name_of(path, variable), spec_of(variable)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.spec.stored_shape

    def load(self, tensor: Tensor, sharding: jax.sharding.Sharding | None) -> jax.Array:
        """A new value for the parameter. It reads only this process's shards, each one once."""
        shape = self.variable.get_value().shape
        if sharding is None:
            whole = self._read_shard(tensor, tuple((0, extent) for extent in shape))
            return _copied(whole, [None])[0]
        replicas: dict[Bounds, list[jax.Device]] = {}
        for device, index in sharding.addressable_devices_indices_map(shape).items():
            replicas.setdefault(bounds_of(index, shape), []).append(device)
        shards = []
        for bounds, devices in replicas.items():
            shard = self._read_shard(tensor, bounds)
            kind = sharding.memory_kind
            places = [make_single_device_sharding(d, memory_kind=kind) for d in devices]
            shards += _copied(shard, places)
        return jax.make_array_from_single_device_arrays(shape, sharding, shards)

    def holds(self, tensor: Tensor) -> bool:
        """Whether this process's shards equal the tensor, once that is cast to their type."""
        if tensor.shape != self.stored_shape:
            return False
        array = jnp.asarray(self.variable.get_value())
        for shard in (shard for shard in array.addressable_shards if shard.replica_id == 0):
            bounds = bounds_of(shard.index, array.shape)
            unpadded = tuple(slice(s.stop - s.start) for s in self._without_padding(bounds))
            values = view(np.asarray(shard.data[...]), unpadded)
            stored = view(self._read_shard(tensor, bounds), unpadded)
            # Compare the bits first, since NumPy is slow with 16-bit floats.
            differs = values.view(f"u{values.itemsize}") != stored.view(f"u{values.itemsize}")
            if differs.any() and (values[differs] != stored[differs]).any():  # -0.0 equals 0.0
                return False
        return True

    def tensor(self) -> Tensor:
        """The reverse of `load`. With several processes, all must read the result."""
        array = self.variable.get_value()
        return Tensor(
            self.stored_shape, array.dtype, lambda r: self.spec.as_stored(_to_host(array))[r]
        )

    def _without_padding(self, bounds: Bounds) -> Region:
        ends = zip(bounds, self.spec.shape, strict=True)
        return tuple(slice(start, max(start, min(stop, size))) for (start, stop), size in ends)

    def _read_shard(self, tensor: Tensor, bounds: Bounds) -> np.ndarray:
        """One shard of the parameter, with zeros for its padding. It may be a view of the file."""
        shape = tuple(stop - start for start, stop in bounds)
        dtype, region = self.variable.get_value().dtype, self._without_padding(bounds)
        shard = np.zeros(shape, dtype)
        unpadded = view(shard, tuple(slice(part.stop - part.start) for part in region))
        if unpadded.size:
            values = np.asarray(self._read_region(tensor, region))
            if (values.shape, values.dtype) == (shape, dtype):
                return values
            copy_into(unpadded, values)
        return shard

    def _read_region(self, tensor: Tensor, region: Region) -> np.ndarray:
        """Reads a region that is given in the parameter's own axes and order of columns."""

        def read(region: Region) -> np.ndarray:
            return self.spec.swap(tensor.read_region(self.spec.swapped(region)))

        groups, parts = self.spec.groups, self.spec.parts or 1
        if groups == 1:
            return read(region)
        # The columns are blocks in the order [group, part] here, and [part, group] in the file.
        (*rows, wanted), width, pieces = region, self.spec.shape[-1] // groups // parts, []
        for block in range(wanted.start // width, -(-wanted.stop // width)):
            group, part = divmod(block, parts)
            shift = (part * groups + group - block) * width
            start, stop = max(wanted.start, block * width), min(wanted.stop, (block + 1) * width)
            pieces.append(read((*rows, slice(start + shift, stop + shift))))
        return np.concatenate(pieces, -1)


class QuantizedParameter(StoredParameter):
    """A quantised weight, which reads as its dequantised values. It cannot be loaded into."""

    def __init__(self, path: str, variables: Mapping[str, nnx.Variable]) -> None:
        """`path` leads to the codes among `variables`, and the other parts lie beside them."""
        super().__init__(path, variables[path])
        layer = path.split(".")[:-1]
        scales, *others = (variables.get(".".join([*layer, part])) for part in Parts._fields[1:])
        if scales is None or self.spec.packing is None:
            raise ValueError(
                f"{self.name!r} is quantised, and this state lacks its scales. Pass the model."
            )
        self.parts = Parts(self.variable, scales, *others)
        self.packing, self.spec = self.spec.packing, self.spec.unpacked()

    def tensor(self) -> Tensor:
        arrays = self.parts.map(lambda part: part.get_value())

        def read_region(region: Region) -> np.ndarray:
            return self.spec.as_stored(_to_host(dequantize(arrays, self.packing)))[region]

        return Tensor(self.stored_shape, jnp.dtype(self.packing.dtype), read_region)


def stored_parameters(tree: PyTree) -> list[StoredParameter]:
    """The parameters of a model, or the entries of its gradients."""
    variables = dict(named_variables(tree))
    return [
        QuantizedParameter(path, variables)
        if isinstance(variable, Codes)
        else StoredParameter(path, variable)
        for path, variable in variables.items()
        if isinstance(variable, WEIGHTS) and not isinstance(variable, Scales)
    ]


def stored_arrays(tree: PyTree) -> list[StoredParameter]:
    """`stored_parameters`, but with each part of a quantised weight as one of its own."""
    return [
        StoredParameter(*each) for each in named_variables(tree) if isinstance(each[1], WEIGHTS)
    ]


def stored_tensors(tree: PyTree) -> dict[str, Tensor]:
    """A model's weights or gradients as a checkpoint's tensors. Nothing is copied until read."""
    parameters = stored_parameters(tree)
    if any(is_traced(parameter.variable.get_value()) for parameter in parameters):
        raise ValueError("Weights cannot be read under jit. Do this outside the step.")
    if len(tensors := {p.name: p.tensor() for p in parameters}) < len(parameters):
        raise ValueError("This holds several models with the same tensor names. Pass one of them.")
    return tensors


def load_all(parameters: Sequence[StoredParameter], tensors: Mapping[str, Tensor]) -> None:
    """Fills parameters that so far hold only a shape and a sharding, on several threads."""
    device = jax.default_device.value  # other threads do not inherit it
    large_lock = threading.Lock()

    def load(parameter: StoredParameter) -> jax.Array:
        tensor = tensors[parameter.name]
        lock = large_lock if tensor.nbytes > _LARGE_BYTES else contextlib.nullcontext()
        with jax.default_device(device), lock:
            return parameter.load(tensor, parameter.variable.get_value().sharding)

    # The largest first, while there is still room for their host copies.
    parameters = sorted(parameters, key=lambda parameter: -parameter.variable.get_value().size)
    sizes = (tensors[parameter.name].nbytes for parameter in parameters)
    with ThreadPoolExecutor(_READER_THREADS) as pool:
        arrays = progress(pool.map(load, parameters), sizes, "Loading weights")
        for parameter, array in zip(parameters, arrays, strict=True):
            parameter.variable.set_value(array)


def stored_dtype(tensors: Mapping[str, Tensor], float32_parts: Sequence[str] = ()) -> np.dtype:
    """The type that all the floating-point tensors have. If they differ, or are float64, float32.

    A 16-bit model still counts as such if its `float32_parts` are float32.
    """
    floats = {n: t.dtype for n, t in tensors.items() if jnp.issubdtype(t.dtype, jnp.floating)}
    for narrow in set(floats.values()) - {np.dtype("f8")}:
        wide = _kept_wide(floats, narrow, float32_parts)
        if {dtype for name, dtype in floats.items() if name not in wide} == {narrow}:
            return narrow
    return np.dtype("f4")


def _kept_wide(names: Collection[str], dtype: np.dtype | None, globs: Sequence[str]) -> set[str]:
    """The tensors that stay float32 in a model of `dtype`."""
    globs = [glob for glob in globs if dtype == np.float16 or isinstance(glob, AlwaysFloat32)]
    return {name for glob in globs for name in fnmatch.filter(names, glob)}


def round_to(
    tensors: Mapping[str, Tensor], dtype: str | None, float32_parts: Sequence[str]
) -> dict[str, Tensor]:
    """The tensors with the values that a model loaded with `param_dtype=dtype` would hold."""
    narrow = None if dtype is None else float_type(dtype)
    wide = {name: tensors[name] for name in _kept_wide(tensors, narrow, float32_parts)}
    return cast(tensors, narrow) | wide


def cast_for_file(
    model: CheckpointHooks, tensors: Mapping[str, Tensor], dtype: np.dtype | None
) -> dict[str, Tensor]:
    """The tensors in `dtype`, but for those that the family always keeps in float32."""
    always = [glob for glob in model.float32_parts if isinstance(glob, AlwaysFloat32)]
    return round_to(tensors, None if dtype is None else dtype.name, always)


def bounds_of(index: Region | None, shape: tuple[int, ...]) -> Bounds:
    """A shard's index in hashable form, with no open ends."""
    return tuple(part.indices(extent)[:2] for part, extent in zip(index or (), shape, strict=True))


def _copied(values: np.ndarray, places: Sequence[jax.sharding.Sharding | None]) -> list[jax.Array]:
    """The values in each place, in memory of their own. It waits, so host copies do not pile up."""
    arrays = [jax.device_put(values, place) for place in places]
    for number, array in enumerate(arrays):
        # A CPU borrows memory that is aligned. That may be a mapped file, and cannot be donated.
        is_cpu = array.devices().pop().platform == "cpu"
        if is_cpu and array.unsafe_buffer_pointer() == values.ctypes.data:
            arrays[number] = jax.device_put(array, may_alias=False)
    return jax.block_until_ready(arrays)


def _to_host(array: jax.Array | np.ndarray) -> np.ndarray:
    """A NumPy copy of the whole array. If it spans several processes, this is a collective."""
    if not isinstance(array, jax.Array):
        return np.array(array)
    if not array.is_fully_addressable:
        assert isinstance(array.sharding, NamedSharding)
        return np.array(_replicate(array.sharding.mesh)(array))
    whole = np.empty(array.shape, array.dtype)  # np.asarray would leave a copy cached on the array
    for shard in array.addressable_shards:
        if shard.replica_id == 0:
            whole[shard.index] = shard.data[...]
    return whole


@functools.cache
def _replicate(mesh: Mesh) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda array: array, out_shardings=NamedSharding(mesh, PartitionSpec()))
