"""Qwen3: Qwen2's decoder with a norm on each head's queries and keys."""

from typing import Any

from jaxshard.models.decoder_heads import CausalLM, SequenceClassifier, TokenClassifier
from jaxshard.models.naming import nested
from jaxshard.models.qwen2 import Qwen2Model
from jaxshard.models.registry import register

_NORMS = {"self_attn.q_norm": "attention.query_norm", "self_attn.k_norm": "attention.key_norm"}
TABLE = {**Qwen2Model.table, **nested(_NORMS, "layers.{}.", "stack.layers.{}.")}


class Qwen3Model(Qwen2Model):
    """Qwen3 with no head."""

    model_type, table = "qwen3", TABLE

    def layer_options(self) -> dict[str, Any]:
        bias = self.config.attention_bias
        return {"qkv_bias": bias, "output_bias": bias, "head_norm": True}


class Qwen3ForCausalLM(CausalLM, base=Qwen3Model):
    """Qwen3 as a language model."""


class Qwen3ForSequenceClassification(SequenceClassifier, base=Qwen3Model):
    """Qwen3 with a classifier on each row's last real token."""


class Qwen3ForTokenClassification(TokenClassifier, base=Qwen3Model):
    """Qwen3 with a classifier on every token."""


register(Qwen3ForCausalLM, Qwen3Model, Qwen3ForSequenceClassification, Qwen3ForTokenClassification)
