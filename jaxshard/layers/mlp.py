"""The feed-forward layer, plain or gated, and its activations."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import PyTree

from jaxshard.core.padding import pad_axis, round_up
from jaxshard.kernels.lora_activation.backends import choose
from jaxshard.kernels.lora_activation.spec import ActivationSpec, Operands, Results
from jaxshard.kernels.pallas import present
from jaxshard.layers.adapters import DropoutHashes, active
from jaxshard.layers.base import Initializer, Layer, LayerOptions
from jaxshard.layers.dropout import Dropout
from jaxshard.layers.linear import ColumnParallelLinear, RowParallelLinear, are_stock, low_ranks
from jaxshard.layers.mode import run_mode
from jaxshard.layers.products import chained, traits
from jaxshard.layers.remat import recomputed, recomputed_ahead

Activation = Callable[[jax.Array], jax.Array]
_Hashes = list[DropoutHashes | None]  # what each linear layer has drawn, `down` last

# An MLP that is recomputed anyway runs in chunks of at most so many activations on a device. Two
# would not repay reading the weights twice.
_CHUNK = 2**27
_TANH_GELUS = ("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh")
ACTIVATIONS: dict[str, Activation] = {  # under transformers' names
    **dict.fromkeys(("gelu", "gelu_python"), functools.partial(jax.nn.gelu, approximate=False)),
    **dict.fromkeys(_TANH_GELUS, functools.partial(jax.nn.gelu, approximate=True)),
    **dict.fromkeys(("silu", "swish"), jax.nn.silu),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "relu6": jax.nn.relu6,
    "leaky_relu": jax.nn.leaky_relu,
    "mish": jax.nn.mish,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "linear": lambda x: x,
}
_IN_KERNELS = ("silu", "swish", "relu", *_TANH_GELUS)  # Pallas has no error function


def get_activation(activation: str | Activation) -> Activation:
    """The function that a config names. A function is returned as it is."""
    if callable(activation):
        return activation
    if activation not in ACTIVATIONS:
        raise ValueError(
            f"The activation {activation!r} is not supported. Choose from {', '.join(ACTIVATIONS)}."
        )
    return ACTIVATIONS[activation]


class MLP(Layer):
    """`down(activation(up(x)))`, or with `gated`, `down(activation(gate(x)) * up(x))`.

    Args:
        dropout: The rate on what enters `down`.
        wide_output: Keeps `down` in float32 where the rest is float16, in which it may overflow.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        *,
        activation: str | Activation = "gelu",
        gated: bool = False,
        use_bias: bool = True,
        dropout: float = 0.0,
        wide_output: bool = False,
        kernel_init: Initializer | None = None,
        output_init: Initializer | None = None,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(**options)
        get_activation(activation)
        self.activation = activation
        shared: dict[str, Any] = {"use_bias": use_bias, "kernel_init": kernel_init, **options}
        widen = functools.partial(ColumnParallelLinear, hidden_size, intermediate_size, **shared)
        self.gate = nnx.data(widen() if gated else None)
        self.up = widen()
        shared["kernel_init"] = output_init or kernel_init
        if wide_output:
            shared.update(self.wide_options(options["rngs"]))
        self.down = RowParallelLinear(intermediate_size, hidden_size, **shared)
        self.dropout = Dropout(dropout, rngs=options["rngs"], mesh=self.layout)

    @jax.named_scope("mlp")
    def __call__(self, x: jax.Array) -> jax.Array:
        # A user's own part, or dropout, may change state, which recomputing would lose.
        stock = are_stock(self._widening, x) and type(self.down) is RowParallelLinear
        if not stock or self.dropout.active:
            hidden = self._activated(_named(layer(x) for layer in self._widening))
            return self.down(self.dropout(hidden))
        wide = jax.ShapeDtypeStruct((*x.shape[:-1], self.down.in_features), x.dtype)
        hashes = [*(layer.draw(x) for layer in self._widening), self.down.draw(wide)]
        shards = math.prod(map(self.layout.size, ("batch", "length", "mlp")))
        if run_mode().recomputes_mlps and x.ndim == 3 and wide.size > 2 * shards * _CHUNK:
            count = 2 ** math.ceil(math.log2(wide.size / shards / _CHUNK))
            return self._in_chunks(x, hashes, count)
        return self._forward(x, hashes)

    @property
    def _widening(self) -> list[ColumnParallelLinear]:
        return [self.up] if self.gate is None else [self.gate, self.up]

    def _activate(self, first: jax.Array, second: jax.Array | int = 1) -> jax.Array:
        wide = first.astype(jnp.promote_types(first.dtype, jnp.float32))  # x**3 overflows fp16
        return (get_activation(self.activation)(wide) * second).astype(self.down.dtype)

    def _activated(self, inputs: list[jax.Array]) -> jax.Array:
        """`_activate`, which keeps only its inputs for the backward pass."""
        # A pipeline's loop is a barrier already. In float8, scaling the inputs would become a pass.
        prevent_cse = not (self.layout.axes("layers") or self.down.matmul_dtype)
        return recomputed(lambda *inputs: self._activate(*inputs), prevent_cse)(*inputs)

    def _in_chunks(self, x: jax.Array, hashes: _Hashes, count: int) -> jax.Array:
        """`_forward` on a part of each device's tokens at a time, also in the backward pass."""
        (rows, length, _), shards = x.shape, self.layout.size("sequence")

        def cut(array: jax.Array) -> jax.Array:
            padded = pad_axis(array, 1, round_up(length, shards * count))
            parts = padded.reshape(rows, shards, count, -1, array.shape[2])
            return jax.lax.collapse(jnp.moveaxis(parts, 2, 0), 2, 4)

        def on_chunk(mlp: MLP, x: jax.Array, of_tokens: PyTree) -> jax.Array:
            drawn = [
                whole and (part, whole[1]) for part, whole in zip(of_tokens, hashes, strict=True)
            ]
            return mlp._forward(mlp.layout.constrain(x, "batch", "sequence"), drawn)

        parts = jax.tree.map(cut, (x, [drawn and drawn[0] for drawn in hashes]))
        parts = jax.lax.map(lambda part: recomputed(on_chunk, of=self)(self, *part), parts)
        joined = jnp.moveaxis(parts.reshape(count, rows, shards, -1, parts.shape[3]), 0, 2)
        return jax.lax.collapse(joined, 1, 4)[:, :length]

    def _fused_activation(self, x: jax.Array) -> Callable[[Operands], Results] | None:
        """A kernel for the activation and the adapters round it, if all layers have plain LoRA."""
        layers = [*self._widening, self.down]
        adapters = [adapter for layer in layers if (adapter := active(layer.adapter))]
        plain = sum(adapter.magnitude is None for adapter in adapters) == len(layers)
        fits = x.ndim == 3 and self.down.dtype == self.up.dtype and self.activation in _IN_KERNELS
        if not (plain and fits) or run_mode().counting_flops:
            return None
        dropout = adapters[-1].dropout
        spec = ActivationSpec(
            self.up.dtype.name,
            get_activation(self.activation),
            gated=self.gate is not None,
            rank=max(len(adapter.up) for adapter in adapters),
            dropout_rate=dropout.rate * dropout.active,
        )
        return choose(self.layout, (*x.shape[:2], self.down.in_features), spec)

    def _forward(self, x: jax.Array, hashes: _Hashes) -> jax.Array:
        """The output, given what each linear layer has drawn. It changes no state."""
        layers, kernel = self._widening, self._fused_activation(x)
        copies = chained(x, len(layers))
        low = low_ranks(layers, copies[-1], hashes[:-1])
        inputs = _named(
            layer.with_low_rank(x, low_rank=None if kernel else low_rank, hashes=drawn)
            for layer, x, low_rank, drawn in zip(layers, copies, low, hashes, strict=False)
        )
        if kernel:
            ups = [present(layer.adapter).factors(layer)[1] for layer in layers]
            down = present(self.down.adapter).factors(self.down)[0]
            hidden, low_rank = kernel(Operands(inputs, [*map(present, low)], ups, down, hashes[-1]))
            return self.down.with_low_rank(hidden, low_rank=low_rank)
        again = run_mode().saves_memory or traits(self.layout).slow_to_allocate
        if not again or self.down.matmul_dtype:  # in 8 bits the activation is cheap to keep
            return self.down.forward(self._activated(inputs), hashes[-1])

        def project_down(down: RowParallelLinear, *arrays: PyTree) -> jax.Array:
            return down.forward(self._activate(*arrays[:-1]), hashes=arrays[-1])

        # Activating again saves a third of the MLP's memory. On a CPU it is also the faster way.
        return recomputed_ahead(project_down, of=self.down)(self.down, *inputs, hashes[-1])


def _named(inputs: Iterable[jax.Array]) -> list[jax.Array]:
    return [checkpoint_name(array, "mlp_hidden") for array in inputs]
