"""Qwen3's dense models."""

from jaxshard.models.qwen3.model import (
    Qwen3ForCausalLM,
    Qwen3ForSequenceClassification,
    Qwen3ForTokenClassification,
    Qwen3Model,
)
from jaxshard.models.registry import register

__all__ = [
    "Qwen3ForCausalLM",
    "Qwen3ForSequenceClassification",
    "Qwen3ForTokenClassification",
    "Qwen3Model",
]

register(Qwen3ForCausalLM, Qwen3Model, Qwen3ForSequenceClassification, Qwen3ForTokenClassification)
