"""What the models return, under transformers' field names."""

from typing import Any

import jax

from jaxshard.layers.outputs import Output

ByLayer = tuple[jax.Array, ...] | None


class BaseModelOutput(Output):
    last_hidden_state: jax.Array
    hidden_states: ByLayer = None
    attentions: ByLayer = None


class ClassifierOutput(Output):
    loss: Any = None
    logits: jax.Array
    hidden_states: ByLayer = None
    attentions: ByLayer = None
    loss_sum: Any = None
    loss_count: Any = None


class CausalLMOutput(Output):
    """With labels, `logits` are computed only if they are read."""

    loss: Any = None
    logits: Any
    hidden_states: ByLayer = None
    attentions: ByLayer = None
    loss_sum: Any = None
    loss_count: Any = None
    token_log_probs: Any = None
