"""The adapters' mathematics: LoRA and DoRA for each kind of layer, and trainable token rows.

The layers call these through the protocols of `jaxshard.layers.adapters`.
"""

from typing import ClassVar, Unpack

import jax
import jax.numpy as jnp
from flax import nnx

from jaxshard.core.param_spec import LogicalAxes, ParamSpec, update_spec
from jaxshard.kernels.pallas import Shaped
from jaxshard.layers.adapters import DropoutHashes
from jaxshard.layers.base import Initializer, Layer, LayerOptions, Normal
from jaxshard.layers.dropout import Dropout
from jaxshard.layers.embedding import Embedding
from jaxshard.layers.linear import Arrange, Linear
from jaxshard.layers.products import project, project_whole
from jaxshard.lora.peft.names import DOWN, LOOKUP_DOWN, LOOKUP_UP, MAGNITUDE, TOKEN_ROWS, UP


class Adapter(Layer):
    """Adds `scale * dropout(x) @ down @ up` to `x @ kernel`. One factor starts at zero.

    Args:
        kernel: The adapted weight as `[..., inputs, outputs]`, under its module's name.
        padded: That weight's shape in memory. The factors are padded to match.
        dora: Also rescales each output's column of the adapted weight to a trained `magnitude`.
    """

    looks_up: ClassVar[bool] = False

    def __init__(
        self,
        kernel: ParamSpec,
        padded: tuple[int, ...],
        rank: int,
        scale: float,
        dropout: float,
        dora: bool,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(**options)
        self.scale, self.enabled = scale, True
        (*experts, inputs, outputs), rngs = kernel.shape, options["rngs"]
        *padded_experts, rows, columns = padded
        *expert_axis, in_axis, out_axis = kernel.axes or ()

        def factor(
            init: Initializer, shape: tuple[int, ...], axes: LogicalAxes, padded: tuple[int, ...]
        ) -> nnx.Param:
            shape, padded = (*experts, *shape), (*padded_experts, *padded)
            return self.parameter(init, shape, (*expert_axis, *axes), rngs, padded=padded)

        zeros = jax.nn.initializers.zeros
        # PEFT's variances, and its choice of the factor that is zero.
        inits = (zeros, Normal(1.0)) if self.looks_up else (Normal((3 * inputs) ** -0.5), zeros)
        down_name, up_name = (LOOKUP_DOWN, LOOKUP_UP) if self.looks_up else (DOWN, UP)
        down = factor(inits[0], (inputs, rank), (in_axis, None), (rows, rank))
        up = factor(inits[1], (rank, outputs), (None, out_axis), (rank, columns))
        fused = {"parts": kernel.parts, "groups": kernel.groups}
        self.down = _trainable(down, kernel, down_name, transposed=True)
        self.up = _trainable(up, kernel, up_name, transposed=True, **fused)
        self.dropout = Dropout(0.0 if self.looks_up else dropout, rngs=rngs, mesh=self.layout)
        self.magnitude: nnx.LoRAParam | None = nnx.data(None)
        if dora:
            magnitude = factor(zeros, (outputs,), (out_axis,), (columns,))
            self.magnitude = _trainable(magnitude, kernel, MAGNITUDE, **fused)

    def _project_down(self, x: jax.Array, down: jax.Array) -> jax.Array:
        return self.layout.constrain_features(jnp.tensordot(x, down, 1), "length", None)

    def _gain(
        self, kernel: jax.Array, down: jax.Array, up: jax.Array, magnitude: jax.Array
    ) -> jax.Array:
        """DoRA's factor for each output: `magnitude` over the adapted column's norm, in float32.

        As in PEFT, the norm gets no gradient.
        """
        kernel, down, up = jax.lax.stop_gradient((kernel, down, up))
        # The square of the sum is multiplied out, so that nothing as large as the kernel is built.
        cross, gram = (
            jnp.tensordot(down, other, (0, 0)).astype(jnp.float32) for other in (kernel, down)
        )
        update = self.scale * up.astype(jnp.float32)
        squares = (kernel.astype(jnp.float32) ** 2).sum(0)
        squares += (update * (2 * cross + jnp.tensordot(gram, update, 1))).sum(0)
        return magnitude * jnp.where(squares > 0, jax.lax.rsqrt(squares), 0)  # 0 for padding

    def added_to(self, kernel: jax.Array) -> jax.Array:
        """The float32 kernel that alone gives the adapted layer's outputs."""

        def pad(array: jax.Array) -> jax.Array:
            sizes = zip(kernel.shape, array.shape, strict=True)
            return jnp.pad(array, [(0, full - size) for full, size in sizes])

        update = jnp.matmul(self.down[...], self.up[...], precision="highest")
        total = kernel + pad(update) * self.scale
        if self.magnitude is not None:
            norms = jnp.linalg.norm(total, axis=0, keepdims=True)
            total *= pad(self.magnitude[...][None])[:1] / jnp.where(norms > 0, norms, 1)
        return total


class LinearAdapter(Adapter):
    """The adapter of a linear layer."""

    def draw(self, x: Shaped, arrange: Arrange | None) -> DropoutHashes | None:
        if not self.dropout.active:
            return None
        # Drawn for the true features and then padded like `x`, so it is the same on any mesh.
        rows, columns = self.dropout.draw((*x.shape[:-1], self.down.shape[0]))
        return rows, columns if arrange is None else arrange(columns, columns.ndim - 1)

    def factors(self, layer: Linear, arrange: Arrange | None = None) -> tuple[jax.Array, jax.Array]:
        down, up = self._unscaled(layer, arrange)
        return down * self.scale, up  # one kernel casts and scales it

    def _unscaled(self, layer: Linear, arrange: Arrange | None) -> tuple[jax.Array, jax.Array]:
        down = layer.read_arranged(self.down, arrange if layer.in_axis else None)
        return down, layer.read_arranged(self.up, arrange if layer.out_axis else None)

    def low_rank(
        self, layer: Linear, x: jax.Array, hashes: DropoutHashes | None, arrange: Arrange | None
    ) -> jax.Array:
        return self._project_down(self._dropped(x, hashes), self.factors(layer, arrange)[0])

    def _dropped(self, x: jax.Array, hashes: DropoutHashes | None) -> jax.Array:
        return x if hashes is None else self.dropout.apply(x, hashes)

    def adapt(
        self,
        layer: Linear,
        x: jax.Array,
        y: jax.Array,
        low_rank: jax.Array,
        kernel: jax.Array,
        hashes: DropoutHashes | None,
        arrange: Arrange | None,
    ) -> jax.Array:
        down, up = self._unscaled(layer, arrange)
        update = project_whole(low_rank, up, layer.layout)
        if self.magnitude is None:
            return y + update
        arrange_outputs = arrange if layer.out_axis else None
        magnitude = layer.read_arranged(self.magnitude, arrange_outputs, jnp.float32)
        gain = jnp.broadcast_to(self._gain(kernel, down, up, magnitude), y.shape)
        # In PEFT, dropout also applies to what DoRA adds to the frozen product.
        frozen = y if hashes is None else project(self._dropped(x, hashes), kernel, layer.layout)
        return (y + (gain - 1) * frozen + gain * update).astype(y.dtype)


class ExpertsAdapter(Adapter):
    """An adapter for each expert of a projection. It has neither dropout nor DoRA."""

    def factors(self, layer: Layer) -> tuple[jax.Array, jax.Array]:
        return layer.read(self.down), self.scale * layer.read(self.up)


class LookupAdapter(Adapter):
    """The adapter of an embedding, for which `x` is a token's one-hot row. It has no dropout."""

    looks_up = True

    def adapt_rows(self, layer: Embedding, ids: jax.Array, rows: jax.Array) -> jax.Array:
        down, up = (layer.read(factor, jnp.float32) for factor in (self.down, self.up))
        low_rank = layer.freeze_padding(jnp.take(down, ids, 0, mode="clip"), ids)
        total = rows + (low_rank * self.scale) @ up
        if self.magnitude is not None:
            magnitude = layer.read(self.magnitude, jnp.float32)
            gain = self._gain(layer.read(layer.embedding), down, up, magnitude)
            total *= jnp.broadcast_to(gain, total.shape)
        return total.astype(layer.dtype)


class HeadAdapter(Adapter):
    """The adapter of a language model's head.

    The loss never holds all the logits, so there is nothing to add an update to. Instead the head
    stays one product, with more features on both sides: `[x, x @ down] @ [table, up.T].T`.
    """

    def adapt_inputs(self, layer: Embedding, hidden: jax.Array) -> jax.Array:
        dropped = hidden
        if self.dropout.active:
            dropped = self.dropout.apply(hidden, self.dropout.draw(hidden.shape))
        low_rank = self._project_down(dropped, layer.read(self.down) * self.scale)
        if self.magnitude is not None and self.dropout.active:
            return jnp.concatenate([hidden, dropped, low_rank], -1)
        return jnp.concatenate([hidden, low_rank], -1)

    def adapt_table(self, layer: Embedding, table: jax.Array) -> jax.Array:
        up = layer.read(self.up).T
        parts = [table, up]
        if self.magnitude is not None:
            magnitude = layer.read(self.magnitude, jnp.float32)
            gain = self._gain(table.T, layer.read(self.down), up.T, magnitude)[:, None]
            frozen = [table, (gain - 1) * table] if self.dropout.active else [gain * table]
            parts = [*frozen, gain * up]
        return jnp.concatenate([part.astype(layer.dtype) for part in parts], -1)


class TokenRows(Layer):
    """Trainable rows that replace those of the tokens `ids` in a frozen table."""

    def __init__(
        self, table: ParamSpec, ids: tuple[int, ...], **options: Unpack[LayerOptions]
    ) -> None:
        super().__init__(**options)
        self.ids, self.enabled = ids, True
        shape, zeros = (len(ids), table.shape[1]), jax.nn.initializers.zeros
        rows = self.parameter(zeros, shape, (None, "embed"), options["rngs"])
        self.rows = _trainable(rows, table, TOKEN_ROWS)

    def adapt_rows(self, layer: Embedding, ids: jax.Array, rows: jax.Array) -> jax.Array:
        by_id = jnp.full(layer.num_embeddings, -1)  # each token's row here, or -1
        by_id = by_id.at[jnp.array(self.ids)].set(jnp.arange(len(self.ids)))
        index = jnp.take(by_id, ids, mode="clip")
        trained = layer.read(self.rows, self.param_dtype)[index].astype(layer.dtype)
        return jnp.where(index[..., None] < 0, rows, trained)

    def adapt_table(self, layer: Layer, table: jax.Array) -> jax.Array:
        return table.at[jnp.array(self.ids)].set(layer.read(self.rows, table.dtype))


def _trainable(
    weight: nnx.Param, module: ParamSpec, leaf: str, **spec: int | None
) -> nnx.LoRAParam:
    """The weight as a `LoRAParam`, under the name that PEFT has for it inside `module`."""
    update_spec(weight, name=f"{module.name}.{leaf}", wrapped_in=module.wrapped_in, **spec)
    return nnx.LoRAParam(weight[...], **weight.get_metadata())
