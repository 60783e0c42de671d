"""What the models return, under transformers' field names."""

from typing import Any, NamedTuple

import jax

from jaxshard.layers.outputs import Output
from jaxshard.layers.routing import Routed
from jaxshard.losses.predictions import ScoredOutput

Layers = tuple[jax.Array, ...] | None


class ByLayer(NamedTuple):
    """What a stack gathered: each layer's input and attention weights, if they were wanted."""

    inputs: Any = None
    attentions: Any = None

    def fields(self, last: jax.Array) -> dict[str, Layers]:
        """`hidden_states`, which end with `last`, `attentions`, and any `router_logits`."""
        fields = {"hidden_states": self.inputs and (*self.inputs, last)}
        if not (self.attentions and isinstance(self.attentions[0], Routed)):
            return fields | {"attentions": self.attentions}
        weights, logits = (
            tuple(each for each in by_layer if each is not None)
            for by_layer in zip(*self.attentions, strict=True)
        )
        flat = tuple(jax.lax.collapse(each, 0, 2) for each in logits)  # as transformers has them
        return fields | {"attentions": weights or None, "router_logits": flat}


NOT_GATHERED = ByLayer()


class BaseModelOutput(Output):
    last_hidden_state: jax.Array
    hidden_states: Layers = None
    attentions: Layers = None
    cache: Any = None
    sums: Any = None
    router_logits: Layers = None


class PooledOutput(Output):
    last_hidden_state: jax.Array
    pooler_output: Any = None
    hidden_states: Layers = None
    attentions: Layers = None
    cross_attentions: Layers = None


class ClassifierOutput(Output):
    loss: Any = None
    logits: jax.Array
    hidden_states: Layers = None
    attentions: Layers = None
    loss_sum: Any = None
    loss_count: Any = None
    sums: Any = None


class CausalLMOutput(ScoredOutput):
    """With labels, `logits` are computed only if they are read."""

    loss: Any = None
    logits: Any
    hidden_states: Layers = None
    attentions: Layers = None
    loss_sum: Any = None
    loss_count: Any = None
    token_log_probs: Any = None
    cache: Any = None
    sums: Any = None
    aux_loss: Any = None
    router_logits: Layers = None
