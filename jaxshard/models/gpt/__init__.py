"""GPT-2."""

from jaxshard.layers import GPTBlock as GPTBlock
from jaxshard.models.gpt.model import (
    GPT2ForSequenceClassification,
    GPT2ForTokenClassification,
    GPT2LMHeadModel,
    GPT2Model,
)
from jaxshard.models.registry import register

register(GPT2LMHeadModel, GPT2Model, GPT2ForSequenceClassification, GPT2ForTokenClassification)
