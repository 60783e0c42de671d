"""Qwen3's weight table."""

from jaxshard.models.naming import nested
from jaxshard.models.qwen2 import table

_NORMS = {"self_attn.q_norm": "attention.query_norm", "self_attn.k_norm": "attention.key_norm"}
TABLE = {**table.TABLE, **nested(_NORMS, "layers.{}.", "stack.layers.{}.")}
