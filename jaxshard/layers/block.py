"""The transformer block that the families configure."""

from typing import Any, Unpack

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxshard.core.annotations import Hidden, MaskLike
from jaxshard.layers.base import Layer, LayerOptions
from jaxshard.layers.contract import LayerResult
from jaxshard.layers.dropout import Dropout
from jaxshard.layers.experts import MixtureOfExperts
from jaxshard.layers.routing import Routed, Routing


class TransformerBlock(Layer):
    """Attention, then an MLP, each with a norm and on a residual connection.

    Args:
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
        dropout: float = 0.0,
        residual_after_norm: bool = False,
        norm_last: bool = False,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(**options)
        self.dropout_rate = dropout
        self.add_branch("attention", attention, attention_norm, options["rngs"])
        self.add_branch("mlp", mlp, mlp_norm, options["rngs"])
        self.residual_after_norm, self.norm_last = residual_after_norm, norm_last

    def add_branch(self, name: str, layer: nnx.Module, norm: nnx.Module, rngs: nnx.Rngs) -> None:
        """Holds a layer, with its norm and dropout, under a name that ends in attention or mlp."""
        setattr(self, name, layer)
        setattr(self, f"{name}_norm", norm)
        setattr(self, f"{name}_dropout", Dropout(self.dropout_rate, rngs=rngs, mesh=self.layout))

    def __call__(
        self,
        hidden: Hidden,
        attention_mask: MaskLike | None = None,
        *,
        routing: Routing | None = None,
        layer_index: Any = None,
        **inputs: Any,
    ) -> Any:
        """Takes the arguments of `Attention`, and returns as it does. The MLP may add `Sums`.

        `routing` and `layer_index` are for a `MixtureOfExperts`.
        """
        attended = self.branch("attention", hidden, attention_mask, **inputs)
        hidden, extra, sums = LayerResult.of(attended)
        for_mlp = (routing, layer_index) if isinstance(self.mlp, MixtureOfExperts) else ()
        hidden, logits, of_mlp = LayerResult.of(self.branch("mlp", hidden, *for_mlp))
        if routing is not None and routing.microbatch is not None:
            extra = Routed(extra, logits)
        more = [extra] * (extra is not None) + [sums.plus(of_mlp)] * bool(sums or of_mlp)
        return (hidden, *more) if more else hidden

    def branch(self, name: str, hidden: Hidden, *args: Any, **inputs: Any) -> tuple[Any, ...]:
        """The residual stream after one branch, then whatever else its layer returned."""
        layer, norm, drop = (getattr(self, name + end) for end in ("", "_norm", "_dropout"))
        hidden = self._pin(hidden.astype(self.dtype))
        normed = hidden if self.norm_last else self._pin(norm(hidden))
        result = layer(normed, *args, **inputs)
        update, *more = result if isinstance(result, tuple) else (result,)
        update = checkpoint_name(
            update, "mlp_output" if name.endswith("mlp") else "attention_output"
        )
        hidden = self._pin((normed if self.residual_after_norm else hidden) + drop(update))
        return (self._pin(norm(hidden)) if self.norm_last else hidden), *more

    def _pin(self, hidden: Hidden) -> jax.Array:
        return self.layout.constrain(hidden, "batch", "sequence")
