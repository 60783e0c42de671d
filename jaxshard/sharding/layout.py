"""`Layout`: how a model's activations and weights are sharded over a mesh."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
from flax import nnx
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxshard.core.errors import check_count
from jaxshard.core.padding import round_up
from jaxshard.core.param_spec import ParamSpec, spec_of
from jaxshard.core.platforms import AbsentTpu
from jaxshard.core.text import ShownBriefly
from jaxshard.core.trees import map_variables
from jaxshard.sharding.axes import ACTIVATION_AXES, DEFAULT_RULES, MeshAxes, Rules, resolve_rules

T = TypeVar("T")
LogicalAxes = Sequence[str | None]
_MAX_PADDING = 0.01  # of a matrix, as a share of its rows


@dataclasses.dataclass(frozen=True, repr=False)
class Layout(ShownBriefly):
    """A mesh, and the mesh axes that split each of the logical axes that models name.

    Build one with `Layout.of`. Everything that takes a `mesh` takes a layout too.
    """

    mesh: Mesh | AbstractMesh | None = None
    table: tuple[tuple[str, MeshAxes], ...] = ()
    pipeline_chunks: int = 1

    @classmethod
    def of(
        cls,
        mesh: "MeshLike",
        *,
        rules: Rules | None = None,
        sequence_parallel: bool = False,
        pipeline_chunks: int = 1,
    ) -> "Layout":
        """Maps the logical axes to the axes of `mesh`.

        Args:
            rules: Changes to `DEFAULT_RULES`. A key is a logical axis (`{"vocab": None}`), or a
                standard mesh axis that goes by another name (`{"tensor": "model"}`).
            sequence_parallel: Splits the residual stream's length over the tensor axis.
            pipeline_chunks: The number of separate runs of layers on each pipeline stage.
        """
        if isinstance(mesh, Layout):
            if rules or sequence_parallel or pipeline_chunks != 1:
                raise ValueError(
                    "A Layout already fixes rules, sequence_parallel and pipeline_chunks. Give "
                    "them to Layout.of, or pass a plain mesh."
                )
            return mesh
        check_count("pipeline_chunks", pipeline_chunks)
        if mesh is None:
            return cls()
        if not isinstance(mesh, Mesh | AbstractMesh):
            raise TypeError(f"mesh is a {type(mesh).__name__}. Build one with js.make_mesh(...).")
        table = resolve_rules(mesh, rules)
        table["sequence"] = table["length"] + (table["heads"] if sequence_parallel else ())
        return cls(
            with_auto_axes(mesh), tuple(table.items()), pipeline_chunks if table["layers"] else 1
        )

    def __repr__(self) -> str:
        sizes = self.mesh.shape.items() if self.mesh is not None else ()
        return f"Layout({', '.join(f'{name}={size}' for name, size in sizes if size > 1)})"

    def axes(self, logical: str | None) -> MeshAxes:
        """Returns the mesh axes, larger than one, that split a logical axis."""
        if logical is not None and logical not in DEFAULT_RULES and logical not in ACTIVATION_AXES:
            raise ValueError(
                f"There is no logical axis {logical!r}. Use None or one of "
                f"{', '.join(DEFAULT_RULES)}, or add it with js.register(..., axes=...)."
            )
        return dict(self.table).get(logical or "", ())

    def size(self, logical: str | None) -> int:
        """Returns the number of shards that a logical axis is split into."""
        return self.count(self.axes(logical))

    def count(self, mesh_axes: MeshAxes) -> int:
        """Returns the product of the sizes of mesh axes."""
        return 1 if self.mesh is None else math.prod(self.mesh.shape[axis] for axis in mesh_axes)

    @property
    def exchanges_sequence(self) -> bool:
        """Whether sequence parallelism is on: a gather before each product and a scatter after."""
        return self.axes("sequence") != self.axes("length")

    @property
    def replica_axes(self) -> MeshAxes:
        """The mesh axes that split the batch and no weight."""
        weights = {
            a for logical, axes in self.table if logical not in ACTIVATION_AXES for a in axes
        }
        return tuple(axis for axis in self.axes("batch") if axis not in weights)

    def without(self, mesh_axes: MeshAxes) -> "Layout":
        """Returns the layout for the inside of a `vmap` that is itself split over `mesh_axes`."""
        table = tuple(
            (logical, tuple(axis for axis in axes if axis not in mesh_axes))
            for logical, axes in self.table
        )
        return dataclasses.replace(self, table=table)

    def dividing(self, logical: str | None, extent: int) -> MeshAxes:
        """Returns as many of a logical axis's mesh axes as split `extent` evenly."""
        kept: MeshAxes = ()
        for axis in self.axes(logical):
            if extent % self.count((*kept, axis)) == 0:
                kept += (axis,)
        return kept

    def sharding(self, *split: MeshAxes) -> NamedSharding | None:
        """Returns the sharding with these mesh axes on each dimension, or None with no mesh."""
        return None if self.mesh is None else NamedSharding(self.mesh, partition(*split))

    def constrain(self, array: jax.Array, *logical: str | None) -> jax.Array:
        """Constrains an activation's sharding by logical axes. Any further axes are not split."""
        split = (
            # The compiler pads an uneven width or length; a short batch is cheaper replicated.
            self.dividing(name, extent)
            if name == "batch" or extent < self.size(name)
            else self.axes(name)
            for name, extent in zip(logical, array.shape, strict=False)
        )
        return self.pin(array, *split)

    def constrain_features(self, array: jax.Array, length: str, *features: str | None) -> jax.Array:
        """`constrain` for `[batch, length, ..., *features]`, with or without the middle axes."""
        leading = ("batch", length, *[None] * array.ndim)[: array.ndim - len(features)]
        return self.constrain(array, *leading, *features)

    def pin(self, array: jax.Array, *split: MeshAxes) -> jax.Array:
        """Constrains an array's sharding by the mesh axes of each dimension."""
        if self.mesh is None:
            return array
        check_not_explicit(array, "An input")
        return _constrain(array, self.sharding(*split))

    def storage(self, shape: Sequence[int], logical: LogicalAxes) -> tuple[MeshAxes, ...]:
        """Returns the mesh axes that split each dimension of a stored weight.

        Stored shards must be equal in size, so a mesh axis that does not divide its own dimension
        moves to another one that it does divide.
        """
        split: list[MeshAxes] = [() for _ in shape]
        named = sorted((name == "embed", dim) for dim, name in enumerate(logical) if name)
        for _, home in named:
            for axis in self.axes(logical[home]):
                for dim in (home, *(dim for _, dim in named)):
                    unused = not any(axis in axes for axes in split)
                    if unused and shape[dim] % self.count((*split[dim], axis)) == 0:
                        split[dim] += (axis,)
        return tuple(split)

    def over_stages(
        self, shape: Sequence[int], split: Sequence[MeshAxes], order: Sequence[int] = ()
    ) -> tuple[MeshAxes, ...]:
        """Adds the pipeline axis to `split`, on the first dimension in `order` that it divides."""
        stages = self.axes("layers")
        for dim in () if set(stages) & set(sum(split, ())) else order or range(len(shape)):
            if shape[dim] % self.count(split[dim] + stages) == 0:
                return (*split[:dim], split[dim] + stages, *split[dim + 1 :])
        return tuple(split)

    def storage_of(self, variable: nnx.Variable) -> tuple[MeshAxes, ...] | None:
        """Returns `storage` for a variable, or None if it has no logical axes.

        Inside a step, stacked layers have extra leading axes. The first is split over the stages.
        """
        spec, shape = spec_of(variable), getattr(variable.get_value(), "shape", ())
        if spec.axes is None or (leading := len(shape) - len(spec.axes)) < 0:
            return None
        split = self.storage(shape[leading:], spec.axes)
        if leading:
            return (self.axes("layers"), *[()] * (leading - 1), *split)
        return self.over_stages(shape, split) if spec.over_stages else split

    def padding_for_stages(self, variable: nnx.Variable) -> list[tuple[int, int]] | None:
        """Returns `jnp.pad` widths that let the pipeline stages split a matrix evenly.

        Without them, every stage would store all of it. None if it needs no padding, or too much.
        """
        stages, shape, split = self.axes("layers"), variable.shape, self.storage_of(variable) or ()
        if set(stages) <= set(sum(split, ())) or len(shape) != 2:
            return None
        dim = min((0, 1), key=lambda dim: self.count(split[dim]))
        more = round_up(shape[dim], self.count(split[dim] + stages)) - shape[dim]
        widths = [(0, more * (axis == dim)) for axis in (0, 1)]
        return widths if more <= _MAX_PADDING * shape[dim] else None

    def to_stages(self, stacked: jax.Array, spec: ParamSpec, leading: int) -> jax.Array:
        """Moves stacked weights from their stored sharding to the stages that run them.

        `stacked` has `leading` axes before the weight's own, of which the first is the stage.
        """
        stages, shape, between = self.axes("layers"), stacked.shape[leading:], [()] * (leading - 1)
        axes = spec.axes or (None,) * len(shape)
        used = self.storage(shape, axes)
        stored = self.over_stages(shape, used)
        if spec.over_stages and stored != used:
            dim = leading + next(d for d in range(len(shape)) if stored[d] != used[d])
            stacked = jax.shard_map(
                lambda part: jax.lax.all_to_all(part, stages, 0, dim, tiled=True),
                mesh=self.mesh,
                in_specs=partition((), *between, *stored),
                out_specs=partition(stages, *between, *used),
            )(stacked)
        if spec.trimmed:
            stacked = stacked[(..., *map(slice, spec.shape))]
        return self.pin(stacked, stages, *between, *self.storage(stacked.shape[leading:], axes))

    def pin_variables(self, tree: T) -> T:
        """Constrains every variable, and so its gradient, to its stored sharding.

        Otherwise a step may return a variable with another sharding, and the next compiles again.
        """

        def pinned(variable: nnx.Variable) -> jax.Array:
            split, value = self.storage_of(variable), variable.get_value()
            return value if split is None else self.pin(value, *split)

        return map_variables(pinned, tree)

    def abstract(self, tree: T) -> T:
        """Replaces every variable's value by a `ShapeDtypeStruct` with its stored sharding."""

        def shape_of(variable: nnx.Variable) -> jax.ShapeDtypeStruct:
            value, sharding = variable.get_value(), self.sharding(*self.storage_of(variable) or ())
            return jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=sharding)

        return map_variables(shape_of, tree)

    def per_shard(self, function: Callable[..., T], in_specs: Any, out_specs: Any) -> Callable:
        """Applies `shard_map` over the whole mesh. With no mesh, returns the function itself."""
        if self.mesh is None:
            return function
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )


MeshLike = Mesh | AbstractMesh | Layout | None


def target_device(layout: Layout) -> jax.Device:
    """Returns a device like those that the computation will run on, a local one if possible."""
    if isinstance(layout.mesh, Mesh):
        devices = list(layout.mesh.devices.flat)
        return next((d for d in devices if d.process_index == jax.process_index()), devices[0])
    described = getattr(layout.mesh, "abstract_device", None)
    if described is not None and described.platform == "tpu" != jax.default_backend():
        return cast(jax.Device, AbsentTpu(described.device_kind))
    default = jax.config.values["jax_default_device"]
    if isinstance(default, jax.Device):
        return default
    on_cpu = described is not None and described.device_kind == "cpu"
    return jax.local_devices(backend="cpu" if on_cpu else default)[0]


def with_auto_axes(mesh: Mesh | AbstractMesh) -> Mesh | AbstractMesh:
    """Returns the mesh with Auto axes. On Explicit ones, a sharding constraint only asserts."""
    if not mesh.explicit_axes:
        return mesh
    return mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def partition(*split: MeshAxes) -> PartitionSpec:
    """Builds a spec in the form that `jit` returns, so that feeding results back hits its cache."""
    entries = [axes[0] if len(axes) == 1 else axes or None for axes in split]
    while entries and entries[-1] is None:
        entries.pop()
    return PartitionSpec(*entries)


def psum(array: jax.Array, mesh_axes: MeshAxes) -> jax.Array:
    """Sums over shards in float32. A 16-bit sum is less exact, and can abort the CPU compiler."""
    if not mesh_axes:
        return array
    return jax.lax.psum(array.astype("float32"), mesh_axes).astype(array.dtype)


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _constrain(array: jax.Array, sharding: NamedSharding) -> jax.Array:
    # Under jit because an eager constraint refuses uneven shards.
    return jax.lax.with_sharding_constraint(array, sharding)


def check_not_explicit(array: jax.Array, name: str) -> None:
    if jax.sharding.get_abstract_mesh().explicit_axes:
        raise ValueError(
            "jaxshard cannot run inside jax.set_mesh of a mesh with Explicit axes. Leave that "
            "context, which it does not need, or build the mesh with js.make_mesh or with "
            "axis_types=(jax.sharding.AxisType.Auto, ...)."
        )
    if jax.typeof(array).sharding.mesh.explicit_axes:
        raise ValueError(
            f"{name} lies on a mesh with Explicit axes, and jaxshard works on Auto axes. Place it "
            "with js.shard_batch or js.place, or on model.mesh."
        )
