"""A mixture of experts: a router, gated MLPs of which each token takes a few, and a shared one."""

import functools
from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxshard.core.annotations import Hidden
from jaxshard.core.errors import check_count
from jaxshard.core.padding import round_up
from jaxshard.core.param_spec import spec_of, update_spec
from jaxshard.kernels.float8 import scaled
from jaxshard.kernels.pallas import present
from jaxshard.layers.adapters import AdaptsExperts, active
from jaxshard.layers.base import Initializer, Layer, LayerOptions, Normal
from jaxshard.layers.contract import LayerOutput, Sums
from jaxshard.layers.dispatch import Dispatch, Factors
from jaxshard.layers.linear import Fused, Linear, Projection
from jaxshard.layers.mlp import MLP, Activation, get_activation
from jaxshard.layers.mode import run_mode
from jaxshard.layers.products import as_cast_of
from jaxshard.layers.remat import recomputed
from jaxshard.layers.routing import Routing, balance_sums
from jaxshard.sharding.layout import partition

# transformers' fused tensors, `[experts, outputs, inputs]`, and the projections whose outputs each
# one concatenates.
EXPERT_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class Router(Linear):
    """Scores the experts for each token."""

    is_module_in_torch = False
    quantizable = False
    is_gate = True


class ExpertProjection(Projection):
    """A matrix for each expert. Those that pad the expert axis are zeros, and get no token."""

    is_module_in_torch = False
    adapter: AdaptsExperts | None
    rows_per_token: int = 1

    def __init__(
        self,
        shape: tuple[int, int, int],
        axes: tuple[str, str],
        init: Initializer,
        parts: int | None = None,
        use_bias: bool = False,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(**options)
        self.adapter = nnx.data(None)
        fused = Fused.of(init, parts, shape[2], self.layout.size("mlp"))
        shape = (*shape[:2], shape[2] * (parts or 1))
        padded = (round_up(shape[0], self.layout.size("experts")), *shape[1:])
        self.kernel = self.parameter(
            fused, shape, ("experts", *axes), options["rngs"], padded=padded
        )
        update_spec(self.kernel, parts=parts, groups=fused.groups)
        self.bias: nnx.Param | None = nnx.data(None)
        if use_bias:
            zeros, rngs = jax.nn.initializers.zeros, options["rngs"]
            self.bias = self.parameter(
                zeros, shape[::2], ("experts", axes[1]), rngs, padded=padded[::2]
            )
            update_spec(self.bias, parts=parts, groups=fused.groups)

    def factors(self, x: jax.Array) -> tuple[jax.Array, Factors]:
        """`x`, as from `read_kernel`, and the kernels with any adapter's two factors."""
        x, kernel = self.read_kernel(x)
        if self.matmul_dtype and self.matrix() is not None:
            # FSDP gathers the codes. Rounding their values again in the product changes nothing.
            codes, exponent = self.cast()
            copy = scaled(self.read(codes, codes.dtype), present(exponent), self.dtype)
            kernel = as_cast_of(kernel, copy)
        elif self.cast_kernel is not None:
            kernel = as_cast_of(kernel, self.read(self.cast_kernel))
        adapter = active(self.adapter)
        return x, Factors(kernel, *adapter.factors(self)) if adapter else Factors(kernel)


class MixtureOfExperts(Layer):
    """Sends each token to its `top_k` best experts, and adds their results by the router's weights.

    It takes an MLP's place in a `TransformerBlock`. No token is ever dropped.

    Args:
        intermediate_size: The width of one expert.
        normalize: Makes each token's chosen weights add up to 1.
        shared_size: The width of an expert that every token takes, behind a sigmoid gate.
        paired_activation: Takes the place of `activation(gate) * up`, as a hashable function of the
            two. Each gate then lies beside its up in the first projection's outputs, as in gpt-oss.
        use_bias: For the router and the experts.
        num_layers: With it and a call's `layer_index`, the load has a row for each layer.
    """

    takes_routing = True  # so a `TransformerBlock` passes `routing` and `layer_index`

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        *,
        num_experts: int,
        top_k: int,
        normalize: bool = False,
        shared_size: int | None = None,
        activation: str | Activation = "silu",
        paired_activation: Callable[[jax.Array, jax.Array], jax.Array] | None = None,
        use_bias: bool = False,
        kernel_init: Initializer | None = None,
        num_layers: int | None = None,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(**options)
        check_count("num_experts", num_experts)
        check_count("The number of experts for each token", top_k)
        if top_k > num_experts:
            raise ValueError(f"A token cannot take {top_k} of {num_experts} experts. Choose fewer.")
        get_activation(activation)
        self.num_experts, self.top_k, self.normalize = num_experts, top_k, normalize
        self.activation, self.num_layers = activation, num_layers
        self.paired_activation, self.intermediate_size = paired_activation, intermediate_size
        init = kernel_init or Normal()
        plain: dict[str, Any] = {"use_bias": False, "kernel_init": init, **options}
        wide: dict[str, Any] = {"dtype": jnp.promote_types(self.dtype, jnp.float32)}
        wide["use_bias"] = use_bias
        self.router = Router(hidden_size, num_experts, **plain | wide)
        parts, width = (
            (None, 2 * intermediate_size) if paired_activation else (2, intermediate_size)
        )
        self.experts_in = ExpertProjection(
            (num_experts, hidden_size, width), ("embed", "mlp"), init, parts, use_bias, **options
        )
        narrowing = (num_experts, intermediate_size, hidden_size)
        self.experts_out = ExpertProjection(
            narrowing, ("mlp", "embed"), init, None, use_bias, **options
        )
        self.experts_in.rows_per_token = self.experts_out.rows_per_token = top_k
        self.shared: MLP | None = nnx.data(None)
        if shared_size is not None:
            self.shared = MLP(hidden_size, shared_size, activation=activation, gated=True, **plain)
            self.shared_gate = Linear(hidden_size, 1, **plain)
            self.shared_gate.is_gate = True

    @jax.named_scope("experts")
    def __call__(
        self, x: Hidden, routing: Routing | None = None, layer_index: int | jax.Array | None = None
    ) -> LayerOutput:
        """The output with its `sums`, and with `router_logits` if `routing` asks for them.

        The sum "expert_load" counts the tokens that each expert got.
        """
        if x.ndim != 3:
            raise ValueError(f"Experts take [batch, length, features], but got shape {x.shape}.")
        x, routing = x.astype(self.dtype), routing or Routing(jnp.ones(x.shape[:2], bool))
        logits = self.router(x)
        probabilities = jax.nn.softmax(logits)
        chosen = self._top_k(jax.lax.stop_gradient(probabilities))
        picks = jax.nn.one_hot(chosen, self.num_experts, dtype=bool)
        weights = jnp.where(picks, probabilities[:, :, None], 0).sum(-1)
        if self.normalize:
            weights /= weights.sum(-1, keepdims=True)
        # Recomputed, or the gathered tokens and weights would be kept until the backward pass.
        run = recomputed(
            type(self)._through_experts, prevent_cse=True, keeping="mlp_hidden", of=self
        )
        y = run(self, x, chosen, weights)
        if (bias := self.experts_out.bias) is not None:  # its weighted sum needs no dispatch
            by_expert = jnp.where(picks, weights[..., None], 0).sum(2)
            y += (by_expert @ self.read(bias, weights.dtype)[: self.num_experts]).astype(y.dtype)
        if self.shared is not None:
            y += jax.nn.sigmoid(self.shared_gate(x)) * self.shared(x)
        picks = picks.any(2)
        load = (picks & routing.real[..., None]).sum((0, 1))
        if self.num_layers is not None and layer_index is not None:
            load = jax.nn.one_hot(layer_index, self.num_layers)[:, None] * load[None]
        if routing.microbatch is None:
            return LayerOutput(y, sums=Sums(expert_load=load))
        sums = Sums(balance_sums(picks, probabilities, routing), expert_load=load)
        return LayerOutput(y, router_logits=logits, sums=sums)

    def _top_k(self, probabilities: jax.Array) -> jax.Array:
        """Each token's experts. Among equal scores the first win.

        Every remat policy keeps them, since a near tie might fall otherwise when recomputed.
        """
        split = zip(("batch", "sequence"), probabilities.shape, strict=False)
        spec = partition(*(self.layout.dividing(axis, size) for axis, size in split))
        best = self.layout.per_shard(lambda p: jax.lax.top_k(p, self.top_k)[1], spec, spec)
        return checkpoint_name(checkpoint_name(best(probabilities), "routing"), "mlp_hidden")

    def _through_experts(self, x: jax.Array, chosen: jax.Array, weights: jax.Array) -> jax.Array:
        layout, spec = self.layout, spec_of(self.experts_in.kernel)
        x, first = self.experts_in.factors(x)
        x, second = self.experts_out.factors(x)
        if (bias := self.experts_in.bias) is not None:
            first = first._replace(bias=self.read(bias)[:, None])
        expert_axes, stages = layout.axes("experts"), layout.axes("layers")
        if spec.over_stages and len(first[0]) % layout.count(expert_axes + stages) == 0:
            # Decoding leaves the weights split over the stages, so each runs those it stores.
            expert_axes += stages
        width_axes = layout.axes("mlp") if self.intermediate_size % layout.size("mlp") == 0 else ()
        mode = run_mode()
        forms = self.activation, self.paired_activation, mode.spends_memory
        activation = functools.partial(_activate, *forms)
        dispatch = Dispatch(
            layout,
            self.num_experts,
            expert_axes,
            width_axes,
            activation,
            unpadded=mode.counting_flops,
            keeps_rows=mode.spends_memory,
            float8=bool(self.experts_in.matmul_dtype) and not mode.counting_flops,
        )
        return dispatch(x, chosen, weights, first, second)


def _activate(
    activation: str | Activation,
    paired: Callable[[jax.Array, jax.Array], jax.Array] | None,
    is_kept: bool,
    hidden: jax.Array,
    weights: jax.Array,
) -> jax.Array:
    """What enters the second projection, from the first one's outputs and the router's weights."""
    if paired is not None:
        return paired(*jnp.unstack(hidden.reshape(len(hidden), -1, 2), axis=2)) * weights
    if not is_kept:  # a pass for the gradients then makes it again on the way
        gate, up = jnp.split(hidden, 2, -1)
        return get_activation(activation)(gate) * up * weights
    # On one array, so that a GPU gets the gradients of gates, ups and weights in one pass.
    is_up = jnp.arange(2)[:, None] == 1
    both = hidden.reshape(len(hidden), 2, -1)
    both = jnp.where(is_up, both * weights[:, None], get_activation(activation)(both))
    return both[:, 0] * both[:, 1]
