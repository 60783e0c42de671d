"""GPT-2."""

from jaxshard.layers.decoder_blocks import GPTBlock
from jaxshard.models.gpt.model import (
    GPT2ForSequenceClassification,
    GPT2ForTokenClassification,
    GPT2LMHeadModel,
    GPT2Model,
)
from jaxshard.models.registry import register

__all__ = [
    "GPT2ForSequenceClassification",
    "GPT2ForTokenClassification",
    "GPT2LMHeadModel",
    "GPT2Model",
    "GPTBlock",
]

register(GPT2LMHeadModel, GPT2Model, GPT2ForSequenceClassification, GPT2ForTokenClassification)
