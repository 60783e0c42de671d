"""What the models return, under transformers' field names."""

from typing import Any, NamedTuple

import jax

from jaxshard.layers.outputs import Output
from jaxshard.layers.predictions import ScoredOutput

Layers = tuple[jax.Array, ...] | None


class ByLayer(NamedTuple):
    """What a stack gathered: each layer's input and attention weights, if they were wanted."""

    inputs: Any = None
    attentions: Any = None

    def fields(self, last: jax.Array) -> dict[str, Layers]:
        """`hidden_states`, which end with `last`, and `attentions`."""
        return {
            "hidden_states": self.inputs and (*self.inputs, last),
            "attentions": self.attentions,
        }


NOT_GATHERED = ByLayer()


class BaseModelOutput(Output):
    last_hidden_state: jax.Array
    hidden_states: Layers = None
    attentions: Layers = None
    cache: Any = None
    sums: Any = None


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
