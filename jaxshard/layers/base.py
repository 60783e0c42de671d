"""The base of all layers: a mesh layout, two dtypes, and parameters with logical axes."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, NotRequired, TypedDict

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxshard.core.capturing import SowsActivations
from jaxshard.core.param_spec import ParamSpec, inherit_names, spec_of
from jaxshard.core.rng import normal
from jaxshard.core.trees import jit_arrays
from jaxshard.layers.precision import compute_type, float_type
from jaxshard.layers.products import in_axis_order, traits
from jaxshard.sharding.layout import Layout, LogicalAxes, MeshLike

Initializer = Callable[[jax.Array, tuple[int, ...], DTypeLike], jax.Array]


class LayerOptions(TypedDict):
    """The keyword arguments that every layer takes."""

    rngs: nnx.Rngs
    mesh: NotRequired[MeshLike]
    dtype: NotRequired[DTypeLike | None]  # to compute in; by default `param_dtype`
    param_dtype: NotRequired[DTypeLike | None]  # to store in; by default float32


@dataclasses.dataclass(frozen=True)
class Normal:
    """A normal initialiser. Equal ones share a compilation, which closures would not."""

    std: float = 0.02

    def __call__(self, key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        return (self.std * normal(key, shape)).astype(dtype)


@dataclasses.dataclass(frozen=True)
class Constant:
    """An initialiser that fills with one value."""

    value: float

    def __call__(self, key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        return jnp.full(shape, self.value, dtype)


class Layer(SowsActivations):
    """The base of the layers. Subclass it for a layer with parameters of its own."""

    _shows_its_call: ClassVar[bool] = True  # to `nnx.capture`
    _inherits_call: ClassVar[bool] = False

    def __init__(
        self,
        *,
        rngs: nnx.Rngs,
        mesh: MeshLike = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike | None = None,
    ) -> None:
        self.layout = Layout.of(mesh)
        self.param_dtype = float_type("float32" if param_dtype is None else param_dtype)
        self.dtype = self.param_dtype if dtype is None else compute_type(dtype, self.layout)

    def __init_subclass__(cls, **kwargs: bool) -> None:
        super().__init_subclass__(**kwargs)
        # `nnx.capture` records only the methods that a class defines itself.
        cls._inherits_call = "__call__" not in vars(cls)
        defining = (vars(base) for base in cls.__mro__ if not vars(base).get("_inherits_call"))
        call = next((names["__call__"] for names in defining if "__call__" in names), None)
        if call and cls._shows_its_call:
            cls.__call__ = call  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: object) -> None:
        parts = nnx.Module | nnx.Variable
        if isinstance(old := vars(self).get(name), parts) and isinstance(value, parts):
            inherit_names(value, old)  # or a replaced part would be exported under its path
            if isinstance(value, Layer):
                value.take_place_of(old)
        super().__setattr__(name, value)

    def take_place_of(self, old: nnx.Module | nnx.Variable) -> None:
        """Called when this layer is assigned over `old`, to take over what the model set there."""

    def options(self, rngs: nnx.Rngs) -> LayerOptions:
        """This layer's options, for building its parts."""
        return LayerOptions(
            rngs=rngs, mesh=self.layout, dtype=self.dtype, param_dtype=self.param_dtype
        )

    def wide_options(self, rngs: nnx.Rngs) -> LayerOptions:
        """`options` with float32 in place of float16, for a part that would overflow it."""
        dtype, stored = (
            "float32" if own == jnp.float16 else own for own in (self.dtype, self.param_dtype)
        )
        return LayerOptions(rngs=rngs, mesh=self.layout, dtype=dtype, param_dtype=stored)

    def parameter(
        self,
        init: Initializer,
        shape: tuple[int, ...],
        axes: LogicalAxes,
        rngs: nnx.Rngs,
        *,
        padded: tuple[int, ...] | None = None,
    ) -> nnx.Param:
        """A parameter initialised straight into its shards, with the same values on any mesh.

        It is held zero-padded to the shape `padded`; files and exports get `shape`.
        """
        sizes = tuple(map(int, shape))
        if min(sizes) < 1:
            raise ValueError(f"{type(self).__name__} would have a weight of shape {sizes}.")
        value = _initialise(
            rngs.params(), init, sizes, padded or sizes, tuple(axes), self.param_dtype, self.layout
        )
        return nnx.Param(value, spec=ParamSpec(sizes, tuple(axes)))

    def read(self, parameter: nnx.Variable, dtype: DTypeLike | None = None) -> jax.Array:
        """A parameter ready for use: in the compute type, and gathered over the FSDP axis."""
        value, spec = parameter[...], spec_of(parameter)
        axes, stored = spec.axes or (), self.layout.storage_of(parameter) or ()
        # Pinned on both sides of the cast, so that the narrow copy is the one that travels.
        value = self.layout.pin(value, *stored).astype(dtype or self.dtype)
        is_gathered = set(sum(stored[1:], ())) & set(self.layout.axes("embed"))
        if is_gathered and traits(self.layout).transposes_to_gather:
            # Or the optimizer would work in the gather's order, and copy all that it updates back.
            value = in_axis_order(value, self.layout)
        value = self.layout.pin(value, *stored)
        if spec.over_stages:  # outside a pipeline, as in decoding, the activations travel instead
            return value[tuple(map(slice, spec.shape))] if spec.trimmed else value
        if any(
            not set(split) <= set(self.layout.axes(a))
            for split, a in zip(stored, axes, strict=True)
        ):
            value = self.layout.pin(value)  # stored along another axis than it is used along
        return self.layout.constrain(value, *(None if axis == "embed" else axis for axis in axes))


@jit_arrays
def _initialise(
    key: jax.Array,
    init: Initializer,
    shape: tuple[int, ...],
    padded: tuple[int, ...],
    axes: LogicalAxes,
    dtype: DTypeLike,
    layout: Layout,
) -> jax.Array:
    padding = [(0, full - true) for true, full in zip(shape, padded, strict=True)]
    return layout.pin(jnp.pad(init(key, shape, dtype), padding), *layout.storage(padded, axes))
