"""Linear layers: whole, split by output columns, or split by input rows."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxshard.core.capturing import is_captured
from jaxshard.core.param_spec import ParamSpec, is_trained, spec_of, update_spec
from jaxshard.kernels.pallas import Shaped, present
from jaxshard.layers.adapters import AdaptsKernel, AdaptsLinear, DropoutHashes, active
from jaxshard.layers.base import Initializer, LayerOptions, Normal
from jaxshard.layers.casts import CastsKernel, without_stale_casts
from jaxshard.layers.float8 import Placement, project_float8, project_rounded
from jaxshard.layers.products import (
    as_cast_of,
    chained,
    multiplies_apart,
    not_before,
    project,
    project_cast,
    straight_through,
)
from jaxshard.layers.quantized import Parts, Quantized, dequantize, fused_product, unquantized
from jaxshard.layers.remat import recomputed, recomputed_ahead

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
    is_gate = False  # its few outputs steer other layers, so `matmul_dtype` passes it over
    kernel: nnx.Param
    adapter: AdaptsKernel | None
    scales: nnx.Param | None = None  # if the kernel holds quantized codes
    zero_points: nnx.Param | None = None
    block_ids: nnx.Param | None = None

    @property
    def quantized_parts(self) -> Parts[nnx.Variable]:
        return Parts(self.kernel, present(self.scales), self.zero_points, self.block_ids)

    def set_quantized(self, parts: Parts[Quantized]) -> None:
        """Puts codes in the kernel's place, and the other parts beside them."""
        self.kernel = parts.codes
        for name, part in zip(parts._fields[1:], parts[1:], strict=True):
            if part is not None:
                setattr(self, name, nnx.data(part))

    @property
    def reads_as_stored(self) -> bool:
        """False for a subclass that changes the kernel on its way to the product."""
        return type(self).read_kernel is Projection.read_kernel

    def matrix(self) -> nnx.Param | None:
        return self.kernel if self.reads_as_stored and self.scales is None else None

    def plain_kernel(self) -> nnx.Param:
        """The kernel or, if that is quantized, a new parameter with its values."""
        if self.scales is None:
            return self.kernel
        return unquantized(self.quantized_parts, self.layout)

    def unquantize(self) -> None:
        """Replaces a quantized kernel by an ordinary one with its values, in `param_dtype`."""
        if self.scales is not None:
            self.kernel = self.plain_kernel()
            for name in vars(self).keys() & Parts._fields:
                delattr(self, name)

    def read_kernel(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`x` and the kernel in the compute type, ready to multiply. Use the `x` that this returns.

        A quantized kernel is gathered as codes, and expanded only once `x` has been computed.
        """
        if self.scales is None:
            return x, self.read(self.kernel)
        spec, stored = spec_of(self.kernel), self.quantized_parts
        x, arrays = not_before(x, stored.map(lambda part: self.read(part, part.dtype)))
        kernel = dequantize(arrays, spec.packing).astype(self.dtype)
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
        return self.forward(x, self.draw(x, arrange), arrange)

    def draw(self, x: Shaped, arrange: Arrange | None = None) -> DropoutHashes | None:
        """Advances an adapter's dropout for a call on `x`. The rest of a call changes no state."""
        adapter = active(self.adapter)
        return adapter.draw(x, arrange if self.in_axis else None) if adapter else None

    def forward(
        self, x: jax.Array, hashes: DropoutHashes | None, arrange: Arrange | None = None
    ) -> jax.Array:
        """The rest of a call, after `draw`."""
        # Apart from the frozen product, so that a GPU adds up x's gradients inside the products.
        low_rank = self.low_rank(x, hashes, arrange)
        return self.with_low_rank(x, arrange, low_rank=low_rank, hashes=hashes)

    def low_rank(
        self, x: jax.Array, hashes: DropoutHashes | None, arrange: Arrange | None = None
    ) -> jax.Array | None:
        """`x` times the adapter's first factor, or None if there is no adapter."""

        def project_down(layer: Linear, x: jax.Array, hashes: DropoutHashes | None) -> jax.Array:
            return present(layer.adapter).low_rank(layer, x.astype(layer.dtype), hashes, arrange)

        if active(self.adapter) is None:
            return None
        return recomputed(project_down, prevent_cse=hashes is not None, of=self)(self, x, hashes)

    def with_low_rank(
        self,
        x: jax.Array,
        arrange: Arrange | None = None,
        *,
        low_rank: jax.Array | None,
        hashes: DropoutHashes | None = None,
    ) -> jax.Array:
        """The output, given what `low_rank` returned. For None it has no adapter's update."""
        # Recomputed, or a gathered or dequantized weight would be kept until the backward pass.
        forward = functools.partial(type(self)._project, arrange=arrange)
        adapter = active(self.adapter)
        reads_kernel = adapter is not None and adapter.magnitude is not None
        if self.matmul_dtype and self.matrix() is not None and not reads_kernel:
            # It keeps only codes, and gathers them again.
            return forward(without_stale_casts(self), x, low_rank, hashes)
        if self.layout.axes("embed") and self.scales is None:
            return recomputed_ahead(forward, of=self)(self, x, low_rank, hashes)
        return recomputed(forward, self.scales is not None, of=self)(self, x, low_rank, hashes)

    def _project(
        self,
        x: jax.Array,
        low_rank: jax.Array | None,
        hashes: DropoutHashes | None,
        arrange: Arrange | None,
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
        x, y, kernel = self._product(x, arrange, length_first)
        length = "sequence" if self.out_axis is None else "length"
        y = constrain(y, length, *parts_axis, self.out_axis)
        if length_first:
            x, y = x.swapaxes(0, 1), y.swapaxes(0, 1)
        if low_rank is not None:
            y = present(self.adapter).adapt(self, x, y, low_rank, kernel, hashes, arrange)
        if self.bias is not None:
            # Cast last: in float16, its gradient's sum over the tokens would stall or overflow.
            dtype = jnp.float32 if self.dtype == jnp.float16 else self.dtype
            bias = self.read_arranged(self.bias, arrange if self.out_axis else None, dtype)
            y = _plus_bias(y, bias, apart=bool(parts_axis) and multiplies_apart(x, layout))
        if self.gather_output:
            return layout.constrain_features(y, "sequence", *parts_axis, None)
        return y

    def _product(
        self, x: jax.Array, arrange: Arrange | None, length_first: bool
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """`x`, `x @ kernel` and the kernel's values. Only this knows how the kernel is stored."""
        from_codes = self._from_codes(x) if arrange is None and not self.matmul_dtype else None
        x, kernel = self.read_kernel(x)
        kernel, layout = self._arrange(kernel, spec_of(self.kernel), arrange), self.layout
        # Under FSDP the gradient is exchanged between devices, so it stays in the compute type.
        trained = is_trained((), self.kernel) and not layout.axes("embed")
        adds_up = trained and self.cast_kernel is not None
        target = self.read_arranged(self.kernel, arrange, self.kernel.dtype) if adds_up else kernel
        if self.matmul_dtype:
            y = self._in_float8(x, target, arrange, length_first)
        elif self.cast_kernel is None:
            y = project(x, kernel, layout)
            y = y if from_codes is None else straight_through(y, from_codes)
        elif adds_up:
            y = project_cast(x, target, self.read_arranged(self.cast_kernel, arrange), layout)
        else:
            cast = self.read_arranged(self.cast_kernel, arrange)
            y = project(x, as_cast_of(kernel, cast), layout)
        return x, y, kernel

    def _in_float8(
        self, x: jax.Array, kernel: jax.Array, arrange: Arrange | None, length_first: bool
    ) -> jax.Array:
        axes = ("batch", "length" if self.in_axis or self.out_axis else "sequence")
        gathers_outputs = bool(self.in_axis and self.layout.axes("embed"))
        placement = Placement(self.layout, axes[::-1] if length_first else axes, gathers_outputs)
        if self.matrix() is None:
            return project_float8(x, kernel, placement)
        gather = functools.partial(self.read_arranged, arrange=arrange, dtype=self.cast_dtype)
        return project_rounded(x, kernel, *self.cast(), placement._replace(gather=gather))

    def _from_codes(self, x: jax.Array) -> jax.Array | None:
        """The value of `x @ kernel`, if a GPU kernel can compute it straight from the codes."""
        spec = spec_of(self.kernel)
        moves_activations = spec.over_stages or self.layout.axes("sequence")
        if self.scales is None or moves_activations or not self.reads_as_stored:
            return None
        codes, scales = (self.read(array, array.dtype) for array in (self.kernel, self.scales))
        y = fused_product(x, codes, scales, spec, self.layout)
        return y if y is None or spec.parts is None else spec.by_part(y)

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


def low_ranks(
    layers: Sequence[Linear], x: jax.Array, hashes: Sequence[DropoutHashes | None]
) -> Sequence[jax.Array | None]:
    """Each layer's `low_rank` of the same `x`. Without dropout, one product reads `x` for all."""
    if len(layers) < 2 or any(hashes) or not all(active(layer.adapter) for layer in layers):
        return [layer.low_rank(x, drawn) for layer, drawn in zip(layers, hashes, strict=True)]
    downs = [present(layer.adapter).factors(layer)[0] for layer in layers]
    joined = jnp.tensordot(x.astype(layers[0].dtype), jnp.concatenate(downs, 1), 1)
    joined = layers[0].layout.constrain_features(joined, "length", None)
    return jnp.split(joined, np.cumsum([down.shape[1] for down in downs[:-1]]), -1)


def call_each(layers: Sequence[Any], x: jax.Array, arranges: Sequence[Arrange | None]) -> list[Any]:
    """`layer(x, arrange)` for each layer, such as the projections to queries, keys and values."""
    inputs = chained(x, len(layers))
    if not are_stock(layers, x):
        return [
            layer(x, arrange) for layer, x, arrange in zip(layers, inputs, arranges, strict=True)
        ]
    hashes = [layer.draw(x) for layer in layers]
    calls = zip(
        layers, inputs, arranges, low_ranks(layers, inputs[-1], hashes), hashes, strict=True
    )
    return [
        layer.with_low_rank(x, arrange, low_rank=low_rank, hashes=drawn)
        for layer, x, arrange, low_rank, drawn in calls
    ]


def are_stock(layers: Sequence[Any], x: jax.Array) -> bool:
    """Whether calls on `x` may be taken apart, with no subclass or `nnx.capture` to miss them."""
    return not is_captured(*layers) and all(
        type(layer) is ColumnParallelLinear
        and (layer.in_features, layer.dtype) == (x.shape[-1], layers[0].dtype)
        for layer in layers
    )


def _plus_bias(y: jax.Array, bias: jax.Array, apart: bool = False) -> jax.Array:
    if apart:  # so that each part's product can add its own
        return jnp.stack(list(map(_plus_bias, jnp.unstack(y, axis=-2), bias)), -2)
    return y + jnp.broadcast_to(bias, y.shape).astype(y.dtype)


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
