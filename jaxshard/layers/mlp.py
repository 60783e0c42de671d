"""The feed-forward layer, plain or gated, and its activations."""

import functools
from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxshard.layers.base import Initializer, Layer, LayerOptions
from jaxshard.layers.dropout import Dropout
from jaxshard.layers.linear import ColumnParallelLinear, RowParallelLinear
from jaxshard.layers.products import traits
from jaxshard.layers.remat import recomputed

Activation = Callable[[jax.Array], jax.Array]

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
        activation, dtype = get_activation(self.activation), self.down.dtype

        def activate(first: jax.Array, second: jax.Array | int = 1) -> jax.Array:
            wide = first.astype(jnp.promote_types(first.dtype, jnp.float32))  # x**3 overflows fp16
            return (activation(wide) * second).astype(dtype)

        inputs = (self.up(x),) if self.gate is None else (self.gate(x), self.up(x))
        inputs = tuple(checkpoint_name(array, "mlp_hidden") for array in inputs)
        # An adapter's dropout, or a subclass, may change state, which recomputing would lose.
        stateless = type(self.down) is RowParallelLinear and self.down.adapter is None
        if stateless and not self.dropout.active and traits(self.layout).slow_to_allocate:
            # Activating again costs less than keeping the result for the backward pass.
            project_down = recomputed(
                lambda down, *inputs: down(activate(*inputs)), prevent_cse=True, of=self.down
            )
            return project_down(self.down, *inputs)
        prevent_cse = not self.layout.axes("layers")  # a pipeline's loop is a barrier already
        return self.down(self.dropout(recomputed(activate, prevent_cse)(*inputs)))
