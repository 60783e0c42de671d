"""Linear layers: whole, split by output columns, or split by input rows."""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxshard.core.param_spec import ParamSpec, is_trained, spec_of, update_spec
from jaxshard.layers.adapters import AdaptsKernel, AdaptsLinear, DropoutHashes, active
from jaxshard.layers.base import Initializer, LayerOptions, Normal
from jaxshard.layers.casts import CastsKernel
from jaxshard.layers.products import not_before, project, project_cast, straight_through
from jaxshard.layers.quantized import dequantize, unquantized
from jaxshard.layers.remat import recomputed

# `arrange(weight, axis)` rearranges one axis of a weight. Attention pads uneven heads with it.
Arrange = Callable[[jax.Array, int], jax.Array]


@dataclasses.dataclass(frozen=True)
class Fused:
    """Initialises a kernel that holds several projections, such as q, k and v, side by side.

    The columns are ordered in `groups`, one for each tensor shard, and each group holds its share
    of every part. The values do not depend on that order, and so not on the mesh.
    """

    init: Initializer
    parts: int | None
    groups: int

    @classmethod
    def of(cls, init: Initializer, parts: int | None, outputs: int, shards: int) -> "Fused":
        return cls(init, parts, shards if parts and outputs % shards == 0 else 1)

    def __call__(self, key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        if self.parts is None:
            return self.init(key, shape, dtype)
        value = self.init(key, (*shape[:-1], self.parts, shape[-1] // self.parts), dtype)
        return value.reshape(*value.shape[:-1], self.groups, -1).swapaxes(-3, -2).reshape(shape)


class Projection(CastsKernel):
    """The base of layers whose `kernel` may be quantized, cast once a step, and adapted."""

    is_module_in_torch: ClassVar[bool] = True  # else PEFT adapts it as a bare parameter
    quantizable: ClassVar[bool] = True
    kernel: nnx.Param
    adapter: AdaptsKernel | None
    scales: nnx.Param | None = None  # if the kernel holds quantized codes

    def matrix(self) -> nnx.Param | None:
        is_read_as_stored = type(self).read_kernel is Projection.read_kernel and self.scales is None
        return self.kernel if is_read_as_stored else None

    def plain_kernel(self) -> nnx.Param:
        """The kernel or, if that is quantized, a new parameter with its values."""
        if self.scales is None:
            return self.kernel
        return unquantized(self.kernel, self.scales, self.layout)

    def unquantize(self) -> None:
        """Replaces a quantized kernel by an ordinary one with its values, in `param_dtype`."""
        if self.scales is not None:
            self.kernel = self.plain_kernel()
            del self.scales

    def read_kernel(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`x` and the kernel in the compute type, ready to multiply. Use the `x` that this returns.

        A quantized kernel is gathered as codes, and expanded only once `x` has been computed.
        """
        if self.scales is None:
            return x, self.read(self.kernel)
        spec, stored = spec_of(self.kernel), (self.kernel, self.scales)
        x, arrays = not_before(x, [self.read(array, array.dtype) for array in stored])
        kernel = dequantize(*arrays, spec.packing).astype(self.dtype)
        if not spec.over_stages:
            axes = (None if axis == "embed" else axis for axis in spec.axes or ())
            kernel = self.layout.constrain(kernel, *axes)
        return x, kernel


class Linear(Projection):
    """`x @ kernel + bias` on `[batch, ..., features]`, not split over the tensor axis.

    Args:
        parts: Fuses this many projections, each split alike. The output is then
            `[..., parts, out_features]`.
        axes: The logical axes of the kernel's inputs and outputs.
    """

    adapter: AdaptsLinear | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        kernel_init: Initializer | None = None,
        parts: int | None = None,
        axes: tuple[str | None, str | None] = ("embed", None),
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(**options)
        self.in_features, self.out_features = in_features, out_features
        self.in_axis, self.out_axis = (None if axis == "embed" else axis for axis in axes)
        self.gather_output = False
        self.adapter = nnx.data(None)
        width, rngs = (parts or 1) * out_features, options["rngs"]
        shards = self.layout.size(self.out_axis)
        init = Fused.of(kernel_init or Normal(), parts, out_features, shards)
        self.kernel = self.parameter(init, (in_features, width), axes, rngs)
        zeros = jax.nn.initializers.zeros
        self.bias = nnx.data(
            self.parameter(zeros, (width,), (self.out_axis,), rngs) if use_bias else None
        )
        for parameter in (self.kernel, self.bias):
            if parameter is not None:
                update_spec(parameter, parts=parts, groups=init.groups)

    def __call__(self, x: jax.Array, arrange: Arrange | None = None) -> jax.Array:
        if arrange is None and x.shape[-1] != self.in_features:
            raise ValueError(
                f"{type(self).__name__} takes {self.in_features} features on the last axis, but "
                f"got shape {x.shape}."
            )
        adapter = active(self.adapter)
        hashes = adapter and adapter.draw(x, arrange if self.in_axis else None)
        # Recomputed, or a gathered or dequantized weight would be kept until the backward pass.
        forward = functools.partial(type(self)._project, arrange=arrange)
        prevent_cse = bool(self.layout.axes("embed")) or self.scales is not None
        return recomputed(forward, prevent_cse=prevent_cse, of=self)(self, x, hashes)

    def _project(
        self, x: jax.Array, hashes: DropoutHashes | None, arrange: Arrange | None
    ) -> jax.Array:
        x, layout = x.astype(self.dtype), self.layout
        parts_axis = (None,) * (spec_of(self.kernel).parts is not None)
        # Sequence parallelism gathers and scatters the length. If that axis comes first, those
        # collectives need no transposed copy of the activations.
        length_first = x.ndim == 3 and layout.exchanges_sequence

        def constrain(array: jax.Array, length: str, *features: str | None) -> jax.Array:
            if length_first:
                return layout.constrain(array, length, "batch", *features)
            return layout.constrain_features(array, length, *features)

        x = x.swapaxes(0, 1) if length_first else x
        if self.in_axis or self.out_axis:
            x = constrain(x, "length", self.in_axis)
        x, y, kernel = self._product(x, arrange)
        length = "sequence" if self.out_axis is None else "length"
        y = constrain(y, length, *parts_axis, self.out_axis)
        if length_first:
            x, y = x.swapaxes(0, 1), y.swapaxes(0, 1)
        if adapter := active(self.adapter):
            y = adapter.adapt(self, x, y, kernel, hashes, arrange)
        if self.bias is not None:
            # Cast last: in float16, its gradient's sum over the tokens would stall or overflow.
            dtype = jnp.float32 if self.dtype == jnp.float16 else self.dtype
            bias = self.read_arranged(self.bias, arrange if self.out_axis else None, dtype)
            y += jnp.broadcast_to(bias, y.shape).astype(self.dtype)
        if self.gather_output:
            return layout.constrain_features(y, "sequence", *parts_axis, None)
        return y

    def _product(
        self, x: jax.Array, arrange: Arrange | None
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """`x`, `x @ kernel` and the kernel's values. Only this knows how the kernel is stored."""
        x, kernel = self.read_kernel(x)
        kernel, layout = self._arrange(kernel, spec_of(self.kernel), arrange), self.layout
        if self.cast_kernel is None:
            y = project(x, kernel, layout)
        # Under FSDP the gradient is exchanged between devices, so it stays in the compute type.
        elif is_trained((), self.kernel) and not layout.axes("embed"):
            uncast = self.read_arranged(self.kernel, arrange, self.kernel.dtype)
            y = project_cast(x, uncast, self.read_arranged(self.cast_kernel, arrange), layout)
        else:
            cast = self.read_arranged(self.cast_kernel, arrange)
            y = project(x, straight_through(kernel, cast), layout)
        return x, y, kernel

    def read_arranged(
        self, parameter: nnx.Variable, arrange: Arrange | None, dtype: DTypeLike | None = None
    ) -> jax.Array:
        """`read`, with an axis for any fused parts, and `arrange` applied to the sharded axis."""
        return self._arrange(self.read(parameter, dtype), spec_of(parameter), arrange)

    def _arrange(self, value: jax.Array, spec: ParamSpec, arrange: Arrange | None) -> jax.Array:
        axes = [None if axis == "embed" else axis for axis in spec.axes or ()]
        if spec.parts is not None:
            value, axes = spec.by_part(value), [*axes[:-1], None, axes[-1]]
        if arrange is not None:
            value = arrange(value, 0 if self.in_axis else value.ndim - 1)
        keeps_sharding = spec.over_stages or (arrange is None and spec.parts is None)
        return value if keeps_sharding else self.layout.constrain(value, *axes)


class ColumnParallelLinear(Linear):
    """A linear layer whose outputs are split over the tensor axis.

    Args:
        gather_output: Gives every device the whole output.
        axis: The logical axis of the outputs, "mlp" or "heads".
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        gather_output: bool = False,
        kernel_init: Initializer | None = None,
        parts: int | None = None,
        axis: str = "mlp",
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(
            in_features,
            out_features,
            use_bias=use_bias,
            kernel_init=kernel_init,
            parts=parts,
            axes=("embed", axis),
            **options,
        )
        self.gather_output = gather_output


class RowParallelLinear(Linear):
    """A linear layer whose inputs are split over the tensor axis; it ends in one all-reduce."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        kernel_init: Initializer | None = None,
        axis: str = "mlp",
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(
            in_features,
            out_features,
            use_bias=use_bias,
            kernel_init=kernel_init,
            axes=(axis, "embed"),
            **options,
        )
