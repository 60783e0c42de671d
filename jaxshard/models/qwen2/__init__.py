"""Qwen2, and Llama, which is the same decoder with other biases."""

from jaxshard.layers.decoder_blocks import Qwen2DecoderLayer
from jaxshard.models.qwen2.model import (
    LlamaForCausalLM,
    LlamaForSequenceClassification,
    LlamaForTokenClassification,
    LlamaModel,
    Qwen2ForCausalLM,
    Qwen2ForSequenceClassification,
    Qwen2ForTokenClassification,
    Qwen2Model,
)
from jaxshard.models.registry import register

__all__ = [
    "LlamaForCausalLM",
    "LlamaForSequenceClassification",
    "LlamaForTokenClassification",
    "LlamaModel",
    "Qwen2DecoderLayer",
    "Qwen2ForCausalLM",
    "Qwen2ForSequenceClassification",
    "Qwen2ForTokenClassification",
    "Qwen2Model",
]

register(Qwen2ForCausalLM, Qwen2Model, Qwen2ForSequenceClassification, Qwen2ForTokenClassification)
register(LlamaForCausalLM, LlamaModel, LlamaForSequenceClassification, LlamaForTokenClassification)
