"""Linear layers: whole, split by output columns, or split by input rows."""

from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from flax import nnx

from jaxshard.layers.base import Initializer, Layer, LayerOptions, Normal, recomputed
from jaxshard.layers.products import project
from jaxshard.trees import metadata

# Rearranges one axis of a weight for use; attention pads its heads with it.
Arrange = Callable[[jax.Array, int], jax.Array]


class Linear(Layer):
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
        self.adapter: Any = nnx.data(None)
        outputs = (out_features,) if parts is None else (parts, out_features)
        fused = (None,) * (len(outputs) - 1)
        rngs = options["rngs"]
        self.kernel = self.parameter(
            kernel_init or Normal(), (in_features, *outputs), (axes[0], *fused, axes[1]), rngs
        )
        zeros = jax.nn.initializers.zeros
        bias = self.parameter(zeros, outputs, (*fused, self.out_axis), rngs) if use_bias else None
        self.bias = nnx.data(bias)
        for parameter in (self.kernel, bias):
            if parts is not None and parameter is not None:
                parameter.set_metadata(fused=True)  # files join the last two axes

    def __call__(self, x: jax.Array, arrange: Arrange | None = None) -> jax.Array:
        if arrange is None and x.shape[-1] != self.in_features:
            raise ValueError(
                f"{type(self).__name__} takes {self.in_features} features on the last axis, but "
                f"got shape {x.shape}."
            )
        noise = self.adapter.noise(x, arrange if self.in_axis else None) if self._adapted else None
        return recomputed(lambda layer, *args: layer._project(*args, arrange))(self, x, noise)

    @property
    def _adapted(self) -> bool:
        return self.adapter is not None and self.adapter.enabled

    def _project(self, x: jax.Array, noise: Any, arrange: Arrange | None) -> jax.Array:
        x = x.astype(self.dtype)
        if self.in_axis or self.out_axis:
            x = self.layout.constrain_features(x, "length", self.in_axis)
        kernel = self._arranged(self.kernel, arrange)
        y = project(x, kernel, self.layout)
        fused = (None,) * (kernel.ndim - 2)
        if self.out_axis is None:
            y = self.layout.constrain_features(y, "sequence", *fused, None)
        else:
            y = self.layout.constrain_features(y, "length", *fused, self.out_axis)
        for_inputs, for_outputs = (
            arrange if axis else None for axis in (self.in_axis, self.out_axis)
        )
        if self._adapted:
            narrow = self.adapter.narrow(x, self._arranged(self.adapter.down, for_inputs), noise)
            y += jnp.tensordot(narrow, self._arranged(self.adapter.up, for_outputs), 1)
        if self.bias is not None:
            bias = self._arranged(self.bias, for_outputs)
            y += jnp.broadcast_to(bias, y.shape)
        return (
            self.layout.constrain_features(y, "sequence", *fused, None) if self.gather_output else y
        )

    def _arranged(self, parameter: Any, arrange: Arrange | None) -> jax.Array:
        """A weight for use, with `arrange` applied to the axis that the tensor axis splits."""
        value = self.read(parameter)
        if arrange is None:
            return value
        axes = (None if axis == "embed" else axis for axis in metadata(parameter, "axes"))
        return self.layout.constrain(arrange(value, 0 if self.in_axis else value.ndim - 1), *axes)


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
