"""The transformer block, which a family builds from its own parts."""

from typing import Any, Unpack

from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import ArrayLike, PyTree

from jaxshard.core.annotations import Hidden, MaskLike
from jaxshard.layers.base import Layer, LayerOptions
from jaxshard.layers.contract import LayerOutput
from jaxshard.layers.dropout import Dropout
from jaxshard.layers.routing import Routing


class TransformerBlock(Layer):
    """Attention, then an MLP, each with a norm and on a residual connection.

    Args:
        attention: An `Attention`, or any layer that mixes tokens. It gets the call's arguments.
        mlp: An `MLP`, a `MixtureOfExperts`, or any layer of the hidden states alone.
        attention_output_norm, mlp_output_norm: Further norms on each branch's output, as in Gemma.
        dropout: The rate on each branch's output.
        residual_after_norm: The residual is the norm's output, not its input.
        norm_last: Each norm follows its residual sum, as in BERT.
    """

    attention: Any
    mlp: Any

    def __init__(
        self,
        *,
        attention_norm: nnx.Module,
        attention: nnx.Module,
        mlp_norm: nnx.Module,
        mlp: nnx.Module,
        attention_output_norm: nnx.Module | None = None,
        mlp_output_norm: nnx.Module | None = None,
        dropout: float = 0.0,
        residual_after_norm: bool = False,
        norm_last: bool = False,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(**options)
        self.dropout_rate, rngs = dropout, options["rngs"]
        self.add_branch("attention", attention, attention_norm, rngs, attention_output_norm)
        self.add_branch("mlp", mlp, mlp_norm, rngs, mlp_output_norm)
        self.residual_after_norm, self.norm_last = residual_after_norm, norm_last

    def add_branch(
        self,
        name: str,
        layer: nnx.Module,
        norm: nnx.Module,
        rngs: nnx.Rngs,
        output_norm: nnx.Module | None = None,
    ) -> None:
        """Holds a layer, with its norms and dropout, under a name that ends in attention or mlp."""
        setattr(self, name, layer)
        setattr(self, f"{name}_norm", norm)
        setattr(self, f"{name}_dropout", Dropout(self.dropout_rate, rngs=rngs, mesh=self.layout))
        if output_norm is not None:
            setattr(self, f"{name}_output_norm", output_norm)

    def __call__(
        self,
        hidden: Hidden,
        attention_mask: MaskLike | None = None,
        *,
        routing: Routing | None = None,
        layer_index: ArrayLike | None = None,
        **inputs: PyTree,
    ) -> Any:
        """The new hidden states, or a `LayerOutput` if a branch returned more than those.

        `routing` and `layer_index` are for an MLP that `takes_routing`, the rest for the attention.
        """
        attended = self.branch("attention", hidden, attention_mask, **inputs)
        for_mlp = (routing, layer_index) if getattr(self.mlp, "takes_routing", False) else ()
        fed = self.branch("mlp", attended.hidden, *for_mlp)
        return attended.replace(
            hidden=fed.hidden,
            router_logits=fed.router_logits,
            extra=attended.extra if fed.extra is None else fed.extra,
            sums=attended.sums.plus(fed.sums),
        ).or_hidden()

    def branch(self, name: str, hidden: Hidden, *args: PyTree, **inputs: PyTree) -> LayerOutput:
        """Runs one branch. The output is its layer's, with the residual stream as `hidden`."""
        layer, norm, drop = (getattr(self, name + end) for end in ("", "_norm", "_dropout"))
        hidden = self._pin(hidden.astype(self.dtype))
        normed = hidden if self.norm_last else self._pin(norm(hidden))
        output = LayerOutput.of(layer(normed, *args, **inputs), inputs)
        kind = "mlp" if name.endswith("mlp") else "attention"
        update = checkpoint_name(output.hidden, f"{kind}_output")
        if output_norm := getattr(self, f"{name}_output_norm", None):
            update = output_norm(self._pin(update))
        hidden = self._pin((normed if self.residual_after_norm else hidden) + drop(update))
        return output.replace(hidden=self._pin(norm(hidden)) if self.norm_last else hidden)

    def _pin(self, hidden: Hidden) -> Hidden:
        return self.layout.constrain(hidden, "batch", "sequence")
