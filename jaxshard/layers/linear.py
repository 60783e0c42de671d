"""Linear layers: whole, split by output columns, or split by input rows."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxshard.core.param_spec import ParamSpec, is_trained, spec_of, update_spec
from jaxshard.layers.base import Initializer, Layer, LayerOptions, Normal
from jaxshard.layers.casts import CastsKernel
from jaxshard.layers.lora import active
from jaxshard.layers.products import not_before, project, project_cast, straight_through
from jaxshard.layers.quantized import dequantize, unquantized
from jaxshard.layers.remat import recomputed

# Rearranges one axis of a weight for use; attention pads its heads with it.
Arrange = Callable[[jax.Array, int], jax.Array]


@dataclasses.dataclass(frozen=True)
class Fused:
    """Initialises `[..., inputs, parts, outputs]`, and lays that out in groups."""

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


class Projection(Layer, CastsKernel):
    """The base of layers whose `kernel` may be quantised, cast once a step, and adapted."""

    is_module_in_torch: ClassVar[bool] = True  # else PEFT adapts it as a bare parameter
    quantizable: ClassVar[bool] = True
    adapter: Any
    scales: nnx.Param | None = None  # if the kernel holds quantised codes

    def cast_once(self) -> jax.Array | None:
        if self.scales is not None or self.kernel.dtype == self.dtype:
            return None
        value = jax.lax.stop_gradient(self.kernel.get_value()).astype(self.dtype)
        return self.layout.pin(value, *self.layout.storage_of(self.kernel) or ())

    def plain_kernel(self) -> nnx.Param:
        """The kernel or, if that is quantised, a new parameter with its values."""
        if self.scales is None:
            return self.kernel
        return unquantized(self.kernel, self.scales, self.layout)

    def unquantize(self) -> None:
        """Holds the kernel in `param_dtype` from now on."""
        if self.scales is not None:
            self.kernel = self.plain_kernel()
            del self.scales

    def read_kernel(self, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The product's two sides. A quantised kernel travels as codes, and is expanded last."""
        if self.scales is None:
            return rows, self.read(self.kernel)
        about, held = spec_of(self.kernel), (self.kernel, self.scales)
        rows, arrays = not_before(rows, [self.read(each, each.dtype) for each in held])
        kernel = dequantize(*arrays, about.packing).astype(self.dtype)
        if not about.over_stages:
            axes = (None if axis == "embed" else axis for axis in about.axes or ())
            kernel = self.layout.constrain(kernel, *axes)
        return rows, kernel


class Linear(Projection):
    """`x @ kernel + bias` on `[batch, ..., features]`, not split over the tensor axis.

    Args:
        parts: Fuses this many projections, each split alike. The output is then
            `[..., parts, out_features]`.
        axes: The logical axes of the kernel's inputs and outputs.
    """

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
        # Else a gathered or dequantised weight would be kept until the backward pass.
        project = functools.partial(type(self)._project, arrange=arrange)
        prevent_cse = bool(self.layout.axes("embed")) or self.scales is not None
        return recomputed(project, prevent_cse=prevent_cse, of=self)(self, x, hashes)

    def _project(self, x: jax.Array, hashes: Any, arrange: Arrange | None) -> jax.Array:
        x, layout = x.astype(self.dtype), self.layout
        fused = (None,) * (spec_of(self.kernel).parts is not None)
        # With the length first, its gather and scatter need no transposed copy of the activations.
        turned = x.ndim == 3 and layout.exchanges_sequence

        def placed(array: jax.Array, length: str, *features: str | None) -> jax.Array:
            if turned:
                return layout.constrain(array, length, "batch", *features)
            return layout.constrain_features(array, length, *features)

        rows = x.swapaxes(0, 1) if turned else x
        if self.in_axis or self.out_axis:
            rows = placed(rows, "length", self.in_axis)
        rows, kernel = self.read_kernel(rows)
        kernel = self._laid_out(kernel, spec_of(self.kernel), arrange)
        if self.cast_kernel is None:
            y = project(rows, kernel, layout)
        elif is_trained((), self.kernel) and not layout.axes("embed"):  # else it travels narrow
            wide = self._arranged(self.kernel, arrange, self.kernel.dtype)
            y = project_cast(rows, wide, self._arranged(self.cast_kernel, arrange), layout)
        else:
            y = project(
                rows, straight_through(kernel, self._arranged(self.cast_kernel, arrange)), layout
            )
        y = placed(y, "sequence" if self.out_axis is None else "length", *fused, self.out_axis)
        x, y = (rows.swapaxes(0, 1), y.swapaxes(0, 1)) if turned else (rows, y)
        if active(self.adapter):
            y = self._adapted(x, y, kernel, hashes, arrange)
        if self.bias is not None:
            # Narrowed last: in float16, its gradient's sum over the tokens would stall or overflow.
            dtype = jnp.float32 if self.dtype == jnp.float16 else self.dtype
            bias = self._arranged(self.bias, arrange if self.out_axis else None, dtype)
            y += jnp.broadcast_to(bias, y.shape).astype(self.dtype)
        return (
            self.layout.constrain_features(y, "sequence", *fused, None) if self.gather_output else y
        )

    def _adapted(
        self, x: jax.Array, y: jax.Array, kernel: jax.Array, hashes: Any, arrange: Arrange | None
    ) -> Any:
        adapter, x = self.adapter, self.adapter.dropped(x, hashes)
        for_inputs, for_outputs = (
            arrange if axis else None for axis in (self.in_axis, self.out_axis)
        )
        down, up = self._arranged(adapter.down, for_inputs), self._arranged(adapter.up, for_outputs)
        update = jnp.tensordot(adapter.narrow(x, down), up, 1)
        if adapter.magnitude is None:
            return y + update
        magnitude = self._arranged(adapter.magnitude, for_outputs, jnp.float32)
        gain = jnp.broadcast_to(adapter.gain(kernel, down, up, magnitude), y.shape)
        frozen = y if hashes is None else project(x, kernel, self.layout)
        return (y + (gain - 1) * frozen + gain * update).astype(y.dtype)

    def _arranged(self, parameter: Any, arrange: Arrange | None, dtype: Any = None) -> jax.Array:
        """A weight for use, with `arrange` applied to the axis that the tensor axis splits."""
        return self._laid_out(self.read(parameter, dtype), spec_of(parameter), arrange)

    def _laid_out(self, value: jax.Array, about: ParamSpec, arrange: Arrange | None) -> jax.Array:
        axes = [None if axis == "embed" else axis for axis in about.axes or ()]
        if about.parts is not None:
            value, axes = about.by_part(value), [*axes[:-1], None, axes[-1]]
        if arrange is not None:
            value = arrange(value, 0 if self.in_axis else value.ndim - 1)
        settled = about.over_stages or (arrange is None and about.parts is None)
        return value if settled else self.layout.constrain(value, *axes)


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
