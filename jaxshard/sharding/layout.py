"""The one table from logical axes, which models name, to mesh axes."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
from flax import nnx
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxshard.core.errors import check_count
from jaxshard.core.padding import round_up
from jaxshard.core.param_spec import ParamSpec, spec_of
from jaxshard.core.text import ShownBriefly
from jaxshard.core.trees import map_variables
from jaxshard.sharding.mesh import KNOWN_AXES

T = TypeVar("T")
MeshAxes = tuple[str, ...]
LogicalAxes = Sequence[str | None]
Rules = Mapping[str, str | Sequence[str] | None]

DEFAULT_RULES: dict[str, MeshAxes] = {
    "batch": ("data", "fsdp", "expert"),
    "length": ("context",),
    "embed": ("fsdp", "context"),  # weights as stored; they are gathered for use
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "experts": ("expert",),
    "vocab": ("pipeline", "tensor"),
    "layers": ("pipeline",),
}
_OF_ACTIVATIONS = ("batch", "length", "sequence")  # the last is the residual stream's length
_MOST_PADDING = 0.01
# Logical axes that meet in one array, and so cannot share a mesh axis.
_EXCLUSIVE = (
    *itertools.product(("batch", "length"), ("heads", "mlp", "vocab", "layers")),
    *itertools.product(("layers",), ("embed", "heads", "mlp", "experts")),
    ("experts", "mlp"),
    ("batch", "length"),
)


@dataclasses.dataclass(frozen=True, repr=False)
class Layout(ShownBriefly):
    """A mesh and the way a model lies on it. Everything that takes a `mesh` takes this too.

    Build one with `Layout.of`.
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
        """Lays logical axes over `mesh`.

        Args:
            rules: Changes to `DEFAULT_RULES`. A key is a logical axis (`{"vocab": None}`), or a
                standard mesh axis that goes by another name (`{"tensor": "model"}`).
            sequence_parallel: Splits the residual stream's length over the tensor axis.
            pipeline_chunks: Runs of layers on each pipeline stage.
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
        table = _resolve_rules(mesh, rules)
        table["sequence"] = table["length"] + (table["heads"] if sequence_parallel else ())
        return cls(
            with_auto_axes(mesh), tuple(table.items()), pipeline_chunks if table["layers"] else 1
        )

    def __repr__(self) -> str:
        sizes = self.mesh.shape.items() if self.mesh is not None else ()
        return f"Layout({', '.join(f'{name}={size}' for name, size in sizes if size > 1)})"

    def axes(self, logical: str | None) -> MeshAxes:
        """The mesh axes, larger than one, that split a logical axis."""
        if logical is not None and logical not in DEFAULT_RULES and logical not in _OF_ACTIVATIONS:
            raise ValueError(
                f"There is no logical axis {logical!r}. Use None or one of "
                f"{', '.join(DEFAULT_RULES)}, or add it with js.register(..., axes=...)."
            )
        return dict(self.table).get(logical or "", ())

    def size(self, logical: str | None) -> int:
        """The number of pieces that a logical axis is split into."""
        return self.count(self.axes(logical))

    def count(self, mesh_axes: MeshAxes) -> int:
        return 1 if self.mesh is None else math.prod(self.mesh.shape[axis] for axis in mesh_axes)

    @property
    def exchanges_sequence(self) -> bool:
        """Whether activations are gathered for each product, and scattered after it."""
        return self.axes("sequence") != self.axes("length")

    @property
    def replica_axes(self) -> MeshAxes:
        """The mesh axes that split the batch and no weight."""
        weights = {
            a for logical, axes in self.table if logical not in _OF_ACTIVATIONS for a in axes
        }
        return tuple(axis for axis in self.axes("batch") if axis not in weights)

    def without(self, mesh_axes: MeshAxes) -> "Layout":
        """The layout seen from inside a `vmap` that has taken `mesh_axes`."""
        table = tuple(
            (logical, tuple(axis for axis in axes if axis not in mesh_axes))
            for logical, axes in self.table
        )
        return dataclasses.replace(self, table=table)

    def dividing(self, logical: str | None, extent: int) -> MeshAxes:
        """As many of a logical axis's mesh axes as split `extent` evenly."""
        kept: MeshAxes = ()
        for axis in self.axes(logical):
            if extent % self.count((*kept, axis)) == 0:
                kept += (axis,)
        return kept

    def sharding(self, *split: MeshAxes) -> NamedSharding | None:
        return None if self.mesh is None else NamedSharding(self.mesh, partition(*split))

    def constrain(self, array: jax.Array, *logical: str | None) -> jax.Array:
        """Fixes an activation's sharding. Axes that are not named, at the end, are whole."""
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
        """`constrain` by mesh axes."""
        if self.mesh is None:
            return array
        check_not_explicit(array, "An input")
        return _constrain(array, self.sharding(*split))

    def storage(self, shape: Sequence[int], logical: LogicalAxes) -> tuple[MeshAxes, ...]:
        """The mesh axes of each dimension of a stored weight.

        Stored shards must be equal, so a mesh axis that does not divide its own dimension of a
        matrix moves to one that it does.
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
        """`split`, with the pipeline axis on the first dimension that it divides, if any."""
        stages = self.axes("layers")
        for dim in () if set(stages) & set(sum(split, ())) else order or range(len(shape)):
            if shape[dim] % self.count(split[dim] + stages) == 0:
                return (*split[:dim], split[dim] + stages, *split[dim + 1 :])
        return tuple(split)

    def storage_of(self, variable: nnx.Variable) -> tuple[MeshAxes, ...] | None:
        """`storage` by a variable's description, or None for a variable that is not ours.

        Inside a step a stack's variable may have more axes in front, the first for the stages.
        """
        about, shape = spec_of(variable), getattr(variable.get_value(), "shape", ())
        if about.axes is None or (leading := len(shape) - len(about.axes)) < 0:
            return None
        split = self.storage(shape[leading:], about.axes)
        if leading:
            return (self.axes("layers"), *[()] * (leading - 1), *split)
        return self.over_stages(shape, split) if about.over_stages else split

    def padding_for_stages(self, variable: nnx.Variable) -> list[tuple[int, int]] | None:
        """For a matrix that the stages divide nowhere, and that each would else hold whole."""
        stages, shape, split = self.axes("layers"), variable.shape, self.storage_of(variable) or ()
        if set(stages) <= set(sum(split, ())) or len(shape) != 2:
            return None
        dim = min((0, len(shape) - 1), key=lambda dim: self.count(split[dim]))
        more = round_up(shape[dim], self.count(split[dim] + stages)) - shape[dim]
        widths = [(0, more * (each == dim)) for each in range(len(shape))]
        return widths if more <= _MOST_PADDING * shape[dim] else None

    def to_stages(self, stacked: jax.Array, about: ParamSpec, leading: int) -> jax.Array:
        """Takes stored variables, stacked as `[stages, ...]`, each to the stage that runs it."""
        stages, shape, between = self.axes("layers"), stacked.shape[leading:], [()] * (leading - 1)
        axes = about.axes or (None,) * len(shape)
        used = self.storage(shape, axes)
        stored = self.over_stages(shape, used)
        if about.over_stages and stored != used:
            dim = leading + next(d for d in range(len(shape)) if stored[d] != used[d])
            stacked = jax.shard_map(
                lambda part: jax.lax.all_to_all(part, stages, 0, dim, tiled=True),
                mesh=self.mesh,
                in_specs=partition((), *between, *stored),
                out_specs=partition(stages, *between, *used),
            )(stacked)
        if about.trimmed:
            stacked = stacked[(..., *map(slice, about.shape))]
        return self.pin(stacked, stages, *between, *self.storage(stacked.shape[leading:], axes))

    def pin_variables(self, tree: T) -> T:
        """Holds every variable, and its gradient, to its stored sharding, which else drifts."""

        def pinned(variable: nnx.Variable) -> Any:
            split, value = self.storage_of(variable), variable.get_value()
            return value if split is None else self.pin(value, *split)

        return map_variables(pinned, tree)

    def abstract(self, tree: T) -> T:
        """Every variable as a shape with its stored sharding."""

        def shape_of(variable: nnx.Variable) -> jax.ShapeDtypeStruct:
            value, sharding = variable.get_value(), self.sharding(*self.storage_of(variable) or ())
            return jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=sharding)

        return map_variables(shape_of, tree)

    def per_shard(self, function: Callable[..., T], in_specs: Any, out_specs: Any) -> Callable:
        """`shard_map` over the whole mesh; with no mesh, the function itself."""
        if self.mesh is None:
            return function
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )


MeshLike = Mesh | AbstractMesh | Layout | None


def with_auto_axes(mesh: Any) -> Any:
    """The same devices under Auto axes. On Explicit ones a sharding constraint only asserts."""
    if not mesh.explicit_axes:
        return mesh
    return mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def partition(*split: MeshAxes) -> PartitionSpec:
    """A spec spelt as `jit` spells its results, so that feeding them back compiles nothing."""
    entries = [axes[0] if len(axes) == 1 else axes or None for axes in split]
    while entries and entries[-1] is None:
        entries.pop()
    return PartitionSpec(*entries)


def psum(array: jax.Array, mesh_axes: MeshAxes) -> jax.Array:
    """Sums over shards in float32: exact enough, and a 16-bit sum can abort the CPU compiler."""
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


def add_axes(rules: Rules, mesh_axes: Sequence[str]) -> None:
    """Extends the tables, for the meshes and layouts that are made from now on."""
    new, known = _as_tuples(rules), list(dict.fromkeys([*KNOWN_AXES, *mesh_axes]))
    taken = [name for name, axes in new.items() if DEFAULT_RULES.get(name, axes) != axes]
    if taken := taken + [name for name in (*known, "sequence") if name in DEFAULT_RULES | new]:
        raise ValueError(f"The axis name {taken[0]!r} is taken. Choose another.")
    for logical, axes in new.items():
        if unknown := [axis for axis in axes if axis not in known]:
            raise ValueError(
                f"{logical!r} cannot lie on {unknown[0]!r}. Choose from {', '.join(known)}, or add "
                "it to mesh_axes."
            )
    DEFAULT_RULES.update(new)
    KNOWN_AXES[:] = known


def _as_tuples(rules: Rules) -> dict[str, MeshAxes]:
    return {key: (v,) if isinstance(v, str) else tuple(v or ()) for key, v in dict(rules).items()}


def _resolve_rules(mesh: Mesh | AbstractMesh, rules: Rules | None) -> dict[str, MeshAxes]:
    given = _as_tuples(rules or {})
    for key, axes in given.items():
        if key not in DEFAULT_RULES and key not in KNOWN_AXES:
            raise ValueError(
                f"rules has the key {key!r}. Use a logical axis ({', '.join(DEFAULT_RULES)}) or a "
                f"standard mesh axis ({', '.join(KNOWN_AXES)}), with your mesh's axis as the value."
            )
        if missing := [axis for axis in axes if axis not in mesh.axis_names]:
            raise ValueError(
                f"rules sends {key!r} to {missing[0]!r}, but the mesh's axes are "
                f"{mesh.axis_names}. Name one of those."
            )
    renamed = {axis for key in KNOWN_AXES for axis in given.get(key, ())}
    table = {}
    for logical, defaults in DEFAULT_RULES.items():
        standard = (given.get(axis, () if axis in renamed else (axis,)) for axis in defaults)
        axes = given.get(logical, tuple(itertools.chain(*standard)))
        table[logical] = tuple(axis for axis in dict.fromkeys(axes) if mesh.shape.get(axis, 1) > 1)
    used = {*KNOWN_AXES, *itertools.chain(*table.values())}
    if idle := [axis for axis, size in mesh.shape.items() if size > 1 and axis not in used]:
        raise ValueError(
            f"Nothing is split over the mesh axis {idle[0]!r}, so its devices would repeat each "
            f"other's work. Say what it is for, as in rules={{'tensor': {idle[0]!r}}} or "
            f"rules={{'data': {idle[0]!r}}}, or name it one of {', '.join(KNOWN_AXES)}."
        )
    for first, second in _EXCLUSIVE:
        if shared := set(table[first]) & set(table[second]):
            raise ValueError(
                f"rules splits both {first!r} and {second!r} over {shared.pop()!r}, but one array "
                "has both. Give one of them another mesh axis, or None."
            )
    return table
