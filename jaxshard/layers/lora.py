"""What trains beside a frozen weight: a low-rank update, or a few rows of a table."""

from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from flax import nnx

from jaxshard.core.param_spec import ParamSpec, WeightCopy, update_spec
from jaxshard.layers.base import Layer, LayerOptions, Normal
from jaxshard.layers.dropout import Dropout


class Original(WeightCopy):
    """The base model's value of a weight that trains whole. No call reads or changes it."""


class Adapter(Layer):
    """Adds `scale * dropout(x) @ down @ up` to `x @ kernel`, which is nothing at first.

    Args:
        padded: The kernel's shape in memory, if the factors must match that.
        looks_up: `x` is a token, which stands for its one-hot row.
        dora: Each output's column of the sum gets a length of its own, `magnitude`.
    """

    def __init__(
        self,
        kernel: ParamSpec,
        rank: int,
        scale: float,
        dropout: float,
        padded: tuple[int, ...] | None = None,
        looks_up: bool = False,
        dora: bool = False,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(**options)
        (*experts, inputs, outputs), rngs = kernel.shape, options["rngs"]
        (*held, rows, columns), zeros = padded or kernel.shape, jax.nn.initializers.zeros
        *by_expert, by_input, by_column = kernel.axes or ()
        self.scale, self.enabled = scale, True
        first, second = (zeros, Normal(1.0)) if looks_up else (Normal((3 * inputs) ** -0.5), zeros)

        def factor(init: Any, shape: Any, axes: Any, padded: Any) -> nnx.Param:
            shape, axes, padded = (*experts, *shape), (*by_expert, *axes), (*held, *padded)
            return self.parameter(init, shape, axes, rngs, padded=padded)

        down = factor(first, (inputs, rank), (by_input, None), (rows, rank))
        up = factor(second, (rank, outputs), (None, by_column), (rank, columns))
        name = "lora_embedding_{}" if looks_up else "lora_{}.weight"
        by_output = {"parts": kernel.parts, "groups": kernel.groups}
        self.down = _trainable(down, kernel, name.format("A"), transposed=True)
        self.up = _trainable(up, kernel, name.format("B"), transposed=True, **by_output)
        self.dropout = Dropout(0.0 if looks_up else dropout, rngs=rngs, mesh=self.layout)
        self.magnitude: Any = nnx.data(None)
        if dora:
            lengths = factor(zeros, (outputs,), (by_column,), (columns,))
            self.magnitude = _trainable(lengths, kernel, "lora_magnitude_vector", **by_output)

    def draw(self, x: jax.Array, arrange: Callable[..., Any] | None = None) -> Any:
        """Takes a dropout step for `x`, whose features `arrange` may have rearranged."""
        if not self.dropout.active:
            return None
        lines, columns = self.dropout.draw((*x.shape[:-1], self.down.shape[0]))
        return lines, columns if arrange is None else arrange(columns, columns.ndim - 1)

    def dropped(self, x: jax.Array, hashes: Any) -> jax.Array:
        return x if hashes is None else self.dropout.apply(x, hashes)

    def narrow(self, x: jax.Array, down: jax.Array) -> jax.Array:
        """`scale * x @ down`."""
        return self.layout.constrain_features(
            jnp.tensordot(x, down, 1) * self.scale, "length", None
        )

    def gain(
        self, kernel: jax.Array, down: jax.Array, up: jax.Array, magnitude: jax.Array
    ) -> jax.Array:
        """DoRA's factor for each output, in float32. The columns' lengths count as constants."""
        kernel, down, up = jax.lax.stop_gradient((kernel, down, up))
        # Expanded, so that no sum as large as the kernel is built.
        across, within = (
            jnp.tensordot(down, other, (0, 0)).astype(jnp.float32) for other in (kernel, down)
        )
        update = self.scale * up.astype(jnp.float32)
        squares = (kernel.astype(jnp.float32) ** 2).sum(0)
        squares += (update * (2 * across + jnp.tensordot(within, update, 1))).sum(0)
        return magnitude * jnp.where(squares > 0, jax.lax.rsqrt(squares), 0)  # padding has none


class TokenRows(Layer):
    """Rows that stand in for those of some tokens in a frozen table."""

    def __init__(
        self, table: ParamSpec, ids: tuple[int, ...], **options: Unpack[LayerOptions]
    ) -> None:
        super().__init__(**options)
        self.ids, self.enabled = ids, True
        shape, zeros = (len(ids), table.shape[1]), jax.nn.initializers.zeros
        rows = self.parameter(zeros, shape, (None, "embed"), options["rngs"])
        self.rows = _trainable(rows, table, "token_adapter.trainable_tokens_delta")

    def written_into(self, table: jax.Array) -> jax.Array:
        return table.at[jnp.array(self.ids)].set(self.read(self.rows, table.dtype))

    def places(self, ids: jax.Array, size: int) -> jax.Array:
        """Each token's row here, or -1."""
        by_id = jnp.full(size, -1).at[jnp.array(self.ids)].set(jnp.arange(len(self.ids)))
        return jnp.take(by_id, ids, mode="clip")


def active(part: Any) -> Any:
    """An adapter or token rows, or None if there are none or they are switched off."""
    return part if part is not None and part.enabled else None


def _trainable(weight: nnx.Param, module: ParamSpec, leaf: str, **more: Any) -> nnx.LoRAParam:
    update_spec(weight, name=f"{module.name}.{leaf}", wrapped_in=module.wrapped_in, **more)
    return nnx.LoRAParam(weight[...], **weight.get_metadata())
